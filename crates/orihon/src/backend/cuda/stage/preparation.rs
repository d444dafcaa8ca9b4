//! Launches `prepare.cu`, for the products whose input needs it.

use std::sync::Arc;

use super::buffers::Buffers;
use super::data_type;
use super::kernel::{Kernel, Kernels, Spec};
use super::product::{Inputs, Storage};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::attention::DataType;
use crate::ops::{self, Element};

pub struct Norm {
    pub weight: DeviceBuffer,
    pub epsilon: f32,
}

/// What has to be done to a product's input.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub norm: Option<&'a ops::Norm>,
    pub order: Option<&'a [u32]>,
    pub storage: Storage,
    pub width: usize,
}

pub struct Preparation {
    kernel: Arc<Kernel>,
    norm: Option<Norm>,
    order: Option<DeviceBuffer>,
    in_fp8: bool,
}

#[repr(C)]
struct Arguments {
    input: Address,
    rows: Address,
    weight: Address,
    order: Address,
    output: Address,
    scales: Address,
    width: i32,
    epsilon: f32,
}

impl Norm {
    pub fn new(stream: &Stream, norm: &ops::Norm) -> Result<Self> {
        Ok(Self { weight: stream.buffer_of(&norm.weight)?, epsilon: norm.epsilon })
    }
}

impl Steps<'_> {
    fn in_fp8(&self) -> bool {
        matches!(self.storage, Storage::Fp8 { .. })
    }

    /// `None` if there is nothing to do.
    pub fn spec(&self, element: Element) -> Option<Spec> {
        let (format, in_fp8) = (data_type(element), self.in_fp8());
        let threads = if self.width <= 4096 { 256 } else { 512 };
        (self.norm.is_some() || self.order.is_some() || in_fp8).then(|| {
            Spec::new(&[include_str!("prepare.cu")], "prepare", threads)
                .define("RUNS", self.width.div_ceil(8 * threads))
                .format("FORMAT", format)
                .format("OPERAND", if in_fp8 { DataType::Fp8 } else { format })
                .define("NORMS", self.norm.is_some())
                .define("ORDERS", self.order.is_some())
                .early()
        })
    }
}

impl Preparation {
    pub fn new(
        stream: &Stream,
        kernels: &Kernels,
        steps: Steps,
        element: Element,
    ) -> Result<Option<Self>> {
        let Some(spec) = steps.spec(element) else { return Ok(None) };
        Ok(Some(Self {
            kernel: kernels.get(&spec),
            norm: steps.norm.map(|norm| Norm::new(stream, norm)).transpose()?,
            order: steps.order.map(|order| stream.buffer_of(order)).transpose()?,
            in_fp8: steps.in_fp8(),
        }))
    }

    /// Its norm, if that is all that it does.
    pub fn plain_norm(&self) -> Option<&Norm> {
        self.norm.as_ref().filter(|_| self.order.is_none() && !self.in_fp8)
    }

    /// Prepares `count` rows of `input`, in `buffers.prepared`.
    ///
    /// # Safety
    /// `rows` is zero for the first rows, or else holds `count` row numbers. The buffers were sized
    /// for that many, and for this width.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        (input, width): (Address, usize),
        (rows, count): (Address, usize),
    ) -> Result<Inputs> {
        let (output, scales) = (buffers.prepared.address(), buffers.scales.address());
        let arguments = Arguments {
            input,
            rows,
            weight: self.norm.as_ref().map_or(0, |norm| norm.weight.address()),
            order: self.order.as_ref().map_or(0, DeviceBuffer::address),
            output,
            scales,
            width: width as i32,
            epsilon: self.norm.as_ref().map_or(0.0, |norm| norm.epsilon),
        };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(stream, [count, 1], &arguments) }?;
        Ok(Inputs { start: output, scales })
    }
}
