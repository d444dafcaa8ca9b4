//! A range of equal blocks, committed slab by slab.

use std::ops::Range;

use super::{Client, Region};
use crate::{Error, Result};

/// Where blocks lie: block `n` starts at `n * stride`, and a slab is whole pages of whole blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockLayout {
    /// A multiple of 256 bytes, and at most a sixteenth more than a block needs beyond that.
    pub stride: usize,
    pub slab_blocks: usize,
}

impl BlockLayout {
    /// `page_bytes` is a power of two. A slab has at least `slab_bytes`.
    pub fn new(block_bytes: usize, page_bytes: usize, slab_bytes: usize) -> Self {
        // A stride with many factors of two reaches a page boundary after few blocks.
        let unit = (1 << (block_bytes / 16).max(256).ilog2()).min(page_bytes);
        let stride = block_bytes.next_multiple_of(unit);
        let fewest = (page_bytes >> stride.trailing_zeros()).max(1);
        Self { stride, slab_blocks: slab_bytes.div_ceil(stride).next_multiple_of(fewest) }
    }

    fn slab_bytes(&self) -> usize {
        self.stride * self.slab_blocks
    }

    /// The size of the slabs that hold the first `blocks` blocks.
    pub fn bytes(&self, blocks: usize) -> usize {
        blocks.div_ceil(self.slab_blocks) * self.slab_bytes()
    }
}

/// The memory of one cache group. A slab is one page of its region.
pub struct BlockStore {
    pub region: Region,
    layout: BlockLayout,
    /// All blocks before this one are committed.
    leading: usize,
}

impl BlockStore {
    /// Reserves addresses for `blocks` blocks, and commits none.
    pub fn new(client: &Client, layout: BlockLayout, blocks: usize) -> Result<Self> {
        Ok(Self {
            region: client.reserve(layout.bytes(blocks), layout.slab_bytes())?,
            layout,
            leading: 0,
        })
    }

    pub fn stride(&self) -> usize {
        self.layout.stride
    }

    /// The bytes of a block, if it is committed.
    pub fn block(&self, block: u32) -> Result<Range<usize>> {
        let bytes = block as usize * self.stride()..(block as usize + 1) * self.stride();
        let absent = || Error::invalid(format!("block {block} has no memory"));
        Some(bytes).filter(|_| (block as usize) < self.leading).ok_or_else(absent)
    }

    /// Puts memory behind each of `blocks` that has none yet.
    pub fn commit(&mut self, blocks: &[u32]) -> Result<()> {
        let (slab_blocks, slab_bytes) = (self.layout.slab_blocks, self.layout.slab_bytes());
        let beyond = blocks.iter().map(|&block| block as usize).filter(|&b| b >= self.leading);
        let mut starts = beyond.map(|block| block / slab_blocks * slab_bytes);
        starts.try_for_each(|start| self.region.commit(start..start + slab_bytes))
    }

    /// Keeps memory behind so many leading blocks of each store and no others, or changes none.
    pub fn resize_all<'a>(stores: impl Iterator<Item = (&'a mut Self, usize)>) -> Result<()> {
        let mut stores =
            Vec::from_iter(stores.map(|(store, blocks)| (store.leading, blocks, store)));
        let outcome = stores.iter_mut().try_for_each(|(_, blocks, store)| store.resize(*blocks));
        if outcome.is_err() {
            stores.iter_mut().try_for_each(|(before, _, store)| store.resize(*before))?;
        }
        outcome
    }

    fn resize(&mut self, blocks: usize) -> Result<()> {
        let end = self.layout.bytes(blocks);
        self.region.commit(0..end)?;
        self.leading = end / self.stride();
        self.region.release(end..self.region.bytes())
    }

    pub fn committed_bytes(&self) -> usize {
        self.region.committed_bytes()
    }

    /// The address and size of each run of committed slabs.
    pub fn committed(&self) -> impl Iterator<Item = (u64, usize)> {
        self.region.committed().map(|(run, _)| (self.region.start() + run.start as u64, run.len()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Device;
    use crate::memory::Pool;

    #[test]
    fn stores_are_resized_together_or_not_at_all() {
        let client = Pool::new(Device::Cpu, 10 << 20).unwrap().client(0, usize::MAX).unwrap();
        let layout = BlockLayout::new(1 << 20, 4096, 2 << 20);
        let mut stores = [(); 2].map(|()| BlockStore::new(&client, layout, 100).unwrap());
        let sizes = [3, 5, 1].map(|blocks| {
            let fits = BlockStore::resize_all(stores.iter_mut().zip([blocks; 2])).is_ok();
            (fits, stores.each_ref().map(|store| store.committed_bytes() >> 20))
        });
        assert_eq!(sizes, [(true, [4, 4]), (false, [4, 4]), (true, [2, 2])]);
        stores[0].commit(&[7, 0, 6]).unwrap();
        assert_eq!(stores[0].committed_bytes(), 4 << 20);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn slabs_are_whole_pages_with_little_waste(block in 1usize..1 << 24, page in 12u32..=21) {
            let layout = BlockLayout::new(block, 1usize << page, 2 << 20);
            prop_assert_eq!(layout.slab_bytes() % (1usize << page), 0);
            prop_assert!((block..block + (block / 16).max(256)).contains(&layout.stride));
            prop_assert!(layout.slab_bytes() <= 64 << 20);
        }
    }
}
