//! The form and the place of each of a program's matrices on the GPU, in the order of their use.

use std::slice::from_ref;
use std::sync::Arc;

use super::product::{BAND_ROWS, Matrix, PANEL_BYTES, Packing, Storage};
use crate::backend::cuda::Target;
use crate::backend::shared::Matrices;
use crate::device::cuda::Address;
use crate::ops::{Buffer, Element, Epilogue, Linear, Lookup, Op, Program, Tensor};

const ALIGNMENT: usize = 256;

pub struct Placement {
    /// Of the activations, and of the wide matrices.
    pub element: Element,
    pub stacks: Vec<Stack>,
    pub bytes: usize,
}

/// Tensors that lie end to end in one form, and so are one matrix. Any scales follow them.
pub struct Stack {
    pub storage: Storage,
    pub tensors: Vec<Arc<Tensor>>,
    offset: usize,
}

impl Storage {
    /// The form that keeps a tensor small, if there is one.
    fn of(tensor: &Tensor, target: Target) -> Self {
        let fp8_fits =
            target.on_hopper && tensor.columns.is_multiple_of(16) && tensor.rows.is_multiple_of(8);
        match (tensor.element, tensor.fp8_tile().filter(|_| fp8_fits)) {
            (Element::Quant(quant), _) => Self::Packed(Packing(quant)),
            (_, Some([_, columns])) if columns >= tensor.columns => {
                Self::Fp8 { panel_scales: false }
            }
            (_, Some([rows, PANEL_BYTES])) if rows.is_multiple_of(8) => {
                Self::Fp8 { panel_scales: true }
            }
            _ => Self::Wide,
        }
    }

    pub fn is_packed(self) -> bool {
        matches!(self, Self::Packed(_))
    }

    /// Of these rows, without their scales.
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::Wide => 2 * rows * columns,
            Self::Floats => 4 * rows * columns,
            Self::Fp8 { .. } => rows * columns,
            Self::Packed(packing) => packing.bytes(rows, columns),
        }
    }

    /// For each eight rows.
    pub fn scales(self, columns: usize) -> usize {
        match self {
            Self::Fp8 { panel_scales: true } => columns.div_ceil(PANEL_BYTES).next_multiple_of(4),
            Self::Fp8 { panel_scales: false } => 8,
            _ => 0,
        }
    }
}

impl Stack {
    fn height(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.rows).sum()
    }

    /// The offsets of a row's codes and of its scales. The row starts a band of its tensor.
    pub fn offsets(&self, tensor: usize, row: usize) -> [usize; 2] {
        let (storage, width) = (self.storage, self.tensors[0].columns);
        let bytes = |tensors: &[Arc<Tensor>]| -> usize {
            tensors.iter().map(|tensor| storage.bytes(tensor.rows, width)).sum()
        };
        let rows: usize = self.tensors[..tensor].iter().map(|tensor| tensor.rows).sum();
        let codes = bytes(&self.tensors[..tensor]) + storage.bytes(row, width);
        let scales = bytes(&self.tensors) + (rows + row) / 8 * storage.scales(width) * 4;
        [self.offset + codes, self.offset + scales]
    }

    fn end(&self) -> usize {
        self.offsets(self.tensors.len(), 0)[1]
    }

    /// Given the address of all weights.
    pub fn matrix(&self, base: Address) -> Matrix {
        let [start, scales] = self.offsets(0, 0).map(|offset| base + offset as u64);
        let (height, width) = (self.height(), self.tensors[0].columns);
        Matrix { storage: self.storage, start, scales, height, width }
    }
}

impl Placement {
    pub fn new(program: &Program, target: Target) -> Self {
        let mut placement = Self { element: Element::Bf16, stacks: Vec::new(), bytes: 0 };
        // GGUF files of any type have these in f32, and so they do not decide the element.
        let mut small = Vec::new();
        for op in &program.ops {
            match op {
                Op::Embed(op) if op.by == Lookup::Token => placement.add_table(&op.table, target),
                Op::Embed(op) => {
                    placement.add(Storage::Wide, from_ref(&op.table));
                    small.push(&op.table);
                }
                Op::Linear(op) if op.is_router() => {
                    placement.add(Storage::Floats, &op.weights);
                    small.extend(&op.weights);
                }
                Op::Linear(op) => placement.add_linear(op, target),
                Op::PerHead(op) => placement.add(Storage::Wide, &op.weights),
                Op::Experts(op) => {
                    for half in 0..2 {
                        let all = op.routed.iter().flat_map(|expert| &expert[half].weights);
                        placement.add_together(&Vec::from_iter(all.cloned()), target);
                    }
                    op.shared.iter().flatten().for_each(|own| placement.add_linear(own, target));
                }
                Op::Head(head) => placement.add_table(&head.weight, target),
                _ => {}
            }
        }
        // An encoder normalises after every sum, so f16's digits serve it better than range.
        let is_encoder = program.is_encoder();
        let suits = |element| element == Element::F16 || (is_encoder && element == Element::F32);
        let mut others = program.matrices().filter(|matrix| !suits(matrix.element));
        // Nothing in training kept a result small if a norm follows it, and Gemma's outgrow f16.
        let is_unbounded = |op: &Op| matches!(op, Op::Normalise(op) if op.input == Buffer::Branch);
        if !program.ops.iter().any(is_unbounded)
            && others.all(|matrix| small.iter().any(|own| Arc::ptr_eq(own, matrix)))
        {
            placement.element = Element::F16;
        }
        placement
    }

    /// The stacks that hold these tensors.
    pub fn of<'a>(&'a self, tensors: &'a [Arc<Tensor>]) -> impl Iterator<Item = &'a Stack> {
        let is_theirs = |stack: &&Stack| tensors.iter().any(|t| Arc::ptr_eq(t, &stack.tensors[0]));
        self.stacks.iter().filter(is_theirs)
    }

    /// The end of the last of these tensors.
    pub fn end_of(&self, tensors: &[Arc<Tensor>]) -> usize {
        self.of(tensors).last().map_or(0, Stack::end)
    }

    pub fn offsets(&self) -> Matrices {
        let of_stack = |stack: &Stack| {
            let place =
                |(index, tensor): (_, &Arc<Tensor>)| (tensor.clone(), stack.offsets(index, 0)[0]);
            Vec::from_iter(stack.tensors.iter().enumerate().map(place))
        };
        self.stacks.iter().flat_map(of_stack).collect()
    }

    /// The coarsest format of any product's input.
    pub fn coarsest(&self) -> Element {
        let in_fp8 = self.stacks.iter().any(|stack| matches!(stack.storage, Storage::Fp8 { .. }));
        if in_fp8 { Element::Fp8 } else { self.element }
    }

    /// A tensor that does not keep its own format.
    pub fn converted(&self) -> Option<&Tensor> {
        let wide = self.stacks.iter().filter(|stack| stack.storage == Storage::Wide);
        let differs =
            |tensor: &&Tensor| tensor.element != self.element || tensor.fp8_tile().is_some();
        wide.flat_map(|stack| &stack.tensors).map(|tensor| &**tensor).find(differs)
    }

    /// Does nothing if an earlier op has the same weights.
    fn add(&mut self, storage: Storage, tensors: &[Arc<Tensor>]) {
        if self.of(&tensors[..1]).next().is_none() {
            self.push(storage, tensors);
        }
    }

    fn push(&mut self, storage: Storage, tensors: &[Arc<Tensor>]) {
        let offset = self.bytes.next_multiple_of(ALIGNMENT);
        let stack = Stack { storage, tensors: tensors.to_vec(), offset };
        self.bytes = stack.end();
        self.stacks.push(stack);
    }

    fn add_table(&mut self, table: &Arc<Tensor>, target: Target) {
        let packed = Some(Storage::of(table, target)).filter(|own| own.is_packed());
        self.add(packed.unwrap_or(Storage::Wide), from_ref(table));
    }

    /// Packed matrices can be multiplied apart, unless they are a gate's. Wide ones may end such a
    /// stack where cuBLASLt can write their columns, since Qwen3.5 keeps two unquantised.
    fn add_linear(&mut self, linear: &Linear, target: Target) {
        let (storage, weights) =
            (|tensor: &Arc<Tensor>| Storage::of(tensor, target), &linear.weights);
        let is_packed = |t: &&Arc<Tensor>| storage(t).is_packed() && t.rows.is_multiple_of(8);
        let (packed, rest) = weights.split_at(weights.iter().take_while(is_packed).count());
        let column: usize = packed.iter().map(|tensor| tensor.rows).sum();
        let can_end = (linear.epilogue, &linear.bias) == (Epilogue::Store, &None)
            && (2 * column).is_multiple_of(ALIGNMENT);
        if packed.is_empty() || linear.epilogue.factors() > 1 || !(rest.is_empty() || can_end) {
            self.add_together(weights, target);
        } else if self.of(weights).next().is_none() {
            let joins = |a: &Arc<Tensor>, b: &_| {
                storage(a) == storage(b) && a.rows.is_multiple_of(BAND_ROWS)
            };
            packed.chunk_by(joins).for_each(|run| self.push(storage(&run[0]), run));
            if !rest.is_empty() {
                self.push(Storage::Wide, rest);
            }
        }
    }

    /// In one form, which is their own if they agree on it.
    fn add_together(&mut self, tensors: &[Arc<Tensor>], target: Target) {
        let first = Storage::of(&tensors[0], target);
        let keeps = |t: &Arc<Tensor>| Storage::of(t, target) == first && t.rows.is_multiple_of(8);
        self.add(if tensors.iter().all(keeps) { first } else { Storage::Wide }, tensors);
    }
}
