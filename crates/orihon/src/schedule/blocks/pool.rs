//! The blocks of one cache group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::time::Duration;

use crate::schedule::prefix::PrefixHash;

#[derive(Default)]
pub struct Pool {
    /// Up to the highest that is or was in use.
    blocks: Vec<Block>,
    /// Blocks that hold nothing. The lowest goes first, which leaves little to move.
    empty: BinaryHeap<Reverse<u32>>,
    cached: HashMap<PrefixHash, u32>,
    /// Cached blocks that no sequence holds, by the time and order of their release.
    idle: BTreeMap<(Duration, u64), u32>,
    releases: u64,
}

#[derive(Default)]
struct Block {
    holders: u32,
    prefix: Option<PrefixHash>,
    released_at: (Duration, u64),
}

impl Pool {
    pub fn filled(&self) -> usize {
        self.blocks.len() - self.empty.len()
    }

    pub fn held(&self) -> usize {
        self.filled() - self.idle.len()
    }

    pub fn idle_among(&self, hits: &[PrefixHash]) -> usize {
        hits.iter().filter(|hash| self.blocks[self.cached[*hash] as usize].holders == 0).count()
    }

    pub fn find(&self, hash: &PrefixHash) -> Option<u32> {
        self.cached.get(hash).copied()
    }

    /// The last use of the cached block that would go first.
    pub fn oldest_prefix(&self) -> Option<Duration> {
        Some(self.idle.first_key_value()?.0.0)
    }

    pub fn is_published(&self, number: u32) -> bool {
        self.blocks[number as usize].prefix.is_some()
    }

    pub fn is_shared(&self, number: u32) -> bool {
        self.blocks[number as usize].holders > 1
    }

    pub fn take(&mut self, capacity: usize) -> u32 {
        if self.filled() == capacity {
            assert!(self.forget_oldest(), "the caller found room");
        }
        let number = self.empty.pop().map_or(self.blocks.len() as u32, |Reverse(number)| number);
        self.blocks.resize_with(self.blocks.len().max(number as usize + 1), Block::default);
        self.blocks[number as usize].holders = 1;
        number
    }

    pub fn forget_oldest(&mut self) -> bool {
        let oldest = self.idle.first_key_value().map(|(_, &number)| number);
        oldest.map(|number| self.forget(number)).is_some()
    }

    /// Takes a published block out of the prefix cache.
    pub fn forget(&mut self, number: u32) {
        let block = &mut self.blocks[number as usize];
        self.cached.remove(&block.prefix.take().expect("the block is published"));
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
            self.empty.push(Reverse(number));
        }
    }

    pub fn shrink(&mut self, capacity: usize, mut moved: impl FnMut(u32, u32)) {
        self.empty.retain(|Reverse(number)| (*number as usize) < capacity);
        let beyond = self.blocks.split_off(capacity.min(self.blocks.len()));
        for (from, block) in (capacity as u32..).zip(beyond) {
            if block.holders > 0 || block.prefix.is_some() {
                let Reverse(to) = self.empty.pop().expect("the filled blocks fit");
                self.cached.extend(block.prefix.map(|hash| (hash, to)));
                self.idle.extend((block.holders == 0).then_some((block.released_at, to)));
                self.blocks[to as usize] = block;
                moved(from, to);
            }
        }
    }

    pub fn share(&mut self, hash: &PrefixHash) -> u32 {
        let number = self.cached[hash];
        let block = &mut self.blocks[number as usize];
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
        }
        block.holders += 1;
        number
    }

    /// A second block with the same prefix stays private, and is emptied on release.
    pub fn publish(&mut self, number: u32, hash: PrefixHash) {
        self.cached.entry(hash).or_insert_with(|| {
            self.blocks[number as usize].prefix = Some(hash);
            number
        });
    }

    pub fn release(&mut self, number: u32, now: Duration) {
        let block = &mut self.blocks[number as usize];
        block.holders -= 1;
        if block.holders == 0 && block.prefix.is_some() {
            self.releases += 1;
            block.released_at = (now, self.releases);
            self.idle.insert(block.released_at, number);
        } else if block.holders == 0 {
            self.empty.push(Reverse(number));
        }
    }
}
