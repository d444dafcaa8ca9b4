//! Whole steps of a program on a GPU.

mod attention;
mod blas;
mod body;
mod buffers;
mod cache;
mod head;
mod host_copy;
mod linear;
mod pipeline;
mod placement;
mod preparation;
mod product;
mod queue;
mod reading;
mod requirements;
mod rowwise;
mod steps;
mod support;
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

/// What decides a stage's kernels, apart from its program.
#[derive(Debug, Clone, Copy)]
struct Setting {
    target: Target,
    deterministic: bool,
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

    fn lacks(&self, program: &Program) -> Option<&'static str> {
        support::lacking(program)
    }

    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
        Ok(Box::new(steps::CudaStage::new(self, program, options)?))
    }
}

#[cfg(test)]
mod tests {
    use super::cache::Shape;
    use super::preparation::Steps;
    use super::product::{Packed, Packing, Storage, Tiled};
    use super::*;
    use crate::backend::cuda::tests::compile_for_each_target;
    use crate::ops::Element::{Bf16, F16, Fp8};
    use crate::ops::quant::Quant;
    use crate::ops::{CacheGroup, Norm};

    #[test]
    #[ignore = "needs NVRTC, but no GPU"]
    fn nvrtc_compiles_every_kernel_of_a_step() {
        let shape = |head_size, activations, cache| {
            let group = CacheGroup {
                layers: 1,
                kv_heads: 1,
                head_size,
                window: None,
                form: crate::ops::Form::Keys,
            };
            Shape { group, query_heads: 1, activations, cache }
        };
        let (norm, order) = (Norm::rms(Vec::new(), 0.0), [0]);
        let fp8 = [false, true].map(|panel_scales| Storage::Fp8 { panel_scales });
        let preparations = [
            Steps { norm: Some(&norm), order: Some(&order), storage: Storage::Wide, width: 8192 },
            Steps { norm: None, order: None, storage: fp8[0], width: 28672 },
        ];
        compile_for_each_target(|target| {
            let mut specs = vec![head::spec(), reading::spec(Bf16)];
            for shape in [shape(256, Bf16, Bf16), shape(40, F16, Fp8), shape(80, F16, Bf16)] {
                let paths =
                    attention::route(&shape, Setting { target, deterministic: false }).paths;
                specs
                    .extend(paths.iter().flat_map(|path| path.specs()).chain([shape.store_spec()]));
            }
            specs.extend([Bf16, F16].into_iter().flat_map(rowwise::specs));
            specs.extend(preparations.iter().flat_map(|steps| steps.spec(Bf16)));
            // Each format, and each kernel, but not each combination.
            for (index, &quant) in Quant::ALL.iter().enumerate() {
                specs.push(Packed::specs(Packing(quant), target)[index % 5].clone());
            }
            if target.on_hopper {
                let tiled = |storage, format| Tiled::specs(storage, format).step_by(3);
                specs.extend(Tiled::specs(Storage::Wide, DataType::Bf16));
                specs.extend(tiled(Storage::Wide, DataType::F16));
                specs.extend(fp8.into_iter().flat_map(|storage| tiled(storage, DataType::Bf16)));
            }
            specs
        });
    }
}
