//! The keys of the families that have experts.

use serde_json::Value;

use super::super::fused;
use super::super::tensors::{self, arrange};
use super::rotary::{INNER, TURNED};
use super::{Keys, Translation};
use crate::Result;
use crate::checkpoint::TILED_HEADS;
use crate::checkpoint::weights::Arrangement;

pub const COUNTS: Keys =
    &[("expert_count", "num_local_experts"), ("expert_used_count", "num_experts_per_tok")];
const EXPERT_WIDTH: Keys = &[("expert_feed_forward_length", "moe_intermediate_size")];

/// No key says whether it renormalises, and all releases do.
pub fn qwen3(config: &mut Translation) -> Result<()> {
    config.decoder()?;
    config.fields["norm_topk_prob"] = true.into();
    config.require(COUNTS).and(config.require(EXPERT_WIDTH))
}

pub fn gpt_oss(config: &mut Translation) -> Result<()> {
    config.decoder()?;
    config.window()?;
    config.fields["rope_parameters"] = Value::Null;
    // Older files lack the key.
    if let Some(scaling) = config.fields.get_mut("rope_scaling").and_then(Value::as_object_mut) {
        scaling.entry("truncate").or_insert(false.into());
    }
    config.copy(&[("expert_feed_forward_length", "intermediate_size")])?;
    config.require(COUNTS)
}

pub fn deepseek(config: &mut Translation) -> Result<()> {
    const GAIN: &str = "rope.scaling.yarn_log_multiplier";
    if config.take_size("expert_gating_func")? != Some(2) {
        return Err(config.fault(
            "expert_gating_func",
            "is not 2: of this architecture, only DeepSeek-V3's sigmoid routing is supported",
        ));
    }
    [INNER, COUNTS, EXPERT_WIDTH].into_iter().try_for_each(|keys| config.require(keys))?;
    config.require(&[
        ("attention.kv_lora_rank", "kv_lora_rank"),
        (TURNED, "qk_rope_head_dim"),
        ("leading_dense_block_count", "first_k_dense_replace"),
        ("expert_shared_count", "n_shared_experts"),
        ("expert_weights_scale", "routed_scaling_factor"),
    ])?;
    config.norms_and_rope()?;
    let rank = config.take_size("attention.q_lora_rank")?;
    config.set("attention.q_lora_rank", "q_lora_rank", rank);
    config.fields["norm_topk_prob"] = false.into();
    config.copy(&[
        ("expert_weights_norm", "norm_topk_prob"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
    ])?;
    // Newer files describe the latent under the usual keys.
    config.take("attention.head_count_kv")?;
    let mut either = |newer, older| {
        let sizes = [config.take_size(newer)?, config.take_size(older)?];
        sizes[0].or(sizes[1]).ok_or_else(|| config.fault(older, "is missing"))
    };
    let key_size = either("attention.key_length_mla", "attention.key_length")?;
    let value_size = either("attention.value_length_mla", "attention.value_length")?;
    config.set(
        "attention.key_length_mla",
        "qk_nope_head_dim",
        key_size.saturating_sub(config.size("qk_rope_head_dim")?),
    );
    config.set("attention.value_length_mla", "v_head_dim", value_size);
    if let Some(gain) = config.take(GAIN)?.and_then(|gain| gain.as_f64()) {
        ["rope_scaling.mscale", "rope_scaling.mscale_all_dim"]
            .into_iter()
            .for_each(|field| config.set(GAIN, field, 10.0 * gain));
    }
    Ok(())
}

pub fn qwen3_5(config: &mut Translation) -> Result<()> {
    if config.take_size("expert_count")?.is_some() {
        config.require(COUNTS).and(config.require(EXPERT_WIDTH))?;
        config
            .require(&[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")])?;
    }
    config.copy(INNER)?;
    let head_size = config.heads()?;
    config.partial_rotation(head_size)?;
    config.norms_and_rope()?;
    config.copy(&[("full_attention_interval", "full_attention_interval")])?;
    config.layer_types("attention.recurrent_layers", "linear_attention")?;
    config.require(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ])?;
    let (heads, values) =
        (config.size("linear_num_value_heads")?, config.required_size("ssm.inner_size")?);
    config.set("ssm.inner_size", "linear_value_head_dim", values as f64 / heads as f64);
    config.fields[TILED_HEADS] = true.into();

    tensors::mark_added_ones(config.tensors);
    fused::part_attention(config.tensors, true)?;
    fused::part(config.tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"], values)?;
    fused::part(config.tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], heads)?;
    arrange(config.tensors, &["ssm_a"], Arrangement::Changed(|rate| (-rate).ln()));
    for (name, stored) in config.tensors.iter_mut() {
        if name.ends_with(".ssm_conv1d.weight") && stored.shape.len() == 2 {
            stored.shape.insert(1, 1);
        } else if name.ends_with(".ffn_gate_inp_shexp.weight") {
            tensors::as_one_row(stored);
        }
    }
    Ok(())
}
