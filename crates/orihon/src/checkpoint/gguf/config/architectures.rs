//! Each architecture that we read, and the simpler ones' keys.

use serde_json::json;

use super::super::fused;
use super::super::tensors::{self, arrange};
use super::rotary::{INNER, KV_HEADS};
use super::{Translation, gemma, mixtures};
use crate::Result;
use crate::checkpoint::weights::Arrangement;

pub struct Architecture {
    pub name: &'static str,
    /// transformers' name for it.
    pub(super) model_type: &'static str,
    pub stored_name: fn(&str) -> Option<String>,
    pub(super) translate: fn(&mut Translation) -> Result<()>,
}

const fn usual(
    name: &'static str,
    model_type: &'static str,
    translate: fn(&mut Translation) -> Result<()>,
) -> Architecture {
    Architecture { name, model_type, stored_name: tensors::stored_name, translate }
}

/// In these, the norm after attention keeps its name.
const fn literal(architecture: Architecture) -> Architecture {
    Architecture { stored_name: tensors::literal_name, ..architecture }
}

pub static ARCHITECTURES: [Architecture; 16] = [
    usual("llama", "llama", llama),
    usual("qwen2", "qwen2", |config| config.decoder().map(drop)),
    usual("qwen3", "qwen3", |config| config.decoder().map(drop)),
    usual("qwen3moe", "qwen3_moe", mixtures::qwen3),
    literal(usual("qwen35", "qwen3_5_text", mixtures::qwen3_5)),
    literal(usual("qwen35moe", "qwen3_5_moe_text", mixtures::qwen3_5)),
    literal(usual("gemma2", "gemma2", gemma::second)),
    literal(usual("gemma3", "gemma3_text", gemma::third)),
    literal(usual("gemma4", "gemma4_text", gemma::fourth)),
    literal(usual("gpt-oss", "gpt_oss", mixtures::gpt_oss)),
    usual("deepseek2", "deepseek_v3", mixtures::deepseek),
    usual("mistral3", "llama", llama),
    usual("phi3", "phi3", phi3),
    usual("bloom", "bloom", bloom),
    usual("gpt2", "gpt2", gpt2),
    usual("bert", "bert", bert),
];

/// Mistral and Mixtral have this name too. The two values that RoPE turns together are neighbours.
fn llama(config: &mut Translation) -> Result<()> {
    let head_size = config.decoder()?;
    arrange(config.tensors, &["attn_q", "attn_k"], Arrangement::Paired(head_size));
    if config.take_size("expert_count")?.is_some() {
        config.fields["model_type"] = "mixtral".into();
        config.require(mixtures::COUNTS)?;
    }
    config.window()
}

fn phi3(config: &mut Translation) -> Result<()> {
    config.require(INNER)?;
    let head_size = config.heads()?;
    let turned = config.partial_rotation(head_size)?;
    config.norms_and_rope()?;
    config.copy(&[("rope.scaling.original_context_length", "original_max_position_embeddings")])?;
    if config.divisors("rope_factors_long.weight", "rope_scaling.long_factor", turned)? {
        config.divisors("rope_factors_short.weight", "rope_scaling.short_factor", turned)?;
        config.copy(&[("rope.scaling.attn_factor", "rope_scaling.attention_factor")])?;
        config.fields["rope_scaling"]["rope_type"] = "longrope".into();
    }
    config.window()
}

/// The keys of a model with layer norms. `names` are its fields for the epsilon and the context.
fn older(config: &mut Translation, [epsilon, context]: [&'static str; 2]) -> Result<()> {
    config.require(INNER)?;
    config.require(&[("attention.layer_norm_epsilon", epsilon), ("context_length", context)])?;
    config.copy(KV_HEADS)
}

fn bloom(config: &mut Translation) -> Result<()> {
    older(config, ["layer_norm_epsilon", "seq_length"])?;
    let head_size = config.size("hidden_size")? / config.size("num_attention_heads")?;
    arrange(config.tensors, &["attn_qkv"], Arrangement::Sorted(head_size));
    Ok(())
}

fn gpt2(config: &mut Translation) -> Result<()> {
    arrange(
        config.tensors,
        &["attn_qkv", "attn_output", "ffn_up", "ffn_down"],
        Arrangement::Transposed,
    );
    older(config, ["layer_norm_epsilon", "n_positions"])
}

/// RoBERTa has this name too, with the positions before its first one cut off.
fn bert(config: &mut Translation) -> Result<()> {
    fused::part_attention(config.tensors, false)?;
    older(config, ["layer_norm_eps", "max_position_embeddings"])?;
    if config.take("attention.causal")? == Some(true.into()) {
        return Err(config.fault("attention.causal", "is true, which is not supported"));
    }
    config.tensors.get_mut("token_types.weight").into_iter().for_each(tensors::as_one_row);
    let height = |name| config.tensors.get(name).map(|stored| stored.shape[0]);
    let (types, labels) = (height("token_types.weight"), height("cls.output.bias"));
    config.fields["type_vocab_size"] = types.into();
    if let Some(labels) = labels {
        config.fields["architectures"] = json!(["BertForSequenceClassification"]);
        config.fields["num_labels"] = labels.into();
        config.spellings.insert("id2label".into(), "tensor cls.output.bias".into());
        config.tensors.get_mut("cls.output.weight").into_iter().for_each(tensors::as_one_row);
    }
    Ok(())
}
