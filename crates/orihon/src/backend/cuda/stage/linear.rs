//! The ops that read weights, and the choice of a kernel for each of their products.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::blas::Blas;
use super::buffers::Buffers;
use super::kernel::{Kernels, Spec};
use super::placement::Placement;
use super::preparation::{Preparation, Steps};
use super::product::{Epilogue, Inputs, Matrix, Packed, Results, Storage, Tiled};
use super::rowwise::{self, Rowwise};
use super::weights::Weights;
use super::{Setting, data_type};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Gpu, Stream};
use crate::ops::{self, Buffer, Op, Program, Tensor};

/// With more rows, quantised weights are widened once for all of them.
const MOST_PACKED_ROWS: usize = 128;

/// Some tensors of the program on the GPU.
pub struct Stacked {
    /// Several only if they are packed.
    pub matrices: Vec<Matrix>,
    /// The address after them.
    pub end: Address,
}

/// A product, with what is done to its input.
pub struct Product {
    pub weights: Stacked,
    pub preparation: Option<Preparation>,
}

pub struct Linear {
    pub product: Product,
    pub input: Buffer,
    bias: Option<DeviceBuffer>,
    epilogue: Epilogue,
    pub output: Buffer,
    output_width: usize,
}

/// The kernels for all products of a program.
pub struct Multiplier {
    deterministic: bool,
    rowwise: Rowwise,
    tiled: HashMap<Storage, Tiled>,
    packed: HashMap<Storage, Packed>,
    /// For the weights of any one op, in bf16.
    widened: DeviceBuffer,
}

/// The weights of an op that multiplies, and what it does to its input.
fn operands<'a>(op: &'a Op, placement: &Placement) -> Option<(&'a [Arc<Tensor>], Steps<'a>)> {
    let (norm, order, weights) = match op {
        Op::Linear(op) => (op.norm.as_ref(), op.input_order.as_deref(), &op.weights[..]),
        Op::Head(head) => (Some(&head.norm), None, std::slice::from_ref(&head.weight)),
        _ => return None,
    };
    let storage = placement.of(weights).next()?.storage;
    Some((weights, Steps { norm, order, storage, width: weights[0].columns }))
}

impl Stacked {
    pub fn new(weights: &Weights, tensors: &[Arc<Tensor>]) -> Self {
        let (placement, start) = (&weights.placement, weights.start());
        let matrices = placement.of(tensors).map(|stack| stack.matrix(start)).collect();
        Self { matrices, end: start + placement.end_of(tensors) as u64 }
    }
}

impl Product {
    /// Of a linear op, or of the head.
    pub fn new(stream: &Stream, kernels: &Kernels, op: &Op, weights: &Weights) -> Result<Self> {
        let (tensors, steps) = operands(op, &weights.placement).expect("the op multiplies");
        let preparation = Preparation::new(stream, kernels, steps, weights.placement.element)?;
        Ok(Self { weights: Stacked::new(weights, tensors), preparation })
    }
}

impl Linear {
    pub fn new(stream: &Stream, op: &ops::Linear, product: Product) -> Result<Self> {
        Ok(Self {
            product,
            input: op.input,
            bias: op.bias.as_ref().map(|bias| stream.buffer_of(bias)).transpose()?,
            epilogue: match op.epilogue {
                ops::Epilogue::Store => Epilogue::Store,
                ops::Epilogue::Add => Epilogue::Add,
                ops::Epilogue::Gate(ops::Activation::Silu) => Epilogue::Gate,
                _ => unreachable!("the op is supported"),
            },
            output: op.output,
            output_width: op.output_width(),
        })
    }

    pub fn results(&self, buffers: &Buffers, rows: usize) -> Results {
        let mut results =
            Results::new(buffers.of(self.output), [rows, self.output_width], self.epilogue);
        results.bias = self.bias.as_ref().map_or(0, DeviceBuffer::address);
        results
    }
}

impl Multiplier {
    pub fn specs(program: &Program, placement: &Placement, setting: Setting) -> Vec<Spec> {
        let element = placement.element;
        let steps = program.ops.iter().filter_map(|op| operands(op, placement));
        let mut specs = Vec::from_iter(steps.filter_map(|(_, steps)| steps.spec(element)));
        specs.extend(rowwise::specs(element));
        for storage in Self::storages(program, placement, setting) {
            match storage {
                Storage::Packed(packing) => specs.extend(Packed::specs(packing, setting.target)),
                _ => specs.extend(Tiled::specs(storage, data_type(element))),
            }
        }
        specs
    }

    /// Those that need kernels of our own.
    fn storages(program: &Program, placement: &Placement, setting: Setting) -> Vec<Storage> {
        let widens = Self::bytes(program, placement, setting) > 0;
        let stored = placement.stacks.iter().map(|stack| stack.storage);
        let all = HashSet::<_>::from_iter(stored.chain(widens.then_some(Storage::Wide)));
        all.into_iter().filter(|&s| setting.target.on_hopper || s != Storage::Wide).collect()
    }

    /// Of the widened weights. A deterministic product always takes the same kernel.
    pub fn bytes(program: &Program, placement: &Placement, setting: Setting) -> usize {
        let is_packed = |op: &&Op| {
            operands(op, placement).is_some_and(|own| matches!(own.1.storage, Storage::Packed(_)))
        };
        let bytes = program.ops.iter().filter(is_packed).map(|op| match op {
            Op::Linear(linear) => Storage::Wide.bytes(linear.rows(), linear.weights[0].columns),
            _ => 0,
        });
        bytes.max().filter(|_| !setting.deterministic).unwrap_or(0)
    }

    pub fn new(
        (gpu, kernels, blas): (&Gpu, &Kernels, Blas),
        program: &Program,
        placement: &Placement,
        setting: Setting,
    ) -> Result<Self> {
        let (mut tiled, mut packed, target) = (HashMap::new(), HashMap::new(), setting.target);
        for storage in Self::storages(program, placement, setting) {
            if let Storage::Packed(packing) = storage {
                packed.insert(storage, Packed::new(kernels, target, packing));
            } else {
                let format = data_type(placement.element);
                tiled.insert(storage, Tiled::new(kernels, target, storage, format));
            }
        }
        Ok(Self {
            deterministic: setting.deterministic,
            rowwise: Rowwise::new(kernels, blas, placement.element),
            tiled,
            packed,
            widened: DeviceBuffer::new(gpu, Self::bytes(program, placement, setting))?,
        })
    }

    /// Whether few rows of it go to a kernel that can fuse. That rounds in other places.
    pub fn can_fuse(&self, product: &Product) -> bool {
        let storage = product.weights.matrices[0].storage;
        !self.deterministic
            && (self.tiled.contains_key(&storage) || self.packed.contains_key(&storage))
    }

    /// # Safety
    /// As for [`Rowwise::embed`].
    pub unsafe fn embed(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        table: &Stacked,
        (inputs, rows): (Address, usize),
    ) -> Result<()> {
        let (table, tokens) = (&table.matrices[0], (buffers.tokens.address(), rows));
        let packed = self.packed.get(&table.storage);
        // SAFETY: the caller's promise.
        unsafe {
            self.rowwise.embed(stream, buffers, packed.is_none().then_some(table), inputs, rows)?;
            packed.map_or(Ok(()), |own| {
                own.look_up(stream, table, tokens, buffers.of(Buffer::Hidden))
            })
        }
    }

    /// `chosen` is zero for the first rows of the input, or else holds their numbers.
    ///
    /// # Safety
    /// The buffers and the results fit the product, and its weights have arrived.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        product: &Product,
        (input, chosen): (Buffer, Address),
        results: Results,
    ) -> Result<()> {
        let (matrices, rows) = (&product.weights.matrices, results.rows as usize);
        let (first, input) = (matrices[0], buffers.of(input));
        let stays_packed =
            self.deterministic || rows <= MOST_PACKED_ROWS || results.epilogue == Epilogue::Logits;
        // SAFETY: the caller's promise, and `widened` holds the weights of any op but the head.
        unsafe {
            let inputs = match &product.preparation {
                _ if results.ends_a_norm() => Inputs { start: results.norm.weighed, scales: 0 },
                Some(own) => own.launch(stream, buffers, (input, first.width), (chosen, rows))?,
                None => Inputs { start: input, scales: 0 },
            };
            if !matches!(first.storage, Storage::Packed(_)) {
                return self.multiply_rows(stream, buffers, (&first, true), inputs, results);
            }
            let (start, mut height) = (self.widened.address(), 0);
            for matrix in matrices {
                let packed = &self.packed[&matrix.storage];
                if stays_packed {
                    packed.multiply(
                        stream,
                        matrix,
                        inputs.start,
                        results.of_part(height, matrix),
                    )?;
                } else {
                    let place = start + Storage::Wide.bytes(height, first.width) as u64;
                    packed.widen(stream, (matrix, results.epilogue.factors()), place)?;
                }
                height += matrix.height;
            }
            if stays_packed {
                return Ok(());
            }
            let widened = Matrix { storage: Storage::Wide, start, height, ..first };
            self.multiply_rows(stream, buffers, (&widened, false), inputs, results)
        }
    }

    /// # Safety
    /// As for [`Tiled::multiply`].
    unsafe fn multiply_rows(
        &mut self,
        stream: &Stream,
        buffers: &Buffers,
        (matrix, constant): (&Matrix, bool),
        inputs: Inputs,
        results: Results,
    ) -> Result<()> {
        let has_choice = matrix.storage == Storage::Wide && !self.deterministic;
        let tiled = self.tiled.get(&matrix.storage);
        // SAFETY: the caller's promise.
        unsafe {
            match tiled.filter(|_| !has_choice || !cublas_is_faster(&results)) {
                Some(tiled) => tiled.multiply(stream, (matrix, constant), inputs, results),
                None => self.rowwise.multiply(stream, buffers, matrix, inputs.start, results),
            }
        }
    }
}

/// A gate never is, and so Hopper has no buffer for its halves.
fn cublas_is_faster(results: &Results) -> bool {
    results.rows > 64 && results.epilogue != Epilogue::Gate
}
