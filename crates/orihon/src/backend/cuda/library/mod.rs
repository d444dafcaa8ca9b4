//! The attention library in a caller's CUDA context and stream.

mod backward;
mod blocks;
mod plan;
mod rows;

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;

use super::Target;
use super::kernel::{Kernel, Kernels, Spec};
use super::probe::Installation;
use crate::Result;
use crate::backend::library::{Backward, Library, MAX_PARTS, Plan, Slots};
use crate::device::cuda::{Gpu, PinnedBuffer, Stream};
use crate::ops::attention::{Part, Place, Variant, View};

const THREADS: usize = 256;

struct CudaLibrary {
    gpu: Gpu,
    stream: Stream,
    name: String,
    target: Target,
    kernels: Kernels,
    /// Loaded at the start, so that their first use can be captured.
    transfer: Arc<Kernel>,
    merge: Arc<Kernel>,
    largest: Arc<Kernel>,
    copy_blocks: Arc<Kernel>,
    /// For blocks on their way to or from the host.
    staging: Mutex<Option<PinnedBuffer>>,
}

/// # Safety
/// The handles outlive the library.
pub unsafe fn library(
    context: sys::CUcontext,
    stream: sys::CUstream,
    hoppers_kernels: bool,
) -> Result<Arc<dyn Library>> {
    let installation = Installation::find()?;
    // SAFETY: the driver is started, and the caller's promise.
    let gpu = unsafe { Gpu::borrow(context) }?;
    let _entered = gpu.enter()?;
    let (card, nvrtc) = installation.approve(gpu.number())?;
    let target = Target::of(card, hoppers_kernels);
    let kernels = Kernels::new(&gpu, nvrtc, target);
    kernels.load(&specs())?;
    let [transfer, merge, largest, copy_blocks] = specs().map(|spec| kernels.get(&spec));
    Ok(Arc::new(CudaLibrary {
        // SAFETY: the caller's promise.
        stream: unsafe { Stream::borrow(&gpu, stream) },
        gpu: gpu.clone(),
        name: format!("{} (cuda:{})", card.name, card.number),
        target,
        kernels,
        transfer,
        merge,
        largest,
        copy_blocks,
        staging: Mutex::default(),
    }))
}

pub fn specs() -> [Spec; 4] {
    let of_rows = |entry| {
        Spec::new(&[include_str!("rows.cu")], entry, THREADS).define("MAX_PARTS", MAX_PARTS)
    };
    let copy_blocks = Spec::new(&[include_str!("blocks.cu")], "copy_blocks", THREADS)
        .define("MAX_CACHES", blocks::MAX_CACHES)
        .define("MAX_BLOCKS", blocks::MAX_BLOCKS);
    [of_rows("transfer"), of_rows("merge"), of_rows("largest"), copy_blocks]
}

impl Library for CudaLibrary {
    fn describe(&self) -> String {
        self.name.clone()
    }

    fn place(&self) -> Place {
        Place::Cuda
    }

    fn plan(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Plan>> {
        Ok(Box::new(plan::CudaPlan::new(self, *variant)))
    }

    fn backward(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Backward>> {
        Ok(Box::new(backward::CudaBackward::new(self, *variant)))
    }

    fn slots(self: Arc<Self>) -> Result<Box<dyn Slots>> {
        Ok(Box::new(rows::CudaSlots::new(self)))
    }

    unsafe fn copy_blocks(&self, caches: &[[View; 2]], blocks: &[[u32; 2]]) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { blocks::copy(self, caches, blocks) }
    }

    unsafe fn merge(&self, parts: &[Part], output: &View, log_sums: Option<&View>) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { rows::merge(self, parts, output, log_sums) }
    }

    unsafe fn largest(&self, numbers: &View) -> Result<f32> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { rows::largest(self, numbers) }
    }
}

/// Whether each row starts on a multiple of 16 bytes.
fn starts_aligned(view: &View) -> bool {
    view.strides[..3].iter().fold(view.address as usize, |all, stride| all | stride) % 16 == 0
}
