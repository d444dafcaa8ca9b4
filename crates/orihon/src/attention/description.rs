//! What to compute.

use super::{DataType, require};
use crate::Result;
use crate::ops::attention::Variant;

const MAX_HEADS: usize = 4096;
/// A GPU's error grows with the cap.
const MAX_SOFTCAP: f32 = 1000.0;
const MAX_HEAD_SIZE: usize = 512;
/// Of a latent and the rest of its key together.
const MAX_LATENT_KEY_SIZE: usize = 576;

/// The heads, types and scores of attention. All options combine, and [`Plan::new`] checks them.
///
/// A score is the dot product times the scale, then softcapped, then with ALiBi's term and the
/// mask's added. A query that sees no key gives zeros.
///
/// [`Plan::new`]: super::Plan::new
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Attention(Variant);

impl Attention {
    /// Every query sees every key of its sequence. Neighbouring query heads share a key head.
    /// A head has up to 512 columns.
    pub fn new(data_type: DataType, query_heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self(Variant::new(data_type, query_heads, kv_heads, head_size))
    }

    /// Multi-head latent attention in its absorbed form, on one key head.
    ///
    /// The values are the latents, and the keys are the rotary parts. A query is `latent_size`
    /// columns that meet the latent, and then `rope_size` that meet the rotary part. The `scale` is
    /// that of the model's expanded heads, so it has no default. A latent has up to 512 columns,
    /// and a query up to 576.
    pub fn latent(
        data_type: DataType,
        query_heads: usize,
        latent_size: usize,
        rope_size: usize,
        scale: f32,
    ) -> Self {
        let whole = Variant::new(data_type, query_heads, 1, latent_size.saturating_add(rope_size));
        Self(Variant { latent: true, value_size: latent_size, scale, ..whole })
    }

    /// The columns of values and output, if they differ from those of queries and keys.
    pub fn value_size(self, value_size: usize) -> Self {
        Self(Variant { value_size, ..self.0 })
    }

    /// The type of keys and values, if it differs from that of queries and output.
    pub fn kv_type(self, kv_type: DataType) -> Self {
        Self(Variant { cache_type: kv_type, ..self.0 })
    }

    /// A positive factor for the scores, in place of one over the root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self(Variant { scale, ..self.0 })
    }

    /// A query sees no key after its own position.
    pub fn causal(self) -> Self {
        self.window(usize::MAX, 0)
    }

    /// A query sees at most this many keys before its own position, and after it.
    ///
    /// A model's sliding window of 4,096 is `window(4095, 0)`.
    pub fn window(self, before: usize, after: usize) -> Self {
        let reach = [self.0.reach[0].min(before), self.0.reach[1].min(after)];
        Self(Variant { reach, ..self.0 })
    }

    /// Gives the first query the position of the first key, as PyTorch's `is_causal` does.
    /// Otherwise the last query has the position of the last key.
    pub fn top_left(self) -> Self {
        Self(Variant { top_left: true, ..self.0 })
    }

    /// Turns a score into `cap * tanh(score / cap)`. The cap is at most 1,000.
    pub fn softcap(self, cap: f32) -> Self {
        Self(Variant { softcap: Some(cap), ..self.0 })
    }

    /// Subtracts a slope times the distance of query and key. Each run takes
    /// [`slopes`](super::Operands::slopes).
    pub fn alibi(self) -> Self {
        Self(Variant { alibi: true, ..self.0 })
    }

    /// Adds to each softmax a score that has no value. Each run takes
    /// [`sinks`](super::Operands::sinks).
    pub fn sinks(self) -> Self {
        Self(Variant { sinks: true, ..self.0 })
    }

    /// Each run takes a [`mask`](super::Operands::mask) of this type. A boolean one hides the keys
    /// where it is false. Any other is added to the scores, and hides the keys where it is
    /// below -65,000, as the lowest number of every type is.
    pub fn mask(self, data_type: DataType) -> Self {
        Self(Variant { mask: Some(data_type), ..self.0 })
    }

    /// Sets each weight of the softmax to zero with this probability, and divides the others by one
    /// minus it. The rate is at least 0 and below 1. Each run takes a [`seed`](super::Operands::seed).
    pub fn dropout(self, rate: f32) -> Self {
        Self(Variant { dropout: rate, ..self.0 })
    }

    /// A sequence's results and gradients are then the same bits in every run,
    /// whatever else is in its batch. On the CPU they always are. On a GPU this fixes where long
    /// sequences are split and in which order gradients are added, which costs some speed.
    pub fn deterministic(self) -> Self {
        Self(Variant { invariant: true, ..self.0 })
    }

    /// Lets prefill quantise queries, keys and values to FP8 and multiply in that, where the device
    /// has such a kernel. [`Plan::kernels`](super::Plan::kernels) says whether it does.
    pub fn allow_fp8(self) -> Self {
        Self(Variant { allow_fp8: true, ..self.0 })
    }

    pub(super) fn checked(&self, page_keys: usize) -> Result<Variant> {
        use DataType::{Bf16, Bool, F16, F32, Fp8};
        let Variant { query_heads, kv_heads, key_size, value_size, query_type, .. } = self.0;
        require!(
            (1..=MAX_HEADS).contains(&query_heads),
            "there must be from 1 to {MAX_HEADS} query heads, not {query_heads}"
        );
        require!(
            query_heads.is_multiple_of(kv_heads),
            "{query_heads} query heads cannot share {kv_heads} key heads evenly"
        );
        let most = if self.0.latent { MAX_LATENT_KEY_SIZE } else { MAX_HEAD_SIZE };
        for (name, size, most) in [("query", key_size, most), ("value", value_size, MAX_HEAD_SIZE)]
        {
            require!((1..=most).contains(&size), "a {name} has 1 to {most} columns, not {size}");
        }
        require!(
            !self.0.latent || value_size < key_size,
            "a latent of {value_size} leaves no rotary part in a query of {key_size} columns"
        );
        require!(
            matches!(query_type, F32 | F16 | Bf16),
            "queries are f32, f16 or bf16, not {query_type}; see `kv_type` and `allow_fp8`"
        );
        require!(self.0.cache_type != Bool, "keys and values cannot be bool");
        require!(self.0.mask != Some(Fp8), "a mask is bool, f32, f16 or bf16, not fp8");
        for (name, factor) in [("scale", self.0.scale), ("softcap", self.0.softcap.unwrap_or(1.0))]
        {
            require!(
                factor.is_normal() && factor > 0.0,
                "the {name} must be positive and finite, not {factor}"
            );
        }
        let cap = self.0.softcap.unwrap_or(0.0);
        require!(
            cap <= MAX_SOFTCAP,
            "a softcap is at most {MAX_SOFTCAP}, not {cap}; leave it out for none"
        );
        let rate = self.0.dropout;
        require!((0.0..1.0).contains(&rate), "dropout must be at least 0 and below 1, not {rate}");
        Ok(Variant { page_keys, ..self.0 })
    }
}
