//! A stage that only takes memory and time, and fails when it is told to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::backend::{Footprint, Kept, Needs, Stage};
use crate::memory::{BlockLayout, BlockStore, Charge, Client, Pool};
use crate::ops::{Counts, Element, Keeping, Limits, Move, Outcome, Picked, Step};
use crate::{Error, Result};

/// One block, and one slab.
pub const UNIT: usize = 64 << 10;
pub const BLOCK_TOKENS: usize = 4;
pub const WEIGHT_UNITS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Claim,
    Wake,
    Grow,
    Submit,
    Wait,
    Sleep,
}

/// Each fails the next call of its kind.
pub type Faults = Arc<Mutex<Vec<(Call, Error)>>>;

pub struct Fake {
    pub needs: Needs,
    client: Client,
    store: BlockStore,
    weights: Option<Charge>,
    awake: bool,
    /// Whether its cache goes to the host when it sleeps, and the bytes that are there.
    pub parks: bool,
    parked_bytes: usize,
    results: VecDeque<Vec<Outcome>>,
    pub step_time: Duration,
    pub faults: Faults,
}

impl Fake {
    const BLOCKS: usize = 1 << 16;

    pub fn new(pool: &Pool) -> Self {
        let (client, layout) =
            (pool.client(0, usize::MAX).unwrap(), BlockLayout::new(UNIT, UNIT, UNIT));
        Self {
            needs: Needs {
                weight_bytes: WEIGHT_UNITS * UNIT,
                buffer_bytes: 0,
                layouts: vec![layout],
                keepings: vec![Keeping::All],
                copies_to_host: false,
            },
            store: BlockStore::new(&client, layout, Self::BLOCKS).unwrap(),
            client,
            weights: None,
            awake: false,
            parks: false,
            parked_bytes: 0,
            results: VecDeque::new(),
            step_time: Duration::ZERO,
            faults: Faults::default(),
        }
    }

    fn fault(&self, call: Call) -> Result<()> {
        let mut faults = self.faults.lock().unwrap();
        faults
            .iter()
            .position(|(kind, _)| *kind == call)
            .map_or(Ok(()), |at| Err(faults.remove(at).1))
    }
}

impl Stage for Fake {
    fn limits(&self) -> Limits {
        let limits = Limits::unbounded(64, 8, BLOCK_TOKENS, BLOCK_TOKENS * Self::BLOCKS);
        Limits { steps_in_flight: 2, blocks: Counts::same(1, Self::BLOCKS), ..limits }
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let weight_bytes = self.weights.as_ref().map_or(0, Charge::bytes);
        Footprint {
            weight_sets: [Some((self.store.region.start(), self.needs.weight_bytes)), None],
            weight_bytes,
            cache_bytes: self.store.committed_bytes(),
            awake_bytes: weight_bytes,
            missing_bytes: self.needs.weight_bytes - weight_bytes,
            further_bytes: None,
            host_bytes: self.parked_bytes,
            parked_bytes: self.parked_bytes,
            uncopied_bytes: 0,
            kv_type: Element::F16,
            activation_type: Element::F16,
        }
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        self.fault(Call::Claim)?;
        let weights = self.client.charge(self.needs.weight_bytes)?;
        self.resize_cache(blocks, &[]).map(|()| self.weights = Some(weights))
    }

    fn wake(&mut self, _: bool) -> Result<()> {
        self.fault(Call::Wake).map(|()| (self.awake, self.parked_bytes) = (true, 0))
    }

    fn give_up(&mut self) {
        (self.weights, self.awake) = (None, false);
        if self.parked_bytes > 0 {
            self.resize_cache(Counts::NONE, &[]).unwrap();
        }
    }

    fn sleep(&mut self) -> Result<()> {
        assert!(self.awake && self.results.is_empty());
        self.parked_bytes = if self.parks { self.store.committed_bytes() } else { 0 };
        self.fault(Call::Sleep).map(|()| self.give_up())
    }

    fn drop_copy(&mut self, kept: Kept) {
        if kept == Kept::Cache {
            self.parked_bytes = 0;
        }
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        assert!(moves.is_empty() || self.parked_bytes == 0, "blocks moved on the host");
        match blocks[0] * UNIT > self.store.committed_bytes() {
            true => self.fault(Call::Grow)?,
            false => assert!(self.results.is_empty(), "memory went while a step was in flight"),
        }
        BlockStore::resize_all([(&mut self.store, blocks[0])].into_iter())
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.fault(Call::Submit)?;
        let mut blocks = step.entries.iter().flat_map(|entry| &entry.blocks[0]);
        assert!(self.awake && blocks.all(|&block| self.store.block(block).is_ok()));
        let picked = Picked { token: 1, logprob: None, top: Vec::new() };
        let picks = step.entries.iter().map(|entry| vec![picked.clone(); entry.picks().len()]);
        self.results.push_back(picks.map(Outcome::Picks).collect());
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        thread::sleep(self.step_time);
        self.fault(Call::Wait).map(|()| self.results.pop_front().unwrap())
    }
}
