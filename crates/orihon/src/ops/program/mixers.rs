//! The ops that carry information from one position to another.

use super::{CacheLayer, Norm};
use crate::ops::Manner;

/// Normalises and rotates each query and key head of `Qkv`, and puts keys and values in the cache.
///
/// A value that would not be finite there is stored as zeros, and its key as NaN. A mask cancels a
/// key, but a zero weight does not cancel a value, so only positions that see it are spoilt.
///
/// A latent key comes from `Branch`. Its norm covers only the value, and the rotation of queries
/// and keys begins after that.
#[derive(Debug, Clone)]
pub struct RopeAndStore {
    pub query_heads: usize,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
    /// An index into [`Program::ropes`](super::Program::ropes).
    pub rope: Option<usize>,
    pub cache: CacheLayer,
    /// Otherwise there are only queries, for the keys of an earlier layer.
    pub stores: bool,
}

/// Attention of the queries in `Qkv` over the cache, into `Attended`.
///
/// Query head `h` reads key head `h / (query_heads / kv_heads)`. Scores are as in
/// [`attention`](crate::ops::attention).
#[derive(Debug, Clone)]
pub struct Attend {
    pub query_heads: usize,
    /// Multiplies each score before the softmax.
    pub scale: f32,
    pub softcap: Option<f32>,
    /// ALiBi's, by query head.
    pub slopes: Option<Vec<f32>>,
    pub sinks: Option<Vec<f32>>,
    /// Whether each output is multiplied by the sigmoid of its gate in `Qkv`.
    pub gated: bool,
    pub cache: CacheLayer,
}

/// Gated DeltaNet, from `Qkv` into `Attended`.
///
/// A row holds the queries, the keys, the values, a gate for each value, and then for each value
/// head `b`, and for each `a`.
///
/// 1. Queries, keys and values go through a causal convolution of each column, and then SiLU.
/// 2. Each query and key is divided by `sqrt(sum of squares + 1e-6)`, and a query by `sqrt(size)`.
/// 3. The state `S` is multiplied by `exp(-decay_rate * softplus(a + decay_bias))`.
/// 4. It gains `key ⊗ (value - key·S) * sigmoid(b)`.
/// 5. The output is `norm(query·S) * silu(gate)`.
#[derive(Debug, Clone)]
pub struct Recur {
    pub key_heads: usize,
    /// Whether the value heads take the key heads in turn. Otherwise neighbours share one.
    pub tiled: bool,
    /// For each delay, longest first and ending with none, a weight for each column.
    pub taps: Vec<Vec<f32>>,
    pub decay_rates: Vec<f32>,
    pub decay_biases: Vec<f32>,
    pub norm: Norm,
    pub cache: CacheLayer,
}

/// A rotary embedding. Of `n` pairs, pair `i` is the values `i` and `i + n` of a head.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Pair `i` turns by the f32 product `position * frequencies[i]`.
    pub frequencies: Vec<f32>,
    /// What replaces them under [`Manner::long_rope`].
    pub long_frequencies: Option<Vec<f32>>,
    /// Multiplies the sine and the cosine.
    pub magnitude: f32,
}

impl Rope {
    /// The cosine and the sine of each pair at `position`.
    pub fn turns(&self, position: usize, manner: Manner) -> impl Iterator<Item = [f32; 2]> {
        let long = self.long_frequencies.as_ref().filter(|_| manner.long_rope);
        long.unwrap_or(&self.frequencies).iter().map(move |frequency| {
            let (sine, cosine) = (position as f32 * frequency).sin_cos();
            [cosine * self.magnitude, sine * self.magnitude]
        })
    }
}

impl RopeAndStore {
    /// With no norms.
    pub fn new(query_heads: usize, rope: Option<usize>, cache: CacheLayer) -> Self {
        let (query_norm, key_norm, value_norm) = Default::default();
        Self { query_heads, query_norm, key_norm, value_norm, rope, cache, stores: true }
    }
}

impl Recur {
    /// Of one of the value `heads`.
    pub fn key_head(&self, head: usize, heads: usize) -> usize {
        if self.tiled { head % self.key_heads } else { head / (heads / self.key_heads) }
    }
}

impl Attend {
    /// Of scaled products and nothing more.
    pub fn new(query_heads: usize, scale: f32, cache: CacheLayer) -> Self {
        Self { query_heads, scale, softcap: None, slopes: None, sinks: None, gated: false, cache }
    }
}
