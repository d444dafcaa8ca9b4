//! What a call may ask for.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::Tensor;
use burn::tensor::Bool;

use crate::Result;
use crate::error::require;

/// Burn's generator is on the device, and reading it would make the host wait in every layer.
static NEXT_SEED: LazyLock<AtomicU64> = LazyLock::new(|| RandomState::new().hash_one(0).into());
/// Odd and large, so that the series of neighbouring seeds do not meet.
const SEED_STEP: u64 = 0xd134_2543_de82_ef95;

/// Restarts the series of seeds that dropout takes, as `Device::seed` does for Burn's own.
pub fn seed(seed: u64) {
    NEXT_SEED.store(seed, Relaxed);
}

/// The options of [`attention`](crate::attention). They all combine.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Options {
    pub(crate) causal: bool,
    pub(crate) scale: Option<f64>,
    pub(crate) dropout: f64,
    pub(crate) seed: Option<u64>,
    pub(crate) deterministic: bool,
    pub(crate) mask: Option<Tensor<4, Bool>>,
    pub(crate) bias: Option<Tensor<4>>,
}

impl Options {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// A query sees no key after its own position. The last query has that of the last key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// A positive factor for the scores, in place of one over the root of the head size.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys where it is true, as Burn's masks do. It is `[batch, heads, queries, keys]`, and
    /// an axis of length 1 broadcasts.
    pub fn mask(self, mask: Tensor<4, Bool>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// A mask that is added to the scores, and hides the keys where it is below -65,000. It gets no
    /// gradient, and may not want one.
    pub fn bias(self, bias: Tensor<4>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The share of weights to drop, from 0 to below 1. It is off unless an input is on a device with
    /// autodiff.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Makes dropout keep the same weights in every call and on every backend.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The same bits in every run. Only Hopper's fastest backward pass varies, in the last bits of the
    /// queries' gradients.
    pub fn deterministic(self) -> Self {
        Self { deterministic: true, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (rate, scale) = (self.dropout, self.scale.unwrap_or(1.0));
        let is_rate = rate >= 0.0 && (rate as f32) < 1.0;
        require!(is_rate, "dropout: it must be at least 0 and below 1, not {rate}");
        let is_scale = scale > 0.0 && (scale as f32).is_normal();
        require!(is_scale, "scale: it must be positive and finite, not {scale}");
        Ok(())
    }
}

pub fn next_seed() -> u64 {
    NEXT_SEED.fetch_add(SEED_STEP, Relaxed)
}
