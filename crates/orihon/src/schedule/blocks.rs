//! Who holds which cache block, and which prefixes the blocks remember.
//!
//! Only the first `capacity` blocks of a group have memory. The cache asks for more as it fills,
//! and shrinks by moving the blocks at its end into the gaps.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::time::Duration;

use super::prefix::PrefixHash;
use crate::ops::Move;

/// The blocks of all cache groups.
pub struct Cache {
    pools: Vec<Pool>,
    pub block_tokens: usize,
    capacity: usize,
    most: usize,
    /// Blocks that are released get this as the time of their last use.
    pub now: Duration,
    /// Whether the last search for room was promised memory.
    pub expects_more: bool,
}

/// A request for more blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Want {
    /// The capacity that is wanted.
    pub blocks: usize,
    /// The last use of the prefix that goes if it is refused. Without one, a job has to wait.
    pub instead_of: Option<Duration>,
}

/// The answer to a [`Want`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// The new capacity.
    Blocks(usize),
    /// Not yet, but nothing need be preempted.
    Soon,
    Refused,
}

pub type Grow<'a> = &'a mut dyn FnMut(Want) -> Grant;

/// In blocks, of the group that has the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// By running sequences.
    pub held: usize,
    /// Those, and the cached ones that nobody holds.
    pub filled: usize,
    pub capacity: usize,
    pub most: usize,
    /// The last use of the cached block that would go first.
    pub oldest_prefix: Option<Duration>,
}

/// One sequence's blocks. The default holds none.
#[derive(Default)]
pub struct Lease {
    /// One for each group, all of one length.
    tables: Vec<Vec<u32>>,
    /// How many leading blocks the prefix cache has been told of.
    published: usize,
}

impl Lease {
    pub fn tables(&self, blocks: usize) -> Vec<Vec<u32>> {
        self.tables.iter().map(|table| table[..blocks].to_vec()).collect()
    }

    /// `moves` are in the order of their groups, and then of where they come from.
    pub fn follow(&mut self, moves: &[Move]) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            for block in table {
                if let Ok(at) = moves.binary_search_by_key(&(group, *block), |m| (m.group, m.from))
                {
                    *block = moves[at].to;
                }
            }
        }
    }
}

impl Cache {
    /// It has no capacity yet.
    pub fn new(groups: usize, most: usize, block_tokens: usize) -> Self {
        let pools = (0..groups).map(|_| Pool::default()).collect();
        Self { pools, block_tokens, capacity: 0, most, now: Duration::ZERO, expects_more: false }
    }

    pub fn usage(&self) -> Usage {
        let most_of = |count: fn(&Pool) -> usize| self.pools.iter().map(count).max().unwrap_or(0);
        let oldest = self.pools.iter().filter_map(|pool| Some(pool.idle.first_key_value()?.0.0));
        let (held, filled) = (most_of(Pool::held), most_of(Pool::filled));
        Usage {
            held,
            filled,
            capacity: self.capacity,
            most: self.most,
            oldest_prefix: oldest.min(),
        }
    }

    pub fn grow(&mut self, capacity: usize) {
        self.capacity = capacity.clamp(self.capacity, self.most);
    }

    /// Empties the oldest cached blocks until no more than `filled` hold anything, if it can.
    pub fn forget_down_to(&mut self, filled: usize) {
        for pool in &mut self.pools {
            while pool.filled() > filled && pool.forget_oldest() {}
        }
    }

    /// No more than `capacity` blocks are filled. Leases have to follow the moves.
    pub fn shrink(&mut self, capacity: usize) -> Vec<Move> {
        self.capacity = self.capacity.min(capacity);
        let mut moves = Vec::new();
        for (group, pool) in self.pools.iter_mut().enumerate() {
            pool.shrink(capacity, |from, to| moves.push(Move { group, from, to }));
        }
        moves
    }

    /// Sees to it that `fresh` blocks can be taken beside `hits`: by growing if it may, or else in
    /// the place of cached ones.
    fn find_room(&mut self, fresh: usize, hits: &[PrefixHash], grow: Grow) -> bool {
        let Usage { filled, oldest_prefix, .. } = self.usage();
        let kept = self.pools.iter().map(|pool| pool.held() + pool.idle_among(hits));
        let (least, best) = (kept.max().unwrap_or(0) + fresh, (filled + fresh).min(self.most));
        let wants =
            [(best, oldest_prefix), (least, None)].into_iter().skip(usize::from(best <= least));
        self.expects_more = false;
        for (blocks, instead_of) in wants {
            if (self.capacity + 1..=self.most).contains(&blocks) {
                match grow(Want { blocks, instead_of }) {
                    Grant::Blocks(capacity) => self.grow(capacity),
                    grant => self.expects_more = grant == Grant::Soon,
                }
            }
        }
        least <= self.capacity
    }

    /// Takes blocks for `tokens` positions, or nothing. They start with the longest run of
    /// `prefixes` that every group has; the count of those positions is returned too.
    pub fn lease(
        &mut self,
        prefixes: &[PrefixHash],
        tokens: usize,
        grow: Grow,
    ) -> Option<(Lease, usize)> {
        let everywhere = |hash: &&_| self.pools.iter().all(|pool| pool.cached.contains_key(*hash));
        let hits = &prefixes[..prefixes.iter().take_while(everywhere).count()];
        let fresh = tokens.div_ceil(self.block_tokens) - hits.len();
        if !self.find_room(fresh, hits, grow) {
            return None;
        }
        let tables = self.pools.iter_mut().map(|pool| {
            let mut table: Vec<u32> = hits.iter().map(|hash| pool.share(hash)).collect();
            table.extend((0..fresh).map(|_| pool.take(self.capacity)));
            table
        });
        let lease = Lease { tables: tables.collect(), published: hits.len() };
        Some((lease, hits.len() * self.block_tokens))
    }

    /// Makes `lease` cover `tokens` positions in every group, or leaves it as it is.
    pub fn extend(&mut self, lease: &mut Lease, tokens: usize, grow: Grow) -> bool {
        let held = lease.tables.first().map_or(0, Vec::len);
        let fresh = tokens.div_ceil(self.block_tokens).saturating_sub(held);
        let fits = fresh == 0 || self.find_room(fresh, &[], grow);
        if fits {
            for (pool, table) in self.pools.iter_mut().zip(&mut lease.tables) {
                table.extend((0..fresh).map(|_| pool.take(self.capacity)));
            }
        }
        fits
    }

    /// Lengthens `lease` towards `tokens` positions, but asks for no memory. It takes a cached
    /// block only if the cache can never grow. Returns the positions that it covers.
    pub fn stretch(&mut self, lease: &mut Lease, tokens: usize) -> usize {
        if self.usage().filled < self.capacity || self.capacity == self.most {
            self.extend(lease, tokens, &mut |_| Grant::Refused);
        }
        lease.tables[0].len() * self.block_tokens
    }

    /// Offers the leading blocks of `lease` to other sequences, as holding `prefixes`.
    pub fn publish(&mut self, lease: &mut Lease, prefixes: &[PrefixHash]) {
        for (pool, table) in self.pools.iter_mut().zip(&lease.tables) {
            for (&block, &hash) in table.iter().zip(prefixes).skip(lease.published) {
                pool.publish(block, hash);
            }
        }
        lease.published = lease.published.max(prefixes.len());
    }

    pub fn release(&mut self, lease: Lease) {
        for (pool, table) in self.pools.iter_mut().zip(lease.tables) {
            // From the end, so that a prefix is evicted only after what follows it.
            table.into_iter().rev().for_each(|block| pool.release(block, self.now));
        }
    }
}

/// The blocks of one group.
#[derive(Default)]
struct Pool {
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
    fn filled(&self) -> usize {
        self.blocks.len() - self.empty.len()
    }

    fn held(&self) -> usize {
        self.filled() - self.idle.len()
    }

    fn idle_among(&self, hits: &[PrefixHash]) -> usize {
        hits.iter().filter(|hash| self.blocks[self.cached[*hash] as usize].holders == 0).count()
    }

    fn take(&mut self, capacity: usize) -> u32 {
        if self.filled() == capacity {
            assert!(self.forget_oldest(), "the caller found room");
        }
        let number = self.empty.pop().map_or(self.blocks.len() as u32, |Reverse(number)| number);
        self.blocks.resize_with(self.blocks.len().max(number as usize + 1), Block::default);
        self.blocks[number as usize].holders = 1;
        number
    }

    fn forget_oldest(&mut self) -> bool {
        let Some((_, number)) = self.idle.pop_first() else { return false };
        let hash = self.blocks[number as usize].prefix.take().expect("an idle block is cached");
        self.cached.remove(&hash);
        self.empty.push(Reverse(number));
        true
    }

    fn shrink(&mut self, capacity: usize, mut moved: impl FnMut(u32, u32)) {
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

    fn share(&mut self, hash: &PrefixHash) -> u32 {
        let number = self.cached[hash];
        let block = &mut self.blocks[number as usize];
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
        }
        block.holders += 1;
        number
    }

    /// A second block with the same prefix stays private, and is emptied on release.
    fn publish(&mut self, number: u32, hash: PrefixHash) {
        self.cached.entry(hash).or_insert_with(|| {
            self.blocks[number as usize].prefix = Some(hash);
            number
        });
    }

    fn release(&mut self, number: u32, now: Duration) {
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
