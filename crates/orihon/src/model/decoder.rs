//! The pre-norm decoder that the families share: what they may vary, and the ops that it becomes.

use super::dimensions::{Dimensions, MAX_CONTEXT};
use super::layout::Layout;
use super::rope::{self, Unscaled};
use super::windows::{self, FULL, SLIDING, WindowDefaults};
use crate::Result;
use crate::checkpoint::{Json, Scheme, Weights};
use crate::ops::{
    Attend, Buffer, CacheGroup, CacheLayer, Epilogue, Head, Linear, Norm, Op, Program, Rope,
    RopeAndStore,
};

/// A family's values for the fields that a config leaves out. They are transformers'.
pub struct Defaults {
    pub context: usize,
    pub rope_theta: f64,
    pub norm_epsilon: f64,
    /// `None` shares the hidden size among the heads.
    pub head_size: Option<usize>,
    pub tied: bool,
    pub windows: WindowDefaults,
}

impl Defaults {
    pub const LLAMA: Self = Self {
        context: 2048,
        rope_theta: 10_000.0,
        norm_epsilon: 1e-6,
        head_size: None,
        tied: false,
        windows: WindowDefaults { enabled: true, size: None, first_layer: 0 },
    };
}

/// All that a config says of a model.
pub struct Decoder {
    pub dimensions: Dimensions,
    pub context: usize,
    pub norm_epsilon: f32,
    pub tied: bool,
    pub biases: Biases,
    /// Whether each query and key head is normalised.
    pub head_norms: bool,
    pub layers: Vec<Layer>,
    pub ropes: Vec<Rope>,
}

#[derive(Default, Clone, Copy)]
pub struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub window: Option<usize>,
    /// An index into [`Decoder::ropes`].
    pub rope: usize,
}

impl Decoder {
    /// Reads the fields that all families have, into a decoder with no biases and no head norms.
    pub fn read(config: &Json, defaults: &Defaults) -> Result<Self> {
        if let Some(name) = config.get::<String>("hidden_act")?
            && !matches!(name.as_str(), "silu" | "swish")
        {
            return Err(config.fault("hidden_act", format!("is {name}; only silu is supported")));
        }
        if config.get("is_causal")? == Some(false) {
            return Err(config.fault("is_causal", "is false: this model does not generate text"));
        }
        let dimensions = Dimensions::read(config, defaults.head_size)?;
        let stated = config.size("max_position_embeddings", MAX_CONTEXT)?;
        let mut context = stated.unwrap_or(defaults.context);
        let plain =
            Unscaled { head_size: dimensions.head_size, theta: defaults.rope_theta, context };

        let windows = windows::read(config, dimensions.layers, &defaults.windows)?;
        let mut ropes = Vec::new();
        let mut rope_of_kind = [0; 2];
        for (slides, kind) in [(false, FULL), (true, SLIDING)] {
            if windows.iter().any(|window| window.is_some() == slides) {
                let (rope, reach) = rope::read(config, kind, plain)?;
                rope_of_kind[usize::from(slides)] = intern(&mut ropes, rope, Rope::eq);
                context = context.max(reach);
            }
        }
        let layers = windows.into_iter().map(|window| Layer {
            window: window.filter(|&window| window < context),
            rope: rope_of_kind[usize::from(window.is_some())],
        });
        Ok(Self {
            dimensions,
            context,
            norm_epsilon: config.positive("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon) as f32,
            tied: config.get("tie_word_embeddings")?.unwrap_or(defaults.tied),
            biases: Biases::default(),
            head_norms: false,
            layers: layers.collect(),
            ropes,
        })
    }

    /// Takes every tensor, in the shape that the config implies.
    pub fn assemble(&self, mut weights: Weights, scheme: Option<Scheme>) -> Result<Program> {
        let Dimensions { hidden, vocabulary, kv_heads, head_size, .. } = self.dimensions;
        let layout = Layout::of(&weights);
        let [table, head] = layout.table_and_head(&mut weights, [vocabulary, hidden], self.tied)?;
        let mut ops = vec![Op::Embed(table)];
        let mut groups = Vec::new();
        for (index, &Layer { window, rope }) in self.layers.iter().enumerate() {
            let empty = CacheGroup { layers: 0, kv_heads, head_size, window };
            let group = intern(&mut groups, empty, |a, b| a.window == b.window);
            let cache = CacheLayer { group, layer: groups[group].layers };
            groups[group].layers += 1;
            let prefix = &format!("{}.layers.{index}", layout.body);
            let mut scope = Scope { decoder: self, weights: &mut weights, scheme, prefix };
            ops.extend(scope.attention(rope, cache)?);
            ops.extend(scope.feed_forward()?);
        }
        let mut scope = Scope { decoder: self, weights: &mut weights, scheme, prefix: layout.body };
        ops.push(Op::Head(Head { norm: scope.norm("norm", hidden)?, weight: head, vocabulary }));
        if let Some(scheme) = scheme {
            scheme.drop_calibration(&mut weights);
        }
        weights.finish(|name| layout.is_spare(name))?;
        Ok(Program { hidden_size: hidden, ops, groups, ropes: self.ropes.clone() })
    }
}

/// The index of the item that is the same as `new`, which is added if there is none.
fn intern<T>(items: &mut Vec<T>, new: T, same: impl Fn(&T, &T) -> bool) -> usize {
    items.iter().position(|item| same(item, &new)).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

/// The tensors under one prefix, such as a layer's.
struct Scope<'a> {
    decoder: &'a Decoder,
    weights: &'a mut Weights,
    scheme: Option<Scheme>,
    prefix: &'a str,
}

impl Scope<'_> {
    fn attention(&mut self, rope: usize, cache: CacheLayer) -> Result<[Op; 4]> {
        let Decoder { dimensions, biases, head_norms, .. } = *self.decoder;
        let Dimensions { hidden, query_heads, kv_heads, head_size, .. } = dimensions;
        let (queries, keys) = (query_heads * head_size, kv_heads * head_size);
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let qkv = Linear {
            norm: Some(self.norm("input_layernorm", hidden)?),
            ..self.linear(Buffer::Hidden, hidden, &qkv, biases.qkv, Buffer::Qkv)?
        };
        let mut head_norm = |name| head_norms.then(|| self.norm(name, head_size)).transpose();
        let (query_norm, key_norm) =
            (head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?);
        let output = [("self_attn.o_proj", hidden)];
        let output =
            self.linear(Buffer::Attended, queries, &output, biases.output, Buffer::Hidden)?;
        Ok([
            Op::Linear(qkv),
            Op::RopeAndStore(RopeAndStore { query_heads, query_norm, key_norm, rope, cache }),
            Op::Attend(Attend { query_heads, scale: (head_size as f64).powf(-0.5) as f32, cache }),
            Op::Linear(Linear { epilogue: Epilogue::Add, ..output }),
        ])
    }

    fn feed_forward(&mut self) -> Result<[Op; 2]> {
        let Decoder { dimensions: Dimensions { hidden, inner, .. }, biases, .. } = *self.decoder;
        let norm = Some(self.norm("post_attention_layernorm", hidden)?);
        let gated = [("mlp.gate_proj", inner), ("mlp.up_proj", inner)];
        let gated = self.linear(Buffer::Hidden, hidden, &gated, biases.mlp, Buffer::Inner)?;
        let down = [("mlp.down_proj", hidden)];
        let down = self.linear(Buffer::Inner, inner, &down, biases.mlp, Buffer::Hidden)?;
        Ok([
            Op::Linear(Linear { norm, epilogue: Epilogue::SiluGate, ..gated }),
            Op::Linear(Linear { epilogue: Epilogue::Add, ..down }),
        ])
    }

    /// A plain product with the stack of `parts`, each a name and a height.
    fn linear(
        &mut self,
        input: Buffer,
        width: usize,
        parts: &[(&str, usize)],
        biased: bool,
        output: Buffer,
    ) -> Result<Linear> {
        let (mut weights, mut bias) = (Vec::new(), biased.then(Vec::new));
        for &(name, rows) in parts {
            let name = format!("{}.{name}", self.prefix);
            weights.push(match self.scheme {
                Some(scheme) => scheme.matrix(self.weights, &name, [rows, width])?,
                None => self.weights.matrix(&format!("{name}.weight"), rows, width)?,
            });
            if let Some(bias) = &mut bias {
                bias.extend(self.weights.vector(&format!("{name}.bias"), rows)?);
            } else if let Some(scheme) = self.scheme {
                scheme.drop_empty_bias(self.weights, &name, rows)?;
            }
        }
        let input_order = weights[0].input_order().map(Vec::from);
        if let Some(other) = weights.iter().find(|w| w.input_order() != input_order.as_deref()) {
            let problem = format!("orders its inputs (g_idx) otherwise than {}", weights[0].name);
            return Err(self
                .weights
                .fault(&other.name, format!("{problem}, which is unsupported")));
        }
        let (norm, epilogue) = (None, Epilogue::Store);
        Ok(Linear { input, norm, input_order, weights, bias, epilogue, output })
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<Norm> {
        let weight = self.weights.vector(&format!("{}.{name}.weight", self.prefix), width)?;
        Ok(Norm { weight, epsilon: self.decoder.norm_epsilon })
    }
}
