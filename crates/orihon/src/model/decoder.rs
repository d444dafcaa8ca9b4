//! The pre-norm decoder with RoPE that most families share: its config, and all but its layers.

use super::assembly::{Assembly, Norms, intern};
use super::attention::Attention;
use super::dimensions::{Dimensions, MAX_CONTEXT};
use super::feed_forward::{self, GATED};
use super::kinds::{self, Kind, Pattern};
use super::rope::{self, Rotation, Unscaled};
use super::{Blueprint, ends, layout};
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::{Activation, Buffer, Embed, Epilogue, Lookup, Op, Rope};

/// How a family reads the fields that all have.
pub struct Style {
    pub activation_key: &'static str,
    pub norms: fn(f32) -> Norms,
    pub rotation: Rotation,
    pub pattern: Pattern,
    /// The key heads and the head size of layers with no window, if they have their own.
    pub full_heads: Option<[usize; 2]>,
}

impl Style {
    pub const LLAMA: Self = Self {
        activation_key: "hidden_act",
        norms: Norms::Rms,
        rotation: Rotation::Whole,
        pattern: Pattern::Uniform,
        full_heads: None,
    };
}

pub struct Decoder {
    pub dimensions: Dimensions,
    pub activation: Activation,
    pub mlp_bias: bool,
    pub embedding_scale: f32,
    pub logit_softcap: Option<f32>,
    pub layers: Vec<Layer>,
    context: usize,
    short_prompt: Option<usize>,
    norms: Norms,
    tied: bool,
    ropes: Vec<Rope>,
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub index: usize,
    pub kind: Kind,
    pub attention: Attention,
}

impl Decoder {
    /// What `config` leaves out is as in Llama, with no biases and no head norms.
    pub fn read(config: &Json, style: &Style) -> Result<Self> {
        if config.get("is_causal")? == Some(false) {
            return Err(config.fault("is_causal", "is false, which this family does not support"));
        }
        let dimensions = Dimensions::read(config)?;
        let stated = config.size("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(2048);
        let (kinds, window) = kinds::read(config, dimensions.layers, style.pattern)?;
        let (mut context, mut short_prompt, mut ropes) = (stated, None, Vec::new());
        let mut of_kind = [Attention::new(&dimensions); 2];
        if let Some([kv_heads, head_size]) = style.full_heads {
            of_kind[0] = Attention::new(&Dimensions { kv_heads, head_size, ..dimensions });
        }
        for (kind, attention) in [Kind::Full, Kind::Sliding].into_iter().zip(&mut of_kind) {
            if kinds.contains(&kind) {
                let plain =
                    Unscaled { head_size: attention.head_size, theta: 1e4, context: stated };
                let scaled = rope::read(config, kind, plain, style.rotation)?;
                attention.rope = Some(intern(&mut ropes, scaled.rope, Rope::eq));
                (context, short_prompt) =
                    (context.max(scaled.context), short_prompt.or(scaled.short_prompt));
            }
        }
        of_kind[1].window = window.filter(|&window| window < context);
        let layer = |(index, kind)| Layer {
            index,
            kind,
            attention: of_kind[usize::from(kind == Kind::Sliding)],
        };
        Ok(Self {
            dimensions,
            activation: feed_forward::activation(config, style.activation_key, Activation::Silu)?,
            mlp_bias: false,
            embedding_scale: 1.0,
            logit_softcap: None,
            layers: kinds.into_iter().enumerate().map(layer).collect(),
            context,
            short_prompt,
            norms: (style.norms)(config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32),
            tied: config.flag("tie_word_embeddings")?,
            ropes,
        })
    }

    pub fn attentions(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers.iter_mut().map(|layer| &mut layer.attention)
    }

    /// Gives all four products of attention a bias, if the config says so.
    pub fn read_attention_bias(&mut self, config: &Json) -> Result<()> {
        let biased = config.flag("attention_bias")?;
        self.attentions().for_each(|own| (own.qkv_bias, own.output_bias) = (biased, biased));
        Ok(())
    }

    /// The gated block `mlp`, under the norm of this name.
    pub fn mlp(&self, a: &mut Assembly, norm: &str, inner: usize, output: Buffer) -> Result<()> {
        let (input, stacks) =
            (a.normed(norm)?, feed_forward::gated(a, ("mlp", GATED), inner, self.mlp_bias)?);
        feed_forward::add(a, input, stacks, Epilogue::Gate(self.activation), output)
    }

    /// The second half of Llama's layer.
    pub fn usual_mlp(&self, a: &mut Assembly) -> Result<()> {
        self.mlp(a, "post_attention_layernorm", self.dimensions.inner, Buffer::Hidden)
    }

    /// With Llama's layers.
    pub fn usual(self) -> Blueprint {
        self.with_layers(|a, decoder, layer| {
            layer.attention.add(a, Buffer::Hidden)?;
            decoder.usual_mlp(a)
        })
    }

    /// `add_layer` finds the assembly within the layer's tensors.
    pub fn with_layers(
        self,
        mut add_layer: impl FnMut(&mut Assembly, &Self, &Layer) -> Result<()> + 'static,
    ) -> Blueprint {
        let Self {
            context,
            short_prompt,
            dimensions: Dimensions { layers, hidden, vocabulary, .. },
            ..
        } = self;
        let recipe = move |a: &mut Assembly| {
            a.begin(hidden, self.norms, &layout::BODIES, "norm.weight");
            a.program.ropes.clone_from(&self.ropes);
            let [table, head] = ends::table_and_head(a, "embed_tokens", vocabulary, self.tied)?;
            a.push(Op::Embed(Embed {
                scale: self.embedding_scale,
                ..Embed::new(table, Lookup::Token)
            }));
            for layer in &self.layers {
                a.enter_layer("layers");
                add_layer(a, &self, layer)?;
            }
            ends::finish(a, "norm", head, self.logit_softcap)
        };
        Blueprint { layers, context, short_prompt, recipe: Box::new(recipe) }
    }
}
