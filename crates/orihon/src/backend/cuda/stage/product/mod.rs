//! Products with weights, by our own kernels.

mod packed;
mod packing;
mod tiled;

pub use packed::Packed;
pub use packing::{BAND_ROWS, Packing};
pub use tiled::{PANEL_BYTES, Tiled};

use crate::device::cuda::Address;

const EPILOGUE: &str = include_str!("epilogue.cuh");

/// The form in which weights lie on the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Storage {
    /// Row-major, in the format of the activations.
    Wide,
    /// Row-major, with a scale for each row or for each panel of one.
    Fp8 {
        panel_scales: bool,
    },
    Packed(Packing),
}

/// Weights on the GPU.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub storage: Storage,
    pub start: Address,
    /// Only in FP8.
    pub scales: Address,
    pub height: usize,
    pub width: usize,
}

/// Dense rows, as wide as the weights.
#[derive(Debug, Clone, Copy)]
pub struct Inputs {
    pub start: Address,
    /// Only in FP8.
    pub scales: Address,
}

/// As in `epilogue.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Epilogue {
    Store,
    Gate,
    Add,
    Logits,
}

/// As in `epilogue.cuh`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Results {
    pub output: Address,
    pub bias: Address,
    pub stride: u64,
    pub rows: u32,
    pub width: u32,
    pub epilogue: Epilogue,
}

impl Epilogue {
    /// Of one result.
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Store | Self::Gate) { 2 } else { 4 }
    }

    /// The rows of weights that make one column of results.
    pub fn factors(self) -> usize {
        if self == Self::Gate { 2 } else { 1 }
    }
}

impl Results {
    /// The share of one of several stacked matrices, which starts at this column.
    pub fn of_part(self, column: usize, matrix: &Matrix) -> Self {
        Self {
            output: self.output + (column * self.epilogue.bytes()) as u64,
            bias: if self.bias == 0 { 0 } else { self.bias + 4 * column as u64 },
            width: (matrix.height / self.epilogue.factors()) as u32,
            ..self
        }
    }
}
