//! Multiplies 16-bit rows by some columns of another buffer.

use std::sync::Arc;

use super::buffers::Buffers;
use super::design::{Design, Loading};
use super::kernel::{Kernel, Spec};
use super::rowwise::{self, Arguments};
use crate::Result;
use crate::device::cuda::Stream;
use crate::ops::Buffer;

pub struct Gates {
    kernel: Arc<Kernel>,
    buffer: Buffer,
    /// In bytes.
    offset: usize,
    stride: usize,
}

impl Gates {
    /// Those in `Qkv` go through a sigmoid first.
    pub fn spec(design: Design, buffer: Buffer) -> Spec {
        let entry = if buffer == Buffer::Qkv { "multiply_by_sigmoid" } else { "multiply_by" };
        rowwise::spec(entry, design.format())
    }

    /// They start at `column` when op number `index` reads them.
    pub fn new(loading: Loading, index: usize, buffer: Buffer, column: usize) -> Self {
        let design = loading.design;
        Self {
            kernel: loading.kernels.get(&Self::spec(design, buffer)),
            buffer,
            offset: column * design.format_of(buffer).bytes(),
            stride: design.stride(index, buffer),
        }
    }

    /// # Safety
    /// `output` and the gates have this many rows of this width.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        output: Buffer,
        [rows, width]: [usize; 2],
    ) -> Result<()> {
        let arguments = Arguments {
            other: buffers.of(self.buffer) + self.offset as u64,
            output: buffers.of(output),
            width: width as u32,
            other_width: self.stride as u32,
            ..Arguments::default()
        };
        // SAFETY: the caller's promise.
        unsafe { rowwise::launch(&self.kernel, stream, rows, arguments) }
    }
}
