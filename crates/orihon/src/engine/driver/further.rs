//! The devices after the first. The driver keeps no accounts of them, and their pools only refuse.

use super::room::Claim;
use super::tenant::Tenant;
use super::worker::Worker;
use crate::backend::{Footprint, Kept};
use crate::ops::Counts;
use crate::{Device, Result};

impl Tenant {
    pub fn is_split(&self) -> bool {
        self.parting.further_bytes.is_some()
    }

    fn is_half_parked(&self) -> bool {
        let Footprint { parked_bytes, further_bytes, .. } = self.footprint();
        self.is_at_rest() && parked_bytes > 0 && further_bytes.is_some_and(|own| own[1] > 0)
    }
}

impl Worker {
    /// Sleepers' copies get what the layers on the CPU leave of the host.
    pub fn follow_further_devices(&self) -> Result<()> {
        // Beside whole models only, they are a last resort, which is measured when it is taken.
        let are_spare = !self.tenants.is_empty() && !self.tenants.iter().any(Tenant::is_split);
        let mut for_copies = self.host_memory;
        for (pool, ceiling) in &self.commons.further {
            if !are_spare {
                ceiling.update(pool)?;
                pool.set_limit(ceiling.bytes());
            }
            if pool.device() == Device::Cpu {
                for_copies = for_copies.saturating_sub(pool.statistics().committed_bytes());
            }
        }
        self.commons.host_pool.set_limit(for_copies);
        Ok(())
    }

    /// After a split model has been refused. There is no telling how much it lacks, so the other
    /// split models give up one thing, which they do on all devices. False if they have nothing.
    pub fn make_way_for_split(&mut self, claim: Claim) -> Result<bool> {
        let patience = self.commons.patience;
        let is_due = self.is_due(claim);
        let mut has_freed = false;
        for tenant in self.tenants.iter_mut().filter(|t| t.is_split() && t.slack_bytes() > 0) {
            has_freed = tenant.compact().map(|()| true)?;
        }
        if self.is_any_falling_asleep() || (has_freed && !is_due) {
            return Ok(true);
        }
        if let Some(cheapest) = self.cheapest(claim, Tenant::is_split) {
            return self.sacrifice(cheapest).map(|()| true);
        }
        // The accounts of the first device know nothing of these.
        let parked = self.tenants.iter_mut().filter(|tenant| tenant.is_half_parked());
        let coldest = parked.min_by_key(|tenant| (tenant.has_work(), tenant.used_at));
        if let Some(tenant) = coldest.filter(|_| !matches!(claim, Claim::Rather(_))) {
            tenant.drop_copy(Kept::Cache);
            return Ok(true);
        }
        let may_stop = |t: &Tenant| {
            is_due
                && t.is_split()
                && t.scheduler.running() > 0
                && t.may_be_preempted_for(claim, patience)
        };
        let Some(index) = self.tenants.iter().position(may_stop) else { return Ok(has_freed) };
        let tenant = &mut self.tenants[index];
        while tenant.preempt_youngest() {}
        // At once, or its jobs would start again first.
        if tenant.may_sleep_for(claim) {
            return self.put_to_sleep(index).map(|()| true);
        }
        tenant.scheduler.forget_down_to(Counts::NONE);
        tenant.compact().map(|()| true)
    }
}
