//! Workers that cover a model, as one stage.
//!
//! It chooses its workers when it wakes. If one is lost it gives up all, and the engine wakes it
//! again. Those before the lost one would have to compute everything again in any case. It also
//! gives them up for much faster ones, while it is idle.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::directory::{Directory, Known};
use super::link::{Link, News};
use super::node::Node;
use super::wire::{BLOCK_TOKENS, Card, Identity, Offer, Reply, Request};
use super::{Swarm, routes};
use crate::backend::{Footprint, Needs, Stage, StageOptions};
use crate::memory::BlockLayout;
use crate::ops::{
    CacheGroup, Counts, Element, Entry, Form, Limits, Move, Outcome, Output, Program, Step,
};
use crate::{Error, Result};

/// How long waking waits for workers.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });
/// A worker that lives but answers no frame for this long is stuck, and is then shunned as long.
const STUCK: Duration = Duration::from_secs(120);
/// More would keep a link busy for long, and make the workers' shares of the time uneven.
const MAX_STEP_ROWS: usize = 512;
const MAX_STEPS_IN_FLIGHT: usize = 16;
/// Moving loses the prefixes, so it has to save a third of a token's time, and more than jitter.
const LEAST_SAVING: Duration = Duration::from_millis(5);
/// In blocks.
const LEAST_GROWTH: usize = 32;

pub struct Chain {
    /// Dropped first, which ends the sessions.
    links: Vec<Link>,
    node: Node,
    wanted: Wanted,
    needs: Needs,
    limits: Limits,
    room: usize,
    session: u64,
    epoch: u32,
    news: Receiver<News>,
    /// Oldest first.
    flights: VecDeque<Flight>,
    /// What the engine has been granted, and the somewhat more that the workers hold.
    blocks: Counts,
    reserved: Counts,
    /// Why the links are of no more use.
    loss: Option<Error>,
    /// The links that have not yet answered a request for blocks.
    asked: Vec<usize>,
}

#[derive(Clone)]
struct Wanted {
    identity: Identity,
    layers: usize,
    hidden_size: usize,
    /// An encoder's step has to hold a whole text.
    least_rows: usize,
}

struct Flight {
    step: Step,
    /// The link that has it.
    place: usize,
    outcomes: Option<Vec<Outcome>>,
}

impl Wanted {
    fn route(&self, directory: &Directory) -> Result<Vec<(Known, Offer)>> {
        let (mut workers, mut spans) = (Vec::new(), Vec::new());
        for known in directory.welcome_workers() {
            if let Some(Card { identity, layers: Some(layers), offer: Some(offer) }) =
                known.card.clone()
                && identity == self.identity
                && offer.step_rows.min(offer.step_entries) > 0
            {
                spans.push((layers, known.token_time()));
                workers.push((known, offer));
            }
        }
        let chain = routes::cheapest(&spans, self.layers).map_err(|lack| {
            Error::unavailable([vec![lack], directory.complaints()].concat().join("; "))
        })?;
        Ok(chain.into_iter().map(|index| workers[index].clone()).collect())
    }

    /// Whether a worker's result has the shape that the next one, or the scheduler, relies on.
    fn fits(&self, entry: &Entry, is_last: bool, outcome: &Outcome) -> bool {
        match (outcome, is_last.then_some(&entry.output)) {
            (Outcome::Hidden(rows), None) => {
                rows.len() == entry.rows() && rows.iter().all(|row| row.len() == self.hidden_size)
            }
            (Outcome::Picks(picked), Some(Output::Picks(picks))) => {
                picked.len() == picks.len()
                    && picked.iter().all(|own| (own.token as usize) < self.identity.vocabulary)
            }
            (Outcome::Pooled(values), Some(Output::Pooled)) => values.len() == self.hidden_size,
            (outcome, output) => *outcome == Outcome::NotFinite && output.is_some(),
        }
    }
}

/// About what a block takes on all workers together. The engine only counts in it.
fn layout(group: &CacheGroup) -> BlockLayout {
    let values = group.layers * group.kv_heads;
    let stride = match group.form {
        Form::State { value_size, .. } => Element::F32.bytes(values * group.head_size * value_size),
        _ => Element::F16.bytes(values * (group.head_size + group.value_size()) * BLOCK_TOKENS),
    };
    BlockLayout { stride, slab_blocks: 1 }
}

impl Chain {
    pub fn new(
        swarm: &Swarm,
        identity: Identity,
        program: &Program,
        options: &StageOptions,
    ) -> Result<Self> {
        let needs = Needs {
            weight_bytes: 0,
            buffer_bytes: 0,
            layouts: program.groups.iter().map(layout).collect(),
            keepings: program.groups.iter().map(CacheGroup::keeping).collect(),
            copies_to_host: false,
        };
        // Until there are workers to ask, steps are as small as a CPU's.
        let limits =
            Limits { pipelined: true, ..Limits::unbounded(192, 1, BLOCK_TOKENS, options.context) };
        let least_rows = if program.is_encoder() { options.context } else { 1 };
        Ok(Self {
            links: Vec::new(),
            node: Node::front(swarm, identity.clone())?,
            wanted: Wanted {
                identity,
                layers: program.layers.len(),
                hidden_size: program.hidden_size,
                least_rows,
            },
            limits: needs.fit(limits, options)?,
            needs,
            room: usize::MAX,
            session: RandomState::new().hash_one(()),
            epoch: 0,
            news: mpsc::channel().1,
            flights: VecDeque::new(),
            blocks: Counts::NONE,
            reserved: Counts::NONE,
            loss: None,
            asked: Vec::new(),
        })
    }

    /// Tells from any thread why there is no chain to be had now.
    pub fn outage(&self) -> impl Fn() -> Option<Error> + use<> {
        let (wanted, directory) = (self.wanted.clone(), self.node.shared.directory.clone());
        move || wanted.route(&directory).err()
    }

    fn connect(&mut self) -> Result<()> {
        let route = self.wanted.route(&self.node.shared.directory)?;
        let (sender, news) = mpsc::channel();
        (self.news, self.epoch, self.reserved, self.loss) =
            (news, self.epoch + 1, Counts::NONE, None);
        let open = |(place, (known, _)): (usize, &(Known, Offer))| {
            Link::open(
                &self.node,
                known.clone(),
                (self.session, self.epoch),
                (place, sender.clone()),
            )
        };
        self.links = route.iter().enumerate().map(open).collect();
        let is_granted = self.reserve(self.blocks, &[]);
        if let Some(loss) =
            self.loss.clone().or((!is_granted).then(|| Error::unavailable("the workers are full")))
        {
            self.links.clear();
            return Err(loss);
        }
        (self.limits, self.room) = self.sized_for(&route);
        let names = Vec::from_iter(route.iter().map(|(known, _)| &*known.address));
        tracing::info!("the chain is {}", names.join(", "));
        Ok(())
    }

    /// The limits, and the room for a cache. There are enough steps in flight to keep each worker
    /// busy while others are on the wire.
    fn sized_for(&self, route: &[(Known, Offer)]) -> (Limits, usize) {
        let least =
            |of: fn(&Offer) -> usize| route.iter().map(|(_, offer)| of(offer)).min().unwrap_or(1);
        let slowest = route.iter().map(|(_, offer)| offer.step_time).max().unwrap_or_default();
        let on_the_wire: Duration = route.iter().map(|(known, _)| known.round_trip).sum();
        let more =
            on_the_wire.div_duration_f64(slowest).min(MAX_STEPS_IN_FLIGHT as f64).round() as usize;
        let step_rows =
            least(|offer| offer.step_rows).min(MAX_STEP_ROWS).max(self.wanted.least_rows);
        let step_entries = least(|offer| offer.step_entries).min(step_rows);
        let steps_in_flight = (route.len() + more).min(MAX_STEPS_IN_FLIGHT);
        let limits = Limits { step_rows, step_entries, steps_in_flight, ..self.limits };
        let context = least(|offer| offer.context).min(self.limits.context);
        // A worker's own blocks may be smaller, and the last of ours then does not fit.
        let context =
            if context < self.limits.context { context - context % BLOCK_TOKENS } else { context };
        let shared = self
            .needs
            .evenly(least(|offer| offer.cache_tokens).min(u32::MAX as usize) / BLOCK_TOKENS);
        (limits, self.needs.cache_bytes(self.needs.for_sequence(context, limits).max(shared)))
    }

    /// Whether all workers now hold these blocks.
    fn reserve(&mut self, blocks: Counts, moves: &[Move]) -> bool {
        let mut ask = |blocks: Counts, moves: &[Move]| {
            let blocks = Vec::from_iter(blocks.iter().take(self.needs.layouts.len()));
            self.asked = (0..self.links.len()).collect();
            for place in 0..self.links.len() {
                self.send(place, Request::Resize { blocks: blocks.clone(), moves: moves.into() });
            }
            let mut verdicts = Vec::new();
            while self.loss.is_none() && verdicts.len() < self.links.len() {
                verdicts.extend(self.receive());
            }
            !verdicts.contains(&false)
        };
        let is_granted = ask(blocks, moves);
        if is_granted {
            self.reserved = blocks;
        } else {
            self.reserve(self.reserved, &[]);
        }
        is_granted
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

    fn receive(&mut self) -> Option<bool> {
        self.receive_from(0)
    }

    /// Takes one reply, and drops it if its link is before the `first`. If it is about blocks, says
    /// whether they were granted.
    fn receive_from(&mut self, first: usize) -> Option<bool> {
        let Ok((place, reply)) = self.news.recv_timeout(STUCK) else {
            let oldest = self.flights.iter().find(|flight| flight.outcomes.is_none());
            let place = oldest.map(|flight| flight.place).or(self.asked.first().copied());
            self.shun(place.unwrap_or(0), &format!("it has been stuck for {STUCK:?}"));
            return None;
        };
        match reply {
            _ if place < first => {}
            Ok(verdict @ (Reply::Resized | Reply::Full)) => {
                self.asked.retain(|&other| other != place);
                return Some(verdict == Reply::Resized);
            }
            Ok(Reply::Done(outcomes)) => self.take(place, outcomes),
            Ok(Reply::Missing) => self.lose(place, "it no longer has the session"),
            Ok(Reply::Failed(cause)) => self.fail_step(place, &cause),
            Err(cause) => self.lose(place, &cause),
        }
        None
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
        self.node.shared.directory.shun(self.links[place].worker.peer, STUCK);
        self.lose(place, cause);
    }

    fn lose(&mut self, place: usize, cause: &str) {
        let address = &self.links[place].worker.address;
        self.loss
            .get_or_insert(Error::unavailable(format!("the worker at {address} is lost: {cause}")));
    }
}

impl Stage for Chain {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let [weight_bytes, awake_bytes, missing_bytes, host_bytes, parked_bytes, uncopied_bytes] =
            [0; 6];
        Footprint {
            weight_sets: [None; 2],
            weight_bytes,
            cache_bytes: self.needs.cache_bytes(self.blocks),
            further_bytes: None,
            awake_bytes,
            missing_bytes,
            host_bytes,
            parked_bytes,
            uncopied_bytes,
            kv_type: Element::F16,
            activation_type: Element::F32,
        }
    }

    /// Of its chain, or else of the one that it would take now.
    fn distant_room(&self) -> usize {
        let answers = |link: &Link| link.worker.alive.has_changed().is_ok();
        if !self.links.is_empty() && self.links.iter().all(answers) {
            return self.room;
        }
        let route = self.wanted.route(&self.node.shared.directory);
        route.map_or(usize::MAX, |route| self.sized_for(&route).1)
    }

    fn has_better_place(&self) -> bool {
        let directory = &self.node.shared.directory;
        let Ok(route) = self.wanted.route(directory) else { return false };
        let is_linked = |known: &Known| self.links.iter().any(|own| own.worker.peer == known.peer);
        let total = |sum: Duration, known: Known| sum.saturating_add(known.token_time());
        let now = directory.workers().into_iter().filter(is_linked).fold(Duration::ZERO, total);
        let has_room = self.sized_for(&route).1 >= self.room;
        let best = route.into_iter().map(|(known, _)| known).fold(Duration::ZERO, total);
        has_room && now.saturating_sub(best) > LEAST_SAVING.max(now / 3)
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        self.resize_cache(blocks, &[])
    }

    /// Sleep keeps the sessions, and so their caches.
    fn wake(&mut self, _: bool) -> Result<()> {
        let (began, mut has_warned) = (Instant::now(), false);
        while self.links.is_empty() {
            match self.connect() {
                Err(error) if began.elapsed() >= PATIENCE => {
                    return Err(Error::unavailable(format!(
                        "there has been no chain of workers for {PATIENCE:?}: {error}"
                    )));
                }
                Err(error) if !has_warned && began.elapsed() >= PATIENCE / 10 => {
                    tracing::warn!("waiting for a chain of workers: {error}");
                    has_warned = true;
                }
                Err(_) => sleep(Duration::from_millis(50)),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn give_up(&mut self) {
        self.links.clear();
        self.flights.clear();
        self.blocks = Counts::NONE;
    }

    fn sleep(&mut self) -> Result<()> {
        Ok(())
    }

    /// A loss is left for `wait` to report.
    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let is_granted = if self.links.is_empty() || self.loss.is_some() {
            true
        } else if !self.blocks.within(blocks) {
            self.reserve(blocks, moves)
        } else {
            // Asking waits for the steps in flight, so it asks for more, and rarely.
            let more = blocks
                .combine(self.needs.evenly(LEAST_GROWTH), |own, least| own + least.max(own / 2));
            let ample = (0..self.needs.layouts.len()).map(|group| match self.reserved[group] {
                held if blocks[group] <= held => held,
                _ => more[group],
            });
            let ample = Counts::from_iter(ample);
            blocks.within(self.reserved)
                || self.reserve(ample, &[])
                || self.reserve(blocks.max(self.reserved), &[])
        };
        if !is_granted {
            return Err(Error::out_of_memory("a worker has no more room for its cache"));
        }
        self.blocks = blocks;
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.flights.push_back(Flight { step: step.clone(), place: 0, outcomes: None });
        if self.loss.is_none() {
            self.pass_on(self.flights.len() - 1, None);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        loop {
            if let Some(flight) = self.flights.pop_front_if(|oldest| oldest.outcomes.is_some()) {
                return Ok(flight.outcomes.unwrap_or_default());
            }
            match &self.loss {
                Some(loss) => return Err(loss.clone()),
                _ if self.flights.is_empty() => return Err(Error::invalid("no step is in flight")),
                _ => _ = self.receive(),
            }
        }
    }
}
