//! A range of addresses, and the pages behind it.

use std::ops::Range;
use std::{fmt, ptr, slice};

use super::ledger::Holding;
use super::runs::Runs;
use super::{Access, Charge, Client};
use crate::device::Addresses;
use crate::error::require;
use crate::{Device, Error, Result};

/// Addresses that never move, with memory behind the pages that are committed. Ranges are of
/// offsets in bytes from its start.
///
/// Nothing here waits for a GPU. Before you release a page, lessen its rights or drop the region,
/// wait for every kernel and copy that may touch it.
pub struct Region {
    addresses: Box<dyn Addresses>,
    start: u64,
    bytes: usize,
    page_bytes: usize,
    on_host: bool,
    committed: Runs,
    used: usize,
    charge: Charge,
}

impl Region {
    pub(super) fn reserve(client: &Client, bytes: usize, page_bytes: usize) -> Result<Self> {
        let pool = client.pool();
        let smallest = pool.smallest_page_bytes();
        if page_bytes == 0 || !page_bytes.is_multiple_of(smallest) {
            return Err(Error::invalid(format!(
                "a page of {page_bytes} bytes is not a positive multiple of {smallest}"
            )));
        }
        let bytes = bytes.checked_next_multiple_of(page_bytes).ok_or_else(|| {
            Error::out_of_memory(format!("no device has addresses for {bytes} bytes"))
        })?;
        let addresses = pool.space().reserve(bytes.max(smallest))?;
        let mut region = Self {
            start: addresses.start(),
            addresses,
            bytes,
            page_bytes,
            on_host: pool.device() == Device::Cpu,
            committed: Runs::default(),
            used: usize::MAX,
            charge: client.charge(0)?,
        };
        region.account_for(0).map(|()| region)
    }

    /// Its size, which is whole pages.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The unit in which it is committed and released.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The size of its committed pages.
    pub fn committed_bytes(&self) -> usize {
        self.committed.bytes()
    }

    /// The host pointer or `CUdeviceptr` of an offset, committed or not, up to the region's end.
    pub fn address(&self, offset: usize) -> Result<u64> {
        self.check_bounds(&(offset..offset)).map(|()| self.start + offset as u64)
    }

    /// The runs of committed pages in order, each with its rights.
    pub fn committed(&self) -> impl Iterator<Item = (Range<usize>, Access)> {
        self.committed.within(0..self.bytes)
    }

    /// Whether every byte of the range is in a committed page of this region.
    pub fn is_committed(&self, range: Range<usize>) -> bool {
        self.check_bounds(&range).is_ok() && self.committed.gaps(range).next().is_none()
    }

    /// Puts memory behind a range of whole pages. Those already committed keep their contents and
    /// rights. New ones can be read and written; they are zero on the host, and unspecified on a
    /// GPU. A failure commits nothing and leaves the accounts as they were.
    pub fn commit(&mut self, range: Range<usize>) -> Result<()> {
        self.check_pages(&range)?;
        let gaps: Vec<_> = self.committed.gaps(range).collect();
        self.account_for(self.committed_bytes() + gaps.iter().map(Range::len).sum::<usize>())?;
        let filled = gaps.iter().try_for_each(|gap| self.fill(gap.clone()));
        if filled.is_err() {
            gaps.into_iter().for_each(|gap| self.release_or_log(gap));
        }
        filled
    }

    /// Commits the first free run that holds `bytes`, rounded up to whole pages, and returns it.
    pub fn commit_anywhere(&mut self, bytes: usize) -> Result<Range<usize>> {
        let gaps = || self.committed.gaps(0..self.bytes);
        let fitting = || gaps().find(|gap| gap.len() >= bytes).map(|gap| gap.start);
        let Some(start) = (bytes == 0).then_some(0).or_else(fitting) else {
            let longest = gaps().map(|gap| gap.len()).max().unwrap_or(0);
            return Err(Error::out_of_memory(format!(
                "committing memory needs {bytes} bytes in a row, and {longest} are available in \
                 the region"
            )));
        };
        let range = start..start + bytes.next_multiple_of(self.page_bytes);
        self.commit(range.clone()).map(|()| range)
    }

    /// Gives a range of whole pages back to the system, skipping those that are not committed. It
    /// does not wait for kernels that use them: the caller must. If the device fails, the pages
    /// that it kept stay committed with no rights, and releasing them can be tried again.
    pub fn release(&mut self, range: Range<usize>) -> Result<()> {
        self.check_pages(&range)?;
        let mut released = Ok(());
        for (run, _) in self.committed.within(range).collect::<Vec<_>>() {
            // SAFETY: these are mapped pages, and `&mut self` rules out slices of them.
            let unmapped = unsafe { self.addresses.unmap(run.clone()) };
            self.committed.set(run, unmapped.is_err().then_some(Access::None));
            released = released.and(unmapped);
        }
        self.account_for(self.committed_bytes()).and(released)
    }

    /// Sets the rights of a range of whole, committed pages. If the device fails, each page has the
    /// lesser of its old and its new rights.
    pub fn set_access(&mut self, range: Range<usize>, access: Access) -> Result<()> {
        self.check_pages(&range)?;
        self.check_rights(&range, Access::None)?;
        if range.is_empty() {
            return Ok(());
        }
        // SAFETY: these are mapped pages, and `&mut self` rules out slices of them.
        let changed = unsafe { self.addresses.set_access(range.clone(), access) };
        for (run, old) in self.committed.within(range).collect::<Vec<_>>() {
            self.committed.set(run, Some(if changed.is_ok() { access } else { access.min(old) }));
        }
        changed
    }

    /// Reports how many of its committed bytes hold data, for the [`Statistics`](super::Statistics)
    /// alone. Until then all of them count as used, and never do more than those.
    pub fn set_used(&mut self, bytes: usize) {
        self.used = bytes;
        let _nothing_more_is_committed = self.account_for(self.committed_bytes());
    }

    /// Any range of host memory that is committed and can be read.
    pub fn slice(&self, range: Range<usize>) -> Result<&[u8]> {
        self.check_slice(&range, Access::Read)?;
        // SAFETY: the bytes are readable and initialised, and changing that takes `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.pointer(range.start), range.len()) })
    }

    /// Any range of host memory that is committed and can be written.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Result<&mut [u8]> {
        self.check_slice(&range, Access::ReadWrite)?;
        // SAFETY: the bytes are writable and initialised, and `&mut self` rules out other slices.
        Ok(unsafe { slice::from_raw_parts_mut(self.pointer(range.start), range.len()) })
    }

    #[inline]
    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    /// # Safety
    /// The region is on the host, and only committed pages are read.
    #[inline]
    pub(crate) unsafe fn host(&self) -> &[u8] {
        // SAFETY: the addresses are one mapping of this region's; the rest is the caller's promise.
        unsafe { slice::from_raw_parts(self.pointer(0), self.bytes) }
    }

    /// # Safety
    /// The region is on the host, and only committed pages are touched.
    #[inline]
    pub(crate) unsafe fn host_mut(&mut self) -> &mut [u8] {
        // SAFETY: the addresses are one mapping of this region's; the rest is the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.pointer(0), self.bytes) }
    }

    #[inline]
    fn pointer(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start as usize + offset)
    }

    /// Each page is noted as soon as it is mapped, so that releasing undoes a half-done fill.
    fn fill(&mut self, gap: Range<usize>) -> Result<()> {
        for start in gap.clone().step_by(self.page_bytes) {
            let page = start..start + self.page_bytes;
            // SAFETY: the page is within the region and not mapped.
            unsafe { self.addresses.map(page.clone()) }?;
            self.committed.set(page, Some(Access::None));
        }
        self.set_access(gap, Access::ReadWrite)
    }

    fn release_or_log(&mut self, range: Range<usize>) {
        if let Err(error) = self.release(range) {
            tracing::debug!("{error}");
        }
    }

    fn account_for(&mut self, committed: usize) -> Result<()> {
        self.charge.set(Holding { reserved: self.bytes, committed, used: self.used.min(committed) })
    }

    fn check_bounds(&self, range: &Range<usize>) -> Result<()> {
        let bytes = self.bytes;
        require!(range.start <= range.end && range.end <= bytes, "{range:?} is outside 0..{bytes}");
        Ok(())
    }

    fn check_pages(&self, range: &Range<usize>) -> Result<()> {
        let page = self.page_bytes;
        let whole = range.start.is_multiple_of(page) && range.end.is_multiple_of(page);
        require!(whole, "{range:?} is not whole pages of {page} bytes");
        self.check_bounds(range)
    }

    fn check_rights(&self, range: &Range<usize>, least: Access) -> Result<()> {
        require!(self.is_committed(range.clone()), "not all of {range:?} is committed");
        let allowed = self.committed.within(range.clone()).all(|(_, access)| access >= least);
        require!(allowed, "not all of {range:?} has the access {least:?}");
        Ok(())
    }

    fn check_slice(&self, range: &Range<usize>, least: Access) -> Result<()> {
        require!(self.on_host, "a GPU's memory has no slices: copy to and from its address");
        self.check_bounds(range)?;
        self.check_rights(range, least)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.release_or_log(0..self.bytes);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("bytes", &self.bytes)
            .field("page_bytes", &self.page_bytes)
            .field("committed_bytes", &self.committed_bytes())
            .finish_non_exhaustive()
    }
}
