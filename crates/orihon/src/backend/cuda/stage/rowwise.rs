//! Launches `rowwise.cu`, whose kernels stream through rows.

use super::kernel::{Kernel, Spec};
use super::product::{ACTIVATION, Curve};
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::attention::DataType;

const THREADS: usize = 256;

#[derive(Default)]
#[repr(C)]
pub struct Arguments {
    pub other: Address,
    pub bias: Address,
    pub output: Address,
    pub width: u32,
    pub other_width: u32,
    pub curve: Curve,
    pub limit: f32,
}

pub fn spec(entry: &'static str, format: DataType) -> Spec {
    let sources = [ACTIVATION, include_str!("rowwise.cu")];
    Spec::new(&sources, entry, THREADS).format("FORMAT", format).early()
}

/// # Safety
/// The arguments lead to this many rows.
pub unsafe fn launch(
    kernel: &Kernel,
    stream: &Stream,
    rows: usize,
    arguments: Arguments,
) -> Result<()> {
    let grid = [rows, (arguments.width as usize).div_ceil(8 * THREADS)];
    // SAFETY: the caller's promise.
    unsafe { kernel.launch(stream, grid, &arguments) }
}
