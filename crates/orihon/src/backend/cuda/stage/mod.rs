//! Whole steps of a program on a GPU.

mod attention;
mod blas;
mod blas_products;
mod body;
mod buffers;
mod cache;
mod design;
mod embedding;
mod experts;
mod fusion;
mod gates;
mod head;
mod host_copy;
mod linear;
mod multiplier;
mod normalise;
mod per_head;
mod pipeline;
mod placement;
mod pooling;
mod preparation;
mod product;
mod queue;
mod reading;
mod recur;
mod requirements;
mod rope;
mod rowwise;
mod steps;
mod support;
#[cfg(test)]
mod tests;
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
use crate::{Device, Error, Result};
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
pub fn first_usable(threads: usize) -> Result<Box<dyn Backend>> {
    let installation = Installation::find()?;
    let usable = (0..installation.cards.len()).find_map(|number| {
        let opened = open_in(&installation, number, threads, true).map(|cuda| Box::new(cuda) as _);
        opened.inspect_err(|cause| tracing::warn!("passing over cuda:{number}: {cause}")).ok()
    });
    usable.ok_or_else(|| Error::device("CUDA can use no GPU"))
}

fn open_in(
    installation: &Installation,
    number: usize,
    threads: usize,
    hoppers_kernels: bool,
) -> Result<Cuda> {
    let (card, nvrtc) =
        requirements::approve(installation, blas::version(installation.driver), number)?;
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
        self.target.on_hopper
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
