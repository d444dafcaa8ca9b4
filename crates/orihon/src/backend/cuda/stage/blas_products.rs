//! cuBLASLt's products, each followed by a kernel for its epilogue.

use std::sync::Arc;

use super::blas::{Blas, Shape};
use super::buffers::Buffers;
use super::data_type;
use super::design::Loading;
use super::kernel::{Kernel, Spec};
use super::product::{Epilogue, Matrix, Results};
use super::rowwise::{self, Arguments};
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::Element;

pub struct BlasProducts {
    element: Element,
    blas: Blas,
    add_bias: Arc<Kernel>,
    add_bias_in_f32: Arc<Kernel>,
    activate: Arc<Kernel>,
}

impl BlasProducts {
    pub fn specs(element: Element) -> [Spec; 3] {
        ["add_bias", "add_bias_in_f32", "activate"]
            .map(|entry| rowwise::spec(entry, data_type(element)))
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
            finish.map_or(Ok(()), |kernel| rowwise::launch(kernel, stream, shape.rows, arguments))
        }
    }
}
