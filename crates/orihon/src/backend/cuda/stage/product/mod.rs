//! Products with weights, by our own kernels.

mod packed;
mod packing;
mod plain;
mod tiled;
mod widen;

pub use packed::Packed;
pub use packing::{BAND_ROWS, Packing};
pub use plain::Plain;
pub use tiled::{PANEL_BYTES, Tiled};
pub use widen::{LookedUp, Widener};

use super::rope::{ROTATION, Rotation};
use crate::device::cuda::Address;
use crate::ops::Activation;

/// The kernels for up to this many rows can do a norm or RoPE as well.
pub const FUSED_ROWS: usize = 32;
pub const ACTIVATION: &str = include_str!("activation.cuh");
const PACKING: &str = include_str!("packing.cuh");
const EPILOGUES: [&str; 4] =
    [ROTATION, ACTIVATION, include_str!("epilogue.cuh"), include_str!("fusion.cuh")];

/// The form in which weights lie on the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Storage {
    /// Row-major, in the format of the activations.
    Wide,
    /// Row-major, with a scale for each row, or for each panel of eight rows.
    Fp8 {
        panel_scales: bool,
    },
    Packed(Packing),
    /// Row-major in f32. Only routers have it.
    Floats,
}

/// As in `activation.cuh`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(i32)]
pub enum Curve {
    #[default]
    Silu,
    Gelu,
    TanhGelu,
    Clamped,
}

/// What a set of kernels is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flavour {
    pub storage: Storage,
    pub curve: Curve,
    /// Whether rows come in [`Segments`].
    pub grouped: bool,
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
    Activate,
    Gate,
    Add,
    StoreF32,
    Rotate,
    AddAndWeigh,
}

/// As `Results` in `epilogue.cuh`, and then `Fusion` in `fusion.cuh`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Results {
    pub output: Address,
    pub bias: Address,
    pub stride: u64,
    pub rows: u32,
    pub width: u32,
    pub epilogue: Epilogue,
    span: u32,
    pub curve: Curve,
    pub limit: f32,
    pub segments: Segments,
    pub norm: SplitNorm,
    rotation: Rotation,
    first_row: u32,
}

/// As in `epilogue.cuh`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Segments {
    pub table: Address,
    pub rows: u32,
    pub filled: u32,
}

/// As in `fusion.cuh`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct SplitNorm {
    pub weight: Address,
    pub weighed: Address,
    pub squares: Address,
    pub quads: u32,
    pub width: u32,
    pub epsilon: f32,
}

impl Curve {
    pub fn of(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self::Silu,
            Activation::Gelu => Self::Gelu,
            Activation::TanhGelu => Self::TanhGelu,
            Activation::Clamped(_) => Self::Clamped,
        }
    }
}

impl Flavour {
    pub fn of(matrix: &Matrix, results: &Results) -> Self {
        Self { storage: matrix.storage, curve: results.curve, grouped: results.is_grouped() }
    }
}

impl Inputs {
    /// In a format that has no scales.
    pub fn wide(start: Address) -> Self {
        Self { start, scales: 0 }
    }
}

impl Epilogue {
    /// Of one result.
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Add | Self::AddAndWeigh | Self::StoreF32) { 4 } else { 2 }
    }

    /// The rows of weights that are finished together.
    pub fn factors(self) -> usize {
        if matches!(self, Self::Gate | Self::Rotate) { 2 } else { 1 }
    }
}

impl Results {
    /// Dense, and without a bias.
    pub fn new(output: Address, [rows, width]: [usize; 2], epilogue: Epilogue) -> Self {
        Self {
            output,
            bias: 0,
            stride: (width * epilogue.bytes()) as u64,
            rows: rows as u32,
            width: width as u32,
            epilogue,
            span: width as u32,
            curve: Curve::default(),
            limit: 0.0,
            segments: Segments::default(),
            norm: SplitNorm::default(),
            rotation: Rotation::default(),
            first_row: 0,
        }
    }

    /// Stores keys and values in the cache, and rotates them and the queries on the way.
    pub fn rotated(self, rotation: Rotation) -> Self {
        let (width, span) = (self.width / 2, rotation.head_size / 2);
        Self { epilogue: Epilogue::Rotate, width, span, rotation, ..self }
    }

    pub fn is_grouped(&self) -> bool {
        self.segments.table != 0
    }

    /// The rows that share their weights.
    fn part_rows(&self) -> usize {
        (if self.is_grouped() { self.segments.rows } else { self.rows }) as usize
    }

    /// The most segments, or else the runs of `rows`.
    fn parts(&self, rows: usize) -> usize {
        (self.rows as usize).div_ceil(if self.is_grouped() { self.part_rows() } else { rows })
    }

    pub fn ends_a_norm(&self) -> bool {
        self.norm.squares != 0 && self.epilogue != Epilogue::AddAndWeigh
    }

    /// The share of one of several stacked matrices, which starts at this row of weights.
    pub fn of_part(self, first_row: usize, matrix: &Matrix) -> Self {
        let width = (matrix.height / self.epilogue.factors()) as u32;
        Self {
            output: self.output + (first_row * self.epilogue.bytes()) as u64,
            bias: if self.bias == 0 { 0 } else { self.bias + 4 * first_row as u64 },
            width,
            span: if self.epilogue == Epilogue::Rotate { self.span } else { width },
            first_row: first_row as u32,
            ..self
        }
    }
}
