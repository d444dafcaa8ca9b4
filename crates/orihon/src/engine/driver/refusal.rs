//! What the pinned models leave, and telling a model or a job that its memory will not come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::tenant::{State, Tenant};
use super::worker::Worker;
use crate::bytes::Bytes;
use crate::{Error, Result};

/// A model gives up on a job after this many times the patience without any progress.
const GIVING_UP: u32 = 12;

/// The bytes of cache that a model can have beside the pinned ones. The driver keeps it current.
#[derive(Debug, Clone, Default)]
pub struct Allowance(Arc<AtomicUsize>);

impl Allowance {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Tenant {
    fn floor_bytes(&self) -> usize {
        self.needs.cache_bytes(self.floor_blocks)
    }
}

impl Worker {
    /// Refuses a model that could never wake, or that would pin memory which another one needs.
    pub fn add(&mut self, tenant: Tenant) -> Result<()> {
        self.check_fit(&tenant)?;
        let (name, pinned) = (tenant.terms.name.clone(), tenant.terms.pinned);
        self.tenants.push(tenant);
        let limit = self.commons.ceiling.highest();
        let mut affected = self.tenants.iter().filter(|other| pinned && !other.closed);
        if let Err(error) = affected.try_for_each(|t| self.check_room(t, t.floor_bytes(), limit)) {
            self.tenants.pop();
            return Err(Error::out_of_memory(format!("{name} cannot be pinned: then {error}")));
        }
        self.update_allowances();
        Ok(())
    }

    pub fn update_allowances(&self) {
        for tenant in &self.tenants {
            let (pinned, own) = self.fixed_bytes(tenant);
            let room = self.commons.ceiling.highest().saturating_sub(pinned + own);
            tenant.allowance.0.store(room.min(tenant.distant_room()), Ordering::Relaxed);
        }
    }

    /// What the other pinned models never give up, and the weights and buffers that this one adds.
    fn fixed_bytes(&self, tenant: &Tenant) -> (usize, usize) {
        let is_fixed = |t: &&Tenant| t.terms.pinned && !t.closed && t.id != tenant.id;
        let (mut weights, mut rest) = (BTreeMap::new(), 0);
        for other in self.tenants.iter().filter(is_fixed) {
            weights.extend(other.parting.weight_sets.into_iter().flatten());
            rest += other.needs.buffer_bytes + other.floor_bytes();
        }
        let pinned: usize = weights.values().sum();
        weights.extend(tenant.parting.weight_sets.into_iter().flatten());
        (pinned + rest, weights.values().sum::<usize>() - pinned + tenant.needs.buffer_bytes)
    }

    /// Fails if the model could not go on even if all others made way as far as they ever do.
    fn check_fit(&self, tenant: &Tenant) -> Result<()> {
        let cache_bytes = match tenant.state {
            State::Awake => tenant.footprint().cache_bytes + tenant.refused.unwrap_or(0),
            _ => tenant.floor_bytes(),
        };
        let (name, needed, room) = (&tenant.terms.name, Bytes(cache_bytes), tenant.distant_room());
        if cache_bytes > room {
            let room = Bytes(room);
            let cause = format!("{name} needs {needed} of cache, and a worker has room for {room}");
            return Err(Error::out_of_memory(cause));
        }
        self.check_room(tenant, cache_bytes, self.commons.ceiling.bytes())
    }

    fn check_room(&self, tenant: &Tenant, cache_bytes: usize, limit: usize) -> Result<()> {
        let (pinned, own) = self.fixed_bytes(tenant);
        let (needed, available) = (own + cache_bytes, limit.saturating_sub(pinned));
        if needed <= available {
            return Ok(());
        }
        let (name, needed, available) = (&tenant.terms.name, Bytes(needed), Bytes(available));
        let beside = if pinned > 0 { " beside the pinned models" } else { "" };
        let cause = format!("{name} needs {needed}, and only {available} are available{beside}");
        Err(Error::out_of_memory(cause))
    }

    pub fn give_up_if_hopeless(&mut self, index: usize) {
        let (tenant, patience) = (&self.tenants[index], self.commons.patience);
        let (Some(bytes), Some(since)) = (tenant.refused, tenant.starved_since) else { return };
        let (error, wait) = match self.check_fit(tenant) {
            Err(error) if self.commons.ceiling.is_fixed() => (error, Duration::ZERO),
            // Memory that another process has may come back.
            Err(error) => (error, patience),
            Ok(()) => {
                let (name, bytes, wait) = (&tenant.terms.name, Bytes(bytes), GIVING_UP * patience);
                let cause = format!("{name} has waited {wait:?} for {bytes} that others hold");
                (Error::out_of_memory(cause), wait)
            }
        };
        if since.elapsed() >= wait {
            tracing::warn!("{error}");
            self.tenants[index].fail_oldest(&error);
        }
    }
}
