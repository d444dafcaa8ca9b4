//! What a call may ask for.

use candle_core::{DType, Device, Result, Tensor};
use orihon::attention::{self, Attention, Operands};

use crate::require;
use crate::views::check;

/// The options of attention. They all combine.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Options {
    reach: Option<(usize, usize)>,
    pub(crate) scale: Option<f32>,
    softcap: Option<f32>,
    dropout: (f32, u64),
    deterministic: bool,
    pub(crate) mask: Option<Tensor>,
    slopes: Option<Tensor>,
    pub(crate) sinks: Option<Tensor>,
}

impl Options {
    /// Every query sees every key of its sequence.
    pub fn new() -> Self {
        Self::default()
    }

    /// A query sees no key after its own position. The last query has that of the last key.
    pub fn causal(self) -> Self {
        self.window(usize::MAX, 0)
    }

    /// A query sees at most this many keys before its own position, and after it.
    pub fn window(self, before: usize, after: usize) -> Self {
        let old = self.reach.unwrap_or((usize::MAX, usize::MAX));
        Self { reach: Some((old.0.min(before), old.1.min(after))), ..self }
    }

    /// A positive factor for the scores, in place of one over the root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns a score into `cap * tanh(score / cap)`.
    pub fn softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// `[sequence, head, query, key]`, where an axis of length 1 broadcasts. One of `u8` hides the keys
    /// where it is zero, and one of floats is added to the scores. It may not want a gradient.
    /// Its rows are the call's own queries, counted from the first of each sequence.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// ALiBi's slopes: `[head]` or `[sequence, head]`. They may not want a gradient.
    pub fn alibi(self, slopes: &Tensor) -> Self {
        Self { slopes: Some(slopes.clone()), ..self }
    }

    /// For each head, a score that joins the softmax and has no value. They get a gradient.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// The share of weights to drop, from 0 to below 1. Take a new seed for each layer and step.
    /// Candle has no training mode, so leave it out or give 0 outside training.
    pub fn dropout(self, rate: f32, seed: u64) -> Self {
        Self { dropout: (rate, seed), ..self }
    }

    /// The same bits in every run and in any batch, which on a GPU costs speed.
    pub fn deterministic(self) -> Self {
        Self { deterministic: true, ..self }
    }

    /// Adds them to `attention`, and checks their tensors.
    pub(crate) fn prepare(
        &self,
        mut attention: Attention,
        device: &Device,
    ) -> Result<(Attention, Extras)> {
        attention = self.reach.into_iter().fold(attention, |all, own| all.window(own.0, own.1));
        attention = self.scale.into_iter().fold(attention, Attention::scale);
        attention = self.softcap.into_iter().fold(attention, Attention::softcap);
        attention = if self.deterministic { attention.deterministic() } else { attention };
        for (name, tensor) in [("mask", &self.mask), ("slopes", &self.slopes)] {
            let wants = tensor.as_ref().is_some_and(|own| own.track_op() && own.dtype().is_float());
            require!(!wants, "{name}: it wants a gradient, and gets none; `detach` it");
        }
        if let Some(mask) = &self.mask {
            attention = attention.mask(check("mask", mask, 4, device)?);
        }
        let in_f32 = |name, most_axes: usize, own: &Tensor| {
            check(name, own, own.rank().clamp(1, most_axes), device)?;
            own.detach().to_dtype(DType::F32)
        };
        let slopes = self.slopes.as_ref().map(|own| in_f32("slopes", 2, own)).transpose()?;
        let sinks = self.sinks.as_ref().map(|own| in_f32("sinks", 1, own)).transpose()?;
        attention = slopes.iter().fold(attention, |all, _| all.alibi());
        attention = sinks.iter().fold(attention, |all, _| all.sinks());
        let (rate, seed) = self.dropout;
        Ok((
            attention.dropout(rate),
            Extras { tensors: [self.mask.as_ref().map(Tensor::detach), slopes, sinks], seed },
        ))
    }
}

/// What options add to the operands.
pub struct Extras {
    /// The mask, the slopes and the sinks.
    tensors: [Option<Tensor>; 3],
    seed: u64,
}

impl Extras {
    /// `first`, and then its own.
    pub fn after<'a>(&'a self, first: impl IntoIterator<Item = &'a Tensor>) -> Vec<&'a Tensor> {
        first.into_iter().chain(self.tensors.iter().flatten()).collect()
    }

    /// `views` are of its own tensors.
    pub fn add<'a, T>(
        &self,
        operands: Operands<'a, T>,
        views: &[attention::Tensor<'a>],
    ) -> Operands<'a, T> {
        let adders = [Operands::mask, Operands::slopes, Operands::sinks];
        let wanted = adders.into_iter().zip(&self.tensors).filter(|(_, own)| own.is_some());
        wanted.zip(views).fold(operands.seed(self.seed), |all, ((add, _), view)| add(all, *view))
    }
}
