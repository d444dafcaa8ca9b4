//! Pages that are only counted, for a device whose memory comes as whole buffers.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Access, AddressSpace, Addresses};
use crate::Result;

pub struct Tally;

/// It starts at a number that no other has.
struct Reservation(u64);

impl AddressSpace for Tally {
    fn smallest_page_bytes(&self) -> usize {
        256
    }

    fn reserve(&self, _: usize) -> Result<Box<dyn Addresses>> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Ok(Box::new(Reservation(NEXT.fetch_add(1, Ordering::Relaxed))))
    }
}

impl Addresses for Reservation {
    fn start(&self) -> u64 {
        self.0
    }

    unsafe fn map(&mut self, _: Range<usize>) -> Result<()> {
        Ok(())
    }

    unsafe fn set_access(&mut self, _: Range<usize>, _: Access) -> Result<()> {
        Ok(())
    }

    unsafe fn unmap(&mut self, _: Range<usize>) -> Result<()> {
        Ok(())
    }
}
