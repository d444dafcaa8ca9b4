//! The rig's side of a GPU: what a program that uses the library would own.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys;

use super::Image;
use crate::attention::Context;
use crate::device::cuda::{self, Address, DeviceBuffer, Gpu, Stream};
use crate::memory::{Pool, Region};
use crate::{Device, Error, Result, backend};

#[derive(Clone)]
pub struct Card {
    pub gpu: Gpu,
    pub stream: Arc<Stream>,
}

/// The device's copy of an [`Image`].
pub struct Memory {
    card: Card,
    used: Vec<Range<usize>>,
    allocation: Allocation,
}

enum Allocation {
    Whole(DeviceBuffer),
    Sparse(Region),
}

/// The calling thread's context, or null.
pub fn current_context() -> Result<sys::CUcontext> {
    // SAFETY: only the owner of a card asks, so the driver is started. The call writes the handle.
    unsafe { cuda::output("asking for the context", |out| sys::cuCtxGetCurrent(out)) }
}

impl Card {
    pub fn open(number: usize) -> Result<Self> {
        let (_, cards) = cuda::cards()?;
        let absent = || Error::device(format!("there is no cuda:{number}"));
        let gpu = Gpu::open(cards.get(number).ok_or_else(absent)?)?;
        Ok(Self { stream: Arc::new(Stream::new(&gpu)?), gpu })
    }

    /// # Safety
    /// The card outlives the context.
    pub unsafe fn context(&self, hoppers_kernels: bool) -> Result<Context> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { backend::cuda::library(current_context()?, self.stream.raw(), hoppers_kernels) }
            .map(Context::of)
    }

    pub fn load(&self, image: &Image) -> Result<Memory> {
        let memory = self.allocate(image.used().to_vec())?;
        memory.write(image).map(|()| memory)
    }

    /// That many bytes of `period` over and over.
    pub fn repeat(&self, period: &[u8], bytes: usize) -> Result<Memory> {
        let (_entered, memory) =
            (self.gpu.enter()?, self.allocate(Vec::from_iter(Some(0..bytes)))?);
        let (start, mut filled) = (memory.after(0).0, period.len().min(bytes));
        // SAFETY: the copies are within the memory and do not overlap; `period` outlives the wait.
        unsafe {
            self.stream.upload(start, &period[..filled])?;
            while filled < bytes {
                let (to, more) = (start + filled as u64, filled.min(bytes - filled));
                let status = sys::cuMemcpyDtoDAsync_v2(to, start, more, self.stream.raw());
                cuda::check("copying on the GPU", status)?;
                filled += more;
            }
        }
        self.stream.synchronise().map(|()| memory)
    }

    /// The ranges are in order.
    fn allocate(&self, used: Vec<Range<usize>>) -> Result<Memory> {
        let (_entered, bytes) = (self.gpu.enter()?, used.last().map_or(0, |range| range.end));
        let allocation = if used.len() == 1 {
            Allocation::Whole(DeviceBuffer::new(&self.gpu, bytes)?)
        } else {
            let pool = Pool::new(Device::Cuda(self.gpu.number()), usize::MAX)?;
            let page = pool.smallest_page_bytes();
            let mut addresses = pool.client(0, usize::MAX)?.reserve(bytes, page)?;
            for range in &used {
                addresses.commit(range.start / page * page..range.end.next_multiple_of(page))?;
            }
            Allocation::Sparse(addresses)
        };
        Ok(Memory { card: self.clone(), used, allocation })
    }
}

impl Memory {
    /// The address of a byte, and the size of all from there on.
    pub fn after(&self, start: usize) -> (Address, usize) {
        let address = match &self.allocation {
            Allocation::Whole(buffer) => buffer.address(),
            Allocation::Sparse(addresses) => addresses.start(),
        };
        (address + start as u64, self.used.last().map_or(0, |range| range.end) - start)
    }

    pub fn write(&self, image: &Image) -> Result<()> {
        assert_eq!(image.used(), self.used);
        let (_entered, stream) = (self.card.gpu.enter()?, &self.card.stream);
        for range in &self.used {
            // SAFETY: the range is committed, and the image outlives the wait.
            unsafe { stream.upload(self.after(range.start).0, &image.bytes()[range.clone()]) }?;
        }
        stream.synchronise()
    }

    pub fn read(&self) -> Result<Image> {
        let (_entered, stream) = (self.card.gpu.enter()?, &self.card.stream);
        let mut image = Image::sparse(self.used.clone())?;
        for range in &self.used {
            let bytes = &mut image.bytes_mut()[range.clone()];
            // SAFETY: the range is committed, and the image outlives the wait.
            unsafe { stream.download(self.after(range.start).0, bytes) }?;
        }
        stream.synchronise().map(|()| image)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the stream is alive.
        self.card.gpu.release(|| unsafe { sys::cuStreamSynchronize(self.card.stream.raw()) });
    }
}
