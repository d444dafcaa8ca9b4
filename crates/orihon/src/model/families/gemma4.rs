//! Gemma 4: Gemma 3 with normed values, and on request an embedding for each layer, layers that
//! share their keys, and experts beside the dense block.

use serde_json::json;

use super::gemma;
use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::{Assembly, Norms};
use crate::model::decoder::{Layer, Style};
use crate::model::feed_forward::GATED;
use crate::model::full_heads::FullHeads;
use crate::model::kinds::Kind;
use crate::model::layer_inputs::LayerInputs;
use crate::model::mixture::Mixture;
use crate::model::rope::Rotation;
use crate::model::{Blueprint, Family};
use crate::ops::Buffer::{Attended, Branch, Hidden, Scores};
use crate::ops::{CacheLayer, Norm, Op};

pub const FAMILY: Family = Family { name: "gemma4_text", classes: &["Gemma4ForCausalLM"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let config = &gemma::with_defaults(&config.or(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
        "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {},
            "full_attention":
                {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })));
    let keys_are_values = config.flag("attention_k_eq_v")?;
    let full = FullHeads::read(config, keys_are_values)?;
    let (norms, rotation, full_heads) = (Norms::Rms, Rotation::Proportional, full.heads);
    let style = Style { norms, rotation, full_heads, ..gemma::style(6) };
    let mut decoder = gemma::decoder(config, &style)?;
    decoder.attentions().for_each(|attention| attention.scale = 1.0);

    let kinds = Vec::from_iter(decoder.layers.iter().map(|layer| layer.kind));
    if kinds.last() != Some(&Kind::Full) {
        return Err(config.fault("layer_types", "must end with full_attention"));
    }
    full.check(config, &kinds)?;
    // The layers from here on have no keys, and read those of the last of their kind that has.
    let sharing = kinds.len() - config.count("num_kv_shared_layers", kinds.len())?.unwrap_or(0);
    if kinds.iter().any(|kind| !kinds[..sharing].contains(kind)) {
        return Err(config.fault("num_kv_shared_layers", "leaves a kind of layer without keys"));
    }
    let inputs = LayerInputs::read(config, &decoder)?;
    let keys = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let mixture =
        config.flag("enable_moe_block")?.then(|| Mixture::read(config, keys, decoder.activation));
    let (doubles, mixture) = (config.flag("use_double_wide_mlp")?, mixture.transpose()?);
    let mut last_keys = [None; 2];
    Ok(decoder.with_layers(move |a, decoder, layer| {
        inputs.iter().filter(|_| layer.index == 0).try_for_each(|inputs| inputs.make(a))?;
        let (shares, is_full) = (layer.index >= sharing, layer.kind == Kind::Full);
        let last_keys = &mut last_keys[usize::from(is_full)];
        last_keys.take_if(|_| !shares);
        attention(a, layer, keys_are_values && is_full, last_keys)?;
        a.normalise(Branch, "post_attention_layernorm", Hidden)?;
        let inner = decoder.dimensions.inner << usize::from(doubles && shares);
        decoder.mlp(a, "pre_feedforward_layernorm", inner, Branch)?;
        mixture.iter().try_for_each(|mixture| experts(a, mixture))?;
        a.normalise(Branch, "post_feedforward_layernorm", Hidden)?;
        inputs.iter().try_for_each(|inputs| inputs.add(a, layer.index))?;
        let scale = a.vector("layer_scalar", 1)?[0];
        let Some(Op::Normalise(last)) = a.program.ops.last_mut() else {
            unreachable!("just added")
        };
        last.scale = scale;
        Ok(())
    }))
}

/// It reads the `keys` of another layer, or else leaves its own there.
fn attention(
    a: &mut Assembly,
    &Layer { attention, .. }: &Layer,
    keys_are_values: bool,
    keys: &mut Option<CacheLayer>,
) -> Result<()> {
    let ([queries, width], size) = (attention.widths(), attention.head_size);
    let part =
        |a: &mut Assembly, name, rows| a.stack(&[(name, rows)], a.hidden(), attention.qkv_bias);
    let mut qkv = part(a, "self_attn.q_proj", queries)?;
    let (stores, cache) = (keys.is_none(), *keys.get_or_insert_with(|| a.cache(attention.group())));
    let (mut store, attend) = attention.core_on(cache);
    (store.query_norm, store.stores) = (Some(a.norm("self_attn.q_norm", size)?), stores);
    if stores {
        let own = part(a, "self_attn.k_proj", width)?;
        let values = match keys_are_values {
            true => own.clone(),
            false => part(a, "self_attn.v_proj", width)?,
        };
        qkv = qkv.above(own).above(values);
        store.key_norm = Some(a.norm("self_attn.k_norm", size)?);
        store.value_norm = Some(Norm::rms(vec![1.0; size], a.norms.epsilon()));
    } else {
        let unused = ["k_proj.", "v_proj.", "k_norm."].map(|name| format!("self_attn.{name}"));
        a.spare.extend(unused.map(|name| a.name(&name)));
    }
    attention.add_with(a, qkv, (store, attend), Branch)
}

/// Adds their normed result to that of the dense block in `Branch`.
fn experts(a: &mut Assembly, mixture: &Mixture) -> Result<()> {
    let hidden = a.hidden();
    a.normalise(Branch, "post_feedforward_layernorm_1", Branch)?;
    let weight = a.vector("router.scale", hidden)?.into_iter().map(|w| w / (hidden as f32).sqrt());
    let router = mixture.router(a, "router.proj", false)?;
    a.project((Hidden, Some(Norm::rms(weight.collect(), a.norms.epsilon()))), router, Scores)?;
    let norm = a.norm("pre_feedforward_layernorm_2", hidden)?;
    let experts = mixture.experts(a, ("experts", GATED), false)?;
    let mut op = mixture.op(a, norm, experts)?;
    (op.routing.scales, op.output) =
        (a.vector("router.per_expert_scale", mixture.count())?, Attended);
    a.push(Op::Experts(op.into()));
    a.normalise(Attended, "post_feedforward_layernorm_2", Branch)
}
