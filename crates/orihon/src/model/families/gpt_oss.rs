//! gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped gate.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::{Assembly, Stack};
use crate::model::decoder::{Decoder, Style};
use crate::model::feed_forward::GATED;
use crate::model::kinds::{Kind, Pattern};
use crate::model::mixture::{self, Mixture};
use crate::model::{Blueprint, Family};
use crate::ops::{Activation, Buffer, Tensor};

pub const FAMILY: Family = Family { name: "gpt_oss", classes: &["GptOssForCausalLM"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({
        "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": true,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    }));
    let pattern = Pattern::Runs(Kind::Sliding, "sliding_window_pattern", 2);
    let mut decoder = Decoder::read(config, &Style { pattern, ..Style::LLAMA })?;
    decoder.read_attention_bias(config)?;
    config.number("swiglu_alpha", "1.702", |alpha| alpha as f32 == 1.702)?;
    let activation = Activation::Clamped(config.positive("swiglu_limit")?.unwrap_or(7.0) as f32);
    let keys = ["num_local_experts", "num_experts_per_tok", "intermediate_size"];
    let mixture = Mixture::read(config, keys, activation)?;
    Ok(decoder.with_layers(move |a, _, layer| {
        let (qkv, (store, mut attend)) =
            (layer.attention.projections(a)?, layer.attention.core(a)?);
        attend.sinks = Some(a.vector("self_attn.sinks", attend.query_heads)?);
        layer.attention.add_with(a, qkv, (store, attend), Buffer::Hidden)?;
        let router = mixture.router(a, "mlp.router", true)?;
        let (norm, experts) =
            (a.norm("post_attention_layernorm", a.hidden())?, experts(a, &mixture)?);
        let experts = mixture.op(a, norm, experts)?;
        mixture::add(a, router, experts)
    }))
}

/// In one tensor for all experts, the rows of the gate and of `up` alternate.
fn experts(a: &mut Assembly, mixture: &Mixture) -> Result<Vec<[Stack; 2]>> {
    if !a.stores("mlp.experts.gate_up_proj_bias") {
        return mixture.experts(a, ("mlp.experts", GATED), true);
    }
    let (count, hidden, inner) = (mixture.count(), a.hidden(), mixture.inner);
    let gates = joined(a, "mlp.experts.gate_up_proj", [count, 2 * inner, hidden])?;
    let downs = joined(a, "mlp.experts.down_proj", [count, hidden, inner])?;
    let alternate = || [0, 1].map(|first| Vec::from_iter((first..2 * inner).step_by(2)));
    Ok(gates.into_iter().zip(downs).map(|(gates, down)| [gates.split(alternate()), down]).collect())
}

/// Each expert's matrix of `rows` by `columns`. Unless they are in MXFP4, they are transposed.
fn joined(a: &mut Assembly, name: &str, [count, rows, columns]: [usize; 3]) -> Result<Vec<Stack>> {
    let matrices = match a.stores(&format!("{name}_blocks")) {
        true => a.weights.mxfp4(&a.name(name), [count, rows, columns])?.cut(count),
        false => a
            .tensor(name, &[count, columns, rows])?
            .cut(count)
            .iter()
            .map(Tensor::transposed)
            .collect(),
    };
    mixture::stacks(a, name, matrices, true)
}
