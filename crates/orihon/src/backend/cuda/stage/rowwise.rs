//! Launches `rowwise.cu`: cuBLASLt's products with their epilogues, and gates.

use std::sync::Arc;

use super::blas::{Blas, Shape};
use super::buffers::Buffers;
use super::data_type;
use super::design::{Design, Loading};
use super::kernel::{Kernel, Spec};
use super::product::{ACTIVATION, Curve, Epilogue, Matrix, Results};
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::attention::DataType;
use crate::ops::{Buffer, Element};

const THREADS: usize = 256;

#[derive(Default)]
#[repr(C)]
struct Arguments {
    other: Address,
    bias: Address,
    output: Address,
    width: u32,
    other_width: u32,
    curve: Curve,
    limit: f32,
}

/// cuBLASLt's products.
pub struct BlasProducts {
    element: Element,
    blas: Blas,
    add_bias: Arc<Kernel>,
    add_bias_in_f32: Arc<Kernel>,
    activate: Arc<Kernel>,
}

/// Multiplies 16-bit rows by some columns of another buffer.
pub struct Gates {
    kernel: Arc<Kernel>,
    buffer: Buffer,
    /// In bytes.
    offset: usize,
    stride: usize,
}

fn spec(entry: &'static str, format: DataType) -> Spec {
    let sources = [ACTIVATION, include_str!("rowwise.cu")];
    Spec::new(&sources, entry, THREADS).format("FORMAT", format).early()
}

/// # Safety
/// The arguments lead to this many rows.
unsafe fn launch(
    kernel: &Kernel,
    stream: &Stream,
    rows: usize,
    arguments: Arguments,
) -> Result<()> {
    let grid = [rows, (arguments.width as usize).div_ceil(8 * THREADS)];
    // SAFETY: the caller's promise.
    unsafe { kernel.launch(stream, grid, &arguments) }
}

impl BlasProducts {
    pub fn specs(element: Element) -> [Spec; 3] {
        ["add_bias", "add_bias_in_f32", "activate"].map(|entry| spec(entry, data_type(element)))
    }

    pub fn new(loading: Loading, blas: Blas) -> Self {
        let element = loading.design.placement.element;
        let [add_bias, add_bias_in_f32, activate] =
            Self::specs(element).map(|spec| loading.kernels.get(&spec));
        Self { element, blas, add_bias, add_bias_in_f32, activate }
    }

    /// # Safety
    /// The matrix is wide, and the addresses lead to tensors of these sizes.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        matrix: &Matrix,
        inputs: Address,
        results: Results,
    ) -> Result<()> {
        let Results { output, bias, epilogue, width, curve, limit, .. } = results;
        let biasing = |kernel| (bias != 0).then_some(kernel);
        let (product, result, finish) = match epilogue {
            Epilogue::Store => (output, self.element, biasing(&self.add_bias)),
            Epilogue::Activate => (output, self.element, Some(&self.activate)),
            Epilogue::Gate => (buffers.gates.address(), self.element, Some(&self.activate)),
            Epilogue::Add | Epilogue::StoreF32 => {
                (output, Element::F32, biasing(&self.add_bias_in_f32))
            }
            Epilogue::Rotate | Epilogue::AddAndWeigh => unreachable!("only our kernels fuse"),
        };
        let shape = Shape {
            rows: results.rows as usize,
            width: matrix.width,
            height: matrix.height,
            operands: self.element,
            result,
            result_stride: results.stride as usize / epilogue.bytes() * epilogue.factors(),
            accumulate: epilogue == Epilogue::Add,
        };
        let other_width = matrix.height as u32;
        let arguments =
            Arguments { other: product, bias, output, width, other_width, curve, limit };
        // SAFETY: the caller's promise.
        unsafe {
            self.blas.multiply(stream, shape, [matrix.start, inputs, product])?;
            finish.map_or(Ok(()), |kernel| launch(kernel, stream, shape.rows, arguments))
        }
    }
}

impl Gates {
    /// Those in `Qkv` go through a sigmoid first.
    pub fn spec(design: Design, buffer: Buffer) -> Spec {
        let entry = if buffer == Buffer::Qkv { "multiply_by_sigmoid" } else { "multiply_by" };
        spec(entry, design.format())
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
        unsafe { launch(&self.kernel, stream, rows, arguments) }
    }
}
