//! The virtual-memory calls of a device, one to a method. They keep no accounts and undo nothing.

use std::ops::Range;

use crate::Result;

/// What may be done with a committed page. A kernel or pointer that does more faults.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Access {
    /// Nothing. The page keeps its contents.
    None,
    /// Reading only.
    Read,
    /// Reading and writing, which is how a page starts.
    ReadWrite,
}

/// All the addresses of a device.
pub trait AddressSpace: Send + Sync {
    fn smallest_page_bytes(&self) -> usize;

    /// `bytes` is a multiple of the smallest page, and not zero.
    fn reserve(&self, bytes: usize) -> Result<Box<dyn Addresses>>;
}

/// Reserved addresses, which dropping frees. Their owner unmaps every page before that.
///
/// The promise behind each unsafe method: its range of offsets is whole pages within the
/// reservation, is not empty, and no Rust reference into it is alive.
pub trait Addresses: Send + Sync {
    fn start(&self) -> u64;

    /// Puts memory, to which there is no access yet, behind one page that has none.
    unsafe fn map(&mut self, page: Range<usize>) -> Result<()>;

    /// Sets the rights of a run of mapped pages. A failure may leave some of them changed.
    unsafe fn set_access(&mut self, run: Range<usize>, access: Access) -> Result<()>;

    /// Gives a run of mapped pages back to the system.
    unsafe fn unmap(&mut self, run: Range<usize>) -> Result<()>;
}
