//! Attention with the instructions that only Hopper has.

mod fp8;
mod latent;
mod plan;
mod prefill;

pub use fp8::Fp8Prefill;
pub use latent::Latent;
pub use prefill::Prefill;

use super::super::hopper::{SHARED_BYTES, TILES, WGMMA};
use super::super::kernel::Strided;
use super::Launch;
use super::scoring::Scoring;
use crate::Result;
use crate::device::cuda::{Address, Axis, TensorMap};
use crate::ops::attention::View;

pub const PRODUCTS: &str = include_str!("products.cuh");
const SOFTMAX: &str = include_str!("softmax.cuh");
const ITEMS: &str = include_str!("items.cuh");
const CONSUMER: &str = include_str!("consumer.cuh");

/// As in `items.cuh`.
#[repr(C)]
struct Task {
    output: Strided,
    scoring: Scoring,
    items: Address,
    packing: u32,
}

impl Task {
    /// `unit` is as for [`Scoring::new`].
    fn new(launch: &Launch, planner: &plan::Planner, unit: f32) -> Self {
        Self {
            output: Strided::rows(&launch.operands.output),
            scoring: Scoring::new(launch.variant, launch.operands, unit),
            items: launch.upload.records(launch.work.items.offset),
            packing: planner.packing(),
        }
    }
}

/// Describes a tensor of 16-bit numbers with its other axes in this `order` after the columns. A
/// box spans `extent` of the first two.
pub fn tensor_map(view: &View, order: [usize; 3], extent: [usize; 2]) -> Result<TensorMap> {
    let axes = order.map(|axis| Axis { length: view.shape[axis], stride: view.strides[axis] });
    TensorMap::new(view.address, view.shape[3], axes, extent)
}
