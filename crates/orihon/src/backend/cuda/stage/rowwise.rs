//! Launches the embedding, and cuBLASLt's products with their epilogues.

use std::sync::Arc;

use super::blas::{Blas, Shape};
use super::buffers::Buffers;
use super::data_type;
use super::kernel::{Kernel, Kernels, Spec};
use super::product::{Epilogue, Matrix, Results};
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::{Buffer, Element};

const THREADS: usize = 256;
const ENTRIES: [&str; 4] = ["embed", "add_bias", "add_bias_to_hidden", "silu_gate"];

pub fn specs(element: Element) -> [Spec; 4] {
    ENTRIES.map(|entry| {
        Spec::new(&[include_str!("rowwise.cu")], entry, THREADS)
            .format("FORMAT", data_type(element))
    })
}

/// Launches what `rowwise.cu` holds. Callers promise that no more than the buffers' rows are named.
pub struct Rowwise {
    element: Element,
    blas: Blas,
    embed: Arc<Kernel>,
    add_bias: Arc<Kernel>,
    add_bias_to_hidden: Arc<Kernel>,
    silu_gate: Arc<Kernel>,
}

#[repr(C)]
struct EmbedArguments {
    inputs: Address,
    sampled: Address,
    table: Address,
    tokens: Address,
    hidden: Address,
    width: i32,
}

#[repr(C)]
struct EpilogueArguments {
    product: Address,
    bias: Address,
    output: Address,
    width: i32,
}

impl Rowwise {
    pub fn new(kernels: &Kernels, blas: Blas, element: Element) -> Self {
        let [embed, add_bias, add_bias_to_hidden, silu_gate] =
            specs(element).map(|spec| kernels.get(&spec));
        Self { element, blas, embed, add_bias, add_bias_to_hidden, silu_gate }
    }

    /// Fills `buffers.tokens`, and with a `table` also the residual stream.
    ///
    /// # Safety
    /// `inputs` holds an input for each of `rows`, which names a row of `table` or a sampled token.
    pub unsafe fn embed(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        table: Option<&Matrix>,
        inputs: Address,
        rows: usize,
    ) -> Result<()> {
        let arguments = EmbedArguments {
            inputs,
            sampled: buffers.sampled.address(),
            table: table.map_or(0, |table| table.start),
            tokens: buffers.tokens.address(),
            hidden: buffers.of(Buffer::Hidden),
            width: table.map_or(0, |table| table.width as i32),
        };
        // SAFETY: the caller's promise.
        unsafe { self.embed.launch(stream, [rows, 1], &arguments) }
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
        let Results { output, bias, epilogue, .. } = results;
        let (rows, width) = (results.rows as usize, results.width as usize);
        let biasing = |kernel| (bias != 0).then_some(kernel);
        let (product, result, finish) = match epilogue {
            Epilogue::Store => (output, self.element, biasing(&self.add_bias)),
            Epilogue::Gate => (buffers.gates.address(), self.element, Some(&self.silu_gate)),
            Epilogue::Add => (output, Element::F32, biasing(&self.add_bias_to_hidden)),
            Epilogue::Logits => (output, Element::F32, None),
            Epilogue::Rotate | Epilogue::AddAndWeigh => unreachable!("only our kernels fuse"),
        };
        let shape = Shape {
            rows,
            width: matrix.width,
            height: matrix.height,
            operands: self.element,
            result,
            result_stride: results.stride as usize / epilogue.bytes() * epilogue.factors(),
            accumulate: epilogue == Epilogue::Add,
        };
        let arguments = EpilogueArguments { product, bias, output, width: width as i32 };
        // SAFETY: the caller's promise.
        unsafe {
            self.blas.multiply(stream, shape, [matrix.start, inputs, product])?;
            finish.map_or(Ok(()), |kernel| {
                kernel.launch(stream, [rows, width.div_ceil(8 * THREADS)], &arguments)
            })
        }
    }
}
