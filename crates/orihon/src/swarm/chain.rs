//! Workers that cover a model, as one stage.
//!
//! It chooses its workers when it wakes. If one is lost it gives up all, and the engine wakes it
//! again. Those before the lost one would have to compute everything again in any case. It also
//! gives them up for much faster ones, while it is idle.

use std::hash::{BuildHasher, RandomState};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Swarm;
use super::choice::{Route, Wanted};
use super::node::{Node, SEARCH_PERIOD};
use super::relay::Relay;
use super::wire::{BLOCK_TOKENS, Identity};
use crate::backend::{Footprint, Needs, Stage, StageOptions};
use crate::memory::BlockLayout;
use crate::ops::{CacheGroup, Counts, Element, Form, Limits, Move, Outcome, Program, Step};
use crate::{Error, Result};

/// How long waking waits for workers.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 30 });
const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// In blocks.
const LEAST_GROWTH: usize = 32;

pub struct Chain {
    /// Dropped before the node, to end its sessions.
    relay: Option<Relay>,
    node: Node,
    wanted: Wanted,
    needs: Needs,
    limits: Limits,
    room: usize,
    session: u64,
    epoch: u32,
    /// What the engine has been granted. The workers hold somewhat more.
    blocks: Counts,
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
            relay: None,
            node: Node::front(swarm, identity.clone())?,
            wanted: Wanted {
                identity,
                layers: program.layers.len(),
                groups: program.groups.len(),
                hidden_size: program.hidden_size,
                least_rows,
            },
            limits: needs.fit(limits, options)?,
            needs,
            room: usize::MAX,
            session: RandomState::new().hash_one(()),
            epoch: 0,
            blocks: Counts::NONE,
        })
    }

    /// Until the first searches are over, an outage would blame workers that are there.
    pub fn look_for_workers(&self) {
        let began = Instant::now();
        while self.route().is_err() && began.elapsed() < SEARCH_PERIOD * 3 / 2 {
            sleep(RETRY_PERIOD);
        }
    }

    /// Tells from any thread why there is no chain to be had now.
    pub fn outage(&self) -> impl Fn() -> Option<Error> + use<> {
        let (wanted, directory) = (self.wanted.clone(), self.node.shared.directory.clone());
        move || wanted.route(&directory).err()
    }

    fn route(&self) -> Result<Route> {
        self.wanted.route(&self.node.shared.directory)
    }

    fn connect(&mut self) -> Result<()> {
        let route = self.route()?;
        self.epoch += 1;
        let mut relay =
            Relay::open(&self.node, &route, self.wanted.clone(), (self.session, self.epoch));
        let is_granted = relay.reserve(self.blocks, &[]);
        let refusal = (!is_granted).then(|| Error::unavailable("the workers are full"));
        if let Some(error) = relay.loss.take().or(refusal) {
            return Err(error);
        }
        (self.limits, self.room) =
            (route.limits(self.limits), route.room(&self.needs, self.limits));
        self.relay = Some(relay);
        let names = Vec::from_iter(route.workers.iter().map(|(known, _)| &*known.address));
        tracing::info!("the chain is {}", names.join(", "));
        Ok(())
    }

    fn relay(&mut self) -> Result<&mut Relay> {
        self.relay.as_mut().ok_or_else(|| Error::invalid("the chain is not awake"))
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
        if self.relay.as_ref().is_some_and(Relay::is_whole) {
            return self.room;
        }
        self.route().map_or(usize::MAX, |route| route.room(&self.needs, self.limits))
    }

    fn has_better_place(&self) -> bool {
        let Some(relay) = &self.relay else { return false };
        self.route().is_ok_and(|route| {
            route.room(&self.needs, self.limits) >= self.room
                && route.is_better_than(&relay.workers(), &self.needs, self.blocks)
        })
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        self.resize_cache(blocks, &[])
    }

    /// Sleep keeps the sessions, and so their caches.
    fn wake(&mut self, _: bool) -> Result<()> {
        let (began, mut has_warned) = (Instant::now(), false);
        while self.relay.is_none() {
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
                Err(_) => sleep(RETRY_PERIOD),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn give_up(&mut self) {
        (self.relay, self.blocks) = (None, Counts::NONE);
    }

    fn sleep(&mut self) -> Result<()> {
        Ok(())
    }

    /// A loss is left for `wait` to report.
    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let is_granted = match self.relay.as_mut().filter(|relay| relay.loss.is_none()) {
            None => true,
            Some(relay) if !self.blocks.within(blocks) => relay.reserve(blocks, moves),
            Some(relay) => {
                // Asking waits for the steps in flight, so it asks for more, and rarely.
                let (held, least) = (relay.reserved, self.needs.evenly(LEAST_GROWTH));
                let more = blocks.combine(least, |own, least| own + least.max(own / 2));
                let ample =
                    |group| if blocks[group] <= held[group] { held[group] } else { more[group] };
                blocks.within(held)
                    || relay.reserve((0..self.wanted.groups).map(ample).collect(), &[])
                    || relay.reserve(blocks.max(held), &[])
            }
        };
        if !is_granted {
            return Err(Error::out_of_memory("a worker has no more room for its cache"));
        }
        self.blocks = blocks;
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.relay().map(|relay| relay.submit(step))
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        self.relay()?.wait()
    }
}
