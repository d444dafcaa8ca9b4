//! Mistral: Llama with no biases, and a sliding window unless the config sets it to null. Mixtral
//! has experts in every layer.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::mixture::{self, Mixture};
use crate::model::{Blueprint, Family};
use crate::ops::Buffer;

pub const DENSE: Family =
    Family { name: "mistral", classes: &["MistralForCausalLM", "MistralModel"], read: dense };
pub const MIXTURE: Family =
    Family { name: "mixtral", classes: &["MixtralForCausalLM"], read: mixed };

fn dense(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({"max_position_embeddings": 131_072, "sliding_window": 4096}));
    Ok(Decoder::read(config, &Style::LLAMA)?.usual())
}

fn mixed(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({
        "max_position_embeddings": 131_072, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 2,
    }));
    let decoder = Decoder::read(config, &Style::LLAMA)?;
    let keys = ["num_local_experts", "num_experts_per_tok", "intermediate_size"];
    let mixture = Mixture::read(config, keys, decoder.activation)?;
    Ok(decoder.with_layers(move |a, _, layer| {
        layer.attention.add(a, Buffer::Hidden)?;
        // The releases have the second name.
        let module = if a.stores("mlp.gate.weight") { "mlp" } else { "block_sparse_moe" };
        let (router, experts) = mixture.usual(a, module, ["w1", "w3", "w2"])?;
        mixture::add(a, router, experts)
    }))
}
