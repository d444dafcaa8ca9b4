//! Sizes and launches `packed.cu`.

use std::sync::Arc;

use super::{BAND_ROWS, EPILOGUES, FUSED_ROWS, Flavour, Matrix, PACKING, Packing, Results};
use crate::Result;
use crate::backend::cuda::Target;
use crate::backend::cuda::kernel::{Kernel, Kernels, Spec};
use crate::device::cuda::{Address, Stream};

/// Part of every result: the warps split the width.
const WARPS: usize = 8;
/// The rows that one block of each kernel takes.
const BLOCK_ROWS: [usize; 4] = [8, 16, 32, 64];

#[repr(C)]
struct Arguments {
    weights: Address,
    inputs: Address,
    results: Results,
    depth: u32,
    chunks: u32,
}

/// The kernels for one flavour. Their activations are bf16.
pub struct Packed([Arc<Kernel>; 4]);

impl Packed {
    pub const SEGMENT_ROWS: usize = BLOCK_ROWS[3];

    pub fn specs(packing: Packing, flavour: Flavour, target: Target) -> [Spec; 4] {
        // Two blocks share a multiprocessor, so a product can start beside the one before.
        let stage_bytes = 2 * packing.chunk_bytes();
        let stages = (target.shared_bytes / 2 / WARPS / stage_bytes).clamp(2, 4);
        BLOCK_ROWS.map(|rows| {
            let sources = [&EPILOGUES[..], &[PACKING, include_str!("packed.cu")]].concat();
            (packing.specialise(Spec::new(&sources, "multiply_packed", 32 * WARPS)))
                .define("FORMAT", "Bf16")
                .define("ROW_TILES", rows / 8)
                .define("CURVE", flavour.curve as i32)
                .define("GROUPED", flavour.grouped)
                .define("FUSES", rows <= FUSED_ROWS && !flavour.grouped)
                .define("STAGES", stages)
                .shared(WARPS * (stages * stage_bytes).max(rows * 36 * size_of::<f32>()))
                .early()
        })
    }

    pub fn new(kernels: &Kernels, packing: Packing, flavour: Flavour, target: Target) -> Self {
        Self(Self::specs(packing, flavour, target).map(|spec| kernels.get(&spec)))
    }

    /// # Safety
    /// The addresses lead to tensors of these sizes until the stream has run the product.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        matrix: &Matrix,
        inputs: Address,
        results: Results,
    ) -> Result<()> {
        let (depth, chunks) = (matrix.width as u32, Packing::chunks(matrix.width) as u32);
        let arguments = Arguments { weights: matrix.start, inputs, results, depth, chunks };
        let (rows, columns) = (results.part_rows(), 2 * BAND_ROWS / results.epilogue.factors());
        let size = BLOCK_ROWS.iter().position(|&most| rows <= most).unwrap_or(3);
        let grid = [(results.width as usize).div_ceil(columns), results.parts(BLOCK_ROWS[size])];
        // SAFETY: the caller's promise.
        unsafe { self.0[size].launch(stream, grid, &arguments) }
    }
}
