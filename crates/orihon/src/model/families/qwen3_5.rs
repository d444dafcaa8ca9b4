//! Qwen3.5: mostly Gated DeltaNet, with gated attention in every fourth layer. Its mixture has a
//! gated shared expert.

use serde_json::json;

use super::qwen3::{self, MIXTURE_KEYS};
use crate::Result;
use crate::checkpoint::{Json, TILED_HEADS};
use crate::model::assembly::{Assembly, Norms};
use crate::model::attention::Attention;
use crate::model::decoder::{Decoder, Layer, Style};
use crate::model::dimensions::{MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH};
use crate::model::feed_forward::GATED;
use crate::model::kinds::{Kind, Pattern};
use crate::model::mixture::{self, Mixture};
use crate::model::rope::Rotation;
use crate::model::{Blueprint, Family};
use crate::ops::{Buffer, CacheGroup, Form, Norm, Op, Recur};

pub const DENSE: Family =
    Family { name: "qwen3_5_text", classes: &["Qwen3_5ForCausalLM"], read: dense };
pub const MIXTURE: Family =
    Family { name: "qwen3_5_moe_text", classes: &["Qwen3_5MoeForCausalLM"], read: mixed };

const MAX_TAPS: usize = 16;

struct DeltaNet {
    key_heads: usize,
    key_size: usize,
    heads: usize,
    value_size: usize,
    taps: usize,
    tiled: bool,
}

fn read(config: &Json) -> Result<(Decoder, DeltaNet)> {
    let config = &config.or(json!({"head_dim": 256, "partial_rotary_factor": 0.25}));
    config.only("attn_output_gate", json!(true))?;
    config.only("mlp_only_layers", json!([]))?;
    let pattern = Pattern::Runs(Kind::Recurrent, "full_attention_interval", 4);
    let style =
        Style { norms: Norms::RmsLessOne, rotation: Rotation::Partial, pattern, ..Style::LLAMA };
    let net = DeltaNet {
        key_heads: config.required_size("linear_num_key_heads", MAX_HEADS)?,
        key_size: config.required_size("linear_key_head_dim", MAX_HEAD_SIZE)?,
        heads: config.required_size("linear_num_value_heads", MAX_HEADS)?,
        value_size: config.required_size("linear_value_head_dim", MAX_HEAD_SIZE)?,
        taps: config.size("linear_conv_kernel_dim", MAX_TAPS)?.unwrap_or(4),
        tiled: config.flag(TILED_HEADS)?,
    };
    if !net.heads.is_multiple_of(net.key_heads) {
        return Err(config.fault("linear_num_key_heads", "must divide linear_num_value_heads"));
    }
    // The convolution ends in this activation too.
    config.only("hidden_act", json!("silu"))?;
    Ok((qwen3::decoder(config, &style)?, net))
}

fn dense(config: &Json) -> Result<Blueprint> {
    let (decoder, net) = read(config)?;
    Ok(decoder.with_layers(move |a, decoder, layer| {
        net.mix(a, layer)?;
        decoder.usual_mlp(a)
    }))
}

fn mixed(config: &Json) -> Result<Blueprint> {
    let (decoder, net) =
        read(&config.replaced(&[("shared_expert_intermediate_size", "intermediate_size")]))?;
    let mixture = Mixture::read(config, MIXTURE_KEYS, decoder.activation)?;
    let shared = config.required_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    config.only("norm_topk_prob", json!(true))?;
    Ok(decoder.with_layers(move |a, _, layer| {
        net.mix(a, layer)?;
        let (router, mut op) = mixture.usual(a, "mlp", GATED)?;
        let gate = a.stack(&[("mlp.shared_expert_gate", 1)], a.hidden(), false)?;
        op.shared = Some(mixture.shared(a, "mlp.shared_expert", shared)?);
        op.gates_shared = true;
        mixture::add(a, router.above(gate), op)
    }))
}

impl DeltaNet {
    /// The first half of a layer.
    fn mix(&self, a: &mut Assembly, layer: &Layer) -> Result<()> {
        if layer.index == 0 {
            a.spare.push("mtp.".into());
        }
        if layer.kind == Kind::Recurrent {
            self.add(a)
        } else {
            gated_attention(a, &layer.attention)
        }
    }

    fn add(&self, a: &mut Assembly) -> Result<()> {
        let Self { key_heads, key_size, heads, value_size, taps, tiled } = *self;
        let (values, hidden) = (heads * value_size, a.hidden());
        let convolved = 2 * key_heads * key_size + values;
        let parts = [
            ("linear_attn.in_proj_qkv", convolved),
            ("linear_attn.in_proj_z", values),
            ("linear_attn.in_proj_b", heads),
            ("linear_attn.in_proj_a", heads),
        ];
        let (input, stack) = (a.normed("input_layernorm")?, a.stack(&parts, hidden, false)?);
        a.project(input, stack, Buffer::Qkv)?;
        let by_column = a.tensor("linear_attn.conv1d.weight", &[convolved, 1, taps])?.to_f32()?;
        let form = Form::State { value_size, history: convolved * (taps - 1) };
        let op = Recur {
            key_heads,
            tiled,
            taps: (0..taps)
                .map(|tap| by_column[tap..].iter().copied().step_by(taps).collect())
                .collect(),
            decay_rates: a.vector("linear_attn.A_log", heads)?.into_iter().map(f32::exp).collect(),
            decay_biases: a.vector("linear_attn.dt_bias", heads)?,
            norm: Norm::rms(a.vector("linear_attn.norm.weight", value_size)?, a.norms.epsilon()),
            cache: a.cache(CacheGroup {
                layers: 1,
                kv_heads: heads,
                head_size: key_size,
                window: None,
                form,
            }),
        };
        a.push(Op::Recur(op));
        let back = a.stack(&[("linear_attn.out_proj", hidden)], values, false)?;
        a.project((Buffer::Attended, None), back, Buffer::Hidden)
    }
}

/// In the queries' matrix, each head is followed by its gate.
fn gated_attention(a: &mut Assembly, attention: &Attention) -> Result<()> {
    let ([queries, keys], size, biased) =
        (attention.widths(), attention.head_size, attention.qkv_bias);
    let both = a.stack(&[("self_attn.q_proj", 2 * queries)], a.hidden(), biased)?;
    let [queries, gates] = [0, 1]
        .map(|half| both.split([(0..2 * queries).filter(|row| row / size % 2 == half).collect()]));
    let rest =
        a.stack(&[("self_attn.k_proj", keys), ("self_attn.v_proj", keys)], a.hidden(), biased)?;
    let (store, mut attend) = attention.core(a)?;
    attend.gated = true;
    attention.add_with(a, queries.above(rest).above(gates), (store, attend), Buffer::Hidden)
}
