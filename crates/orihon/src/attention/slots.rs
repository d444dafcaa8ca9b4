//! Writing a paged cache, and reading it back.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::operands::expect;
use super::{Context, Tensor, TensorMut, require};
use crate::Result;
use crate::backend::library::{self, Direction, NO_SLOT};
use crate::ops::attention::{Place, View};

const MAX_SLOTS: usize = 1 << 28;

/// A place in a paged cache for each of some tokens. Make it once for a step, and use it for the
/// keys and the values of each layer.
///
/// A slot is a block's number times the block size, plus the place in the block. A negative one
/// marks padding, and its token is skipped. Caches are `[block, slot, head, column]`, and the
/// tokens are `[token, head, column]`. Their types may differ. On CUDA, storing and gathering
/// neither allocate nor wait.
pub struct Slots {
    list: Box<dyn library::Slots>,
    place: Place,
    /// Absent after an update that failed.
    count: Option<usize>,
    highest: Option<u32>,
    /// A slot that two tokens have. That is fine for gathering.
    repeated: Option<u32>,
    /// The slots of the last cache, which a graph may have captured.
    last_capacity: AtomicUsize,
}

impl Slots {
    /// Checks the slots, and copies them to the context's device.
    pub fn new(context: &Context, slots: &[i64]) -> Result<Self> {
        let (place, list) = (context.library().place(), context.library().clone().slots()?);
        let (count, highest, repeated, last_capacity) = Default::default();
        let mut own = Self { list, place, count, highest, repeated, last_capacity };
        own.update(slots).map(|_| own)
    }

    /// Replaces the slots. If it fails, there are none. Returns whether a CUDA graph that captured
    /// their last use can be replayed: there have to be as many, and within that cache.
    pub fn update(&mut self, slots: &[i64]) -> Result<bool> {
        let had_slots = self.count.take().is_some();
        require!(slots.len() <= MAX_SLOTS, "a list has up to {MAX_SLOTS} slots");
        let narrow = |&slot: &i64| {
            require!(slot < NO_SLOT.into(), "slot {slot} is not below the limit of {NO_SLOT}");
            Ok(u32::try_from(slot).unwrap_or(NO_SLOT))
        };
        let mut slots = slots.iter().map(narrow).collect::<Result<Vec<_>>>()?;
        let same_launches = self.list.update(&slots)?;
        self.count = Some(slots.len());
        slots.retain(|slot| *slot != NO_SLOT);
        slots.sort_unstable();
        self.highest = slots.last().copied();
        self.repeated = slots.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
        let fit =
            self.highest.is_none_or(|slot| (slot as usize) < self.last_capacity.load(Relaxed));
        Ok(had_slots && same_launches && fit)
    }

    /// Writes each token to its slot, quantised if the cache is FP8.
    pub fn store(&self, tokens: Tensor, cache: TensorMut) -> Result<()> {
        cache.tensor().has_four_axes("cache")?;
        let repeated = self.repeated.unwrap_or_default();
        require!(self.repeated.is_none(), "two tokens cannot both be stored in slot {repeated}");
        let (tokens, cache) =
            (tokens.rows("tokens", self.place)?, cache.rows("cache", self.place)?);
        self.transfer(&tokens, &cache, Direction::Store)
    }

    /// Reads each token from its slot, dequantised if the cache is FP8.
    pub fn gather(&self, cache: Tensor, tokens: TensorMut) -> Result<()> {
        cache.has_four_axes("cache")?;
        let (tokens, cache) =
            (tokens.rows("tokens", self.place)?, cache.rows("cache", self.place)?);
        self.transfer(&tokens, &cache, Direction::Gather)
    }

    fn transfer(&self, tokens: &View, cache: &View, direction: Direction) -> Result<()> {
        require!(self.count.is_some(), "there are no slots, since their last update failed");
        let [blocks, block_size, heads, columns] = cache.shape;
        expect("tokens", tokens, tokens.data_type, [1, self.count.unwrap_or(0), heads, columns])?;
        if let Some(highest) = self.highest {
            require!(
                (highest as usize) < blocks * block_size,
                "cache: slot {highest} is beyond its {blocks} blocks of {block_size}"
            );
        }
        self.last_capacity.store(blocks * block_size, Relaxed);
        if tokens.shape.contains(&0) {
            return Ok(());
        }
        // SAFETY: the shapes and slots were checked, and the tensors borrow the memory.
        unsafe { self.list.transfer(tokens, cache, direction) }
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slots").field("count", &self.count).finish_non_exhaustive()
    }
}
