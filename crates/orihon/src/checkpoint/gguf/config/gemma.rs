//! The keys of Gemma 2, 3 and 4.

use serde_json::{Value, json};

use super::super::fused;
use super::super::tensors::{self, layer_of};
use super::Translation;
use super::rotary::{KIND, TURNED};
use crate::Result;

const LOCAL_BASE: (&str, &str) = ("rope.freq_base_swa", "rope_local_base_freq");
/// Of Gemma 3's 4B, 12B and 27B.
const SCALED_LAYERS: [usize; 3] = [34, 48, 62];

pub fn second(config: &mut Translation) -> Result<()> {
    config.copy(&[("attn_logit_softcapping", "attn_logit_softcapping")])?;
    earlier(config, 46)?;
    if config.take("attention.sliding_window")?.is_none() {
        config.fields["sliding_window"] = 4096.into();
    }
    Ok(())
}

/// Ollama's converter has its own keys for RoPE, and leaves out what all releases share.
pub fn third(config: &mut Translation) -> Result<()> {
    config.fields["rms_norm_eps"] = 1e-6.into();
    config
        .copy(&[("rope.local.freq_base", LOCAL_BASE.1), ("rope.global.freq_base", "rope_theta")])?;
    config.copy(&[LOCAL_BASE])?;
    earlier(config, 62)?;
    let is_silent = config.take(KIND)?.is_none() && config.fields["rope_scaling"].is_null();
    if is_silent && SCALED_LAYERS.contains(&config.layers) {
        config.fields["rope_scaling"] = json!({"rope_type": "linear", "factor": 8});
    }
    Ok(())
}

/// Zero is none.
fn softcap(config: &mut Translation) -> Result<()> {
    const KEY: &str = "final_logit_softcapping";
    if let Some(cap) = config.take(KEY)? {
        config.set(KEY, KEY, Some(cap).filter(|cap| cap.as_f64() != Some(0.0)));
    }
    Ok(())
}

/// No key gives the scale of the scores. Only the 27B, of `largest` layers, has one of its own.
fn earlier(config: &mut Translation, largest: usize) -> Result<()> {
    let head_size = config.decoder()?;
    let shared = config.size("hidden_size")? / config.size("num_attention_heads")?;
    config.fields["query_pre_attn_scalar"] =
        if config.layers == largest { shared } else { head_size }.into();
    tensors::mark_added_ones(config.tensors);
    softcap(config)?;
    windows(config).map(drop)
}

/// Gives whether each layer slides, if the file lists that.
fn windows(config: &mut Translation) -> Result<Option<Vec<bool>>> {
    const KEY: &str = "attention.sliding_window_pattern";
    config.window()?;
    let slides = config.layer_types(KEY, "sliding_attention")?;
    if slides.is_none() {
        config.copy(&[(KEY, "sliding_window_pattern")])?;
    }
    Ok(slides)
}

pub fn fourth(config: &mut Translation) -> Result<()> {
    fused::part_attention(config.tensors, false)?;
    config.norms_and_rope()?;
    softcap(config)?;
    config.copy(&[LOCAL_BASE, ("attention.shared_kv_layers", "num_kv_shared_layers")])?;
    config.require(&[("embedding_length_per_layer_input", "hidden_size_per_layer_input")])?;
    for (field, [key, value, turned]) in [
        (
            "head_dim",
            ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"],
        ),
        ("global_head_dim", ["attention.key_length", "attention.value_length", TURNED]),
    ] {
        config.require(&[(key, field)])?;
        let size = config.size(field)?;
        config.same_as_key(value, size).and(config.same_as_key(turned, size))?;
    }
    // The pairs that do not turn have huge divisors.
    config.rope_divisors(config.size("global_head_dim")?)?;
    config.fields["rope_parameters"] = Value::Null;
    config.fields["rope_local_base_freq"] =
        config.fields.get(LOCAL_BASE.1).cloned().unwrap_or(1e4.into());

    let slides = windows(config)?
        .ok_or_else(|| config.fault("attention.sliding_window_pattern", "must list the layers"))?;
    let first_full = slides.iter().position(|slides| !slides).unwrap_or(0);
    let [local, full] = two_values(config, "attention.head_count_kv", |layer| !slides[layer])?;
    config.set("attention.head_count_kv", "num_key_value_heads", local);
    config.set("attention.head_count_kv", "num_global_key_value_heads", full);
    config.fields["attention_k_eq_v"] =
        (!config.tensors.contains_key(&format!("blk.{first_full}.attn_v.weight"))).into();

    let first_sharing =
        config.layers.saturating_sub(config.take_size("attention.shared_kv_layers")?.unwrap_or(0));
    let [inner, later] = two_values(config, "feed_forward_length", |layer| layer >= first_sharing)?;
    config.fields["use_double_wide_mlp"] = (later != inner).into();
    config.set("feed_forward_length", "intermediate_size", inner);
    let is_key = |name: &str| {
        [".attn_k.", ".attn_v.", ".attn_k_norm."].iter().any(|part| name.contains(part))
    };
    config.tensors.retain(|name, _| {
        !is_key(name) || layer_of(name).is_none_or(|layer| layer < first_sharing)
    });
    if config.take_size("expert_count")?.is_some() {
        config.fields["enable_moe_block"] = true.into();
        config.require(&[
            ("expert_count", "num_experts"),
            ("expert_used_count", "top_k_experts"),
            ("expert_feed_forward_length", "moe_intermediate_size"),
        ])?;
    }
    Ok(())
}

/// A key's value for the layers that are not `special`, and for those that are. If they differ
/// further, some tensor's shape will show it.
fn two_values(
    config: &mut Translation,
    key: &'static str,
    special: impl Fn(usize) -> bool,
) -> Result<[Value; 2]> {
    let Some(list) = config.take_list(key)? else {
        let value = config.take(key)?.ok_or_else(|| config.fault(key, "is missing"))?;
        return Ok([value.clone(), value]);
    };
    Ok([false, true].map(|kind| {
        list[(0..list.len()).find(|&layer| special(layer) == kind).unwrap_or(0)].into()
    }))
}
