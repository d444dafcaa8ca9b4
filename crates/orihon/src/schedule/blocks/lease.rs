//! One sequence's blocks.
//!
//! A window group lets go of the blocks behind its window, and takes no more than a step ahead. A
//! recurrent group has one block that is updated in place. Publishing it makes it a snapshot, and
//! the next step reads that and writes a fresh block, so nothing is ever copied.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Cache, Grow, Pool, Want};
use crate::ops::{Counts, Keeping, Move};
use crate::schedule::prefix::PrefixHash;

/// The default holds none.
#[derive(Default)]
pub struct Lease {
    /// One for each group.
    tables: Vec<Table>,
    /// How many leading blocks the prefix cache has been told of.
    published: usize,
    /// The snapshot that the next passing one replaces.
    passing: Option<PrefixHash>,
}

struct Table {
    keeping: Keeping,
    /// The place of the first block in the sequence, or the position of a recurrent state.
    first: usize,
    blocks: VecDeque<u32>,
}

/// What the prefix cache has of a new sequence, in positions.
#[derive(Debug, Clone, Copy)]
pub struct Hit {
    pub usable: usize,
    /// Where it parts from the cached ones, even if the state there is gone.
    pub common: usize,
}

impl Lease {
    /// For an entry that ends at `end`.
    pub fn tables(&self, end: usize, block_tokens: usize) -> Vec<Vec<u32>> {
        let of_group = |Table { keeping, first, blocks }: &Table| match keeping {
            Keeping::State => vec![blocks[0], blocks[blocks.len() - 1]],
            _ => {
                let behind = std::iter::repeat_n(&blocks[0], *first);
                behind.chain(blocks).take(end.div_ceil(block_tokens)).copied().collect()
            }
        };
        self.tables.iter().map(of_group).collect()
    }

    /// The positions that it has blocks for.
    pub fn reach(&self, block_tokens: usize) -> usize {
        let paged = self.tables.iter().filter(|table| table.keeping != Keeping::State);
        let blocks = paged.map(|table| table.first + table.blocks.len());
        blocks.min().map_or(usize::MAX, |blocks| blocks * block_tokens)
    }

    /// `moves` are in the order of their groups, and then of where they come from.
    pub fn follow(&mut self, moves: &[Move]) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            for block in &mut table.blocks {
                if let Ok(at) = moves.binary_search_by_key(&(group, *block), |m| (m.group, m.from))
                {
                    *block = moves[at].to;
                }
            }
        }
    }
}

impl Cache {
    /// Takes blocks for a sequence of `tokens` positions, or nothing. They start with the longest
    /// run of `prefixes` from which every group can go on.
    pub fn lease(
        &mut self,
        prefixes: &[PrefixHash],
        tokens: usize,
        grow: Grow,
    ) -> Option<(Lease, Hit)> {
        let is_cached = |hash: &&_| {
            let mut whole = self.groups.iter().filter(|(keeping, _)| *keeping == Keeping::All);
            whole.all(|(_, pool)| pool.find(hash).is_some())
        };
        let common = prefixes.iter().take_while(is_cached).count();
        let length = self.longest_usable(&prefixes[..common]);
        if length > 0 && self.unwritten.contains(&prefixes[length - 1]) {
            return None;
        }
        let position = length * self.block_tokens;
        let hits = Vec::from_iter(self.groups.iter().map(|group| self.needed(group.0, length)));
        let fresh = Counts::from_iter(self.groups.iter().map(|(keeping, _)| {
            let end = match keeping {
                Keeping::State => return 1,
                Keeping::Window(_) => tokens.min(position + self.step_rows),
                Keeping::All | Keeping::Nothing => tokens,
            };
            end.div_ceil(self.block_tokens) - length
        }));
        let revived =
            self.pools().zip(&hits).map(|(pool, hits)| pool.idle_among(&prefixes[hits.clone()]));
        if !self.find_room(fresh, revived.collect(), grow) {
            return None;
        }
        let mut lease = Lease { published: length, ..Lease::default() };
        for (group, ((keeping, pool), hits)) in self.groups.iter_mut().zip(hits).enumerate() {
            let first = if *keeping == Keeping::State { position } else { hits.start };
            let mut blocks =
                VecDeque::from_iter(prefixes[hits].iter().map(|hash| pool.share(hash)));
            blocks.extend((0..fresh[group]).map(|_| pool.take(self.capacity[group])));
            lease.tables.push(Table { keeping: *keeping, first, blocks });
        }
        Some((lease, Hit { usable: position, common: common * self.block_tokens }))
    }

    /// The blocks that a group needs in order to go on after `length` of them.
    fn needed(&self, keeping: Keeping, length: usize) -> Range<usize> {
        match keeping {
            Keeping::State => length.saturating_sub(1)..length,
            _ => keeping.first_block(length * self.block_tokens, self.block_tokens)..length,
        }
    }

    fn longest_usable(&self, prefixes: &[PrefixHash]) -> usize {
        let mut length = if self.has(Keeping::Nothing) { 0 } else { prefixes.len() };
        loop {
            let mut partial = self.groups.iter().filter(|(keeping, _)| *keeping != Keeping::All);
            let gap = |(keeping, pool): &(Keeping, Pool)| {
                self.needed(*keeping, length).find(|&block| pool.find(&prefixes[block]).is_none())
            };
            let Some(shorter) = partial.find_map(gap) else { return length };
            length = shorter;
        }
    }

    /// Releases what nothing from `position` on will read. The step being made has no entry of this
    /// sequence yet, and may give the blocks to another.
    pub fn trim(&mut self, lease: &mut Lease, position: usize) {
        for ((keeping, pool), table) in self.groups.iter_mut().zip(&mut lease.tables) {
            let (count, first) = match keeping {
                Keeping::State if position > table.first => (table.blocks.len() - 1, position),
                Keeping::Window(_) => {
                    let first = keeping.first_block(position, self.block_tokens).max(table.first);
                    (first - table.first, first)
                }
                _ => continue,
            };
            table.blocks.drain(..count).for_each(|block| pool.release(block, self.now));
            table.first = first;
        }
    }

    /// Makes a trimmed `lease` cover `tokens` positions in every group, unless there is no room.
    pub fn extend(&mut self, lease: &mut Lease, tokens: usize, grow: Grow) -> bool {
        let mut fresh = self.missing(lease, tokens);
        for (group, table) in lease.tables.iter_mut().enumerate() {
            if table.keeping == Keeping::State {
                fresh[group] = usize::from(!self.make_writable(group, table, grow));
            }
        }
        let fits = fresh == Counts::NONE || self.find_room(fresh, Counts::NONE, grow);
        if fits {
            self.append(lease, fresh);
        }
        fits
    }

    /// The blocks of keys that `lease` lacks for `tokens` positions.
    fn missing(&self, lease: &Lease, tokens: usize) -> Counts {
        let blocks = tokens.div_ceil(self.block_tokens);
        Counts::from_iter(lease.tables.iter().map(|table| match table.keeping {
            Keeping::State => 0,
            _ => blocks.saturating_sub(table.first + table.blocks.len()),
        }))
    }

    fn append(&mut self, lease: &mut Lease, fresh: Counts) {
        for (group, table) in lease.tables.iter_mut().enumerate() {
            let pool = &mut self.groups[group].1;
            table.blocks.extend((0..fresh[group]).map(|_| pool.take(self.capacity[group])));
        }
    }

    /// Sees to it that a state's last block is no snapshot, if that takes nothing that a job needs.
    /// Without room for another block, the snapshot is given up.
    fn make_writable(&mut self, group: usize, table: &mut Table, grow: Grow) -> bool {
        let (last, now) = (table.blocks[table.blocks.len() - 1], self.now);
        if !self.groups[group].1.is_published(last) {
            return true;
        }
        let mut one = Counts::NONE;
        one[group] = 1;
        let mut modestly = |want: Want, capacity| {
            grow(Want { instead_of: want.instead_of.or(Some(now)), ..want }, capacity)
        };
        let (has_room, pool) =
            (self.find_room(one, Counts::NONE, &mut modestly), &mut self.groups[group].1);
        match (has_room, pool.is_shared(last)) {
            (true, _) => table.blocks.push_back(pool.take(self.capacity[group])),
            (false, false) => pool.forget(last),
            (false, true) => return false,
        }
        true
    }

    /// Lengthens `lease` towards `tokens` positions, but asks for no memory. It takes a cached
    /// block only if the cache cannot grow. Returns the positions that it covers.
    pub fn stretch(&mut self, lease: &mut Lease, tokens: usize) -> usize {
        let is_spare = |(group, pool): (usize, &Pool)| {
            pool.filled() < self.capacity[group] || self.capacity[group] == self.most[group]
        };
        let fresh = self.missing(lease, tokens);
        let fits = self.usage().held.plus(fresh).within(self.capacity);
        if fits && (self.is_full || self.pools().enumerate().all(is_spare)) {
            self.append(lease, fresh);
        }
        lease.reach(self.block_tokens)
    }

    /// Offers the leading blocks of `lease` to other sequences, as holding `prefixes`.
    pub fn publish(&mut self, lease: &mut Lease, prefixes: &[PrefixHash]) {
        for ((keeping, pool), table) in self.groups.iter_mut().zip(&lease.tables) {
            if matches!(keeping, Keeping::All | Keeping::Window(_)) {
                let unpublished =
                    prefixes.iter().enumerate().skip(lease.published.max(table.first));
                unpublished
                    .for_each(|(at, &hash)| pool.publish(table.blocks[at - table.first], hash));
            }
        }
        lease.published = lease.published.max(prefixes.len());
    }

    /// Offers the recurrent state after `position` tokens, which `prefix` names. One that is only
    /// `passing` takes the place of the last such one.
    pub fn snapshot(
        &mut self,
        lease: &mut Lease,
        position: usize,
        prefix: PrefixHash,
        passing: bool,
    ) {
        let replaced = lease.passing.filter(|_| passing);
        for ((keeping, pool), table) in self.groups.iter_mut().zip(&lease.tables) {
            if *keeping == Keeping::State && position > table.first && pool.find(&prefix).is_none()
            {
                if let Some(block) = replaced.and_then(|earlier| pool.find(&earlier)) {
                    pool.forget(block);
                }
                pool.publish(table.blocks[table.blocks.len() - 1], prefix);
                self.unwritten.push(prefix);
                lease.passing = passing.then_some(prefix);
            }
        }
    }

    pub fn release(&mut self, lease: Lease) {
        for ((_, pool), table) in self.groups.iter_mut().zip(lease.tables) {
            // From the end, so that a prefix is evicted only after what follows it.
            table.blocks.into_iter().rev().for_each(|block| pool.release(block, self.now));
        }
    }
}
