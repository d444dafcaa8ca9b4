//! Qwen2 and Qwen2.5: Llama with biases on the query, key and value, for which there is no flag.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::{Blueprint, Family};

pub const FAMILY: Family =
    Family { name: "qwen2", classes: &["Qwen2ForCausalLM", "Qwen2Model"], read };

pub fn with_defaults(config: &Json) -> Json {
    config.or(json!({
        "max_position_embeddings": 32_768,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
    }))
}

fn read(config: &Json) -> Result<Blueprint> {
    let mut decoder = Decoder::read(&with_defaults(config), &Style::LLAMA)?;
    decoder.attentions().for_each(|attention| attention.qkv_bias = true);
    Ok(decoder.usual())
}
