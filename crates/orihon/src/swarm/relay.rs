//! One epoch of a chain: passing steps from worker to worker, until one is lost.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use super::choice::{Route, Wanted};
use super::directory::{Directory, Known};
use super::link::{Link, News};
use super::node::Node;
use super::wire::{Reply, Request};
use crate::ops::{Counts, Move, Outcome, Step};
use crate::{Error, Result};

/// A worker that lives but answers no frame for this long is stuck, and is then shunned as long.
const STUCK: Duration = Duration::from_secs(120);

/// Dropping it ends the sessions.
pub struct Relay {
    links: Vec<Link>,
    news: Receiver<News>,
    directory: Directory,
    wanted: Wanted,
    /// Oldest first.
    flights: VecDeque<Flight>,
    /// The blocks that the workers hold.
    pub reserved: Counts,
    /// The links that have not yet answered a request for blocks, and whether another has refused.
    asked: Vec<usize>,
    is_refused: bool,
    /// Why the links are of no more use.
    pub loss: Option<Error>,
}

struct Flight {
    step: Step,
    /// The link that has it.
    place: usize,
    outcomes: Option<Vec<Outcome>>,
}

impl Relay {
    /// `session` includes the epoch.
    pub fn open(node: &Node, route: &Route, wanted: Wanted, session: (u64, u32)) -> Self {
        let (sender, news) = mpsc::channel();
        let open = |(place, (known, _)): (usize, &(Known, _))| {
            Link::open(node, known.clone(), session, (place, sender.clone()))
        };
        Self {
            links: route.workers.iter().enumerate().map(open).collect(),
            news,
            directory: node.shared.directory.clone(),
            wanted,
            flights: VecDeque::new(),
            reserved: Counts::NONE,
            asked: Vec::new(),
            is_refused: false,
            loss: None,
        }
    }

    /// As they are now, and without those that are gone.
    pub fn workers(&self) -> Vec<Known> {
        let is_linked = |known: &Known| self.links.iter().any(|own| own.worker.peer == known.peer);
        self.directory.workers().into_iter().filter(is_linked).collect()
    }

    pub fn is_whole(&self) -> bool {
        self.links.iter().all(|link| link.worker.alive.has_changed().is_ok())
    }

    /// False if a worker has no room for these blocks, and then all hold what they did before.
    pub fn reserve(&mut self, blocks: Counts, moves: &[Move]) -> bool {
        let is_granted = self.ask_for(blocks, moves);
        if is_granted {
            self.reserved = blocks;
        } else {
            self.ask_for(self.reserved, &[]);
        }
        is_granted
    }

    pub fn submit(&mut self, step: &Step) {
        self.flights.push_back(Flight { step: step.clone(), place: 0, outcomes: None });
        if self.loss.is_none() {
            self.pass_on(self.flights.len() - 1, None);
        }
    }

    pub fn wait(&mut self) -> Result<Vec<Outcome>> {
        loop {
            if let Some(flight) = self.flights.pop_front_if(|oldest| oldest.outcomes.is_some()) {
                return Ok(flight.outcomes.unwrap_or_default());
            }
            match &self.loss {
                Some(loss) => return Err(loss.clone()),
                _ if self.flights.is_empty() => return Err(Error::invalid("no step is in flight")),
                _ => self.receive_from(0),
            }
        }
    }

    fn ask_for(&mut self, blocks: Counts, moves: &[Move]) -> bool {
        let blocks = Vec::from_iter(blocks.iter().take(self.wanted.groups));
        (self.asked, self.is_refused) = ((0..self.links.len()).collect(), false);
        for place in 0..self.links.len() {
            self.send(place, Request::Resize { blocks: blocks.clone(), moves: moves.into() });
        }
        while self.loss.is_none() && !self.asked.is_empty() {
            self.receive_from(0);
        }
        !self.is_refused
    }

    fn send(&mut self, place: usize, request: Request) {
        if let Err(cause) = self.links[place].send(request) {
            self.fail_step(place, &cause);
        }
    }

    fn pass_on(&mut self, flight: usize, outcomes: Option<Vec<Outcome>>) {
        let Flight { step, place, .. } = &self.flights[flight];
        let (place, step) = (*place, step.for_slice(outcomes, place + 1 == self.links.len()));
        self.send(place, Request::Step(step));
    }

    /// Takes one reply, and drops it if its link is before the `first`.
    fn receive_from(&mut self, first: usize) {
        let Ok((place, reply)) = self.news.recv_timeout(STUCK) else {
            let oldest = self.flights.iter().find(|flight| flight.outcomes.is_none());
            let place = oldest.map(|flight| flight.place).or(self.asked.first().copied());
            return self.shun(place.unwrap_or(0), &format!("it has been stuck for {STUCK:?}"));
        };
        match reply {
            _ if place < first => {}
            Ok(verdict @ (Reply::Resized | Reply::Full)) => {
                self.asked.retain(|&other| other != place);
                self.is_refused |= verdict == Reply::Full;
            }
            Ok(Reply::Done(outcomes)) => self.take(place, outcomes),
            Ok(Reply::Missing) => self.lose(place, "it no longer has the session"),
            Ok(Reply::Failed(cause)) => self.fail_step(place, &cause),
            Err(cause) => self.lose(place, &cause),
        }
    }

    fn take(&mut self, place: usize, outcomes: Vec<Outcome>) {
        let is_last = place + 1 == self.links.len();
        let fits = |&index: &usize| {
            let entries = &self.flights[index].step.entries;
            entries.len() == outcomes.len()
                && entries.iter().zip(&outcomes).all(|(e, o)| self.wanted.fits(e, is_last, o))
        };
        let Some(index) = self.flights.iter().position(|flight| flight.place == place).filter(fits)
        else {
            return self.shun(place, "its reply does not fit the step");
        };
        self.flights[index].place += 1;
        match is_last {
            true => self.flights[index].outcomes = Some(outcomes),
            false => self.pass_on(index, Some(outcomes)),
        }
    }

    /// The sequences of that step get an error, once the steps before it are through. The others
    /// start over.
    fn fail_step(&mut self, place: usize, cause: &str) {
        let cause = format!("the worker at {} failed: {cause}", self.links[place].worker.address);
        if let Some(index) = self.flights.iter().position(|flight| flight.place == place) {
            let count = self.flights[index].step.entries.len();
            self.flights[index].outcomes = Some(vec![Outcome::Failed(cause.clone()); count]);
            while self.loss.is_none()
                && self.flights.range(..index).any(|older| older.outcomes.is_none())
            {
                self.receive_from(place + 1);
            }
        }
        self.loss.get_or_insert(Error::unavailable(cause));
    }

    fn shun(&mut self, place: usize, cause: &str) {
        self.directory.shun(self.links[place].worker.peer, STUCK);
        self.lose(place, cause);
    }

    fn lose(&mut self, place: usize, cause: &str) {
        let address = &self.links[place].worker.address;
        self.loss
            .get_or_insert(Error::unavailable(format!("the worker at {address} is lost: {cause}")));
    }
}
