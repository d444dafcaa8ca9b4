//! The ops that multiply rows by weights.

use std::sync::Arc;

use super::{Buffer, Norm};
use crate::ops::Tensor;

/// `output = epilogue(norm(input) · weightsᵀ + bias)`. Input and output are different buffers.
#[derive(Debug, Clone)]
pub struct Linear {
    pub input: Buffer,
    pub norm: Option<Norm>,
    /// Column `i` of the weights multiplies column `input_order[i]` of the input, after its norm.
    pub input_order: Option<Vec<u32>>,
    /// Matrices of one width, stacked by rows. Their elements may differ.
    pub weights: Vec<Arc<Tensor>>,
    /// One value for each stacked row.
    pub bias: Option<Vec<f32>>,
    pub epilogue: Epilogue,
    pub output: Buffer,
}

/// What becomes of a product.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Epilogue {
    Store,
    /// Adds to the output. A product writes `Hidden` in this way, and nothing else.
    Add,
    Activate(Activation),
    /// Stores `activation(gate) * up`. The weights are these two, and of equal height.
    Gate(Activation),
    /// The same with one matrix, the gate's. `up` is in `PerLayer`, from this column on.
    GateLayerInput(Activation, usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    /// With the error function.
    Gelu,
    /// With its approximation by tanh.
    TanhGelu,
    /// `x * sigmoid(1.702 x)`, where `x` is at most this limit. Beside it, `up` is kept within the
    /// limit on both sides, and then gains 1.
    Clamped(f32),
}

/// Multiplies each head of `input` by a matrix of its own.
#[derive(Debug, Clone)]
pub struct PerHead {
    pub input: Buffer,
    /// All of one shape.
    pub weights: Vec<Arc<Tensor>>,
    /// This many more columns end each head, and pass through as they are.
    pub carried: usize,
    pub output: Buffer,
}

/// Sends each row of `Hidden`, after its norm, through the experts that `Scores` chooses for it.
/// Their weighted sum is added to the output if that is `Hidden`, and stored there if not.
#[derive(Debug, Clone)]
pub struct Experts {
    pub norm: Norm,
    pub routing: Routing,
    pub routed: Vec<Expert>,
    /// It takes every row.
    pub shared: Option<Expert>,
    /// Whether the shared one weighs the sigmoid of one more score, and not 1.
    pub gates_shared: bool,
    pub output: Buffer,
}

/// A gate, and the product that follows it. They have no norm, and their buffers mean nothing.
pub type Expert = [Linear; 2];

/// How scores become weights. Among equal experts or groups, the first wins.
///
/// 1. An expert's weight is the softmax of the scores, or the sigmoid of its own.
/// 2. Its rank is its weight plus its correction. A group's rank is the sum of its two highest.
/// 3. The `chosen` experts of highest rank within the best groups are taken.
/// 4. Their weights are divided by their sum if it `renormalises`, and multiplied by their scales.
#[derive(Debug, Clone)]
pub struct Routing {
    pub chosen: usize,
    pub sigmoid: bool,
    pub corrections: Option<Vec<f32>>,
    /// Into how many equal runs the experts fall, and how many of those are kept.
    pub groups: [usize; 2],
    pub renormalises: bool,
    pub scales: Vec<f32>,
}

impl Linear {
    /// The height of the stacked weights.
    pub fn rows(&self) -> usize {
        self.weights.iter().map(|weight| weight.rows).sum()
    }

    /// Whether it scores experts. It then reads `Hidden`, under an RMS norm.
    pub fn is_router(&self) -> bool {
        self.output == Buffer::Scores
    }

    pub fn output_width(&self) -> usize {
        self.rows() / self.epilogue.factors()
    }
}

impl Epilogue {
    /// The rows of weights that go into one output.
    pub fn factors(self) -> usize {
        if let Self::Gate(_) = self { 2 } else { 1 }
    }

    pub fn activation(self) -> Option<Activation> {
        match self {
            Self::Store | Self::Add => None,
            Self::Activate(own) | Self::Gate(own) | Self::GateLayerInput(own, _) => Some(own),
        }
    }
}

impl Experts {
    /// Whether product `half` of any routed expert has an input order.
    pub fn reorders(&self, half: usize) -> bool {
        self.routed.iter().any(|expert| expert[half].input_order.is_some())
    }

    /// The input order of product `half` of each routed expert in turn, if any has one.
    pub fn input_orders(&self, half: usize) -> Option<Vec<u32>> {
        let natural = |own: &Linear| Vec::from_iter(0..own.weights[0].columns as u32);
        let order = |own: &Linear| own.input_order.clone().unwrap_or_else(|| natural(own));
        self.reorders(half).then(|| self.routed.iter().flat_map(|own| order(&own[half])).collect())
    }
}

impl PerHead {
    pub fn input_size(&self) -> usize {
        self.weights[0].columns + self.carried
    }

    pub fn output_size(&self) -> usize {
        self.weights[0].rows + self.carried
    }
}

impl Routing {
    /// The highest of a softmax, renormalised.
    pub fn top(chosen: usize, experts: usize) -> Self {
        let (corrections, scales) = (None, vec![1.0; experts]);
        Self { chosen, sigmoid: false, corrections, groups: [1, 1], renormalises: true, scales }
    }
}
