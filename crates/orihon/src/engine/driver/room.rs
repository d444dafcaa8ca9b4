//! Who gives up which memory.
//!
//! Empty blocks go first. Then goes whatever is cheapest to get back, for each byte and weighed by
//! how lately it was used: a cached prefix, or an idle model's weights. Running jobs go last.

use std::time::{Duration, Instant};

use super::tenant::{State, Tenant};
use super::worker::Worker;
use crate::backend::Footprint;
use crate::ops::Counts;
use crate::{ErrorKind, Result};

/// A prefix goes for another's only if it is worth less than this share of it, or two busy models
/// would trade slabs without end.
const TRADING_MARGIN: f64 = 0.5;

/// What pinning a byte of host memory costs, where waking a byte of weights costs one.
const PINNING_COST: f64 = 15.0;

/// How much is at stake for a model that wants memory.
#[derive(Debug, Clone, Copy)]
pub enum Claim {
    /// It could instead give up a prefix of its own, of this worth.
    Rather(f64),
    /// A job has to wait without it.
    Needs,
    /// It has been unable to do anything since then.
    Starves(Instant),
}

/// How far others are made to go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Idle,
    Preempting,
}

#[derive(Clone, Copy)]
pub enum Sacrifice {
    Prefix,
    Weights,
}

/// What was used `age` ago is taken to be wanted again with a chance that falls as that grows.
pub fn worth(cost: f64, age: Duration) -> f64 {
    cost / (1.0 + age.as_secs_f64())
}

impl Tenant {
    /// A model that starves takes from all but those that have starved for longer.
    fn yields_to(&self, claim: Claim) -> bool {
        matches!(claim, Claim::Starves(since) if self.starved_since.is_none_or(|own| own > since))
    }

    pub fn may_sleep_for(&self, claim: Claim) -> bool {
        let has_had_its_turn = self.yields_to(claim) && Instant::now() >= self.tenure_end;
        self.state == State::Awake
            && self.is_at_rest()
            && !self.terms.pinned
            && self.scheduler.running() == 0
            && (!self.has_work() || has_had_its_turn)
    }

    /// Only after it has been of use for a while, or recomputing could be all that it ever does.
    pub fn may_be_preempted_for(&self, claim: Claim, patience: Duration) -> bool {
        let has_produced = self.productive_since.is_some_and(|at| at.elapsed() >= patience / 2);
        self.is_at_rest() && self.yields_to(claim) && (has_produced || self.starved_since.is_some())
    }

    pub fn preempt_youngest(&mut self) -> bool {
        (self.productive_since, self.tenure_end) = (None, Instant::now());
        self.scheduler.preempt_youngest()
    }

    fn yield_bytes(&self, claim: Claim, reach: Reach, patience: Duration) -> usize {
        let preempted = reach == Reach::Preempting && self.may_be_preempted_for(claim, patience);
        if self.state == State::FallingAsleep
            || self.may_sleep_for(claim)
            || (preempted && !self.terms.pinned)
        {
            self.footprint().awake_bytes + self.footprint().cache_bytes
        } else if self.is_at_rest() {
            self.bytes_beyond(if preempted { Counts::NONE } else { self.scheduler.usage().held })
        } else {
            0
        }
    }
}

impl Worker {
    /// Tries to leave `bytes` free in the pool. False may also mean that they are on their way.
    pub fn make_room(&mut self, bytes: usize, claim: Claim) -> Result<bool> {
        if !matches!(claim, Claim::Rather(_)) && !self.could_find(bytes, claim, Reach::Idle) {
            if !self.is_due(claim) || !self.could_find(bytes, claim, Reach::Preempting) {
                return Ok(false);
            }
            self.preempt(bytes, claim);
        }
        loop {
            let coming = |tenant: &Tenant| match tenant.state {
                State::FallingAsleep => tenant.parting.awake_bytes + tenant.parting.cache_bytes,
                _ => tenant.slack_bytes(),
            };
            if self.tenants.iter().map(coming).sum::<usize>() >= self.lacking(bytes) {
                break;
            }
            let Some(cheapest) = self.cheapest(claim, |_| true) else { break };
            self.sacrifice(cheapest)?;
        }
        for index in 0..self.tenants.len() {
            if self.lacking(bytes) > 0 {
                self.tenants[index].compact()?;
            }
        }
        Ok(self.lacking(bytes) == 0)
    }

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

    /// Whether running jobs may be preempted for it.
    pub fn is_due(&self, claim: Claim) -> bool {
        let Claim::Starves(since) = claim else { return false };
        since.elapsed() >= self.commons.patience || self.is_stalled()
    }

    pub fn is_any_falling_asleep(&self) -> bool {
        self.tenants.iter().any(|tenant| tenant.state == State::FallingAsleep)
    }

    pub fn sacrifice(&mut self, (index, sacrifice): (usize, Sacrifice)) -> Result<()> {
        let tenant = &mut self.tenants[index];
        match sacrifice {
            Sacrifice::Weights => self.put_to_sleep(index),
            Sacrifice::Prefix => {
                let slabs = tenant.needs.layouts.iter().map(|layout| layout.slab_blocks);
                tenant.scheduler.forget_oldest(slabs.collect());
                Ok(())
            }
        }
    }

    /// Whether `make_room` could succeed without preempting anything.
    pub fn has_idle(&self, bytes: usize, claim: Claim) -> bool {
        self.could_find(bytes, claim, Reach::Idle)
    }

    pub fn lacking(&self, bytes: usize) -> usize {
        let statistics = self.commons.pool.statistics();
        (statistics.committed_bytes() + bytes).saturating_sub(statistics.limit_bytes())
    }

    /// Whether waiting can free nothing, since no model can go on.
    fn is_stalled(&self) -> bool {
        let stuck = |tenant: &Tenant| !tenant.has_work() || tenant.starved_since.is_some();
        self.tenants.iter().all(|tenant| tenant.stage.is_some() && stuck(tenant))
    }

    fn could_find(&self, bytes: usize, claim: Claim, reach: Reach) -> bool {
        let yields =
            self.tenants.iter().map(|t| t.yield_bytes(claim, reach, self.commons.patience));
        yields.sum::<usize>() >= self.lacking(bytes)
    }

    /// Stops jobs, youngest first, of whoever holds the most. Their blocks stay cached for now.
    fn preempt(&mut self, bytes: usize, claim: Claim) {
        let patience = self.commons.patience;
        let mut yielding = Vec::from_iter(
            (0..self.tenants.len())
                .filter(|&i| self.tenants[i].may_be_preempted_for(claim, patience)),
        );
        while !self.has_idle(bytes, claim) {
            yielding.sort_by_key(|&index| self.tenants[index].held_bytes());
            let Some(&index) = yielding.last() else { return };
            if !self.tenants[index].preempt_youngest() {
                yielding.pop();
            }
        }
    }

    pub fn cheapest(&self, claim: Claim, among: fn(&Tenant) -> bool) -> Option<(usize, Sacrifice)> {
        let tenants = self.tenants.iter().enumerate().filter(|(_, tenant)| among(tenant));
        let offers = tenants.flat_map(|(index, tenant)| {
            let usage = tenant.scheduler.usage();
            let frees =
                tenant.is_at_rest() && tenant.bytes_beyond(usage.held) > tenant.slack_bytes();
            let prefix = usage.oldest_prefix.filter(|_| frees);
            let prefix = prefix.map(|at| (self.prefix_worth(at), index, Sacrifice::Prefix));
            let Footprint { uncopied_bytes, awake_bytes, cache_bytes, .. } = tenant.footprint();
            let unpinned = uncopied_bytes as f64 / (awake_bytes + cache_bytes).max(1) as f64;
            let cost = 1.0 + PINNING_COST * unpinned;
            let weights = (worth(cost, tenant.used_at.elapsed()), index, Sacrifice::Weights);
            prefix.into_iter().chain(tenant.may_sleep_for(claim).then_some(weights))
        });
        let (lowest, index, sacrifice) = offers.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let too_dear = matches!(claim, Claim::Rather(own) if lowest >= TRADING_MARGIN * own);
        (!too_dear).then_some((index, sacrifice))
    }

    /// Of one that was last used at this time on the scheduler's clock.
    pub fn prefix_worth(&self, used_at: Duration) -> f64 {
        worth(self.commons.prefix_cost, self.started.elapsed().saturating_sub(used_at))
    }
}
