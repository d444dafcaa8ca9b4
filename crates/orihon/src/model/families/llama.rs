//! Llama 1 to 3, and the many models that share their layout, such as SmolLM2.

use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::{Blueprint, Family};

pub const FAMILY: Family =
    Family { name: "llama", classes: &["LlamaForCausalLM", "LlamaModel"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let mut decoder = Decoder::read(config, &Style::LLAMA)?;
    decoder.read_attention_bias(config)?;
    decoder.mlp_bias = config.flag("mlp_bias")?;
    Ok(decoder.usual())
}
