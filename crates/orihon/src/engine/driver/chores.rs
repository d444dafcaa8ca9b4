//! What the driver does between steps: following the free memory, and giving memory back.

use std::time::{Duration, Instant};

use super::room::Claim;
use super::tenant::{State, Tenant};
use super::worker::Worker;
use crate::Result;
use crate::backend::Kept;
use crate::device::host;
use crate::engine::EngineMemory;

pub const TICK: Duration = Duration::from_millis(500);
/// Empty blocks are kept this long after the cache last grew, as it may well grow again.
const SLACK_TIME: Duration = Duration::from_secs(2);

impl Worker {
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
            _ = reply.send(Ok(EngineMemory {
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
            self.commons.ceiling.update(&self.commons.pool)?;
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
