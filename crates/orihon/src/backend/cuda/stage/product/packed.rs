//! Sizes and launches `packed.cu` and `widen.cu`.

use std::sync::Arc;

use super::{BAND_ROWS, EPILOGUES, FUSED_ROWS, Matrix, Packing, Results};
use crate::Result;
use crate::backend::cuda::Target;
use crate::backend::cuda::kernel::{Kernel, Kernels, Spec};
use crate::device::cuda::{Address, Stream};

const PACKING: &str = include_str!("packing.cuh");
/// Part of every result: the warps split the width.
const WARPS: usize = 8;
/// The rows that one block of each kernel takes.
const BLOCK_ROWS: [usize; 4] = [8, 16, 32, 64];
const WIDENING_WARPS: usize = 4;

#[repr(C)]
struct Arguments {
    weights: Address,
    inputs: Address,
    results: Results,
    depth: u32,
    chunks: u32,
}

#[repr(C)]
struct WidenArguments {
    weights: Address,
    tokens: Address,
    output: Address,
    height: u32,
    depth: u32,
    chunks: u32,
}

/// The kernels for one packing. Their activations are bf16.
pub struct Packed {
    products: [Arc<Kernel>; 4],
    widen: Arc<Kernel>,
}

impl Packed {
    /// The one that widens comes first.
    pub fn specs(packing: Packing, target: Target) -> [Spec; 5] {
        // Two blocks share a multiprocessor, so a product can start beside the one before.
        let stage_bytes = 2 * packing.chunk_bytes();
        let stages = (target.shared_bytes / 2 / WARPS / stage_bytes).clamp(2, 4);
        let [a, b, c, d] = BLOCK_ROWS.map(|rows| {
            let sources = [&EPILOGUES[..], &[PACKING, include_str!("packed.cu")]].concat();
            Spec::new(&sources, "multiply_packed", 32 * WARPS)
                .define("FORMAT", "Bf16")
                .define("ROW_TILES", rows / 8)
                .define("FUSES", rows <= FUSED_ROWS)
                .define("STAGES", stages)
                .shared(WARPS * (stages * stage_bytes).max(rows * 36 * size_of::<f32>()))
                .early()
        });
        let widen = Spec::new(&[PACKING, include_str!("widen.cu")], "widen", 32 * WIDENING_WARPS);
        [widen, a, b, c, d].map(|spec| packing.specialise(spec))
    }

    pub fn new(kernels: &Kernels, target: Target, packing: Packing) -> Self {
        let [widen, products @ ..] = Self::specs(packing, target).map(|spec| kernels.get(&spec));
        Self { products, widen }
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
        let (rows, columns) = (results.rows as usize, 2 * BAND_ROWS / results.epilogue.factors());
        let size = BLOCK_ROWS.iter().position(|&most| rows <= most).unwrap_or(3);
        let grid = [(results.width as usize).div_ceil(columns), rows.div_ceil(BLOCK_ROWS[size])];
        // SAFETY: the caller's promise.
        unsafe { self.products[size].launch(stream, grid, &arguments) }
    }

    /// Writes all rows in bf16. The matrix is `parts` equal ones, each padded to whole bands.
    ///
    /// # Safety
    /// `output` has room for them, and each part has a multiple of eight.
    pub unsafe fn widen(
        &self,
        stream: &Stream,
        (matrix, parts): (&Matrix, usize),
        output: Address,
    ) -> Result<()> {
        let part = Matrix { height: matrix.height / parts, ..*matrix };
        // SAFETY: the caller's promise.
        unsafe { self.launch_widen(stream, &part, [0, output], matrix.height / 8) }
    }

    /// Writes the row of each of `count` tokens in f32.
    ///
    /// # Safety
    /// `tokens` are rows of the matrix, and `output` has room for them.
    pub unsafe fn look_up(
        &self,
        stream: &Stream,
        matrix: &Matrix,
        (tokens, count): (Address, usize),
        output: Address,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_widen(stream, matrix, [tokens, output], count) }
    }

    unsafe fn launch_widen(
        &self,
        stream: &Stream,
        matrix: &Matrix,
        [tokens, output]: [Address; 2],
        blocks: usize,
    ) -> Result<()> {
        let chunks = Packing::chunks(matrix.width);
        let arguments = WidenArguments {
            weights: matrix.start,
            tokens,
            output,
            height: matrix.height as u32,
            depth: matrix.width as u32,
            chunks: chunks as u32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.widen.launch(stream, [blocks, chunks.div_ceil(WIDENING_WARPS)], &arguments) }
    }
}
