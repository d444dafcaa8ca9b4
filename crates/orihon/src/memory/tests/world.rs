//! A pool beside a plain model of its rules. Sizes in actions are in smallest pages.

use std::ops::Range;

use super::mirror::{Marker, Mirror};
use super::random::{Action, Change};
use super::spy::Spy;
use crate::memory::{Access, Charge, Client, Pool};
use crate::{ErrorKind, Result};

pub struct World {
    pool: Pool,
    spy: Spy,
    limit: usize,
    tenants: Vec<Tenant>,
    marks: u64,
}

struct Tenant {
    /// Its regions and charges outlive this handle.
    client: Option<Client>,
    floor: usize,
    cap: usize,
    mirrors: Vec<Mirror>,
    charges: Vec<(Charge, usize)>,
}

impl Tenant {
    fn charged(&self) -> usize {
        self.charges.iter().map(|(_, bytes)| bytes).sum()
    }

    fn committed(&self) -> usize {
        self.charged() + self.mirrors.iter().map(Mirror::committed_bytes).sum::<usize>()
    }
}

impl World {
    pub fn new(real: &Pool, limit: usize) -> Self {
        let (spy, limit) = (Spy::default(), limit * real.smallest_page_bytes());
        Self { pool: spy.watch(real, limit), spy, limit, tenants: Vec::new(), marks: 0 }
    }

    /// `who` picks the client, and `which` its region or charge.
    pub fn act(&mut self, action: Action, who: usize, which: usize, failure: Option<usize>) {
        let unit = self.pool.smallest_page_bytes();
        let before = self.sum(Tenant::committed);
        self.spy.seen().peak = 0;
        match action {
            Action::Limit(limit) => {
                self.limit = limit * unit;
                self.pool.set_limit(self.limit);
            }
            Action::Join { floor, cap } => self.join(floor * unit, cap.saturating_mul(unit)),
            _ if self.tenants.is_empty() => {}
            _ => self.act_as(who % self.tenants.len(), action, which, failure),
        }
        self.tenants.retain(|t| t.client.is_some() || t.mirrors.len() + t.charges.len() > 0);
        assert!(self.sum(Tenant::committed) <= self.limit.max(before));
        let peak = self.spy.seen().peak;
        assert!(peak == 0 || peak + self.sum(Tenant::charged) <= self.limit, "over, for a moment");
        self.check();
    }

    pub fn end(mut self) {
        self.tenants.clear();
        self.check();
    }

    fn join(&mut self, floor: usize, cap: usize) {
        let fits = floor <= cap && (floor == 0 || self.claimed() + floor <= self.limit);
        let client = self.pool.client(floor, cap).ok();
        assert_eq!(client.is_some(), fits);
        self.tenants.push(Tenant { client, floor, cap, mirrors: Vec::new(), charges: Vec::new() });
    }

    fn act_as(&mut self, who: usize, action: Action, which: usize, failure: Option<usize>) {
        let unit = self.pool.smallest_page_bytes();
        let tenant = &mut self.tenants[who];
        let (mirrors, charges) = (tenant.mirrors.len(), tenant.charges.len());
        match (action, tenant.client.clone()) {
            (Action::Leave, _) => tenant.client = None,
            (Action::Reserve { size, page }, Some(client)) => {
                let reserve = || client.reserve(size * unit, page * unit);
                let (region, failed) = self.spy.failing(failure, reserve);
                assert_eq!(region.is_err(), failed);
                tenant.mirrors.extend(region.map(|region| Mirror {
                    region,
                    pages: vec![None; size.div_ceil(page)],
                    used: usize::MAX,
                    asleep: Vec::new(),
                    marker: Marker::on(self.pool.device()),
                }));
            }
            (Action::Charge(thirds), Some(client)) => {
                let bytes = thirds * unit / 3;
                let charge = client.charge(bytes);
                self.judge(who, bytes, &charge, false);
                self.tenants[who].charges.extend(charge.map(|charge| (charge, bytes)));
            }
            (Action::DropCharge, _) if charges > 0 => drop(tenant.charges.remove(which % charges)),
            (Action::DropRegion, _) if mirrors > 0 => drop(tenant.mirrors.remove(which % mirrors)),
            (Action::Sleep, _) => tenant.mirrors.iter_mut().for_each(|mirror| {
                mirror.region.release(0..mirror.region.bytes()).unwrap();
                let pages = mirror.pages.iter_mut().enumerate();
                mirror.asleep.extend(pages.filter_map(|(at, page)| page.take().map(|_| at)));
            }),
            (Action::Wake, _) => (0..mirrors).for_each(|which| {
                for page in std::mem::take(&mut self.tenants[who].mirrors[which].asleep) {
                    self.commit(who, which, page..page + 1, false, failure);
                }
            }),
            (Action::Pages { change, first, count }, _) if mirrors > 0 => {
                let which = which % mirrors;
                let all = tenant.mirrors[which].pages.len();
                let first = first % all.max(1);
                self.change(who, which, change, first..all.min(first + count), failure);
            }
            _ => {}
        }
    }

    fn change(
        &mut self,
        who: usize,
        which: usize,
        change: Change,
        pages: Range<usize>,
        failure: Option<usize>,
    ) {
        let (spy, mirror) = (&self.spy, &mut self.tenants[who].mirrors[which]);
        let offsets = mirror.offsets(&pages);
        match change {
            Change::Commit => self.commit(who, which, pages, false, failure),
            Change::CommitAnywhere => {
                let free = |run: &[_]| run.iter().all(Option::is_none);
                match mirror.pages.windows(pages.len().max(1)).position(free) {
                    Some(at) if !pages.is_empty() => {
                        self.commit(who, which, at..at + pages.len(), true, failure)
                    }
                    _ => {
                        let found = mirror.region.commit_anywhere(offsets.len());
                        assert_eq!(found.ok(), pages.is_empty().then_some(0..0));
                    }
                }
            }
            Change::Release => {
                let (result, failed) = spy.failing(failure, || mirror.region.release(offsets));
                assert_eq!(result.is_err(), failed);
                for number in pages {
                    let address = mirror.region.address(number * mirror.region.page_bytes());
                    let kept = failed && spy.seen().pages.contains_key(&address.unwrap());
                    let page = &mut mirror.pages[number];
                    page.take_if(|_| !kept);
                    page.iter_mut().for_each(|page| page.access = Access::None);
                }
            }
            Change::Access(access) => {
                let (result, failed) =
                    spy.failing(failure, || mirror.region.set_access(offsets, access));
                let whole = mirror.pages[pages.clone()].iter().all(Option::is_some);
                assert_eq!(result.is_ok(), whole && !failed);
                for page in mirror.pages[pages].iter_mut().flatten().filter(|_| whole) {
                    page.access = if failed { access.min(page.access) } else { access };
                }
            }
            Change::Use => {
                mirror.used = offsets.len() / 2;
                mirror.region.set_used(mirror.used);
            }
        }
    }

    fn commit(
        &mut self,
        who: usize,
        which: usize,
        pages: Range<usize>,
        anywhere: bool,
        failure: Option<usize>,
    ) {
        let mirror = &mut self.tenants[who].mirrors[which];
        let offsets = mirror.offsets(&pages);
        let new: Vec<_> = pages.filter(|page| mirror.pages[*page].is_none()).collect();
        let region = &mut mirror.region;
        let bytes = new.len() * region.page_bytes();
        let (result, failed) = self.spy.failing(failure, || match anywhere {
            true => region.commit_anywhere(bytes - 1).map(|found| assert_eq!(found, offsets)),
            false => region.commit(offsets),
        });
        self.judge(who, bytes, &result, failed);
        for page in new.into_iter().filter(|_| result.is_ok()) {
            self.marks += 1;
            self.tenants[who].mirrors[which].mark(page, self.marks);
        }
    }

    /// Checks the answer to a request for `bytes`, before the model takes it in.
    fn judge<T>(&self, who: usize, bytes: usize, answer: &Result<T>, device_failed: bool) {
        let tenant = &self.tenants[who];
        let after = tenant.committed() + bytes;
        let others = self.claimed() - tenant.floor.max(tenant.committed());
        let in_floor = after <= tenant.floor && self.sum(Tenant::committed) + bytes <= self.limit;
        let due = bytes == 0
            || in_floor
            || (after <= tenant.cap
                && others + after <= self.limit
                && others + tenant.floor <= self.limit);
        let refusal = (!due).then_some(ErrorKind::OutOfMemory);
        let expected = refusal.or(device_failed.then_some(ErrorKind::Device));
        assert_eq!(answer.as_ref().err().map(|error| error.kind()), expected);
    }

    fn check(&self) {
        let mirrors = || self.tenants.iter().flat_map(|tenant| &tenant.mirrors);
        mirrors().for_each(|mirror| mirror.check(&self.spy));
        let (committed, charged) = (self.sum(Tenant::committed), self.sum(Tenant::charged));
        assert_eq!(self.spy.seen().bytes(), committed - charged, "a page leaked");
        assert_eq!(self.spy.seen().reservations, mirrors().count(), "addresses leaked");
        let pool = self.pool.statistics();
        let used: usize = mirrors().map(|mirror| mirror.used.min(mirror.committed_bytes())).sum();
        assert_eq!((pool.committed_bytes(), pool.used_bytes()), (committed, used + charged));
        assert_eq!(pool.reserved_bytes(), mirrors().map(|m| m.region.bytes()).sum::<usize>());
        assert_eq!(pool.available_bytes(), self.limit.saturating_sub(self.claimed()));
        for tenant in &self.tenants {
            assert!(tenant.committed() <= tenant.cap);
            if let Some(own) = tenant.client.as_ref().map(Client::statistics) {
                assert_eq!(own.committed_bytes(), tenant.committed());
                let has_floor = own.committed_bytes() + own.available_bytes() >= tenant.floor;
                assert!(has_floor || self.claimed() > self.limit, "a floor is denied");
            }
        }
    }

    fn claimed(&self) -> usize {
        self.sum(|tenant| tenant.floor.max(tenant.committed()))
    }

    fn sum(&self, bytes: impl Fn(&Tenant) -> usize) -> usize {
        self.tenants.iter().map(bytes).sum()
    }
}
