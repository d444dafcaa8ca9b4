//! The form and the place of each of a program's matrices on the GPU, in the order of their use.

use std::slice::from_ref;
use std::sync::Arc;

use super::product::{BAND_ROWS, Matrix, PANEL_BYTES, Packing, Storage};
use crate::backend::cuda::Target;
use crate::backend::shared::Matrices;
use crate::device::cuda::Address;
use crate::ops::{Element, Linear, Op, Program, Tensor};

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

    /// Of these rows, without their scales.
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::Wide => 2 * rows * columns,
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
        let all_f16 = program.matrices().all(|matrix| matrix.element == Element::F16);
        let element = if all_f16 { Element::F16 } else { Element::Bf16 };
        let mut placement = Self { element, stacks: Vec::new(), bytes: 0 };
        for op in &program.ops {
            match op {
                Op::Embed(op) => placement.add_table(&op.table, target),
                Op::Linear(linear) => placement.add_linear(linear, target),
                Op::Head(head) if placement.of(from_ref(&head.weight)).next().is_none() => {
                    placement.add_table(&head.weight, target);
                }
                _ => {}
            }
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

    fn add(&mut self, storage: Storage, tensors: &[Arc<Tensor>]) {
        let offset = self.bytes.next_multiple_of(ALIGNMENT);
        let stack = Stack { storage, tensors: tensors.to_vec(), offset };
        self.bytes = stack.end();
        self.stacks.push(stack);
    }

    fn add_table(&mut self, table: &Arc<Tensor>, target: Target) {
        let packed = Some(Storage::of(table, target)).filter(|s| matches!(s, Storage::Packed(_)));
        self.add(packed.unwrap_or(Storage::Wide), from_ref(table));
    }

    /// Only packed matrices can be multiplied apart, and then not those of a gate.
    fn add_linear(&mut self, linear: &Linear, target: Target) {
        let storage = |tensor: &Arc<Tensor>| Storage::of(tensor, target);
        let (weights, first) = (&linear.weights, storage(&linear.weights[0]));
        let is_packed =
            |t: &Arc<Tensor>| matches!(storage(t), Storage::Packed(_)) && t.rows.is_multiple_of(8);
        if weights.iter().all(is_packed) && linear.epilogue.factors() == 1 {
            let joins = |a: &Arc<Tensor>, b: &_| {
                storage(a) == storage(b) && a.rows.is_multiple_of(BAND_ROWS)
            };
            return weights.chunk_by(joins).for_each(|run| self.add(storage(&run[0]), run));
        }
        let alike = weights.iter().all(|t| storage(t) == first && t.rows.is_multiple_of(8));
        self.add(if alike { first } else { Storage::Wide }, weights);
    }
}
