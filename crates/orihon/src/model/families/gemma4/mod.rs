//! Gemma 4: Gemma 3 with normed values, and on request an embedding for each layer, layers that
//! share their keys, and experts beside the dense block.

mod config;

use std::f32::consts::FRAC_1_SQRT_2;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::{Assembly, Stack};
use crate::model::decoder::Layer;
use crate::model::feed_forward::{self, GATED};
use crate::model::kinds::Kind;
use crate::model::mixture::Mixture;
use crate::model::{Blueprint, Family};
use crate::ops::Buffer::{Attended, Branch, Hidden, PerLayer, Scores};
use crate::ops::{CacheLayer, Embed, Epilogue, Lookup, Norm, Normalise, Op};
use config::Extras;

pub const FAMILY: Family = Family { name: "gemma4_text", classes: &["Gemma4ForCausalLM"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let (decoder, extras) = config::read(config)?;
    let (size, mut last_keys) = (extras.layer_input, [None; 2]);
    Ok(decoder.with_layers(move |a, decoder, layer| {
        if layer.index == 0 && size > 0 {
            a.enter("");
            layer_inputs(a, [decoder.dimensions.vocabulary, decoder.layers.len(), size])?;
            a.enter("layers.0.");
        }
        attention(a, layer, &extras, &mut last_keys[usize::from(layer.kind == Kind::Full)])?;
        a.normalise(Branch, "post_attention_layernorm", Hidden)?;
        let is_doubled = extras.doubles && layer.index >= extras.first_sharing;
        let inner = decoder.dimensions.inner << usize::from(is_doubled);
        decoder.mlp(a, "pre_feedforward_layernorm", inner, Branch)?;
        extras.mixture.iter().try_for_each(|mixture| experts(a, mixture))?;
        a.normalise(Branch, "post_feedforward_layernorm", Hidden)?;
        if size > 0 {
            let gate = a.stack(&[("per_layer_input_gate", size)], a.hidden(), false)?;
            let back = a.stack(&[("per_layer_projection", a.hidden())], size, false)?;
            let epilogue = Epilogue::GateLayerInput(decoder.activation, layer.index * size);
            feed_forward::add(a, (Hidden, None), [gate, back], epilogue, Branch)?;
            a.normalise(Branch, "post_per_layer_input_norm", Hidden)?;
        }
        let scale = a.vector("layer_scalar", 1)?[0];
        let Some(Op::Normalise(last)) = a.program.ops.last_mut() else {
            unreachable!("just added")
        };
        last.scale = scale;
        Ok(())
    }))
}

/// Half a projection of the token's embedding, and half a second embedding.
fn layer_inputs(a: &mut Assembly, [vocabulary, layers, size]: [usize; 3]) -> Result<()> {
    let (width, hidden) = (layers * size, a.hidden());
    let projection = a.stack(&[("per_layer_model_projection", width)], hidden, false)?;
    a.project((Hidden, None), projection, PerLayer)?;
    let mut norm = a.norm("per_layer_projection_norm", size)?;
    // Of dividing the projection by the root of the hidden size, the norm leaves only this.
    norm.epsilon *= hidden as f32;
    let scale = FRAC_1_SQRT_2;
    a.push(Op::Normalise(Normalise { input: PerLayer, width, norm, output: PerLayer, scale }));
    let table = a.tensor("embed_tokens_per_layer.weight", &[vocabulary, width])?;
    let scale = scale * (size as f32).sqrt();
    a.push(Op::Embed(Embed { table, by: Lookup::Token, scale, output: PerLayer }));
    Ok(())
}

/// `last_keys` is the last layer of this kind that has keys.
fn attention(
    a: &mut Assembly,
    &Layer { index, kind, attention }: &Layer,
    extras: &Extras,
    last_keys: &mut Option<CacheLayer>,
) -> Result<()> {
    let ([queries, keys], size) = (attention.widths(), attention.head_size);
    let part =
        |a: &mut Assembly, name, rows| a.stack(&[(name, rows)], a.hidden(), attention.qkv_bias);
    let mut qkv = part(a, "self_attn.q_proj", queries)?;
    let shared = last_keys.filter(|_| index >= extras.first_sharing);
    let cache = *last_keys.insert(shared.unwrap_or_else(|| a.cache(attention.group())));
    let (mut store, attend) = attention.core_on(cache);
    (store.query_norm, store.stores) = (Some(a.norm("self_attn.q_norm", size)?), shared.is_none());
    if store.stores {
        let own = part(a, "self_attn.k_proj", keys)?;
        let values = match extras.keys_are_values && kind == Kind::Full {
            true => Stack { weights: own.weights.clone(), bias: own.bias.clone() },
            false => part(a, "self_attn.v_proj", keys)?,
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
    let router = a.stack(&[("router.proj", mixture.count())], hidden, false)?;
    a.project((Hidden, Some(Norm::rms(weight.collect(), a.norms.epsilon()))), router, Scores)?;
    let norm = a.norm("pre_feedforward_layernorm_2", hidden)?;
    let experts = mixture.experts(a, ("experts", GATED), false)?;
    let mut op = mixture.op(a, norm, experts)?;
    (op.routing.scales, op.output) =
        (a.vector("router.per_expert_scale", mixture.count())?, Attended);
    a.push(Op::Experts(op.into()));
    a.normalise(Attended, "post_feedforward_layernorm_2", Branch)
}
