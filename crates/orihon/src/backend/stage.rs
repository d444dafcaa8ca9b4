//! What a backend gives the engine.

use super::Needs;
use super::shared::Shared;
use crate::memory::{Client, Pool};
use crate::ops::{Counts, Element, Limits, Move, Outcome, Program, Question, Step};
use crate::{Device, Result};

/// An open device.
pub trait Backend: Send + Sync {
    /// The hardware, for people: "NVIDIA H100 80GB HBM3" or "CPU (AVX2, 2 threads)".
    fn describe(&self) -> String;

    /// Whether a position's results can be the same bits in any batch.
    fn is_invariant(&self) -> bool;

    /// The formats that its cache can have.
    fn cache_types(&self) -> &'static [Element];

    /// Never `Auto`.
    fn device(&self) -> Device;

    /// Whether its memory is the host's.
    fn shares_the_host(&self) -> bool {
        self.device() == Device::Cpu
    }

    /// What the device has left for this process.
    fn free_bytes(&self) -> Result<usize>;

    /// About what recomputing a byte of cache costs, where waking a byte of weights costs one.
    fn prefix_cost(&self) -> f64;

    /// A stage that is asleep, and has only reserved its addresses.
    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>>;
}

#[derive(Clone)]
pub struct StageOptions {
    /// One of [`Backend::cache_types`]. `None` leaves it to the backend.
    pub kv_type: Option<Element>,
    /// The longest sequence wanted. Memory may cut it: see [`Limits::context`].
    pub context: usize,
    /// A position's results have to be the same bits in any batch.
    pub deterministic: bool,
    /// The most for weights, buffers and cache together.
    pub memory_limit: usize,
    pub cache_floor: usize,
    pub cache_cap: usize,
    /// The device's memory, and its smallest page.
    pub client: Client,
    pub page_bytes: usize,
    /// For copies on the host.
    pub host_client: Client,
}

/// A compiled program with its cache. Steps run in the order of their submission.
///
/// It takes steps only while it is awake. All else is called with no step in flight, but for
/// growing the cache.
pub trait Stage: Send {
    fn limits(&self) -> Limits;

    fn needs(&self) -> &Needs;

    fn footprint(&self) -> Footprint;

    /// Whether its cache takes its scales, for good, from the first step.
    fn calibrates(&self) -> bool {
        false
    }

    /// The most cache that other machines have room for.
    fn distant_room(&self) -> usize {
        usize::MAX
    }

    /// Whether it would be much faster on other machines, which giving up and waking would find.
    fn has_better_place(&self) -> bool {
        false
    }

    /// Takes from the pool all that it needs to be awake with a cache of this many blocks, or
    /// nothing. It is quick.
    fn claim(&mut self, blocks: Counts) -> Result<()>;

    /// Fills what it claimed. If `hurried`, some of that may be left to overlap the next step.
    fn wake(&mut self, hurried: bool) -> Result<()>;

    /// Gives back what it claimed, after waking has failed.
    fn give_up(&mut self);

    /// Gives back its weights and buffers. A GPU first copies the cache and the weights to the
    /// host, as far as there is room, and gives back the cache too if it was copied.
    fn sleep(&mut self) -> Result<()>;

    /// Frees a copy on the host, if there is one. A cache that is partly there goes whole.
    fn drop_copy(&mut self, _: Kept) {}

    /// Moves blocks, and then keeps memory behind the first `blocks` of each group and no others.
    /// If there is none for them, nothing changes.
    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()>;

    /// Starts a step. If this fails, the step has not run and is not to be waited for. Its masks
    /// are read in the first call that follows the wait for the step before it.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// The outcomes of the oldest step in flight, one for each entry. After an error of the kind
    /// `Unavailable` its cache and all its steps are gone, and it is to be given up and woken again.
    /// The sizes of its steps may then be others.
    fn wait(&mut self) -> Result<Vec<Outcome>>;

    /// What its draft model, if it has one, expects to come next. It may guess fewer tokens.
    fn guess(&mut self, _: &[Question]) -> Result<Vec<Vec<u32>>> {
        Ok(Vec::new())
    }
}

/// What a stage may keep a copy of on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kept {
    Weights,
    Cache,
}

/// A stage's memory now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    /// Of its weights, and of a draft's: an id that all who share them have, and their size.
    pub weight_sets: [Option<(u64, usize)>; 2],
    /// On the device, whoever holds them.
    pub weight_bytes: usize,
    pub cache_bytes: usize,
    /// Its weights and its cache on the devices after the first, if it is split.
    pub further_bytes: Option<[usize; 2]>,
    /// Its buffers and its share of the weights, which sleep gives back.
    pub awake_bytes: usize,
    /// The buffers and weights that waking takes.
    pub missing_bytes: usize,
    /// All its copies on the host, and of those the cache's.
    pub host_bytes: usize,
    pub parked_bytes: usize,
    /// The host memory that sleep would have to pin.
    pub uncopied_bytes: usize,
    pub kv_type: Element,
    /// The coarsest format in which values pass between ops.
    pub activation_type: Element,
}

impl StageOptions {
    /// For a stage with pools of its own.
    pub fn alone(device: Device, memory_limit: usize) -> Result<Self> {
        Self::within(
            &Pool::for_stages(device, memory_limit)?,
            &Pool::new(Device::Cpu, memory_limit)?,
            memory_limit,
        )
    }

    pub fn within(pool: &Pool, host_pool: &Pool, memory_limit: usize) -> Result<Self> {
        Ok(Self {
            kv_type: None,
            context: usize::MAX,
            deterministic: false,
            memory_limit,
            cache_floor: 0,
            cache_cap: usize::MAX,
            client: pool.client(0, usize::MAX)?,
            page_bytes: pool.smallest_page_bytes(),
            host_client: host_pool.client(0, usize::MAX)?,
        })
    }
}

impl Footprint {
    /// Of a stage that has no cache and no copy yet. `types` are of the cache and the activations.
    pub fn of<T>(
        needs: &Needs,
        weights: &Shared<T>,
        has_claimed: bool,
        types: [Element; 2],
    ) -> Self {
        let holds = weights.holds();
        let weight_bytes = if holds > 0 { needs.weight_bytes } else { 0 };
        let (awake_bytes, missing_bytes) = match has_claimed {
            true => (needs.buffer_bytes + weight_bytes.div_ceil(holds), 0),
            false => (0, needs.buffer_bytes + needs.weight_bytes - weight_bytes),
        };
        let (cache_bytes, host_bytes, parked_bytes, uncopied_bytes) = Default::default();
        Self {
            weight_sets: [Some((weights.start, needs.weight_bytes)), None],
            weight_bytes,
            cache_bytes,
            further_bytes: None,
            awake_bytes,
            missing_bytes,
            host_bytes,
            parked_bytes,
            uncopied_bytes,
            kv_type: types[0],
            activation_type: types[1],
        }
    }
}
