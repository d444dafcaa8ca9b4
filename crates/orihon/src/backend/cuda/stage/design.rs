//! What a stage's kernels and buffers are made from.

use super::cache::Shape;
use super::data_type;
use super::kernel::Kernels;
use super::placement::Placement;
use crate::Result;
use crate::backend::cuda::Target;
use crate::device::cuda::{Address, DeviceBuffer, Gpu, Stream};
use crate::ops::attention::DataType;
use crate::ops::{Buffer, Program};

#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub target: Target,
    pub deterministic: bool,
    /// The most in a step.
    pub rows: usize,
}

#[derive(Clone, Copy)]
pub struct Design<'a> {
    pub program: &'a Program,
    pub placement: &'a Placement,
    /// By cache group.
    pub shapes: &'a [Shape],
    pub setting: Setting,
}

/// A design whose kernels are loaded, and the device that its ops go to.
#[derive(Clone, Copy)]
pub struct Loading<'a> {
    pub design: Design<'a>,
    pub gpu: &'a Gpu,
    pub stream: &'a Stream,
    pub kernels: &'a Kernels,
    /// The address of all weights.
    pub weights: Address,
}

impl Design<'_> {
    /// Of the activations that products read.
    pub fn format(&self) -> DataType {
        data_type(self.placement.element)
    }

    /// Sums and the inputs of norms keep their digits, and so do the scores that choose experts.
    pub fn format_of(&self, buffer: Buffer) -> DataType {
        match buffer {
            Buffer::Hidden | Buffer::Branch | Buffer::Scores | Buffer::PerLayer => DataType::F32,
            Buffer::Qkv | Buffer::Attended | Buffer::Inner => self.format(),
        }
    }

    /// The values from one row of `buffer` to the next when op number `index` reads it. Rows are
    /// as dense as their last writer left them.
    pub fn stride(&self, index: usize, buffer: Buffer) -> usize {
        let mut outputs =
            self.program.ops[..index].iter().rev().flat_map(|op| self.program.output(op));
        outputs.find(|(output, _)| *output == buffer).map_or(0, |(_, width)| width)
    }
}

impl Loading<'_> {
    /// `None` for no values.
    pub fn vector(&self, values: &[f32]) -> Result<Option<DeviceBuffer>> {
        (!values.is_empty()).then(|| self.stream.buffer_of(values)).transpose()
    }

    pub fn optional(&self, values: &Option<Vec<f32>>) -> Result<Option<DeviceBuffer>> {
        self.vector(values.as_deref().unwrap_or_default())
    }

    pub fn buffers<const N: usize>(&self, sizes: [usize; N]) -> Result<[DeviceBuffer; N]> {
        let all = sizes.iter().map(|&bytes| DeviceBuffer::new(self.gpu, bytes));
        let all = all.collect::<Result<Vec<_>>>()?;
        Ok(all.try_into().unwrap_or_else(|_| unreachable!("there is one for each size")))
    }
}

/// Null for none.
pub fn address(buffer: &Option<DeviceBuffer>) -> Address {
    buffer.as_ref().map_or(0, DeviceBuffer::address)
}
