//! Launches `router.cu`, for the product that fills `Scores`.

use std::sync::Arc;

use super::super::buffers::Buffers;
use super::super::design::{Loading, address};
use super::super::kernel::{Kernel, Spec};
use super::super::linear::Stacked;
use super::super::preparation::Norm;
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{Buffer, Linear};

/// The experts that one block of each kernel takes.
const BLOCK_EXPERTS: [usize; 2] = [8, 32];
const BLOCK_ROWS: usize = 16;
/// Up to this many rows, more blocks count for more than fewer reads.
const FEW_ROWS: usize = 256;

pub struct Router {
    pub weights: Stacked,
    kernels: [Arc<Kernel>; 2],
    norm: Norm,
    bias: Option<DeviceBuffer>,
}

#[repr(C)]
struct Arguments {
    hidden: Address,
    norm: Address,
    weights: Address,
    bias: Address,
    scores: Address,
    rows: u32,
    experts: u32,
    width: u32,
    epsilon: f32,
}

impl Router {
    pub fn specs() -> [Spec; 2] {
        let spec = || Spec::new(&[include_str!("router.cu")], "score_experts", 512).early();
        BLOCK_EXPERTS.map(|experts| spec().define("TILES", experts / 8))
    }

    pub fn new(loading: Loading, op: &Linear) -> Result<Self> {
        Ok(Self {
            weights: Stacked::new(loading, &op.weights),
            kernels: Self::specs().map(|spec| loading.kernels.get(&spec)),
            norm: Norm::new(loading, op.norm.as_ref().expect("a router has an RMS norm"))?,
            bias: loading.optional(&op.bias)?,
        })
    }

    /// # Safety
    /// The buffers were sized for this program and this many rows, and the weights have arrived.
    pub unsafe fn launch(&self, stream: &Stream, buffers: &Buffers, rows: usize) -> Result<()> {
        let (matrix, size) = (&self.weights.matrices[0], usize::from(rows > FEW_ROWS));
        let arguments = Arguments {
            hidden: buffers.of(Buffer::Hidden),
            norm: self.norm.weight.address(),
            weights: matrix.start,
            bias: address(&self.bias),
            scores: buffers.of(Buffer::Scores),
            rows: rows as u32,
            experts: matrix.height as u32,
            width: matrix.width as u32,
            epsilon: self.norm.epsilon,
        };
        let grid = [matrix.height.div_ceil(BLOCK_EXPERTS[size]), rows.div_ceil(BLOCK_ROWS)];
        // SAFETY: the caller's promise.
        unsafe { self.kernels[size].launch(stream, grid, &arguments) }
    }
}
