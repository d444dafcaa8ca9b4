//! The memory that a stage needs, and the largest cache that it can have.

use super::StageOptions;
use crate::bytes::Bytes;
use crate::memory::BlockLayout;
use crate::ops::{Counts, Keeping, Limits};
use crate::{Error, Result};

/// Blocks are numbered in 32 bits, and the scheduler keeps a record of each one in use.
const MAX_BLOCKS: usize = 1 << 24;
/// A sequence that goes on from a snapshot has that and its own state.
const STATES: usize = 2;

#[derive(Debug, Clone)]
pub struct Needs {
    pub weight_bytes: usize,
    pub buffer_bytes: usize,
    /// One of each for each cache group.
    pub layouts: Vec<BlockLayout>,
    pub keepings: Vec<Keeping>,
    /// Whether going to sleep does, and so takes a while.
    pub copies_to_host: bool,
}

impl Needs {
    pub fn cache_bytes(&self, blocks: Counts) -> usize {
        self.layouts.iter().zip(blocks.iter()).map(|(layout, blocks)| layout.bytes(blocks)).sum()
    }

    /// All the blocks that the slabs of this many hold.
    pub fn rounded(&self, blocks: Counts) -> Counts {
        let groups = self.layouts.iter().zip(blocks.iter());
        groups.map(|(layout, blocks)| blocks.next_multiple_of(layout.slab_blocks)).collect()
    }

    /// This many blocks of positions in each group, and the states of one sequence.
    pub fn evenly(&self, blocks: usize) -> Counts {
        let of_group = |&keeping| if keeping == Keeping::State { STATES } else { blocks };
        self.keepings.iter().map(of_group).collect()
    }

    /// The most for [`evenly`](Self::evenly).
    pub fn blocks_within(&self, bytes: usize) -> usize {
        largest(|blocks| self.cache_bytes(self.evenly(blocks)) <= bytes)
    }

    /// The most that one sequence of this length holds at a time.
    pub fn for_sequence(&self, tokens: usize, limits: Limits) -> Counts {
        let most = |keeping: &Keeping| match keeping {
            Keeping::Window(window) => {
                (window + limits.step_rows).div_ceil(limits.block_tokens) + 1
            }
            _ => usize::MAX,
        };
        let all = self.evenly(tokens.div_ceil(limits.block_tokens));
        all.min(self.keepings.iter().map(most).collect())
    }

    /// The longest sequence whose blocks fit.
    pub fn context_within(&self, bytes: usize, limits: Limits) -> usize {
        let needed = |blocks| self.for_sequence(blocks * limits.block_tokens, limits);
        largest(|blocks| self.cache_bytes(needed(blocks)) <= bytes) * limits.block_tokens
    }

    /// Cuts `limits` down to at most these blocks.
    pub fn within(&self, limits: Limits, most: Counts) -> Limits {
        let fits = |blocks| self.for_sequence(blocks * limits.block_tokens, limits).within(most);
        let context = limits.context.min(largest(fits) * limits.block_tokens);
        Limits { blocks: limits.blocks.min(most), context, ..limits }
    }

    /// Cuts `limits` down to what it could have with the device to itself.
    pub fn fit(&self, limits: Limits, options: &StageOptions) -> Result<Limits> {
        let StageOptions { memory_limit, cache_floor, cache_cap, .. } = *options;
        let fixed = self.weight_bytes + self.buffer_bytes;
        let floor = self.cache_bytes(self.evenly(1)).max(cache_floor);
        let least = fixed.saturating_add(floor);
        if least > memory_limit {
            let (least, limit) = (Bytes(least), Bytes(memory_limit));
            let cause =
                format!("the model needs at least {least} of memory, and the limit is {limit}");
            return Err(Error::out_of_memory(cause));
        }
        if cache_cap < floor {
            let (cap, floor) = (Bytes(cache_cap), Bytes(floor));
            let cause = format!("the cache's cap of {cap} is below its floor of {floor}");
            return Err(Error::invalid(cause));
        }
        let cache_bytes = cache_cap.min(memory_limit - fixed);
        let alone = |layout: &BlockLayout| largest(|blocks| layout.bytes(blocks) <= cache_bytes);
        let context = limits.context.min(self.context_within(cache_bytes, limits));
        Ok(Limits {
            blocks: self.layouts.iter().map(alone).collect(),
            cache_bytes,
            context,
            ..limits
        })
    }
}

/// Found bit by bit, since slabs make the cost a staircase.
fn largest(fits: impl Fn(usize) -> bool) -> usize {
    let steps = (0..MAX_BLOCKS.ilog2()).rev().map(|bit| 1 << bit);
    steps.fold(0, |blocks, step| if fits(blocks + step) { blocks + step } else { blocks })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In blocks, where the first group has `keeping` and the second keeps all.
    fn context(
        keeping: Keeping,
        [memory_limit, cache_floor, cache_cap]: [usize; 3],
    ) -> Result<usize> {
        let layouts = [1 << 20, 1 << 19].map(|bytes| BlockLayout::new(bytes, 4096, 2 << 20)).into();
        let (weight_bytes, buffer_bytes, keepings) =
            (9 << 20, 1 << 20, vec![keeping, Keeping::All]);
        let needs = Needs { weight_bytes, buffer_bytes, layouts, keepings, copies_to_host: false };
        let alone = StageOptions::alone(crate::Device::Cpu, memory_limit).unwrap();
        let limits = Limits::unbounded(32, 1, 16, usize::MAX);
        Ok(needs.fit(limits, &StageOptions { cache_floor, cache_cap, ..alone })?.context / 16)
    }

    #[test]
    fn the_cache_may_have_what_the_limit_and_its_cap_leave() {
        assert_eq!(context(Keeping::All, [22 << 20, 0, usize::MAX]), Ok(8));
        assert_eq!(context(Keeping::All, [1546 << 20, 0, usize::MAX]), Ok(1024));
        assert_eq!(context(Keeping::All, [1546 << 20, 0, 13 << 20]), Ok(8));
    }

    #[test]
    fn windows_and_states_leave_the_rest_to_a_longer_context() {
        assert_eq!(context(Keeping::Window(48), [1546 << 20, 0, usize::MAX]), Ok(3060));
        assert_eq!(context(Keeping::State, [1546 << 20, 0, usize::MAX]), Ok(3068));
    }

    #[test]
    fn what_cannot_fit_is_told_both_sizes() {
        let refusals = [
            ([11 << 20, 0, usize::MAX], "at least 14.0 MiB of memory, and the limit is 11.0 MiB"),
            ([20 << 20, 11 << 20, usize::MAX], "at least 21.0 MiB"),
            ([20 << 20, 0, 3 << 20], "cap of 3.0 MiB is below its floor of 4.0 MiB"),
        ];
        for (sizes, cause) in refusals {
            let error = context(Keeping::All, sizes).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
