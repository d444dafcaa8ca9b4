//! One model as the driver sees it.

use std::collections::BTreeMap;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Allowance, Client, Reply, TenantId};
use crate::backend::{Footprint, Kept, Needs, Stage};
use crate::engine::{Activity, ModelMemory};
use crate::ops::{Counts, Step};
use crate::schedule::{Guessing, Job, JobId, Scheduler, Usage};
use crate::{Error, ErrorKind, Result};

/// Beyond this many in a row, the jobs themselves may be what kills workers.
const MAX_LOSSES: u32 = 8;

#[derive(Debug, Clone, Default)]
pub struct Terms {
    /// For messages.
    pub name: String,
    /// The cache that it keeps while it is awake.
    pub floor_bytes: usize,
    pub pinned: bool,
    pub guessing: Option<Guessing>,
    /// To be run before any job, once.
    pub calibration: Option<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Asleep,
    Waking,
    Awake,
    FallingAsleep,
}

pub struct Tenant {
    pub id: TenantId,
    pub terms: Terms,
    pub needs: Needs,
    pub allowance: Allowance,
    /// Whole slabs and at least one, so that a short request always finds room.
    pub floor_blocks: Counts,
    pub state: State,
    /// Absent while the `helper` wakes it or puts it to sleep.
    pub stage: Option<Box<dyn Stage>>,
    pub helper: Option<JoinHandle<()>>,
    /// As the stage was when it left.
    pub parting: Footprint,
    /// Its capacity is what the stage's cache holds.
    pub scheduler: Scheduler,
    pub clients: BTreeMap<JobId, Client>,
    pub wakers: Vec<Reply<bool>>,
    /// Those who want it awake only if that displaces nothing.
    pub modest_wakers: Vec<Reply<bool>>,
    pub sleepers: Vec<Reply<()>>,
    pub closed: bool,
    /// How often it has started over since its last token.
    losses: u32,

    /// Its share of the device so far.
    pub device_time: Duration,
    pub used_at: Instant,
    pub grew_at: Instant,
    pub left_at: Instant,
    /// Until then it does not make way, so that waking was worth its while.
    pub tenure_end: Instant,
    /// Of its first token since others last took memory from its running jobs.
    pub productive_since: Option<Instant>,
    /// The bytes that it was last refused, until it tries again.
    pub refused: Option<usize>,
    /// The blocks that it needs, if its other groups have to make way for them.
    pub cramped: Option<Counts>,
    /// Since when it has had work and could not do any.
    pub starved_since: Option<Instant>,
}

impl Tenant {
    pub fn new(id: TenantId, stage: Box<dyn Stage>, terms: Terms) -> Self {
        let (needs, now) = (stage.needs().clone(), Instant::now());
        let scheduler = Scheduler::new(stage.limits(), &needs.keepings, terms.guessing);
        let too_few = needs.blocks_within(terms.floor_bytes.saturating_sub(1));
        let floor = (too_few + 1).min(needs.blocks_within(stage.limits().cache_bytes));
        Self {
            id,
            allowance: Allowance::default(),
            floor_blocks: needs.rounded(needs.evenly(floor)).min(scheduler.usage().most),
            state: State::Asleep,
            parting: stage.footprint(),
            scheduler,
            terms,
            needs,
            stage: Some(stage),
            helper: None,
            clients: BTreeMap::new(),
            wakers: Vec::new(),
            modest_wakers: Vec::new(),
            sleepers: Vec::new(),
            closed: false,
            losses: 0,
            device_time: Duration::ZERO,
            used_at: now,
            grew_at: now,
            left_at: now,
            tenure_end: now,
            productive_since: None,
            refused: None,
            cramped: None,
            starved_since: None,
        }
    }

    pub fn stage(&mut self) -> &mut dyn Stage {
        &mut **self.stage.as_mut().expect("the stage is not away")
    }

    pub fn footprint(&self) -> Footprint {
        self.stage.as_ref().map_or(self.parting, |stage| stage.footprint())
    }

    pub fn distant_room(&self) -> usize {
        self.stage.as_ref().map_or(usize::MAX, |stage| stage.distant_room())
    }

    pub fn report(&self) -> ModelMemory {
        let Footprint { weight_bytes, cache_bytes, further_bytes, host_bytes, .. } =
            self.footprint();
        let further_bytes = further_bytes.unwrap_or_default();
        let (running, preemptions) = (self.scheduler.running(), self.scheduler.preemptions());
        let activity = Activity { running, waiting: self.clients.len() - running, preemptions };
        ModelMemory {
            awake: self.state == State::Awake,
            weight_bytes: weight_bytes + further_bytes[0],
            cache_bytes: cache_bytes + further_bytes[1],
            host_bytes,
            activity,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.clients.is_empty() || !self.wakers.is_empty()
    }

    /// Whether its memory can be changed now.
    pub fn is_at_rest(&self) -> bool {
        self.stage.is_some() && self.scheduler.steps_in_flight() == 0
    }

    /// The blocks that others cannot take.
    pub fn kept_blocks(&self) -> Counts {
        if self.state == State::Awake { self.floor_blocks } else { Counts::NONE }
    }

    /// What its running jobs hold.
    pub fn held_bytes(&self) -> usize {
        self.needs.cache_bytes(self.scheduler.usage().held)
    }

    /// What shrinking its cache to this many blocks, or to those that it keeps, would free.
    pub fn bytes_beyond(&self, blocks: Counts) -> usize {
        let left = self
            .needs
            .cache_bytes(blocks.max(self.kept_blocks()).min(self.scheduler.usage().capacity));
        self.footprint().cache_bytes.saturating_sub(left)
    }

    /// What compaction alone would free.
    pub fn slack_bytes(&self) -> usize {
        if self.is_at_rest() { self.bytes_beyond(self.scheduler.usage().filled) } else { 0 }
    }

    pub fn compact(&mut self) -> Result<()> {
        if self.slack_bytes() == 0 {
            return Ok(());
        }
        self.shrink(self.scheduler.usage().filled.max(self.kept_blocks()))
    }

    /// Frees what the `needed` blocks lack from each group that has more than those.
    pub fn rebalance(&mut self, needed: Counts) -> Result<()> {
        let Usage { held, capacity, .. } = self.scheduler.usage();
        let bytes = self.needs.cache_bytes(needed.max(capacity)) - self.needs.cache_bytes(capacity);
        let groups = self.needs.layouts.iter().zip(capacity.iter());
        let fewer = groups.map(|(layout, blocks)| {
            blocks
                .saturating_sub(bytes.div_ceil(layout.stride).next_multiple_of(layout.slab_blocks))
        });
        let kept = Counts::from_iter(fewer).max(needed).max(held).min(capacity);
        self.scheduler.forget_down_to(self.needs.rounded(kept));
        self.shrink(kept)
    }

    fn shrink(&mut self, blocks: Counts) -> Result<()> {
        // Blocks cannot move while some of their layers are on the host.
        if self.footprint().parked_bytes > 0 {
            self.drop_copy(Kept::Cache);
            return Ok(());
        }
        let blocks = self.needs.rounded(blocks).min(self.scheduler.usage().capacity);
        let moves = self.scheduler.shrink(blocks);
        self.stage().resize_cache(blocks, &moves)
    }

    pub fn accept(&mut self, jobs: Vec<(Job, Client)>) {
        self.used_at = Instant::now();
        for (job, client) in jobs {
            self.clients.insert(self.scheduler.add(job), client);
        }
    }

    pub fn drop_cancelled(&mut self) {
        for (id, _) in self.clients.extract_if(.., |_, client| client.is_closed()) {
            self.scheduler.remove(id);
        }
        if !self.has_work() {
            (self.refused, self.starved_since) = (None, None);
        }
    }

    pub fn deliver_oldest(&mut self) -> Result<()> {
        let outcomes = match self.stage().wait() {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                self.suffer_loss(&error);
                return Ok(());
            }
            outcomes => outcomes?,
        };
        let now = Instant::now();
        self.used_at = now;
        self.scheduler.complete(outcomes, |id, update| {
            let finished = update.finish.is_some();
            if finished || update.generated.is_some() {
                self.productive_since.get_or_insert(now);
                self.losses = 0;
            }
            // A client that has just left is noticed on the next turn.
            _ = self.clients[&id].unbounded_send(Ok((update, now)));
            if finished {
                self.clients.remove(&id);
            }
        });
        Ok(())
    }

    /// Its stage loses its cache. It wakes again, and its jobs go on from their tokens.
    pub fn start_over(&mut self) {
        self.scheduler.start_over();
        self.stage().give_up();
        self.state = State::Asleep;
    }

    fn suffer_loss(&mut self, cause: &Error) {
        tracing::warn!("{} starts over: {cause}", self.terms.name);
        self.start_over();
        self.losses += 1;
        if self.losses == MAX_LOSSES {
            self.losses = 0;
            self.fail_all(cause);
        }
    }

    pub fn fail_oldest(&mut self, error: &Error) {
        self.wakers.drain(..).for_each(|waker| _ = waker.send(Err(error.clone())));
        if let Some((id, client)) = self.clients.pop_first() {
            _ = client.unbounded_send(Err(error.clone()));
            self.scheduler.remove(id);
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        while self.has_work() {
            self.fail_oldest(error);
        }
    }

    /// Answers all who wait, and leaves the scheduler alone: it may be half way through a step.
    pub fn abandon(&mut self, error: &Error) {
        for client in std::mem::take(&mut self.clients).into_values() {
            _ = client.unbounded_send(Err(error.clone()));
        }
        let wakers = self.wakers.drain(..).chain(self.modest_wakers.drain(..));
        wakers.for_each(|waker| _ = waker.send(Err(error.clone())));
        self.sleepers.drain(..).for_each(|sleeper| _ = sleeper.send(Err(error.clone())));
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        // One that holds nothing here may be waiting for workers, and gives up by itself.
        let holds_memory = self.needs.weight_bytes > 0;
        _ = self.helper.take().filter(|_| holds_memory).map(JoinHandle::join);
    }
}
