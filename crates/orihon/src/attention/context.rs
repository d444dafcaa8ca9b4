//! Where attention runs.

#[cfg(feature = "cuda")]
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::tensor::disjoint;
use super::{Tensor, require};
use crate::Result;
use crate::backend::library::Library;
use crate::backend::{self, cpu};
use crate::ops::fp8;

/// A device with its kernels: threads of the CPU, a CUDA context and stream, or a wgpu device and
/// queue. Clones share them.
#[derive(Clone)]
pub struct Context(Arc<dyn Library>);

impl Context {
    /// The CPU, with this many threads or one for each core. Calls from several threads take turns.
    pub fn cpu(threads: Option<usize>) -> Result<Self> {
        Ok(Self(cpu::libraries(backend::threads(threads)?).remove(0)))
    }

    /// A `CUcontext` and one of its `CUstream`s, on a card of sm_80 or later. It needs NVRTC, which
    /// it finds at run time. Every call leaves the calling thread's current context as it was.
    ///
    /// # Safety
    /// Both handles stay valid while this context, or a plan or slots made from it, is alive. If
    /// the stream is `CU_STREAM_PER_THREAD`, all of these stay on the calling thread.
    #[cfg(feature = "cuda")]
    pub unsafe fn cuda(context: *mut c_void, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { backend::cuda::library(context.cast(), stream.cast(), true) }.map(Self)
    }

    /// A device of wgpu 30 that was requested with its adapter's limits. It needs no feature.
    /// Each operation is one submission to `queue`, and so follows what you submitted before.
    #[cfg(feature = "wgpu-30")]
    pub fn wgpu_30(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        backend::wgpu::library(crate::device::wgpu::Gpu::borrow(device, queue)?).map(Self)
    }

    /// A scale for an FP8 cache of values like `sample`, with room for some eight times as large.
    /// It waits for the device. Keep a cache's scale once anything is stored under it.
    pub fn calibrate(&self, sample: Tensor) -> Result<f32> {
        let mut sample = sample.rows("sample", self.0.place())?;
        require!(!sample.shape.contains(&0), "sample: there is no number to calibrate on");
        // What is broadcast is read once.
        (0..3).filter(|&axis| sample.strides[axis] == 0).for_each(|axis| sample.shape[axis] = 1);
        // SAFETY: the view was checked, and the tensor borrows the memory.
        let largest = unsafe { self.0.largest(&disjoint("sample", sample)?) }?;
        require!(largest > 0.0, "sample: all its finite numbers are zero");
        Ok(fp8::scale_for(largest))
    }

    pub(crate) fn of(library: Arc<dyn Library>) -> Self {
        Self(library)
    }

    pub(super) fn library(&self) -> &Arc<dyn Library> {
        &self.0
    }
}

/// Names the hardware.
impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.describe())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.0.describe()).finish()
    }
}
