//! Waking models, and putting them to sleep.

use std::time::Instant;

use super::room::Claim;
use super::tenant::{State, Tenant};
use super::worker::Worker;
use super::{Command, Order};
use crate::backend::{Kept, Stage};
use crate::ops::Counts;
use crate::{ErrorKind, Result, threads};

/// A model that has woken keeps its place for this many times as long as that took.
const TENURE: u32 = 4;

impl Tenant {
    /// What it has to be given before it can wake.
    fn waking_bytes(&self) -> usize {
        let footprint = self.footprint();
        let cache = self.needs.cache_bytes(self.waking_blocks());
        footprint.missing_bytes + cache.saturating_sub(footprint.cache_bytes)
    }

    fn waking_blocks(&self) -> Counts {
        self.scheduler.usage().capacity.max(self.floor_blocks)
    }

    /// Frees a copy on the host. Only a model with no running job has its cache there.
    pub fn drop_copy(&mut self, kept: Kept) {
        if kept == Kept::Cache && self.footprint().parked_bytes > 0 {
            self.scheduler.forget_down_to(Counts::NONE);
            self.scheduler.shrink(Counts::NONE);
        }
        self.stage().drop_copy(kept);
    }
}

impl Worker {
    /// Starts to wake a sleeping model that has work, if room can be made.
    pub fn try_to_wake(&mut self, index: usize) -> Result<()> {
        let claim =
            Claim::Starves(*self.tenants[index].starved_since.get_or_insert_with(Instant::now));
        let (bytes, parked) =
            (self.tenants[index].waking_bytes(), self.tenants[index].footprint().parked_bytes);
        // Old prefixes are not worth waiting for running jobs.
        if !self.has_idle(bytes, claim) && self.has_idle(bytes.saturating_sub(parked), claim) {
            self.tenants[index].drop_copy(Kept::Cache);
        }
        let bytes = self.tenants[index].waking_bytes();
        let started = self.make_room(bytes, claim)? && self.start_waking(index)?;
        if !started && self.tenants[index].is_split() {
            self.make_way_for_split(claim)?;
        }
        self.tenants[index].refused = (!started).then_some(bytes);
        Ok(())
    }

    /// Answers those who want a model awake only if that displaces nothing.
    pub fn wake_if_room(&mut self, index: usize) -> Result<()> {
        let tenant = &self.tenants[index];
        let fits = match tenant.state {
            State::FallingAsleep => return Ok(()),
            State::Asleep => self.start_waking(index)?,
            State::Waking | State::Awake => true,
        };
        let tenant = &mut self.tenants[index];
        match fits {
            true => tenant.wakers.append(&mut tenant.modest_wakers),
            false => tenant.modest_wakers.drain(..).for_each(|waker| _ = waker.send(Ok(false))),
        }
        Ok(())
    }

    /// False if there is no room.
    fn start_waking(&mut self, index: usize) -> Result<bool> {
        if self.lacking(self.tenants[index].waking_bytes()) > 0 {
            return Ok(false);
        }
        let tenant = &mut self.tenants[index];
        let blocks = tenant.waking_blocks();
        let (claimed, is_split) = (tenant.stage().claim(blocks), tenant.is_split());
        if !self.granted(claimed, is_split)? {
            return Ok(false);
        }
        let tenant = &mut self.tenants[index];
        tenant.scheduler.grow(blocks);
        let calibration = tenant.terms.calibration.clone();
        let hurried = tenant.wakers.is_empty() && !tenant.clients.is_empty();
        let wake = move |stage: &mut dyn Stage| {
            stage.wake(hurried)?;
            calibration
                .iter()
                .try_for_each(|step| stage.submit(step).and_then(|()| stage.wait().map(drop)))
        };
        self.send_away(index, State::Waking, wake).map(|()| true)
    }

    /// The model is awake and has no running job.
    pub fn put_to_sleep(&mut self, index: usize) -> Result<()> {
        let tenant = &mut self.tenants[index];
        tracing::info!("{} goes to sleep", tenant.terms.name);
        tenant.state = State::Asleep;
        tenant.compact()?;
        let (bytes, used_at) = (tenant.footprint().uncopied_bytes, tenant.used_at);
        if !tenant.needs.copies_to_host {
            return tenant.stage().sleep();
        }
        // Weights can be read again, so all their copies go before any cache does.
        let is_colder = |t: &&mut Tenant| t.is_at_rest() && !t.has_work() && t.used_at < used_at;
        let mut colder: Vec<_> = self.tenants.iter_mut().filter(is_colder).collect();
        colder.sort_by_key(|tenant| tenant.used_at);
        let theirs: usize = colder.iter().map(|tenant| tenant.footprint().host_bytes).sum();
        if self.commons.host_pool.statistics().available_bytes() + theirs < bytes {
            colder.clear();
        }
        for kept in [Kept::Weights, Kept::Cache] {
            for tenant in &mut colder {
                if self.commons.host_pool.statistics().available_bytes() < bytes {
                    tenant.drop_copy(kept);
                }
            }
        }
        self.send_away(index, State::FallingAsleep, |stage| stage.sleep())
    }

    fn send_away(
        &mut self,
        index: usize,
        state: State,
        work: impl FnOnce(&mut dyn Stage) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (tenant, inbox) = (&mut self.tenants[index], self.inbox.clone());
        (tenant.state, tenant.parting, tenant.left_at) =
            (state, tenant.footprint(), Instant::now());
        let (id, mut stage) = (tenant.id, tenant.stage.take().expect("the stage is not away"));
        let errand = move || {
            let done = threads::guarded("a thread that moves weights", || work(&mut *stage));
            _ = inbox.send(Command::For(id, Order::Return(stage, done)));
        };
        tenant.helper = Some(threads::spawn("orihon-weights", errand)?);
        Ok(())
    }

    pub fn take_back(
        &mut self,
        index: usize,
        stage: Box<dyn Stage>,
        done: Result<()>,
    ) -> Result<()> {
        let (tenant, patience) = (&mut self.tenants[index], self.commons.patience);
        let (was_waking, took) = (tenant.state == State::Waking, tenant.left_at.elapsed());
        (tenant.stage, tenant.helper, tenant.state) = (Some(stage), None, State::Asleep);
        match done {
            Ok(()) if was_waking => {
                tracing::info!("{} is awake after {took:.2?}", tenant.terms.name);
                (tenant.state, tenant.used_at) = (State::Awake, Instant::now());
                tenant.tenure_end = tenant.used_at + (TENURE * took).max(patience / 10);
                tenant.productive_since = None;
                tenant.terms.calibration = None;
                let limits = tenant.stage().limits();
                tenant.scheduler.set_limits(limits);
                self.update_allowances();
                Ok(())
            }
            Err(error) if was_waking && error.kind() != ErrorKind::Device => {
                tracing::warn!("{} cannot wake: {error}", tenant.terms.name);
                tenant.stage().give_up();
                tenant.compact()?;
                if error.kind() == ErrorKind::OutOfMemory {
                    return self.granted(Err(error), false).map(drop);
                }
                tenant.fail_all(&error);
                Ok(())
            }
            other => other,
        }
    }
}
