//! Whole steps of a program on the CPU.

mod activation;
mod attention;
mod cache;
mod floats;
mod grouped;
mod head;
mod linear;
mod norm;
mod pipeline;
mod pooling;
mod prepared;
mod quantised;
mod recur;
mod rope;
mod routing;
mod sample;
mod steps;
mod weights;

use std::sync::{Arc, Mutex, Weak};

use super::{partial, pool, rows, simd, span, tile};
use crate::backend::shared::Registry;
use crate::backend::{Backend, Stage, StageOptions};
use crate::device::host;
use crate::lock::lock;
use crate::ops::quant::Quant;
use crate::ops::{Element, Program};
use crate::{Device, Result};
use pool::Pool;
use simd::Simd;
use steps::CpuStage;

struct Cpu<S> {
    simd: S,
    threads: usize,
    /// All stages share it, or its idle threads would spin against another's busy ones.
    pool: Mutex<Weak<Mutex<Pool>>>,
    weights: Registry<()>,
}

/// A backend for each instruction set that this processor has, fastest first.
pub fn backends(threads: usize) -> Vec<Box<dyn Backend>> {
    simd::each_set!(simd => {
        let (pool, weights) = Default::default();
        Box::new(Cpu { simd, threads, pool, weights }) as Box<dyn Backend>
    })
}

impl<S> Cpu<S> {
    fn pool(&self) -> Result<Arc<Mutex<Pool>>> {
        let mut known = lock(&self.pool);
        let start = || Pool::new(self.threads).map(|pool| Arc::new(Mutex::new(pool)));
        known.upgrade().map_or_else(start, Ok).inspect(|pool| *known = Arc::downgrade(pool))
    }
}

impl<S: Simd> Backend for Cpu<S> {
    fn describe(&self) -> String {
        super::describe::<S>(self.threads)
    }

    fn is_invariant(&self) -> bool {
        true
    }

    fn cache_types(&self) -> &'static [Element] {
        &[Element::F16, Element::Bf16, Element::F32, Element::Fp8, Element::Quant(Quant::Q8_0)]
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(host::available_bytes())
    }

    fn prefix_cost(&self) -> f64 {
        100.0
    }

    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
        Ok(Box::new(CpuStage::new(self, program, options)?))
    }
}
