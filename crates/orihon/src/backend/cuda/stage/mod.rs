//! Whole steps of a program on a GPU.

mod attention;
mod blas;
mod buffers;
mod cache;
mod head;
mod host_copy;
mod pipeline;
mod queue;
mod requirements;
mod rowwise;
mod steps;
mod weights;

use std::sync::Arc;

pub use requirements::survey;

use super::probe::Installation;
use super::{Target, kernel, upload};
use crate::backend::shared::Registry;
use crate::backend::{Backend, Stage, StageOptions};
use crate::device::cuda::{Card, Gpu};
use crate::ops::attention::DataType;
use crate::ops::{Element, Program};
use crate::{Device, Result};
use kernel::Kernels;

struct Cuda {
    gpu: Gpu,
    card: Card,
    target: Target,
    kernels: Arc<Kernels>,
    blas: Arc<blas::Handle>,
    weights: Registry<weights::Standby>,
    discarded: host_copy::Discarded,
    /// For reading weights.
    threads: usize,
}

pub fn open(number: usize, threads: usize) -> Result<Box<dyn Backend>> {
    Ok(Box::new(open_in(&Installation::find()?, number, threads, true)?))
}

/// The first card, with the kernels that any card runs.
#[cfg(test)]
pub fn open_general() -> Result<Box<dyn Backend>> {
    Ok(Box::new(open_in(&Installation::find()?, 0, 2, false)?))
}

/// The first card that can be used. Says why each one before it cannot.
pub fn first_usable(threads: usize) -> Option<Box<dyn Backend>> {
    let installation =
        Installation::find().inspect_err(|cause| tracing::info!("using the CPU: {cause}")).ok()?;
    (0..installation.cards.len()).find_map(|number| {
        let opened = open_in(&installation, number, threads, true).map(|cuda| Box::new(cuda) as _);
        opened.inspect_err(|cause| tracing::warn!("passing over cuda:{number}: {cause}")).ok()
    })
}

fn open_in(
    installation: &Installation,
    number: usize,
    threads: usize,
    hoppers_kernels: bool,
) -> Result<Cuda> {
    let (card, nvrtc) = requirements::approve(installation, blas::version(), number)?;
    let (gpu, target) = (Gpu::retain(card)?, Target::of(card, hoppers_kernels));
    let blas = Arc::new(blas::Handle::new(&gpu)?);
    let kernels = Arc::new(Kernels::new(&gpu, nvrtc, target));
    Ok(Cuda {
        gpu,
        card: card.clone(),
        target,
        kernels,
        blas,
        weights: Registry::default(),
        discarded: host_copy::Discarded::default(),
        threads,
    })
}

/// Weights that are not f16 are converted to bf16.
fn data_type(element: Element) -> DataType {
    match element {
        Element::F16 => DataType::F16,
        Element::Fp8 => DataType::Fp8,
        _ => DataType::Bf16,
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        format!("{} (cuda:{})", self.card.name, self.card.number)
    }

    fn is_invariant(&self) -> bool {
        false
    }

    fn cache_types(&self) -> &'static [Element] {
        &[Element::F16, Element::Bf16, Element::Fp8]
    }

    fn device(&self) -> Device {
        Device::Cuda(self.card.number)
    }

    fn free_bytes(&self) -> Result<usize> {
        self.gpu.enter().and_then(|_entered| self.gpu.free_bytes())
    }

    fn prefix_cost(&self) -> f64 {
        10.0
    }

    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
        Ok(Box::new(steps::CudaStage::new(self, program, options)?))
    }
}

#[cfg(test)]
mod tests {
    use super::cache::Shape;
    use super::*;
    use crate::backend::cuda::tests::compile_for_each_target;
    use crate::ops::CacheGroup;
    use crate::ops::Element::{Bf16, F16, Fp8};

    #[test]
    #[ignore = "needs NVRTC, but no GPU"]
    fn nvrtc_compiles_every_kernel_of_a_step() {
        let shape = |head_size, activations, cache| {
            let group = CacheGroup { layers: 1, kv_heads: 1, head_size, window: None };
            Shape { group, query_heads: 1, activations, cache }
        };
        compile_for_each_target(|target| {
            let bf16 = pipeline::specs(Bf16, &[shape(256, Bf16, Bf16)], target);
            let f16 = pipeline::specs(F16, &[shape(40, F16, Fp8), shape(80, F16, Bf16)], target);
            [bf16, f16].concat()
        });
    }
}
