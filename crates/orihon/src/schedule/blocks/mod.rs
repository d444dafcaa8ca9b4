//! Who holds which cache block, and which prefixes the blocks remember.
//!
//! Only the first `capacity` blocks of a group have memory. The cache asks for more as it fills,
//! and shrinks by moving the blocks at its end into the gaps.

mod lease;
mod pool;

use std::time::Duration;

pub use lease::Lease;
use pool::Pool;

use super::prefix::PrefixHash;
use crate::ops::{Counts, Keeping, Limits, Move};

/// The blocks of all cache groups.
pub struct Cache {
    groups: Vec<(Keeping, Pool)>,
    pub block_tokens: usize,
    pub step_rows: usize,
    capacity: Counts,
    most: Counts,
    /// The prefixes whose recurrent states the step being made will write.
    unwritten: Vec<PrefixHash>,
    /// Whether it has been refused memory since it last grew.
    is_full: bool,
    /// Blocks that are released get this as the time of their last use.
    pub now: Duration,
    /// Whether the last search for room was promised memory.
    pub expects_more: bool,
}

/// A request for more blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Want {
    /// What each group has to have. It may have more already.
    pub blocks: Counts,
    /// The last use of the prefix that goes if it is refused. Without one, a job has to wait.
    pub instead_of: Option<Duration>,
}

/// The answer to a [`Want`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// The new capacity.
    Blocks(Counts),
    /// Not yet, but nothing need be preempted.
    Soon,
    Refused,
}

/// Answers a want, given the capacity so far.
pub type Grow<'a> = &'a mut dyn FnMut(Want, Counts) -> Grant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// By running sequences.
    pub held: Counts,
    /// Those, and the cached ones that nobody holds.
    pub filled: Counts,
    pub capacity: Counts,
    pub most: Counts,
    /// The last use of the cached block that would go first.
    pub oldest_prefix: Option<Duration>,
}

impl Cache {
    /// It has no capacity yet.
    pub fn new(groups: &[Keeping], limits: Limits) -> Self {
        Self {
            groups: groups.iter().map(|&keeping| (keeping, Pool::default())).collect(),
            block_tokens: limits.block_tokens,
            step_rows: limits.step_rows,
            capacity: Counts::NONE,
            most: limits.blocks,
            unwritten: Vec::new(),
            is_full: false,
            now: Duration::ZERO,
            expects_more: false,
        }
    }

    pub fn has(&self, keeping: Keeping) -> bool {
        self.groups.iter().any(|group| group.0 == keeping)
    }

    fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.groups.iter().map(|(_, pool)| pool)
    }

    pub fn usage(&self) -> Usage {
        Usage {
            held: self.pools().map(Pool::held).collect(),
            filled: self.pools().map(Pool::filled).collect(),
            capacity: self.capacity,
            most: self.most,
            oldest_prefix: self.pools().filter_map(Pool::oldest_prefix).min(),
        }
    }

    pub fn begin_step(&mut self) {
        self.unwritten.clear();
    }

    pub fn grow(&mut self, capacity: Counts) {
        (self.capacity, self.is_full) = (capacity.min(self.most).max(self.capacity), false);
    }

    /// Empties the oldest cached blocks until no more than `filled` hold anything, if it can.
    pub fn forget_down_to(&mut self, filled: Counts) {
        for ((_, pool), filled) in self.groups.iter_mut().zip(filled.iter()) {
            while pool.filled() > filled && pool.forget_oldest() {}
        }
    }

    /// Empties up to this many cached blocks, in the group that has the oldest.
    pub fn forget_oldest(&mut self, counts: Counts) {
        let pools = self.groups.iter_mut().map(|(_, pool)| pool).zip(counts.iter());
        let cached = pools.filter(|(pool, _)| pool.oldest_prefix().is_some());
        if let Some((pool, count)) = cached.min_by_key(|(pool, _)| pool.oldest_prefix()) {
            (0..count).for_each(|_| _ = pool.forget_oldest());
        }
    }

    /// No more than `capacity` blocks are filled. Leases have to follow the moves.
    pub fn shrink(&mut self, capacity: Counts) -> Vec<Move> {
        self.capacity = self.capacity.min(capacity);
        let mut moves = Vec::new();
        for (group, (_, pool)) in self.groups.iter_mut().enumerate() {
            pool.shrink(capacity[group], |from, to| moves.push(Move { group, from, to }));
        }
        moves
    }

    /// Sees to it that `fresh` blocks can be taken while `revived` idle ones are kept: by growing
    /// if it may, or else in the place of cached ones.
    fn find_room(&mut self, fresh: Counts, revived: Counts, grow: Grow) -> bool {
        let Usage { held, filled, capacity, .. } = self.usage();
        let least = held.plus(revived).plus(fresh);
        let best = filled.plus(fresh).min(self.most).max(least);
        let evicting = self
            .pools()
            .enumerate()
            .filter(|&(group, _)| best[group] > least[group].max(capacity[group]));
        let oldest = evicting.filter_map(|(_, pool)| pool.oldest_prefix()).min();
        let rather = oldest.map(|_| Want { blocks: best, instead_of: oldest });
        self.expects_more = false;
        for want in rather.into_iter().chain([Want { blocks: least, instead_of: None }]) {
            if !want.blocks.within(self.capacity) && want.blocks.within(self.most) {
                match grow(want, self.capacity) {
                    Grant::Blocks(capacity) => self.grow(capacity),
                    Grant::Soon => self.expects_more = true,
                    Grant::Refused => (self.expects_more, self.is_full) = (false, true),
                }
            }
        }
        least.within(self.capacity)
    }
}
