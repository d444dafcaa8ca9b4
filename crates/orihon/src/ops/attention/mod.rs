//! The one description of attention, for every backend.
//!
//! A query's score for a key is their dot product times the scale. The softcap bends it, ALiBi
//! subtracts the head's slope times their distance, and the mask adds to it or hides the key. A
//! sink is one more score, of a key whose value is zero. Dropout comes after the softmax, and so
//! leaves the log-sum-exp as it is.

mod data_type;
mod dropout;
mod view;

use std::ops::Range;

pub use data_type::DataType;
pub use dropout::Dropout;
pub use view::{Place, View};

/// A reach that no sequence exceeds, and that leaves a kernel room to add a position in 32 bits.
pub const UNLIMITED: usize = 1 << 30;
/// A mask's addend below this hides its key, as minus infinity does.
pub const LOWEST_ADDEND: f32 = -65_000.0;

/// All that is fixed when kernels are chosen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Variant {
    pub query_heads: usize,
    pub kv_heads: usize,
    /// Of a query, and of a whole key.
    pub key_size: usize,
    pub value_size: usize,
    /// Whether a key begins with its value. The tensor of keys then holds only the rest.
    pub latent: bool,
    pub query_type: DataType,
    pub cache_type: DataType,
    pub output_type: DataType,
    /// Keys in a block: 8, 16, 32 or 64, or 0 if they are not paged.
    pub page_keys: usize,
    /// Positive.
    pub scale: f32,
    /// How many keys a query sees before its own position, and after it. At most [`UNLIMITED`].
    pub reach: [usize; 2],
    /// Whether the first query lines up with the first key. Otherwise the last ones do.
    pub top_left: bool,
    pub softcap: Option<f32>,
    pub alibi: bool,
    pub sinks: bool,
    pub mask: Option<DataType>,
    /// The share of weights that are dropped. Below one.
    pub dropout: f32,
    /// Whether a sequence's results have to be the same bits in any batch.
    pub invariant: bool,
    /// Whether the products may be taken in FP8.
    pub allow_fp8: bool,
}

/// One sequence of a batch. It may have no key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequence {
    /// Its place among the caller's sequences, for masks and slopes.
    pub index: usize,
    /// On the first axis of queries and output, and of keys that are not paged.
    pub batch: usize,
    /// Of its first token, on the second axis.
    pub row: usize,
    pub tokens: usize,
    pub keys: usize,
    /// Where its blocks start among the tables, or without pages the row of its first key.
    pub source: usize,
}

/// What attention is planned for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Batch {
    /// Each has at least one token.
    pub sequences: Vec<Sequence>,
    /// Those that have none. Only a backward pass has work for them: their keys get zeros.
    pub idle: Vec<Sequence>,
    pub tables: Vec<u32>,
}

/// What one run reads and writes. A mask, slopes and sinks are present if the variant has them.
#[derive(Debug, Clone, Copy)]
pub struct Operands {
    /// By batch, token, head and column.
    pub queries: View,
    /// By batch or block, key, head and column.
    pub keys: View,
    pub values: View,
    pub output: View,
    /// f32 with the output's axes, and one column. Natural logarithms.
    pub log_sums: Option<View>,
    /// By sequence, head, token and key, with a stride of zero where it broadcasts.
    pub mask: Option<View>,
    /// f32, by sequence and head on the last two axes, which broadcast likewise.
    pub slopes: Option<View>,
    /// f32, by head on the last axis.
    pub sinks: Option<View>,
    /// Of dropout.
    pub seed: u64,
}

/// A loss's gradients, each in the shape and type of its operand. A backward pass reads the first,
/// and writes the others.
#[derive(Debug, Clone, Copy)]
pub struct Gradients {
    pub output: View,
    pub queries: View,
    pub keys: View,
    pub values: View,
    pub sinks: Option<View>,
}

/// A partial result: an output, and its log-sum-exp as in [`Operands`].
#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub output: View,
    pub log_sums: View,
}

impl Variant {
    /// Attention of every query to every key, with the usual scale.
    pub fn new(data_type: DataType, query_heads: usize, kv_heads: usize, size: usize) -> Self {
        Self {
            query_heads,
            kv_heads,
            key_size: size,
            value_size: size,
            latent: false,
            query_type: data_type,
            cache_type: data_type,
            output_type: data_type,
            page_keys: 0,
            scale: (size as f32).sqrt().recip(),
            reach: [UNLIMITED; 2],
            top_left: false,
            softcap: None,
            alibi: false,
            sinks: false,
            mask: None,
            dropout: 0.0,
            invariant: false,
            allow_fp8: false,
        }
    }

    /// Query heads for each key head.
    pub fn sharing(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// Whether a score is more than a scaled product.
    pub fn bends(&self) -> bool {
        self.softcap.is_some() || self.alibi || self.mask.is_some()
    }

    pub fn drops(&self) -> bool {
        self.dropout > 0.0
    }

    /// The columns of the tensor of keys.
    pub fn stored_key_size(&self) -> usize {
        self.key_size - if self.latent { self.value_size } else { 0 }
    }

    /// Where a sequence's first token stands among its keys.
    pub fn position(&self, sequence: &Sequence) -> isize {
        if self.top_left { 0 } else { sequence.keys as isize - sequence.tokens as isize }
    }

    /// The keys within reach of any of these tokens. Those that no token of a sequence reaches may
    /// hold anything, NaN included.
    pub fn visible(&self, sequence: &Sequence, tokens: Range<usize>) -> Range<usize> {
        let (position, [before, after]) = (self.position(sequence), self.reach);
        let within = |key: isize| key.clamp(0, sequence.keys as isize) as usize;
        within(position + tokens.start as isize - before as isize)
            ..within(position + (tokens.end + after) as isize)
    }

    /// Those of `keys` that any token of the sequence reaches.
    pub fn reached(&self, sequence: &Sequence, keys: Range<usize>) -> Range<usize> {
        let all =
            if sequence.tokens == 0 { 0..0 } else { self.visible(sequence, 0..sequence.tokens) };
        keys.start.clamp(all.start, all.end)..keys.end.clamp(all.start, all.end)
    }

    /// The tokens that reach any of these keys.
    pub fn seeing(&self, sequence: &Sequence, keys: Range<usize>) -> Range<usize> {
        let (keys, [before, after]) = (self.reached(sequence, keys), self.reach);
        let position = self.position(sequence);
        let within = |key: isize| (key - position).clamp(0, sequence.tokens as isize) as usize;
        let tokens =
            within(keys.start as isize - after as isize)..within((keys.end + before) as isize);
        if keys.is_empty() { 0..0 } else { tokens }
    }
}

impl Operands {
    /// The tensors of rows, with their names in messages.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn named(&self) -> [(&'static str, View); 4] {
        [
            ("queries", self.queries),
            ("keys", self.keys),
            ("values", self.values),
            ("output", self.output),
        ]
    }
}

impl Gradients {
    pub const NAMES: [&str; 4] = [
        "the queries' gradient",
        "the keys' gradient",
        "the values' gradient",
        "the output's gradient",
    ];

    /// As [`Operands::named`].
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn named(&self) -> [(&'static str, View); 4] {
        let views = [self.queries, self.keys, self.values, self.output];
        std::array::from_fn(|index| (Self::NAMES[index], views[index]))
    }
}

impl Batch {
    /// With the idle ones.
    pub fn all(&self) -> impl Iterator<Item = &Sequence> + Clone {
        self.sequences.iter().chain(&self.idle)
    }
}
