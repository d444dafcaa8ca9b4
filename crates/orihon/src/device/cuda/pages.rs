//! Pages of a GPU. Every call enters the context and leaves it again, so any thread may make it.

use std::mem;
use std::ops::Range;

use cudarc::driver::sys::{self, CUmemAccess_flags as Rights};

use super::{Address, Gpu, check, output};
use crate::device::{Access, AddressSpace, Addresses};
use crate::{Error, ErrorKind, Result};

pub struct GpuSpace {
    gpu: Gpu,
    smallest_page_bytes: usize,
}

struct GpuAddresses {
    gpu: Gpu,
    start: Address,
    bytes: usize,
}

impl GpuSpace {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let _entered = gpu.enter()?;
        let flag = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        // SAFETY: the call writes the size.
        let smallest_page_bytes = unsafe {
            output("asking for the GPU's page size", |out| {
                sys::cuMemGetAllocationGranularity(out, &properties(&gpu), flag)
            })
        }?;
        Ok(Self { gpu, smallest_page_bytes })
    }
}

impl AddressSpace for GpuSpace {
    fn smallest_page_bytes(&self) -> usize {
        self.smallest_page_bytes
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Addresses>> {
        let _entered = self.gpu.enter()?;
        let what = format!("reserving {bytes} bytes of GPU addresses");
        // SAFETY: the call writes the address.
        let start = unsafe { output(&what, |out| sys::cuMemAddressReserve(out, bytes, 0, 0, 0)) }?;
        Ok(Box::new(GpuAddresses { gpu: self.gpu.clone(), start, bytes }))
    }
}

impl GpuAddresses {
    fn with_shortage(&self, error: Error, needed: usize) -> Error {
        match (error.kind(), self.gpu.free_bytes()) {
            (ErrorKind::OutOfMemory, Ok(free)) => Error::out_of_memory(format!(
                "the GPU is full: the next page needs {needed} bytes, and {free} are available; \
                 another process may be using it"
            )),
            _ => error,
        }
    }
}

impl Addresses for GpuAddresses {
    fn start(&self) -> u64 {
        self.start
    }

    unsafe fn map(&mut self, page: Range<usize>) -> Result<()> {
        const WHAT: &str = "committing GPU memory";
        let _entered = self.gpu.enter()?;
        let (bytes, properties) = (page.len(), properties(&self.gpu));
        // SAFETY: the call writes the handle.
        let handle = unsafe { output(WHAT, |out| sys::cuMemCreate(out, bytes, &properties, 0)) }
            .map_err(|error| self.with_shortage(error, bytes))?;
        // SAFETY: the caller's promise.
        unsafe {
            let status = sys::cuMemMap(self.start + page.start as u64, bytes, 0, handle, 0);
            // The mapping keeps the memory alive, so unmapping alone frees it.
            sys::cuMemRelease(handle);
            check(WHAT, status)
        }
    }

    unsafe fn set_access(&mut self, run: Range<usize>, access: Access) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let flags = match access {
            Access::None => Rights::CU_MEM_ACCESS_FLAGS_PROT_NONE,
            Access::Read => Rights::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::ReadWrite => Rights::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let rights = sys::CUmemAccessDesc { location: properties(&self.gpu).location, flags };
        // SAFETY: the caller's promise.
        check("setting access to GPU memory", unsafe {
            sys::cuMemSetAccess(self.start + run.start as u64, run.len(), &rights, 1)
        })
    }

    unsafe fn unmap(&mut self, run: Range<usize>) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        check("releasing GPU memory", unsafe {
            sys::cuMemUnmap(self.start + run.start as u64, run.len())
        })
    }
}

impl Drop for GpuAddresses {
    fn drop(&mut self) {
        // SAFETY: `reserve` reserved exactly this.
        self.gpu.release(|| unsafe { sys::cuMemAddressFree(self.start, self.bytes) });
    }
}

fn properties(gpu: &Gpu) -> sys::CUmemAllocationProp {
    // SAFETY: zero is each field's "none".
    let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu.0.device];
    // SAFETY: a location is its type and then its id in every version of the bindings, which differ
    // only in how they name the second.
    properties.location = unsafe { mem::transmute::<[i32; 2], sys::CUmemLocation>(location) };
    properties
}
