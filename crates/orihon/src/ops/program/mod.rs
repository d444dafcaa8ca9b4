//! A model as data: a flat list of fused ops over a few named buffers.

mod cache;
mod mixers;
mod products;
mod slice;

use std::collections::HashSet;
use std::sync::Arc;

pub use cache::{CacheGroup, CacheLayer, Form, Keeping};
pub use mixers::{Attend, Recur, Rope, RopeAndStore};
pub use products::{Activation, Epilogue, Expert, Experts, Linear, PerHead, Routing};
pub use slice::Slice;

use super::Tensor;

/// Everything a backend needs to know of a model.
#[derive(Debug, Clone, Default)]
pub struct Program {
    /// The width of [`Buffer::Hidden`].
    pub hidden_size: usize,
    pub ops: Vec<Op>,
    pub groups: Vec<CacheGroup>,
    pub ropes: Vec<Rope>,
    /// The index of each layer's first op.
    pub layers: Vec<usize>,
}

/// One fused operation on all rows of a step. A row is one position of one sequence.
#[derive(Debug, Clone)]
pub enum Op {
    /// A program that does not begin with one takes hidden states, and has none.
    Embed(Embed),
    Linear(Linear),
    Normalise(Normalise),
    PerHead(PerHead),
    Experts(Box<Experts>),
    RopeAndStore(RopeAndStore),
    Attend(Attend),
    Recur(Recur),
    /// Only ever the last op.
    Head(Head),
    /// Likewise.
    Pool(Pool),
}

/// An activation matrix with one row for each row of the step. An op reads its leading columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The residual stream: all that crosses from one layer to the next, but for `PerLayer`.
    Hidden,
    /// All query heads, then all key heads, then all value heads, then any gates.
    Qkv,
    /// The output of attention, by query head.
    Attended,
    /// The inside of a feed-forward block.
    Inner,
    /// What waits for a norm: a block's result before it joins the residual stream, or a latent.
    Branch,
    /// A score for each expert.
    Scores,
    /// Made from the embeddings, with some columns for each layer.
    PerLayer,
}

/// RMS normalisation: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Debug, Clone)]
pub struct Norm {
    pub weight: Vec<f32>,
    /// Makes it a layer norm: the mean is taken from `x` first, and this is added last.
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

/// Adds a table's row times `scale` to the output. `Hidden` starts from zeros.
#[derive(Debug, Clone)]
pub struct Embed {
    pub table: Arc<Tensor>,
    pub by: Lookup,
    pub scale: f32,
    pub output: Buffer,
}

/// Which row of a table a position takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Token,
    Position,
    /// Row 1 from [`Manner::second_text`](super::Manner::second_text) on if there is such a row,
    /// and otherwise row 0.
    Text,
}

/// Normalises each run of `input` that is as long as the norm's weight. The result replaces the
/// input if that is the `output` too, and is added to the output if not.
#[derive(Debug, Clone)]
pub struct Normalise {
    pub input: Buffer,
    pub width: usize,
    pub norm: Norm,
    pub output: Buffer,
    /// Multiplies the output last.
    pub scale: f32,
}

/// Turns the rows of `Hidden` that a step names into logits, and picks a token for each.
#[derive(Debug, Clone)]
pub struct Head {
    pub norm: Norm,
    /// The same `Arc` as the embedding table when the two are tied.
    pub weight: Arc<Tensor>,
    /// A logit becomes `softcap * tanh(logit / softcap)`.
    pub softcap: Option<f32>,
    /// Rows from here on are padding. They count in the softmax of reported logprobs, as they do in
    /// transformers, but are never picked or listed.
    pub vocabulary: usize,
}

/// Makes one vector of an entry's rows of `Hidden`, after their norm.
#[derive(Debug, Clone)]
pub struct Pool {
    pub norm: Option<Norm>,
    pub pooling: Pooling,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Highest,
}

impl Buffer {
    /// In the order of their numbers.
    pub const ALL: [Self; 7] = [
        Self::Hidden,
        Self::Qkv,
        Self::Attended,
        Self::Inner,
        Self::Branch,
        Self::Scores,
        Self::PerLayer,
    ];
}

impl Norm {
    pub fn rms(weight: Vec<f32>, epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon }
    }
}

impl Embed {
    pub fn new(table: Arc<Tensor>, by: Lookup) -> Self {
        Self { table, by, scale: 1.0, output: Buffer::Hidden }
    }
}

impl Op {
    /// Its products with whole rows.
    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Self::Linear(linear) => vec![linear],
            Self::Experts(op) => op.routed.iter().chain(&op.shared).flatten().collect(),
            _ => Vec::new(),
        }
    }

    pub fn linears_mut(&mut self) -> Vec<&mut Linear> {
        match self {
            Self::Linear(linear) => vec![linear],
            Self::Experts(op) => op.routed.iter_mut().chain(&mut op.shared).flatten().collect(),
            _ => Vec::new(),
        }
    }

    fn matrices(&self) -> Vec<&Arc<Tensor>> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::PerHead(op) => op.weights.iter().collect(),
            Self::Head(head) => vec![&head.weight],
            _ => self.linears().into_iter().flat_map(|linear| &linear.weights).collect(),
        }
    }
}

impl Program {
    /// Of each cache group.
    pub fn keepings(&self) -> Vec<Keeping> {
        self.groups.iter().map(|group| group.keeping()).collect()
    }

    /// The buffer that an op fills, and the values that it puts in a row there.
    pub fn output(&self, op: &Op) -> Option<(Buffer, usize)> {
        let mixed = |heads: usize, cache: CacheLayer| heads * self.groups[cache.group].value_size();
        match op {
            Op::Linear(op) => Some((op.output, op.output_width())),
            Op::PerHead(op) => Some((op.output, op.weights.len() * op.output_size())),
            Op::Experts(op) => Some((op.output, self.hidden_size)),
            Op::Attend(op) => Some((Buffer::Attended, mixed(op.query_heads, op.cache))),
            Op::Recur(op) => {
                Some((Buffer::Attended, mixed(self.groups[op.cache.group].kv_heads, op.cache)))
            }
            _ => None,
        }
    }

    /// The most values that any op puts in a row of `buffer`.
    pub fn width(&self, buffer: Buffer) -> usize {
        let written = self.ops.iter().filter_map(|op| self.output(op));
        let least = if buffer == Buffer::Hidden { self.hidden_size } else { 0 };
        written.filter(|(output, _)| *output == buffer).fold(least, |most, own| most.max(own.1))
    }

    /// The number of query heads, which is the same in all layers of a group.
    pub fn query_heads(&self, group: usize) -> usize {
        let of_group = |op: &Op| match op {
            Op::Attend(attend) if attend.cache.group == group => Some(attend.query_heads),
            _ => None,
        };
        self.ops.iter().find_map(of_group).unwrap_or(0)
    }

    /// The table of tokens.
    pub fn embedding(&self) -> Option<&Arc<Tensor>> {
        match self.ops.first() {
            Some(Op::Embed(op)) => Some(&op.table),
            _ => None,
        }
    }

    pub fn head(&self) -> Option<&Head> {
        match self.ops.last() {
            Some(Op::Head(head)) => Some(head),
            _ => None,
        }
    }

    pub fn pool(&self) -> Option<&Pool> {
        match self.ops.last() {
            Some(Op::Pool(pool)) => Some(pool),
            _ => None,
        }
    }

    /// Whether a step has to hold each of its sequences whole.
    pub fn is_encoder(&self) -> bool {
        self.groups.iter().any(|group| group.form == Form::Scratch)
    }

    /// Every matrix once, however often it is used.
    pub fn matrices(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        let mut seen = HashSet::new();
        self.ops
            .iter()
            .flat_map(Op::matrices)
            .filter(move |matrix| seen.insert(Arc::as_ptr(matrix)))
    }
}
