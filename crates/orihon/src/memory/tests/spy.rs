//! A real device, behind a layer that counts its pages apart from the accounts, and can fail.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::device::{Access, AddressSpace, Addresses};
use crate::memory::Pool;
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct Spy(Arc<Mutex<Seen>>);

#[derive(Default)]
pub struct Seen {
    /// The size and the rights of the page at each address.
    pub pages: BTreeMap<u64, (usize, Access)>,
    pub reservations: usize,
    /// The most bytes that were mapped at once.
    pub peak: usize,
    pub calls: usize,
    /// The value of `calls` at which one fails.
    pub failing_call: Option<usize>,
}

struct Watched<T> {
    spy: Spy,
    real: T,
}

impl Spy {
    /// A pool on the same device as `real`, whose calls it sees.
    pub fn watch(&self, real: &Pool, limit: usize) -> Pool {
        let space = Watched { spy: self.clone(), real: real.clone() };
        Pool::over(real.device(), Box::new(space), limit)
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Runs `work` with the device failing at that call of it, and says whether it came to that.
    pub fn failing<T>(&self, call: Option<usize>, work: impl FnOnce() -> T) -> (T, bool) {
        let calls = self.seen().calls;
        self.seen().failing_call = call.map(|call| calls + call);
        let result = work();
        let mut seen = self.seen();
        (result, seen.failing_call.take().is_some_and(|call| call < seen.calls))
    }

    fn call(&self) -> Result<MutexGuard<'_, Seen>> {
        let mut seen = self.seen();
        let fails = seen.failing_call == Some(seen.calls);
        seen.calls += 1;
        if fails { Err(Error::device("an injected failure")) } else { Ok(seen) }
    }
}

impl Seen {
    pub fn bytes(&self) -> usize {
        self.pages.values().map(|(bytes, _)| bytes).sum()
    }

    /// The addresses of the pages of a run, which must all be mapped.
    fn run(&self, start: u64, run: &Range<usize>) -> Vec<u64> {
        let pages = self.pages.range(start + run.start as u64..start + run.end as u64);
        assert_eq!(pages.clone().map(|(_, (bytes, _))| bytes).sum::<usize>(), run.len());
        assert!(!run.is_empty());
        pages.map(|(address, _)| *address).collect()
    }
}

impl AddressSpace for Watched<Pool> {
    fn smallest_page_bytes(&self) -> usize {
        self.real.smallest_page_bytes()
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Addresses>> {
        let mut seen = self.spy.call()?;
        let real = self.real.space().reserve(bytes)?;
        seen.reservations += 1;
        Ok(Box::new(Reservation(Watched { spy: self.spy.clone(), real })))
    }
}

struct Reservation(Watched<Box<dyn Addresses>>);

impl Addresses for Reservation {
    fn start(&self) -> u64 {
        self.0.real.start()
    }

    unsafe fn map(&mut self, page: Range<usize>) -> Result<()> {
        let address = self.start() + page.start as u64;
        let mut seen = self.0.spy.call()?;
        let before = seen.pages.range(..address + page.len() as u64).next_back();
        assert!(before.is_none_or(|(at, (bytes, _))| at + *bytes as u64 <= address), "shared");
        // SAFETY: the caller's promise.
        unsafe { self.0.real.map(page.clone()) }?;
        seen.pages.insert(address, (page.len(), Access::None));
        seen.peak = seen.peak.max(seen.bytes());
        Ok(())
    }

    unsafe fn set_access(&mut self, run: Range<usize>, access: Access) -> Result<()> {
        let mut seen = self.0.spy.call()?;
        for address in seen.run(self.0.real.start(), &run) {
            seen.pages.entry(address).and_modify(|page| page.1 = access);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.real.set_access(run, access) }
    }

    unsafe fn unmap(&mut self, run: Range<usize>) -> Result<()> {
        let mut seen = self.0.spy.call()?;
        for address in seen.run(self.0.real.start(), &run) {
            seen.pages.remove(&address);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.real.unmap(run) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.spy.seen().reservations -= 1;
    }
}
