//! One model's turn: making its steps, and growing its cache for them.

use std::time::Instant;

use super::room::Claim;
use super::tenant::Tenant;
use super::worker::Worker;
use crate::backend::{Needs, Stage};
use crate::ops::Counts;
use crate::schedule::{Grant, Want};
use crate::{Error, ErrorKind, Result};

/// What came of a cache's wish for more blocks.
enum Growth {
    To(Counts),
    /// Another model is making way.
    Coming,
    /// Its own other groups have blocks to spare.
    Cramped,
    /// With the bytes that a job lacks, if others could give them up.
    Refused(Option<usize>),
}

impl Worker {
    /// Fills a model's queue of steps if it `goes_on`, and takes the oldest result.
    pub fn turn(&mut self, index: usize, goes_on: bool) -> Result<bool> {
        let (mut tenant, began) = (self.tenants.remove(index), Instant::now());
        tenant.scheduler.set_time(began - self.started);
        let filled = if goes_on { self.fill_queue(&mut tenant) } else { Ok(()) };
        let runs = tenant.scheduler.steps_in_flight() > 0;
        let outcome = filled.and_then(|()| if runs { tenant.deliver_oldest() } else { Ok(()) });
        if runs {
            tenant.starved_since = None;
            self.clock = tenant.device_time;
            tenant.device_time += began.elapsed();
        } else if tenant.refused.is_some() {
            tenant.starved_since.get_or_insert(began);
        }
        self.tenants.insert(index, tenant);
        outcome.map(|()| runs)
    }

    fn fill_queue(&mut self, tenant: &mut Tenant) -> Result<()> {
        if let Some(needed) = tenant.cramped {
            if !tenant.is_at_rest() {
                return Ok(());
            }
            tenant.rebalance(needed)?;
            tenant.cramped = None;
        }
        // It lets its jobs run out while a model that holds less is short, which evens out their
        // shares without preempting anything.
        let (held, is_new) = (tenant.held_bytes(), Instant::now() < tenant.tenure_end);
        let is_drained = held == 0 && tenant.scheduler.steps_in_flight() > 0;
        let is_owed =
            |other: &Tenant| other.refused.is_some() && (is_drained || other.held_bytes() < held);
        let owes = self.tenants.iter().any(is_owed);
        let admits = tenant.sleepers.is_empty() && (is_new || !owes);
        let needy = tenant.starved_since.map_or(Claim::Needs, Claim::Starves);
        tenant.refused = None;
        let stage = tenant.stage.as_mut().expect("it is awake");
        tenant.scheduler.guess(|questions| stage.guess(questions))?;
        loop {
            let Tenant { scheduler, stage, needs, refused, cramped, grew_at, .. } = tenant;
            let (stage, mut fault) = (stage.as_mut().expect("it is awake"), Ok(()));
            let step = scheduler.next_step(admits, &mut |want: Want, capacity| {
                let growth = self.grow_cache((&mut **stage, needs), want, capacity, needy);
                match growth.map_err(|error| fault = Err(error)) {
                    Ok(Growth::To(blocks)) => {
                        *grew_at = Instant::now();
                        Grant::Blocks(blocks)
                    }
                    Ok(Growth::Coming) => Grant::Soon,
                    Ok(Growth::Cramped) => {
                        cramped.get_or_insert(want.blocks);
                        Grant::Soon
                    }
                    Ok(Growth::Refused(bytes)) => {
                        *refused = refused.or(bytes);
                        Grant::Refused
                    }
                    Err(()) => Grant::Refused,
                }
            });
            let Some(step) = fault.map(|()| step)? else { return Ok(()) };
            if let Err(error) = stage.submit(&step) {
                return start_afresh(tenant, error);
            }
        }
    }

    fn grow_cache(
        &mut self,
        (stage, needs): (&mut dyn Stage, &Needs),
        want: Want,
        capacity: Counts,
        needy: Claim,
    ) -> Result<Growth> {
        let blocks = needs.rounded(want.blocks.max(capacity));
        let total = needs.cache_bytes(blocks);
        let bytes = total.saturating_sub(stage.footprint().cache_bytes);
        let rather = want.instead_of.map(|at| Claim::Rather(self.prefix_worth(at)));
        let is_allowed = total <= stage.limits().cache_bytes;
        if is_allowed {
            let headroom = if rather.is_some() { self.headroom(total) } else { 0 };
            let (claim, is_split) =
                (rather.unwrap_or(needy), stage.footprint().further_bytes.is_some());
            if self.make_room(bytes + headroom, claim)?
                && self.granted(stage.resize_cache(blocks, &[]), is_split)?
            {
                return Ok(Growth::To(blocks));
            }
            if self.is_any_falling_asleep() || (is_split && self.make_way_for_split(claim)?) {
                return Ok(Growth::Coming);
            }
        }
        Ok(match rather {
            Some(_) => Growth::Refused(None),
            None if !capacity.within(needs.rounded(want.blocks)) => Growth::Cramped,
            None => Growth::Refused(is_allowed.then_some(bytes)),
        })
    }

    /// What has to stay free for a cache of this size to keep more prefixes. They fill whatever
    /// they are given, so unless told otherwise they get only half of a host's free memory.
    fn headroom(&self, own_bytes: usize) -> usize {
        let others = self.tenants.iter().map(|tenant| tenant.footprint().cache_bytes);
        if self.commons.shares_the_host { own_bytes + others.sum::<usize>() } else { 0 }
    }
}

/// After a step that found no memory, the prefix cache names blocks that were never written.
fn start_afresh(tenant: &mut Tenant, error: Error) -> Result<()> {
    if error.kind() != ErrorKind::OutOfMemory {
        return Err(error);
    }
    tracing::warn!("running requests fail: {error}");
    while tenant.scheduler.steps_in_flight() > 1 {
        tenant.deliver_oldest()?;
    }
    tenant.fail_all(&error);
    tenant.scheduler.complete(Vec::new(), |_, _| {});
    tenant.scheduler.forget_down_to(Counts::NONE);
    Ok(())
}
