//! Launches `widen.cu`.

use std::sync::Arc;

use super::{Matrix, PACKING, Packing};
use crate::Result;
use crate::backend::cuda::kernel::{Kernel, Kernels, Spec};
use crate::device::cuda::{Address, Stream};

const WARPS: usize = 4;

/// Rows of a table, and what becomes of them in f32.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LookedUp {
    pub rows: Address,
    pub output: Address,
    pub scale: f32,
    pub adds: u32,
}

#[repr(C)]
struct Arguments {
    weights: Address,
    to: LookedUp,
    height: u32,
    depth: u32,
    chunks: u32,
}

pub struct Widener(Arc<Kernel>);

impl Widener {
    pub fn spec(packing: Packing) -> Spec {
        packing.specialise(Spec::new(&[PACKING, include_str!("widen.cu")], "widen", 32 * WARPS))
    }

    pub fn new(kernels: &Kernels, packing: Packing) -> Self {
        Self(kernels.get(&Self::spec(packing)))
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
        let to = LookedUp { output, ..LookedUp::default() };
        // SAFETY: the caller's promise. Without a list of rows, a block takes eight.
        unsafe { self.look_up(stream, &part, to, matrix.height / 8) }
    }

    /// # Safety
    /// `to` names `count` rows of the matrix, and has room for them.
    pub unsafe fn look_up(
        &self,
        stream: &Stream,
        matrix: &Matrix,
        to: LookedUp,
        count: usize,
    ) -> Result<()> {
        let chunks = Packing::chunks(matrix.width);
        let arguments = Arguments {
            weights: matrix.start,
            to,
            height: matrix.height as u32,
            depth: matrix.width as u32,
            chunks: chunks as u32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(stream, [count, chunks.div_ceil(WARPS)], &arguments) }
    }
}
