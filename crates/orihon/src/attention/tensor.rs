//! Views of the caller's buffers.

use std::marker::PhantomData;
use std::ops::Range;

use super::{DataType, require};
use crate::Result;
use crate::ops::attention::{Place, View};

/// Kernels count rows, heads and blocks in 32 bits.
const MAX_LENGTH: usize = i32::MAX as usize;

/// Numbers that an operation reads. The operation checks that they fit it and their buffer.
///
/// A shape has up to four axes, and missing ones in front count as 1. The numbers follow each
/// other unless [`strides`](Self::strides) says otherwise.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Tensor<'a> {
    place: Place,
    address: u64,
    bytes: usize,
    data_type: DataType,
    axes: usize,
    shape: [usize; 4],
    /// In numbers.
    strides: [usize; 4],
    /// The numbers before the first.
    offset: usize,
    scale: Option<f32>,
    /// A mistake in making it, to be reported with its name.
    flaw: Option<&'static str>,
    borrowed: PhantomData<&'a [u8]>,
}

/// Numbers that an operation writes. They are described like a [`Tensor`], and may not overlap.
#[derive(Debug)]
#[must_use]
pub struct TensorMut<'a>(Tensor<'a>, PhantomData<&'a mut [u8]>);

impl<'a> Tensor<'a> {
    /// A view of `f32` on the host.
    pub fn new(numbers: &'a [f32], shape: &[usize]) -> Self {
        Self::from_bytes(DataType::F32, bytemuck::cast_slice(numbers), shape)
    }

    /// A view of any type on the host. The bytes start at a multiple of the type's size.
    pub fn from_bytes(data_type: DataType, bytes: &'a [u8], shape: &[usize]) -> Self {
        let address = bytes.as_ptr().expose_provenance() as u64;
        Self::at(Place::Host, data_type, address, bytes.len(), shape)
    }

    /// A view of GPU memory, from a `CUdeviceptr`.
    ///
    /// # Safety
    /// The `bytes` from `address` belong to the CUDA context in which the view is used. Those that
    /// an operation reads stay mapped and unchanged until the stream has run it.
    pub unsafe fn on_cuda(
        data_type: DataType,
        address: u64,
        bytes: usize,
        shape: &[usize],
    ) -> Self {
        Self::at(Place::Cuda, data_type, address, bytes, shape)
    }

    /// A view of a buffer of wgpu 30, from the byte `offset` on. It needs the usage `STORAGE`.
    #[cfg(feature = "wgpu-30")]
    pub fn on_wgpu_30(
        data_type: DataType,
        buffer: &'a wgpu::Buffer,
        offset: u64,
        shape: &[usize],
    ) -> Self {
        let place = Place::Wgpu { buffer: std::ptr::from_ref(buffer).expose_provenance() };
        Self::at(place, data_type, offset, buffer.size().saturating_sub(offset) as usize, shape)
    }

    /// How many numbers apart the neighbours on each axis are. Columns have to be adjacent.
    pub fn strides(self, strides: &[usize]) -> Self {
        let flaw = (strides.len() != self.axes).then_some("there must be one stride for each axis");
        Self { strides: padded(strides, 0), flaw: self.flaw.or(flaw), ..self }
    }

    /// Only these columns of the last axis.
    pub fn columns(mut self, columns: Range<usize>) -> Self {
        if columns.start > columns.end || columns.end > self.shape[3] {
            return Self { flaw: Some("the chosen columns are not within the last axis"), ..self };
        }
        self.offset = columns.start.saturating_mul(self.strides[3]).saturating_add(self.offset);
        self.shape[3] = columns.len();
        self
    }

    /// For FP8: what a stored number is multiplied by to give its value. Whatever reads or writes
    /// values needs it, so that it cannot be forgotten.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    fn at(place: Place, data_type: DataType, address: u64, bytes: usize, shape: &[usize]) -> Self {
        let (axes, shape) = (shape.len(), padded(shape, 1));
        let after = |axis: usize| shape[axis + 1..].iter().fold(1, |n, m| m.saturating_mul(n));
        Self {
            place,
            address,
            bytes,
            data_type,
            axes,
            shape,
            strides: std::array::from_fn(after),
            offset: 0,
            scale: None,
            flaw: (axes > 4).then_some("a shape has at most four axes"),
            borrowed: PhantomData,
        }
    }

    pub(super) fn place(&self) -> Place {
        self.place
    }

    /// Checks that all numbers lie in the buffer. The last axis may have any stride.
    pub(super) fn scattered(&self, name: &str, place: Place) -> Result<View> {
        let (data_type, shape, scale) = (self.data_type, self.shape, self.scale.unwrap_or(1.0));
        require!(self.flaw.is_none(), "{name}: {}", self.flaw.unwrap_or_default());
        let [here, there] = [self.place, place].map(|place| match place {
            Place::Host => "the host",
            Place::Cuda => "a GPU through CUDA",
            Place::Wgpu { .. } => "a GPU through wgpu",
        });
        require!(here == there, "{name}: the tensor is on {here}, and the context on {there}");
        let place = self.place;
        require!(
            shape.iter().all(|n| *n <= MAX_LENGTH),
            "{name}: an axis is over {MAX_LENGTH} long"
        );
        require!(
            scale == 1.0 || data_type == DataType::Fp8,
            "{name}: only fp8 has a scale, and this is {data_type}"
        );
        require!(scale.is_normal() && scale > 0.0, "{name}: {scale} is not a positive scale");
        let size = data_type.bytes();
        if shape.contains(&0) {
            // No number is touched, but a kernel may still be told the address.
            return Ok(View { place, address: 0, data_type, shape, strides: [0; 4], scale });
        }
        let spans = shape.iter().zip(self.strides).map(|(&n, step)| (n as u128 - 1) * step as u128);
        let needed = (spans.sum::<u128>() + self.offset as u128 + 1) * size as u128;
        require!(
            needed <= self.bytes as u128,
            "{name}: the shape {:?} of {data_type} with strides {:?} spans {needed} bytes, and \
             the buffer has {}",
            &shape[4 - self.axes..],
            &self.strides[4 - self.axes..],
            self.bytes
        );
        require!(
            self.address.is_multiple_of(size as u64),
            "{name}: {data_type} must start at a multiple of {size} bytes"
        );
        let stride = |axis: usize| if shape[axis] == 1 { 0 } else { self.strides[axis] * size };
        let address = self.address.wrapping_add((self.offset * size) as u64);
        Ok(View { place, address, data_type, shape, strides: std::array::from_fn(stride), scale })
    }

    /// A cache without an axis of heads would be taken for a single block.
    pub(super) fn has_four_axes(&self, name: &str) -> Result<()> {
        require!(self.axes == 4, "{name}: a cache has the four axes [block, slot, head, column]");
        Ok(())
    }

    /// Like `rows`, for a cache whose bits are only copied.
    pub(super) fn blocks(&self, name: &str, place: Place) -> Result<View> {
        self.has_four_axes(name)?;
        self.scale(self.scale.unwrap_or(1.0)).rows(name, place)
    }

    /// Like `scattered`, for values in rows of adjacent columns.
    pub(super) fn rows(&self, name: &str, place: Place) -> Result<View> {
        let is_scaled = self.data_type != DataType::Fp8 || self.scale.is_some();
        require!(is_scaled, "{name}: an fp8 tensor needs its `scale`");
        let view = self.scattered(name, place)?;
        require!(view.data_type != DataType::Bool, "{name}: only a mask can be bool");
        require!(
            self.strides[3] == 1 || view.shape[3] <= 1,
            "{name}: the last axis must have a stride of 1, not {}",
            self.strides[3]
        );
        Ok(view)
    }
}

impl<'a> TensorMut<'a> {
    /// As [`Tensor::new`].
    pub fn new(numbers: &'a mut [f32], shape: &[usize]) -> Self {
        Self::from_bytes(DataType::F32, bytemuck::cast_slice_mut(numbers), shape)
    }

    /// As [`Tensor::from_bytes`].
    pub fn from_bytes(data_type: DataType, bytes: &'a mut [u8], shape: &[usize]) -> Self {
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        Self(Tensor::at(Place::Host, data_type, address, bytes.len(), shape), PhantomData)
    }

    /// As [`Tensor::on_cuda`].
    ///
    /// # Safety
    /// As for [`Tensor::on_cuda`]. Nothing else, and no other tensor of the same operation, reads
    /// or writes the numbers that the operation writes until the stream has run it.
    pub unsafe fn on_cuda(
        data_type: DataType,
        address: u64,
        bytes: usize,
        shape: &[usize],
    ) -> Self {
        Self(Tensor::at(Place::Cuda, data_type, address, bytes, shape), PhantomData)
    }

    /// As [`Tensor::on_wgpu_30`]. Other tensors of the operation may be in the same buffer. If they
    /// share numbers with this one, the results are unspecified.
    #[cfg(feature = "wgpu-30")]
    pub fn on_wgpu_30(
        data_type: DataType,
        buffer: &'a wgpu::Buffer,
        offset: u64,
        shape: &[usize],
    ) -> Self {
        Self(Tensor::on_wgpu_30(data_type, buffer, offset, shape), PhantomData)
    }

    /// As [`Tensor::strides`].
    pub fn strides(self, strides: &[usize]) -> Self {
        Self(self.0.strides(strides), PhantomData)
    }

    /// As [`Tensor::columns`].
    pub fn columns(self, columns: Range<usize>) -> Self {
        Self(self.0.columns(columns), PhantomData)
    }

    /// As [`Tensor::scale`]. Values beyond 448 times the scale are stored as that.
    pub fn scale(self, scale: f32) -> Self {
        Self(self.0.scale(scale), PhantomData)
    }

    pub(super) fn tensor(&self) -> &Tensor<'a> {
        &self.0
    }

    pub(super) fn rows(&self, name: &str, place: Place) -> Result<View> {
        disjoint(name, self.0.rows(name, place)?)
    }

    pub(super) fn blocks(&self, name: &str, place: Place) -> Result<View> {
        disjoint(name, self.0.blocks(name, place)?)
    }

    pub(super) fn scattered(&self, name: &str, place: Place) -> Result<View> {
        disjoint(name, self.0.scattered(name, place)?)
    }
}

/// Threads write different indices at once, so no two may lead to one number.
pub(super) fn disjoint(name: &str, view: View) -> Result<View> {
    let mut axes: [_; 4] = std::array::from_fn(|axis| (view.strides[axis], view.shape[axis]));
    axes.sort_unstable();
    let mut span = view.data_type.bytes();
    for (stride, length) in axes.into_iter().filter(|(_, n)| *n > 1 && !view.shape.contains(&0)) {
        require!(stride >= span, "{name}: the strides make its numbers overlap");
        span += stride * (length - 1);
    }
    Ok(view)
}

/// The last four of `values`, with `fill` in front if there are fewer.
fn padded(values: &[usize], fill: usize) -> [usize; 4] {
    std::array::from_fn(|axis| (values.len() + axis).checked_sub(4).map_or(fill, |at| values[at]))
}
