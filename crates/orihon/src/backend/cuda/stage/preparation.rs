//! Launches `prepare.cu`: for the products whose input needs it, and for norms on their own.

use std::sync::Arc;

use super::design::{Design, Loading, address};
use super::kernel::{Kernel, Spec};
use super::product::Inputs;
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops;
use crate::ops::attention::DataType;

pub const CHOICES: &str = include_str!("choices.cuh");

pub struct Norm {
    pub weight: DeviceBuffer,
    bias: Option<DeviceBuffer>,
    pub epsilon: f32,
}

/// What has to be done to some rows.
#[derive(Clone, Copy)]
pub struct Treatment<'a> {
    pub input: DataType,
    pub output: DataType,
    pub width: usize,
    pub norm: Option<&'a ops::Norm>,
    pub order: Option<Order<'a>>,
    pub adds: bool,
    pub scatters: bool,
    /// Multiplies the output last.
    pub gain: f32,
}

/// In which the columns are taken.
#[derive(Clone, Copy)]
pub enum Order<'a> {
    One(&'a [u32]),
    /// Those of this product of each expert.
    OfExperts(&'a ops::Experts, usize),
}

pub struct Preparation {
    kernel: Arc<Kernel>,
    norm: Option<Norm>,
    order: Option<DeviceBuffer>,
    has_block_for_each_copy: bool,
    /// Whether it only takes an RMS norm from f32 to 16 bits.
    is_plain: bool,
    width: usize,
    gain: f32,
}

/// The rows that a preparation reads.
#[derive(Clone, Copy, Default)]
pub struct Rows {
    pub start: Address,
    pub count: usize,
    /// Zero for the first rows, or else a list of their numbers.
    pub numbers: Address,
    /// For a preparation that scatters.
    pub choices: Choices,
    /// Of rows that are gathered by expert: the table of their segments, and the rows of each.
    pub segments: (Address, u32),
}

/// As in `choices.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Choices {
    pub of_rows: Address,
    pub starts: Address,
    pub live: Address,
    pub chosen: u32,
}

#[repr(C)]
struct Arguments {
    input: Address,
    rows: Address,
    weight: Address,
    bias: Address,
    order: Address,
    output: Address,
    scales: Address,
    segments: Address,
    choices: Choices,
    width: u32,
    epsilon: f32,
    gain: f32,
    segment_rows: u32,
}

impl Norm {
    pub fn new(loading: Loading, norm: &ops::Norm) -> Result<Self> {
        Ok(Self {
            weight: loading.stream.buffer_of(&norm.weight)?,
            bias: loading.optional(&norm.bias)?,
            epsilon: norm.epsilon,
        })
    }
}

impl Rows {
    pub fn first(start: Address, count: usize) -> Self {
        Self { start, count, ..Self::default() }
    }
}

impl<'a> Treatment<'a> {
    /// It only changes the format.
    pub fn new(input: DataType, output: DataType, width: usize) -> Self {
        let (norm, order, adds, scatters) = Default::default();
        Self { input, output, width, norm, order, adds, scatters, gain: 1.0 }
    }

    /// Each run of the op's input counts as a row.
    pub fn of_norm(design: Design, op: &'a ops::Normalise) -> Self {
        let [input, output] = [op.input, op.output].map(|buffer| design.format_of(buffer));
        let plain = Self::new(input, output, op.norm.weight.len());
        Self { norm: Some(&op.norm), adds: op.input != op.output, gain: op.scale, ..plain }
    }

    fn centres(&self) -> bool {
        self.norm.is_some_and(|norm| norm.bias.is_some())
    }

    pub fn order_bytes(&self) -> usize {
        let count = |order| if let Order::OfExperts(op, _) = order { op.routed.len() } else { 1 };
        4 * self.width * self.order.map_or(0, count)
    }

    fn is_by_expert(&self) -> bool {
        matches!(self.order, Some(Order::OfExperts(..)))
    }

    /// `None` if there is nothing to do.
    pub fn spec(&self) -> Option<Spec> {
        let threads = if self.width <= 4096 { 256 } else { 512 };
        (self.norm.is_some() || self.order.is_some() || self.input != self.output).then(|| {
            Spec::new(&[CHOICES, include_str!("prepare.cu")], "prepare", threads)
                .define("RUNS", self.width.div_ceil(8 * threads))
                .format("INPUT", self.input)
                .format("OUTPUT", self.output)
                .define("NORMS", self.norm.is_some())
                .define("CENTRES", self.centres())
                .define("ORDERS", self.order.is_some())
                .define("BY_EXPERT", self.is_by_expert())
                .define("ADDS", self.adds)
                .define("SCATTERS", self.scatters)
                .early()
        })
    }
}

impl Preparation {
    pub fn new(loading: Loading, treatment: Treatment) -> Result<Option<Self>> {
        let Some(spec) = treatment.spec() else { return Ok(None) };
        let narrows =
            (treatment.input, treatment.output) == (DataType::F32, loading.design.format());
        let order = treatment.order.and_then(|order| match order {
            Order::One(order) => Some(order.into()),
            Order::OfExperts(op, half) => op.input_orders(half),
        });
        Ok(Some(Self {
            kernel: loading.kernels.get(&spec),
            norm: treatment.norm.map(|norm| Norm::new(loading, norm)).transpose()?,
            order: order.map(|order| loading.stream.buffer_of(&order)).transpose()?,
            has_block_for_each_copy: treatment.scatters && treatment.is_by_expert(),
            is_plain: narrows && treatment.order.is_none() && !treatment.centres(),
            width: treatment.width,
            gain: treatment.gain,
        }))
    }

    /// Its RMS norm, if that is all that it does.
    pub fn plain_norm(&self) -> Option<&Norm> {
        self.norm.as_ref().filter(|_| self.is_plain)
    }

    /// # Safety
    /// The rows have this width, and `to` has room for them.
    pub unsafe fn launch(&self, stream: &Stream, rows: Rows, to: Inputs) -> Result<Inputs> {
        let norm = self.norm.as_ref();
        let arguments = Arguments {
            input: rows.start,
            rows: rows.numbers,
            weight: norm.map_or(0, |norm| norm.weight.address()),
            bias: norm.map_or(0, |norm| address(&norm.bias)),
            order: address(&self.order),
            output: to.start,
            scales: to.scales,
            segments: rows.segments.0,
            choices: rows.choices,
            width: self.width as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            gain: self.gain,
            segment_rows: rows.segments.1,
        };
        let copies = if self.has_block_for_each_copy { rows.choices.chosen as usize } else { 1 };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(stream, [rows.count, copies], &arguments) }.map(|()| to)
    }
}
