//! A model as data: a flat list of fused ops over a few named buffers.

use std::sync::Arc;

use super::Tensor;

/// Everything a backend needs to know of a model.
#[derive(Debug, Clone)]
pub struct Program {
    /// The width of [`Buffer::Hidden`].
    pub hidden_size: usize,
    pub ops: Vec<Op>,
    pub groups: Vec<CacheGroup>,
    pub ropes: Vec<Rope>,
}

/// One fused operation on all rows of a step. A row is one position of one sequence.
#[derive(Debug, Clone)]
pub enum Op {
    /// Sets `Hidden` to the table's row for each token. Only ever the first op; a program without
    /// it takes hidden states.
    Embed(Arc<Tensor>),
    Linear(Linear),
    RopeAndStore(RopeAndStore),
    Attend(Attend),
    /// Only ever the last op.
    Head(Head),
}

/// An activation matrix with one row for each row of the step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Buffer {
    /// The residual stream: all that crosses from one layer to the next.
    Hidden,
    /// All query heads, then all key heads, then all value heads.
    Qkv,
    /// The output of attention, by query head.
    Attended,
    /// The inside of a feed-forward block.
    Inner,
}

/// RMS normalisation: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Debug, Clone)]
pub struct Norm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

/// `output = epilogue(norm(input) · weightsᵀ + bias)`. Input and output are different buffers.
#[derive(Debug, Clone)]
pub struct Linear {
    pub input: Buffer,
    /// Present exactly when the input is `Hidden`.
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
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Epilogue {
    Store,
    /// Adds to the output. `Hidden` is written in this way, and nothing else is.
    Add,
    /// Stores `silu(gate) * up`. The weights are these two, and of equal height.
    SiluGate,
}

/// Normalises and rotates each query and key head of `Qkv`, and puts keys and values in the cache.
///
/// A value that would not be finite there is stored as zeros, and its key as NaN. A mask cancels a
/// key, but a zero weight does not cancel a value, so only positions that see it are spoilt.
#[derive(Debug, Clone)]
pub struct RopeAndStore {
    pub query_heads: usize,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    /// An index into [`Program::ropes`].
    pub rope: usize,
    pub cache: CacheLayer,
}

/// Causal attention of the queries in `Qkv` over the cache, into `Attended`.
///
/// Query head `h` reads key head `h / (query_heads / kv_heads)`.
#[derive(Debug, Clone, Copy)]
pub struct Attend {
    pub query_heads: usize,
    /// Multiplies each score before the softmax.
    pub scale: f32,
    pub cache: CacheLayer,
}

/// Turns the rows of `Hidden` that a step names into logits, and picks a token for each.
#[derive(Debug, Clone)]
pub struct Head {
    pub norm: Norm,
    /// The same `Arc` as the embedding table when the two are tied.
    pub weight: Arc<Tensor>,
    /// Rows from here on are padding. They count in the softmax of reported logprobs, as they do in
    /// transformers, but are never picked or listed.
    pub vocabulary: usize,
}

/// A rotary embedding. Pair `i` is the values `i` and `i + head_size / 2` of a head.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Pair `i` turns by the f32 product `position * frequencies[i]`.
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and the cosine.
    pub magnitude: f32,
}

/// Layers that keep the same kind of state, and so share a block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheGroup {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// A query sees this many keys at most, its own included.
    pub window: Option<usize>,
}

/// One layer's place in the cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheLayer {
    /// An index into [`Program::groups`].
    pub group: usize,
    /// Counted within the group.
    pub layer: usize,
}

impl Buffer {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Hidden, Self::Qkv, Self::Attended, Self::Inner];
}

impl Linear {
    /// The height of the stacked weights.
    pub fn rows(&self) -> usize {
        self.weights.iter().map(|weight| weight.rows).sum()
    }

    pub fn output_width(&self) -> usize {
        match self.epilogue {
            Epilogue::Store | Epilogue::Add => self.rows(),
            Epilogue::SiluGate => self.rows() / 2,
        }
    }
}

impl Program {
    /// The most values that any op puts in a row of `buffer`.
    pub fn width(&self, buffer: Buffer) -> usize {
        let written = self.ops.iter().filter_map(|op| match op {
            Op::Linear(linear) if linear.output == buffer => Some(linear.output_width()),
            Op::Attend(attend) if buffer == Buffer::Attended => {
                Some(attend.query_heads * self.groups[attend.cache.group].head_size)
            }
            _ => None,
        });
        let least = if buffer == Buffer::Hidden { self.hidden_size } else { 0 };
        written.fold(least, usize::max)
    }

    /// The number of query heads, which is the same in all layers of a group.
    pub fn query_heads(&self, group: usize) -> usize {
        let of_group = |op: &Op| match op {
            Op::Attend(attend) if attend.cache.group == group => Some(attend.query_heads),
            _ => None,
        };
        self.ops.iter().find_map(of_group).unwrap_or(0)
    }

    pub fn embedding(&self) -> Option<&Arc<Tensor>> {
        match self.ops.first() {
            Some(Op::Embed(table)) => Some(table),
            _ => None,
        }
    }

    pub fn head(&self) -> Option<&Head> {
        match self.ops.last() {
            Some(Op::Head(head)) => Some(head),
            _ => None,
        }
    }

    /// Every matrix, with a tied head counted once.
    pub fn matrices(&self) -> impl Iterator<Item = &Arc<Tensor>> {
        let tied = |weight| self.embedding().is_some_and(|table| Arc::ptr_eq(table, weight));
        self.ops.iter().flat_map(move |op| match op {
            Op::Embed(table) => std::slice::from_ref(table),
            Op::Linear(linear) => &linear.weights,
            Op::Head(head) if !tied(&head.weight) => std::slice::from_ref(&head.weight),
            Op::Head(_) | Op::RopeAndStore(_) | Op::Attend(_) => &[],
        })
    }
}
