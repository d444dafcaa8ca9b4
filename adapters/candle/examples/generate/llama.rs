//! A Llama whose attention is over paged caches.

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, linear_no_bias, rms_norm};
use orihon_candle::{Batch, Cache, CacheShape, Options, Pool};
use serde_json::Value;

pub const BLOCK_SIZE: usize = 16;
const MOST_BLOCKS: usize = 1 << 14;

#[derive(serde::Deserialize)]
pub struct Config {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    rms_norm_eps: f64,
    sliding_window: Option<usize>,
    tie_word_embeddings: bool,
    rope_theta: Option<f64>,
    #[serde(default, alias = "rope_scaling")]
    rope_parameters: Value,
    pub eos_token_id: u32,
}

/// The new tokens of all sequences, one after the other.
pub struct Step {
    pub tokens: Vec<u32>,
    pub positions: Vec<f32>,
    pub slots: Vec<i64>,
    pub batch: Batch,
    /// Where each sequence ends.
    pub last_rows: Vec<u32>,
}

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    frequencies: Tensor,
    options: Options,
}

struct Layer {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    projection: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
    cache: Cache,
}

impl Llama {
    pub fn new(config: &Config, weights: VarBuilder, pool: &Pool) -> Result<Self> {
        let (hidden, inner, rope) =
            (config.hidden_size, config.intermediate_size, &config.rope_parameters);
        let is_known = ["llama", "mistral"].contains(&config.model_type.as_str());
        if !is_known || !(rope.is_null() || rope["rope_type"] == "default") {
            bail!("this example takes a Llama or a Mistral without RoPE scaling");
        }
        let (heads, kv_heads) = (config.num_attention_heads, config.num_key_value_heads);
        let (size, device) = (config.head_dim.unwrap_or(hidden / heads), weights.device());
        let norm = |place| rms_norm(hidden, config.rms_norm_eps, place);
        let layer = |index: usize| {
            let own = weights.pp("model.layers").pp(index);
            let linear = |name, from, to| linear_no_bias(from, to, own.pp(name));
            let shape = CacheShape::new(weights.dtype(), BLOCK_SIZE, kv_heads, size);
            Ok(Layer {
                norms: [
                    norm(own.pp("input_layernorm"))?,
                    norm(own.pp("post_attention_layernorm"))?,
                ],
                qkv: [
                    linear("self_attn.q_proj", hidden, heads * size)?,
                    linear("self_attn.k_proj", hidden, kv_heads * size)?,
                    linear("self_attn.v_proj", hidden, kv_heads * size)?,
                ],
                projection: linear("self_attn.o_proj", heads * size, hidden)?,
                gate: linear("mlp.gate_proj", hidden, inner)?,
                up: linear("mlp.up_proj", hidden, inner)?,
                down: linear("mlp.down_proj", inner, hidden)?,
                cache: Cache::growing(pool, device, shape, MOST_BLOCKS)?,
            })
        };
        let table = |name| weights.get((config.vocab_size, hidden), name);
        let embedding = table("model.embed_tokens.weight")?;
        let head =
            if config.tie_word_embeddings { embedding.clone() } else { table("lm_head.weight")? };
        let theta = config.rope_theta.or(rope["rope_theta"].as_f64()).unwrap_or(1e4);
        let frequencies =
            (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64) as f32);
        Ok(Self {
            embedding: Embedding::new(embedding, hidden),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm(weights.pp("model.norm"))?,
            head: Linear::new(head, None),
            frequencies: Tensor::from_iter(frequencies, device)?.unsqueeze(0)?,
            options: Options::new()
                .window(config.sliding_window.map_or(usize::MAX, |own| own - 1), 0),
        })
    }

    /// The likeliest next token of each sequence.
    pub fn next_tokens(&mut self, step: &Step, device: &Device) -> Result<Vec<u32>> {
        let mut x = self.embedding.forward(&Tensor::new(&step.tokens[..], device)?)?;
        let angles =
            Tensor::new(&step.positions[..], device)?.unsqueeze(1)?.matmul(&self.frequencies)?;
        let (cosines, sines) =
            (angles.cos()?.to_dtype(x.dtype())?, angles.sin()?.to_dtype(x.dtype())?);
        let (rows, pairs) = angles.dims2()?;
        let turn = |x: Tensor| {
            candle_nn::rotary_emb::rope_thd(&x.unsqueeze(0)?, &cosines, &sines)?.squeeze(0)
        };
        for layer in &mut self.layers {
            let normed = layer.norms[0].forward(&x)?;
            let [q, k, v] = layer
                .qkv
                .each_ref()
                .map(|own| own.forward(&normed)?.reshape((rows, (), 2 * pairs)));
            layer.cache.store(&step.slots, &turn(k?)?, &v?)?;
            let attended = layer.cache.attend(&turn(q?)?, &step.batch, &self.options)?;
            x = (x + layer.projection.forward(&attended.flatten_from(1)?)?)?;
            let normed = layer.norms[1].forward(&x)?;
            x = (x + layer
                .down
                .forward(&(layer.gate.forward(&normed)?.silu()? * layer.up.forward(&normed)?)?)?)?;
        }
        let last = x.index_select(&Tensor::new(&step.last_rows[..], device)?, 0)?;
        self.head.forward(&self.norm.forward(&last)?)?.to_dtype(DType::F32)?.argmax(1)?.to_vec1()
    }
}
