//! Gemma 2 and 3: a norm before and after each block, and mostly windows. Gemma 2 caps its scores,
//! and Gemma 3 normalises its heads instead.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::Norms;
use crate::model::decoder::{Decoder, Style};
use crate::model::kinds::{Kind, Pattern};
use crate::model::{Blueprint, Family};
use crate::ops::Buffer::{Branch, Hidden};

pub const SECOND: Family = Family { name: "gemma2", classes: &["Gemma2ForCausalLM"], read: second };
pub const THIRD: Family =
    Family { name: "gemma3_text", classes: &["Gemma3ForCausalLM"], read: third };

/// Every so many layers, one has no window.
pub const fn style(run: usize) -> Style {
    let pattern = Pattern::Runs(Kind::Sliding, "sliding_window_pattern", run);
    Style { activation_key: "hidden_activation", norms: Norms::RmsLessOne, pattern, ..Style::LLAMA }
}

/// Multimodal releases leave out even the sizes that have these values.
pub fn with_defaults(config: &Json) -> Json {
    config.or(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072,
        "sliding_window": 4096, "tie_word_embeddings": true,
    }))
}

pub fn decoder(config: &Json, style: &Style) -> Result<Decoder> {
    const BOTH_WAYS: &str = "use_bidirectional_attention";
    if let Some(value) =
        config.value(BOTH_WAYS).filter(|&value| value != false && value != "vision")
    {
        return Err(config.fault(BOTH_WAYS, format!("is {value}, which is not supported")));
    }
    let mut decoder = Decoder::read(&with_defaults(config), style)?;
    decoder.read_attention_bias(config)?;
    decoder.embedding_scale = (decoder.dimensions.hidden as f32).sqrt();
    decoder.logit_softcap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(decoder)
}

fn second(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    let mut decoder = decoder(config, &style(2))?;
    let softcap = config.positive("attn_logit_softcapping")?.map(|cap| cap as f32);
    decoder.attentions().for_each(|attention| attention.softcap = softcap);
    sandwiched(config, decoder)
}

fn third(config: &Json) -> Result<Blueprint> {
    if config.has("attn_logit_softcapping") {
        return Err(
            config.fault("attn_logit_softcapping", "is set, which Gemma 3 does not support")
        );
    }
    let config =
        &config.or(json!({"vocab_size": 262_208, "rope_theta": 1e6, "rope_local_base_freq": 1e4}));
    let mut decoder = decoder(config, &style(6))?;
    decoder.attentions().for_each(|attention| attention.head_norms = true);
    sandwiched(config, decoder)
}

fn sandwiched(config: &Json, mut decoder: Decoder) -> Result<Blueprint> {
    let scale = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5) as f32;
    decoder.attentions().for_each(|attention| attention.scale = scale);
    Ok(decoder.with_layers(|a, decoder, layer| {
        layer.attention.add(a, Branch)?;
        a.normalise(Branch, "post_attention_layernorm", Hidden)?;
        decoder.mlp(a, "pre_feedforward_layernorm", decoder.dimensions.inner, Branch)?;
        a.normalise(Branch, "post_feedforward_layernorm", Hidden)
    }))
}
