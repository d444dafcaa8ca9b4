//! Qwen3: Qwen2 with a norm on each query and key head, and biases only on request. Qwen3-MoE has
//! experts in some layers or all.

use serde_json::json;

use super::qwen2;
use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::dimensions::MAX_LAYERS;
use crate::model::feed_forward::GATED;
use crate::model::mixture::{self, Mixture};
use crate::model::{Blueprint, Family};
use crate::ops::Buffer;

pub const DENSE: Family =
    Family { name: "qwen3", classes: &["Qwen3ForCausalLM", "Qwen3Model"], read: dense };
pub const MIXTURE: Family =
    Family { name: "qwen3_moe", classes: &["Qwen3MoeForCausalLM"], read: mixed };

pub const MIXTURE_KEYS: [&str; 3] = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"];

pub fn decoder(config: &Json, style: &Style) -> Result<Decoder> {
    let mut decoder = Decoder::read(&qwen2::with_defaults(config), style)?;
    decoder.read_attention_bias(config)?;
    decoder.attentions().for_each(|attention| attention.head_norms = true);
    Ok(decoder)
}

fn dense(config: &Json) -> Result<Blueprint> {
    Ok(decoder(&config.or(json!({"head_dim": 128})), &Style::LLAMA)?.usual())
}

fn mixed(config: &Json) -> Result<Blueprint> {
    // Here a window applies to all layers.
    let decoder = decoder(&config.with(json!({"max_window_layers": 0})), &Style::LLAMA)?;
    let mut mixture = Mixture::read(config, MIXTURE_KEYS, decoder.activation)?;
    mixture.routing.renormalises = config.flag("norm_topk_prob")?;
    let step = config.size("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    Ok(decoder.with_layers(move |a, decoder, layer| {
        layer.attention.add(a, Buffer::Hidden)?;
        if dense.contains(&layer.index) || !(layer.index + 1).is_multiple_of(step) {
            return decoder.usual_mlp(a);
        }
        let (router, experts) = mixture.usual(a, "mlp", GATED)?;
        mixture::add(a, router, experts)
    }))
}
