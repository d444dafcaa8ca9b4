//! A program's products with weights: what each needs, and what it has on the GPU.

use std::slice::from_ref;
use std::sync::Arc;

use super::design::{Design, Loading, address};
use super::preparation::{Order, Preparation, Rows, Treatment};
use super::product::{Curve, Epilogue, Inputs, Matrix, Results, Storage};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::attention::DataType;
use crate::ops::{self, Activation, Buffer, Op, Tensor};

/// Some tensors of the program on the GPU.
pub struct Stacked {
    /// Several only if some are packed.
    pub matrices: Vec<Matrix>,
    /// The address after them.
    pub end: Address,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Layer,
    /// Too large to be widened.
    Head,
    /// A matrix for each expert, and segments of rows for them.
    Experts,
}

/// All that a product needs. Of experts, it names the weights of the first.
pub struct Outline<'a> {
    pub weights: &'a [Arc<Tensor>],
    pub biases: Vec<&'a [f32]>,
    pub treatment: Treatment<'a>,
    epilogue: Epilogue,
    /// A product without one takes the program's first, so that it needs no kernels of its own.
    pub activation: Activation,
    pub role: Role,
    /// Whether its packed weights are widened for many rows. A deterministic product always takes
    /// the same kernel.
    pub widens: bool,
}

/// A product, with what is done to its input.
pub struct Product {
    pub weights: Stacked,
    pub preparation: Option<Preparation>,
    pub widens: bool,
    bias: Option<DeviceBuffer>,
    /// With no rows yet.
    results: Results,
}

impl Stacked {
    pub fn new(loading: Loading, tensors: &[Arc<Tensor>]) -> Self {
        let (placement, start) = (loading.design.placement, loading.weights);
        let matrices = placement.of(tensors).map(|stack| stack.matrix(start)).collect();
        Self { matrices, end: start + placement.end_of(tensors) as u64 }
    }
}

impl<'a> Outline<'a> {
    /// Of every product of the program, but for routers and matrices for each head.
    pub fn all(design: Design<'a>) -> impl Iterator<Item = Self> {
        design.program.ops.iter().flat_map(move |op| match op {
            Op::Linear(op) if !op.is_router() => vec![Self::of_linear(design, op)],
            Op::Head(head) => vec![Self::of_head(design, head)],
            Op::Experts(op) => {
                let shared = Self::of_shared(design, op).into_iter().flatten();
                Self::of_routed(design, op).into_iter().chain(shared).collect()
            }
            _ => Vec::new(),
        })
    }

    fn new(design: Design, input: Buffer, weights: &'a [Arc<Tensor>], role: Role) -> Self {
        let in_fp8 = |storage| matches!(storage, Storage::Fp8 { .. });
        let in_fp8 = design.placement.of(weights).any(|stack| in_fp8(stack.storage));
        let operand = if in_fp8 { DataType::Fp8 } else { design.format() };
        let treatment = Treatment::new(design.format_of(input), operand, weights[0].columns);
        let mut linears = design.program.ops.iter().flat_map(Op::linears);
        let activation =
            linears.find_map(|op| op.epilogue.activation()).unwrap_or(Activation::Silu);
        let is_packed = design.placement.of(weights).any(|stack| stack.storage.is_packed());
        let widens = is_packed && role == Role::Layer && !design.setting.deterministic;
        let (biases, epilogue) = (Vec::new(), Epilogue::StoreF32);
        Self { weights, biases, treatment, epilogue, activation, role, widens }
    }

    pub fn of_head(design: Design, head: &'a ops::Head) -> Self {
        let bare = Self::new(design, Buffer::Hidden, from_ref(&head.weight), Role::Head);
        Self { treatment: Treatment { norm: Some(&head.norm), ..bare.treatment }, ..bare }
    }

    pub fn of_linear(design: Design, op: &'a ops::Linear) -> Self {
        Self::between(design, op, [op.input, op.output])
    }

    /// As if it read and wrote these buffers.
    fn between(design: Design, op: &'a ops::Linear, [input, output]: [Buffer; 2]) -> Self {
        let bare = Self::new(design, input, &op.weights, Role::Layer);
        Self {
            biases: Vec::from_iter(op.bias.as_deref()),
            treatment: Treatment {
                norm: op.norm.as_ref(),
                order: op.input_order.as_deref().map(Order::One),
                ..bare.treatment
            },
            epilogue: match op.epilogue {
                ops::Epilogue::Store if design.format_of(output) == DataType::F32 => {
                    Epilogue::StoreF32
                }
                ops::Epilogue::Store => Epilogue::Store,
                ops::Epilogue::Add => Epilogue::Add,
                ops::Epilogue::Gate(_) => Epilogue::Gate,
                ops::Epilogue::Activate(_) | ops::Epilogue::GateLayerInput(..) => {
                    Epilogue::Activate
                }
            },
            activation: op.epilogue.activation().unwrap_or(bare.activation),
            ..bare
        }
    }

    fn of_expert(design: Design, op: &'a ops::Experts, [gate, down]: &'a ops::Expert) -> [Self; 2] {
        let mut gate = Self::between(design, gate, [Buffer::Hidden, Buffer::Inner]);
        gate.treatment.norm = Some(&op.norm);
        [gate, Self::between(design, down, [Buffer::Inner; 2])]
    }

    pub fn of_shared(design: Design, op: &'a ops::Experts) -> Option<[Self; 2]> {
        op.shared.as_ref().map(|expert| Self::of_expert(design, op, expert))
    }

    pub fn of_routed(design: Design, op: &'a ops::Experts) -> [Self; 2] {
        let mut both = Self::of_expert(design, op, &op.routed[0]);
        for (half, own) in both.iter_mut().enumerate() {
            own.biases = op.routed.iter().flat_map(|expert| expert[half].bias.as_deref()).collect();
            (own.role, own.widens, own.treatment.scatters) = (Role::Experts, false, half == 0);
            own.treatment.order = op.reorders(half).then_some(Order::OfExperts(op, half));
        }
        both
    }

    pub fn height(&self) -> usize {
        self.weights.iter().map(|weight| weight.rows).sum()
    }

    /// Of a row of its results.
    pub fn width(&self) -> usize {
        self.height() / self.epilogue.factors()
    }

    pub fn gates(&self) -> bool {
        self.epilogue == Epilogue::Gate
    }
}

impl Product {
    pub fn new(loading: Loading, outline: Outline) -> Result<Self> {
        let mut results = Results::new(0, [0, outline.width()], outline.epilogue);
        results.curve = Curve::of(outline.activation);
        if let Activation::Clamped(limit) = outline.activation {
            results.limit = limit;
        }
        Ok(Self {
            weights: Stacked::new(loading, outline.weights),
            preparation: Preparation::new(loading, outline.treatment)?,
            widens: outline.widens,
            bias: loading.vector(&outline.biases.concat())?,
            results,
        })
    }

    /// Puts the rows in `room`, unless they can be multiplied as they are.
    ///
    /// # Safety
    /// As for [`Preparation::launch`].
    pub unsafe fn prepare(&self, stream: &Stream, rows: Rows, room: Inputs) -> Result<Inputs> {
        match &self.preparation {
            // SAFETY: the caller's promise.
            Some(own) => unsafe { own.launch(stream, rows, room) },
            None => Ok(Inputs::wide(rows.start)),
        }
    }

    /// Dense ones.
    pub fn results(&self, output: Address, rows: usize) -> Results {
        let mut results = self.results;
        (results.output, results.bias, results.rows) = (output, address(&self.bias), rows as u32);
        results
    }
}
