//! The fronts that share a worker's cache.
//!
//! Each numbers its blocks from zero, and a table leads to the stage's. Those are kept without gaps,
//! so what a session gives up goes back to the system at once.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::wire::{Frame, Request};
use crate::backend::Part;
use crate::ops::{Counts, Move, Step};
use crate::{Error, ErrorKind, Result};

/// After this long without a step, a session's cache goes to whoever needs it.
const IDLE: Duration = Duration::from_secs(10);
/// A session that has been refused for this long, with no step, cannot go on within its share.
const STARVING: Duration = Duration::from_secs(1);
/// It then has the cache for this long, which is less than the others wait for a chain.
const TURN: Duration = Duration::from_secs(25);

/// The number of a stream.
pub type Key = u64;

pub struct Sessions {
    pub part: Part,
    /// The cache groups of the whole model.
    groups: usize,
    all: BTreeMap<Key, Session>,
    /// The session that was last allowed beyond its share, and since when.
    turn: Option<(Key, Instant)>,
}

struct Session {
    /// The session, epoch and position that its next frame has to name.
    next: (u64, u32, u64),
    /// For each group of the whole model. Those that are not here stay empty.
    tables: Vec<Vec<u32>>,
    used_at: Instant,
    /// Of its first refusal since its last step.
    refused_at: Option<Instant>,
}

impl Session {
    fn is_busy(&self) -> bool {
        self.used_at.elapsed() < IDLE
    }

    fn blocks(&self) -> Counts {
        self.tables.iter().map(Vec::len).collect()
    }
}

impl Sessions {
    pub fn new(part: Part, groups: usize) -> Self {
        Self { part, groups, all: BTreeMap::new(), turn: None }
    }

    /// How many more tokens the cache has room for.
    pub fn free_tokens(&self) -> usize {
        let (needs, limits) = (self.part.stage.needs(), self.part.stage.limits());
        let held = needs.cache_bytes(self.part.counts(self.total(None)));
        needs.blocks_within(limits.cache_bytes.saturating_sub(held)) * limits.block_tokens
    }

    /// Whether it has the state that the frame goes on from.
    pub fn admit(&mut self, key: Key, frame: &Frame) -> bool {
        let named = (frame.session, frame.epoch, frame.position);
        if frame.position == 0 {
            let tables = vec![Vec::new(); self.groups];
            let (next, used_at) = (named, Instant::now());
            self.all.entry(key).or_insert(Session { next, tables, used_at, refused_at: None });
        }
        let Some(session) = self.all.get_mut(&key).filter(|session| session.next == named) else {
            return false;
        };
        (session.next.2, session.used_at) = (named.2 + 1, Instant::now());
        session.refused_at.take_if(|_| matches!(frame.request, Request::Step(_)));
        true
    }

    pub fn close(&mut self, key: Key) -> Result<()> {
        let Some(session) = self.all.remove(&key) else { return Ok(()) };
        tracing::debug!("a session has ended, and {} remain", self.all.len());
        self.give_back(session.tables)
    }

    /// False if there is no room, and then the session is as it was.
    pub fn resize(&mut self, key: Key, blocks: &[usize], moves: &[Move]) -> Result<bool> {
        let (before, groups) = (self.all[&key].blocks(), &self.part.groups);
        let is_here = |m: &&Move| groups.contains(&m.group);
        let is_known = |m: &Move| (m.from.max(m.to) as usize) < before[m.group];
        if blocks.len() != self.groups || !moves.iter().filter(is_here).all(is_known) {
            return Err(Error::invalid("the front names blocks that it does not have"));
        }
        let wanted = Counts::from_iter(
            (0..self.groups).map(|group| if groups.contains(&group) { blocks[group] } else { 0 }),
        );
        let moves = Vec::from_iter(moves.iter().filter(is_here));
        if !wanted.within(before) && !self.grow(key, wanted.max(before))? {
            self.admitted(key).refused_at.get_or_insert_with(Instant::now);
            return Ok(false);
        }
        let tables = &mut self.admitted(key).tables;
        moves.iter().for_each(|m| tables[m.group].swap(m.from as usize, m.to as usize));
        let freed = tables
            .iter_mut()
            .zip(wanted.iter())
            .map(|(table, kept)| table.split_off(kept))
            .collect();
        self.give_back(freed).map(|()| true)
    }

    /// In the stage's own terms.
    pub fn translate(&self, key: Key, mut step: Step) -> Result<Step> {
        let (tables, unknown) = (&self.all[&key].tables, || {
            Error::invalid("a step names a block that it does not have")
        });
        for entry in &mut step.entries {
            for &group in &self.part.groups {
                for block in entry.blocks.get_mut(group).ok_or_else(unknown)? {
                    *block = *tables[group].get(*block as usize).ok_or_else(unknown)?;
                }
            }
        }
        Ok(self.part.step(step))
    }

    fn admitted(&mut self, key: Key) -> &mut Session {
        self.all.get_mut(&key).expect("it is admitted")
    }

    fn total(&self, without: Option<Key>) -> Counts {
        let others = self.all.iter().filter(|(key, _)| Some(**key) != without);
        others.fold(Counts::NONE, |total, (_, session)| total.plus(session.blocks()))
    }

    /// `None` for more blocks than the stage can have.
    fn bytes(&self, blocks: Counts) -> Option<usize> {
        let (own, limits) = (self.part.counts(blocks), self.part.stage.limits());
        let bytes = own.within(limits.blocks).then(|| self.part.stage.needs().cache_bytes(own));
        bytes.filter(|&bytes| bytes <= limits.cache_bytes)
    }

    /// Whose turn it is to have more than its share, which may now be that of `asking`.
    fn favoured(&mut self, asking: Key) -> Option<Key> {
        let lasts = |&(key, since): &(Key, Instant)| {
            since.elapsed() < TURN && self.all.get(&key).is_some_and(Session::is_busy)
        };
        let starves = self.all[&asking].refused_at.is_some_and(|at| at.elapsed() >= STARVING);
        self.turn = self.turn.filter(lasts).or(starves.then(|| (asking, Instant::now())));
        self.turn.map(|(key, _)| key)
    }

    /// Busy fronts have equal shares. One that is alone may take all, and loses it when another
    /// comes. Those that need more than their shares take turns.
    fn grow(&mut self, key: Key, wanted: Counts) -> Result<bool> {
        let (favoured, busy) = (self.favoured(key), self.all.values().filter(|s| s.is_busy()));
        let share = self.part.stage.limits().cache_bytes / busy.count().max(1);
        let is_fair =
            |sessions: &Self, blocks| sessions.bytes(blocks).is_some_and(|bytes| bytes <= share);
        let has_turn = favoured == Some(key);
        if !(is_fair(self, wanted) || has_turn && self.bytes(wanted).is_some()) {
            return Ok(false);
        }
        while self.bytes(self.total(Some(key)).plus(wanted)).is_none() {
            let yielding = self.all.iter().filter(|(other, session)| {
                let is_entitled = !has_turn && session.is_busy() && is_fair(self, session.blocks());
                **other != key && Some(**other) != favoured && !is_entitled
            });
            let Some((&oldest, _)) = yielding.min_by_key(|(_, session)| session.used_at) else {
                return Ok(false);
            };
            tracing::info!("a front's cache makes way for another's");
            self.close(oldest)?;
        }
        let (before, after) = (self.total(None), self.total(Some(key)).plus(wanted));
        match self.part.stage.resize_cache(self.part.counts(after), &[]) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(false),
            other => other?,
        }
        for (group, table) in self.admitted(key).tables.iter_mut().enumerate() {
            table.extend(before[group] as u32..after[group] as u32);
        }
        Ok(true)
    }

    /// Moves the last blocks into the places of those that were `freed`.
    fn give_back(&mut self, freed: Vec<Vec<u32>>) -> Result<()> {
        let (kept, mut moves) = (self.total(None), Vec::new());
        for (group, freed) in freed.into_iter().enumerate() {
            let is_kept = |block: &u32| (*block as usize) < kept[group];
            let held = self.all.values_mut().flat_map(|session| &mut session.tables[group]);
            for (block, to) in
                held.filter(|block| !is_kept(block)).zip(freed.into_iter().filter(is_kept))
            {
                moves.push(Move { group, from: std::mem::replace(block, to), to });
            }
        }
        self.part.stage.resize_cache(self.part.counts(kept), &self.part.moves(&moves))
    }
}
