//! Attention as a layer.

use burn::Tensor;
use burn::config::Config;
use burn::module::{Flag, Module, Param};
use burn::tensor::Bool;

use crate::{Options, Result, attention};

/// Makes an [`Attention`]. The fields follow the methods of [`Options`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// Whether a query sees no key after its own position.
    #[config(default = false)]
    pub causal: bool,
    /// For the scores, in place of one over the root of the head size.
    pub scale: Option<f64>,
    /// The share of weights to drop in training.
    #[config(default = 0.0)]
    pub dropout: f64,
    /// Whether every run has to give the same bits.
    #[config(default = false)]
    pub deterministic: bool,
}

/// [`attention`] as a module without parameters. Like Burn's `Dropout`, it drops nothing after
/// `valid`, or on a device without autodiff.
#[derive(Module, Debug)]
pub struct Attention {
    causal: bool,
    scale: Option<f64>,
    dropout: f64,
    deterministic: bool,
    training: Param<Flag>,
}

impl AttentionConfig {
    /// Checks the dropout and the scale.
    pub fn init(&self) -> Result<Attention> {
        let Self { causal, scale, dropout, deterministic } = *self;
        let module =
            Attention { causal, scale, dropout, deterministic, training: Param::from_bool(true) };
        module.options().check().map(|()| module)
    }
}

impl Attention {
    /// The tensors are `[batch, heads, length, head size]`, and the mask is as for [`Options::mask`].
    pub fn forward(
        &self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
        mask: Option<Tensor<4, Bool>>,
    ) -> Result<Tensor<4>> {
        attention(queries, keys, values, Options { mask, ..self.options() })
    }

    /// Those that `forward` uses, to add to.
    pub fn options(&self) -> Options {
        let Self { causal, scale, deterministic, .. } = *self;
        let dropout = if self.training.is_enabled() { self.dropout } else { 0.0 };
        Options { causal, scale, dropout, deterministic, ..Options::new() }
    }
}
