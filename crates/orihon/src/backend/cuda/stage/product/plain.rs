//! Sizes and launches `plain.cu`.

use std::sync::Arc;

use super::{Curve, EPILOGUES, Matrix, Results};
use crate::Result;
use crate::backend::cuda::kernel::{Kernel, Kernels, Spec};
use crate::device::cuda::{Address, Stream};
use crate::ops::attention::DataType;

const WARPS: usize = 4;
/// The rows that one block of each kernel takes.
const BLOCK_ROWS: [usize; 2] = [16, 64];

#[repr(C)]
struct Arguments {
    weights: Address,
    inputs: Address,
    depth: u32,
    column_blocks: u32,
    heads: u32,
    carried: u32,
    results: Results,
}

pub struct Plain([Arc<Kernel>; 2]);

impl Plain {
    pub const SEGMENT_ROWS: usize = BLOCK_ROWS[1];

    pub fn specs(curve: Curve, format: DataType) -> [Spec; 2] {
        BLOCK_ROWS.map(|rows| {
            let sources = [&EPILOGUES[..], &[include_str!("plain.cu")]].concat();
            Spec::new(&sources, "multiply_plain", 32 * WARPS)
                .format("FORMAT", format)
                .define("CURVE", curve as i32)
                .define("FUSES", false)
                .define("ROW_TILES", rows / 16)
                .early()
        })
    }

    pub fn new(kernels: &Kernels, curve: Curve, format: DataType) -> Self {
        Self(Self::specs(curve, format).map(|spec| kernels.get(&spec)))
    }

    /// Without segments, a row is `heads` runs that each take their own matrix, and that each end
    /// in `carried` more columns. The width of the results is then that of one product.
    ///
    /// # Safety
    /// The addresses lead to tensors of these sizes until the stream has run the product.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        (matrix, [heads, carried]): (&Matrix, [usize; 2]),
        inputs: Address,
        results: Results,
    ) -> Result<()> {
        let size = usize::from(results.part_rows() > BLOCK_ROWS[0]);
        let column_blocks =
            (results.width as usize * results.epilogue.factors()).div_ceil(32 * WARPS);
        let arguments = Arguments {
            weights: matrix.start,
            inputs,
            depth: matrix.width as u32,
            column_blocks: column_blocks as u32,
            heads: heads as u32,
            carried: carried as u32,
            results,
        };
        let blocks = results.parts(BLOCK_ROWS[size]) * heads * column_blocks;
        // SAFETY: the caller's promise.
        unsafe { self.0[size].launch(stream, [blocks, 1], &arguments) }
    }
}
