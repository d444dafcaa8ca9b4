//! A matrix for each head.

use super::buffers::Buffers;
use super::design::{Design, Loading};
use super::kernel::Spec;
use super::linear::Stacked;
use super::product::{Curve, Epilogue, Plain, Results};
use crate::Result;
use crate::device::cuda::Stream;
use crate::ops::{self, Buffer};

pub struct PerHead {
    pub weights: Stacked,
    plain: Plain,
    heads: usize,
    carried: usize,
    input: Buffer,
    output: Buffer,
}

impl PerHead {
    pub fn specs(design: Design) -> [Spec; 2] {
        Plain::specs(Curve::default(), design.format())
    }

    pub fn new(loading: Loading, op: &ops::PerHead) -> Self {
        let ops::PerHead { input, carried, output, .. } = *op;
        Self {
            weights: Stacked::new(loading, &op.weights[..1]),
            plain: Plain::new(loading.kernels, Curve::default(), loading.design.format()),
            heads: op.weights.len(),
            carried,
            input,
            output,
        }
    }

    /// # Safety
    /// The buffers were sized for this program and this many rows, and the weights have arrived.
    pub unsafe fn launch(&self, stream: &Stream, buffers: &Buffers, rows: usize) -> Result<()> {
        let (matrix, shape) = (&self.weights.matrices[0], [self.heads, self.carried]);
        let width = matrix.height / self.heads;
        let mut results = Results::new(buffers.of(self.output), [rows, width], Epilogue::Store);
        results.stride = (2 * self.heads * (width + self.carried)) as u64;
        // SAFETY: the caller's promise.
        unsafe { self.plain.multiply(stream, (matrix, shape), buffers.of(self.input), results) }
    }
}
