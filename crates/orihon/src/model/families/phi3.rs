//! Phi-3 and Phi-4: Llama with fused matrices, and RoPE that may be partial or LongRoPE.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::rope::Rotation;
use crate::model::{Blueprint, Family, feed_forward};
use crate::ops::{Buffer, Epilogue};

pub const FAMILY: Family = Family { name: "phi3", classes: &["Phi3ForCausalLM"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    let decoder = Decoder::read(config, &Style { rotation: Rotation::Long, ..Style::LLAMA })?;
    Ok(decoder.with_layers(|a, decoder, layer| {
        let (hidden, inner, [queries, keys]) =
            (a.hidden(), decoder.dimensions.inner, layer.attention.widths());
        let qkv = a.stack(&[("self_attn.qkv_proj", queries + 2 * keys)], hidden, false)?;
        let core = layer.attention.core(a)?;
        layer.attention.add_with(a, qkv, core, Buffer::Hidden)?;
        let input = a.normed("post_attention_layernorm")?;
        let gates = a.stack(&[("mlp.gate_up_proj", 2 * inner)], hidden, false)?.halves();
        let down = a.stack(&[("mlp.down_proj", hidden)], inner, false)?;
        feed_forward::add(
            a,
            input,
            [gates, down],
            Epilogue::Gate(decoder.activation),
            Buffer::Hidden,
        )
    }))
}
