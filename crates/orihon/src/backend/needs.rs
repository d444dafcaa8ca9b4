//! The memory that a stage needs, and the largest cache that it can have.

use super::StageOptions;
use crate::memory::{BlockLayout, Bytes};
use crate::{Error, Result};

/// Blocks are numbered in 32 bits, and the scheduler keeps a record of each one in use.
const MAX_BLOCKS: usize = 1 << 24;

#[derive(Debug, Clone)]
pub struct Needs {
    pub weight_bytes: usize,
    pub buffer_bytes: usize,
    /// One for each cache group.
    pub layouts: Vec<BlockLayout>,
    /// Whether going to sleep does, and so takes a while.
    pub copies_to_host: bool,
}

impl Needs {
    /// For this many blocks in each group.
    pub fn cache_bytes(&self, blocks: usize) -> usize {
        self.layouts.iter().map(|layout| layout.bytes(blocks)).sum()
    }

    /// All the blocks that the slabs of this many hold.
    pub fn rounded(&self, blocks: usize) -> usize {
        let of_group = |layout: &BlockLayout| blocks.next_multiple_of(layout.slab_blocks);
        self.layouts.iter().map(of_group).min().unwrap_or(blocks)
    }

    /// Found bit by bit, since slabs make the cost a staircase.
    pub fn blocks_within(&self, bytes: usize) -> usize {
        let steps = (0..MAX_BLOCKS.ilog2()).rev().map(|bit| 1 << bit);
        steps.fold(0, |n, step| if self.cache_bytes(n + step) <= bytes { n + step } else { n })
    }

    /// The most blocks, if it had the device to itself.
    pub fn most_blocks(&self, options: &StageOptions) -> Result<usize> {
        let StageOptions { memory_limit, cache_floor, cache_cap, .. } = *options;
        let (fixed, slab) = (self.weight_bytes + self.buffer_bytes, self.cache_bytes(1));
        let least = fixed.saturating_add(slab.max(cache_floor));
        if least > memory_limit {
            let (least, limit) = (Bytes(least), Bytes(memory_limit));
            let cause =
                format!("the model needs at least {least} of memory, and the limit is {limit}");
            return Err(Error::out_of_memory(cause));
        }
        let floor = slab.max(cache_floor);
        if cache_cap < floor {
            let (cap, floor) = (Bytes(cache_cap), Bytes(floor));
            let cause = format!("the cache's cap of {cap} is below its floor of {floor}");
            return Err(Error::invalid(cause));
        }
        Ok(self.blocks_within(cache_cap.min(memory_limit - fixed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn most(memory_limit: usize, cache_floor: usize, cache_cap: usize) -> Result<usize> {
        let layouts = [1 << 20, 1 << 19].map(|bytes| BlockLayout::new(bytes, 4096, 2 << 20)).into();
        let needs =
            Needs { weight_bytes: 9 << 20, buffer_bytes: 1 << 20, layouts, copies_to_host: false };
        let alone = StageOptions::alone(crate::Device::Cpu, memory_limit).unwrap();
        needs.most_blocks(&StageOptions { cache_floor, cache_cap, ..alone })
    }

    #[test]
    fn the_cache_may_have_what_the_limit_and_its_cap_leave() {
        assert_eq!(most(22 << 20, 0, usize::MAX), Ok(8));
        assert_eq!(most(1546 << 20, 0, usize::MAX), Ok(1024));
        assert_eq!(most(1546 << 20, 0, 13 << 20), Ok(8));
    }

    #[test]
    fn what_cannot_fit_is_told_both_sizes() {
        let refusals = [
            (
                most(11 << 20, 0, usize::MAX),
                "at least 14.0 MiB of memory, and the limit is 11.0 MiB",
            ),
            (most(20 << 20, 11 << 20, usize::MAX), "at least 21.0 MiB"),
            (most(20 << 20, 0, 3 << 20), "cap of 3.0 MiB is below its floor of 4.0 MiB"),
        ];
        for (outcome, cause) in refusals {
            assert!(outcome.clone().unwrap_err().to_string().contains(cause), "{outcome:?}");
        }
    }
}
