//! What the driver does between steps: following the free memory, and giving memory back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::room::Claim;
use super::tenant::{State, Tenant};
use super::worker::Worker;
use crate::backend::{Backend, Kept};
use crate::device::host;
use crate::engine::MemoryUse;
use crate::{Device, ErrorKind, Result};

pub const TICK: Duration = Duration::from_millis(500);
/// Empty blocks are kept this long after the cache last grew, as it may well grow again.
const SLACK_TIME: Duration = Duration::from_secs(2);

/// The most that the pool may have.
pub struct Ceiling {
    bytes: AtomicUsize,
    highest: AtomicUsize,
    /// The device whose free memory it follows, and what it leaves of that to others.
    follows: Option<(Arc<dyn Backend>, usize)>,
}

impl Ceiling {
    pub fn fixed(bytes: usize) -> Self {
        Self { bytes: bytes.into(), highest: bytes.into(), follows: None }
    }

    /// With no `limit`, it follows what is free.
    pub fn new(limit: Option<usize>, backend: &Arc<dyn Backend>) -> Result<Self> {
        if let Some(bytes) = limit {
            return Ok(Self::fixed(bytes));
        }
        let free = backend.free_bytes()?;
        // Graphs, tokenizers, requests and a desktop need some room too.
        let margin = (free / 20).max((384 << 20).min(free / 4));
        Ok(Self { follows: Some((backend.clone(), margin)), ..Self::fixed(free - margin) })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// The most that it has been. Contexts go by this, so that a passing shortage cuts none.
    pub fn highest(&self) -> usize {
        self.highest.load(Ordering::Relaxed)
    }

    pub fn is_fixed(&self) -> bool {
        self.follows.is_none()
    }

    fn update(&self, committed: usize) -> Result<()> {
        if let Some((backend, margin)) = &self.follows {
            let bytes = (committed + backend.free_bytes()?).saturating_sub(*margin);
            self.bytes.store(bytes, Ordering::Relaxed);
            self.highest.fetch_max(bytes, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Worker {
    /// Turns a device's refusal into false. It had less than the accounts said, so until the next
    /// tick the pool grants only what others give up. That would not help a model that `is_split`.
    pub fn granted(&mut self, outcome: Result<()>, is_split: bool) -> Result<bool> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                tracing::debug!("{error}");
                if !is_split {
                    self.commons.pool.set_limit(self.commons.pool.statistics().committed_bytes());
                }
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    pub fn has_orders(&self) -> bool {
        self.tenants.iter().any(|t| t.closed || !t.modest_wakers.is_empty())
    }

    pub fn has_chores(&self) -> bool {
        self.has_orders() || !self.reports.is_empty() || self.ticked_at.elapsed() >= TICK
    }

    /// No step is in flight.
    pub fn do_chores(&mut self) -> Result<()> {
        self.tenants.retain(|tenant| !tenant.closed || tenant.stage.is_none());
        for index in 0..self.tenants.len() {
            self.obey(index)?;
        }
        if self.ticked_at.elapsed() >= TICK {
            self.ticked_at = Instant::now();
            self.tick()?;
        }
        self.answer_reports();
        Ok(())
    }

    pub fn answer_reports(&mut self) {
        for reply in self.reports.drain(..) {
            _ = reply.send(Ok(MemoryUse {
                limit_bytes: self.commons.ceiling.bytes(),
                committed_bytes: self.commons.pool.statistics().committed_bytes(),
                host_bytes: self.commons.host_pool.statistics().committed_bytes(),
            }));
        }
    }

    /// Follows the orders to sleep and to wake, as far as they can be now.
    fn obey(&mut self, index: usize) -> Result<()> {
        if !self.tenants[index].modest_wakers.is_empty() {
            self.wake_if_room(index)?;
        }
        let tenant = &mut self.tenants[index];
        if tenant.state == State::Awake {
            tenant.wakers.drain(..).for_each(|waker| _ = waker.send(Ok(true)));
            if !tenant.sleepers.is_empty() && tenant.scheduler.running() == 0 {
                self.put_to_sleep(index)?;
            }
        }
        let tenant = &mut self.tenants[index];
        if tenant.state == State::Asleep {
            tenant.sleepers.drain(..).for_each(|sleeper| _ = sleeper.send(Ok(())));
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<()> {
        // A model on its way has pages that the accounts and the system count differently.
        if self.tenants.iter().all(|tenant| tenant.stage.is_some()) {
            self.commons.ceiling.update(self.commons.pool.statistics().committed_bytes())?;
            self.follow_further_devices()?;
        }
        self.commons.pool.set_limit(self.commons.ceiling.bytes());
        self.update_allowances();
        self.make_room(0, Claim::Rather(f64::INFINITY))?;
        for index in 0..self.tenants.len() {
            self.give_back(index)?;
        }
        let is_quiet = |t: &Tenant| !t.has_work() && t.used_at.elapsed() >= SLACK_TIME;
        let committed = self.commons.pool.statistics().committed_bytes();
        let state = (self.tenants.iter().map(|tenant| tenant.used_at).max(), committed);
        if self.tenants.iter().all(is_quiet) && self.trimmed.replace(state) != Some(state) {
            host::trim_heap();
        }
        Ok(())
    }

    /// Sleepers' copies get what the layers on the CPU leave of the host.
    fn follow_further_devices(&self) -> Result<()> {
        let mut for_copies = self.host_memory;
        for (pool, ceiling) in &self.commons.further {
            let committed = pool.statistics().committed_bytes();
            ceiling.update(committed)?;
            pool.set_limit(ceiling.bytes());
            if pool.device() == Device::Cpu {
                for_copies = for_copies.saturating_sub(committed);
            }
        }
        self.commons.host_pool.set_limit(for_copies);
        Ok(())
    }

    fn give_back(&mut self, index: usize) -> Result<()> {
        let tenant = &mut self.tenants[index];
        let idle_for = |time| !tenant.has_work() && tenant.used_at.elapsed() >= time;
        let (forgets, sleeps) =
            (idle_for(self.commons.cache_idle), idle_for(self.commons.sleep_idle));
        if !tenant.is_at_rest() {
            return Ok(());
        }
        if !tenant.has_work() && tenant.stage().has_better_place() {
            tracing::info!("{} moves to faster workers", tenant.terms.name);
            tenant.start_over();
        }
        if forgets && !tenant.scheduler.usage().filled.within(tenant.floor_blocks) {
            tenant.drop_copy(Kept::Cache);
            tenant.scheduler.forget_down_to(tenant.floor_blocks);
        }
        if tenant.grew_at.elapsed() >= SLACK_TIME || forgets {
            tenant.compact()?;
        }
        if sleeps && tenant.state == State::Awake && !tenant.terms.pinned {
            self.put_to_sleep(index)?;
        }
        Ok(())
    }
}
