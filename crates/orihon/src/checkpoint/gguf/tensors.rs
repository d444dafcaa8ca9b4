//! The names and the arrangement that llama.cpp's converter gives to transformers' tensors.

use std::collections::BTreeMap;

use crate::checkpoint::weights::{Arrangement, Stored};

pub type Tensors = BTreeMap<String, Stored>;

/// The file's name, and those that it stands for. Each is a module or a whole name.
type Names = &'static [(&'static str, &'static [&'static str])];

const LAYERS: [&str; 3] = ["model.layers.", "transformer.h.", "encoder.layer."];

#[rustfmt::skip]
const OUTSIDE_LAYERS: Names = &[
    ("token_embd", &["model.embed_tokens", "transformer.wte", "transformer.word_embeddings", "embeddings.word_embeddings"]),
    ("token_embd_norm", &["transformer.word_embeddings_layernorm", "embeddings.LayerNorm"]),
    ("position_embd", &["transformer.wpe", "embeddings.position_embeddings"]),
    ("token_types", &["embeddings.token_type_embeddings"]),
    ("per_layer_token_embd", &["model.embed_tokens_per_layer"]),
    ("per_layer_model_proj", &["model.per_layer_model_projection"]),
    ("per_layer_proj_norm", &["model.per_layer_projection_norm"]),
    ("output_norm", &["model.norm", "transformer.ln_f"]),
    ("output", &["lm_head"]),
    ("cls", &["pooler.dense"]),
    ("cls.output", &["classifier"]),
];

#[rustfmt::skip]
const IN_A_LAYER: Names = &[
    ("attn_norm", &["input_layernorm", "ln_1"]),
    ("attn_q", &["self_attn.q_proj", "attention.self.query"]),
    ("attn_k", &["self_attn.k_proj", "attention.self.key"]),
    ("attn_v", &["self_attn.v_proj", "attention.self.value"]),
    ("attn_qkv", &["self_attn.qkv_proj", "attn.c_attn", "self_attention.query_key_value", "linear_attn.in_proj_qkv"]),
    ("attn_output", &["self_attn.o_proj", "attn.c_proj", "self_attention.dense", "attention.output.dense"]),
    ("attn_output_norm", &["attention.output.LayerNorm"]),
    ("attn_q_norm", &["self_attn.q_norm"]),
    ("attn_k_norm", &["self_attn.k_norm"]),
    ("attn_sinks.weight", &["self_attn.sinks"]),
    ("attn_q_a", &["self_attn.q_a_proj"]),
    ("attn_q_a_norm", &["self_attn.q_a_layernorm"]),
    ("attn_q_b", &["self_attn.q_b_proj"]),
    ("attn_kv_a_mqa", &["self_attn.kv_a_proj_with_mqa"]),
    ("attn_kv_a_norm", &["self_attn.kv_a_layernorm"]),
    ("attn_kv_b", &["self_attn.kv_b_proj"]),
    ("attn_k_b", &["self_attn.k_b_proj"]),
    ("attn_v_b", &["self_attn.v_b_proj"]),
    ("attn_gate", &["linear_attn.in_proj_z"]),
    ("ssm_a", &["linear_attn.A_log"]),
    ("ssm_alpha", &["linear_attn.in_proj_a"]),
    ("ssm_beta", &["linear_attn.in_proj_b"]),
    ("ssm_conv1d", &["linear_attn.conv1d"]),
    ("ssm_dt.bias", &["linear_attn.dt_bias"]),
    ("ssm_norm", &["linear_attn.norm"]),
    ("ssm_out", &["linear_attn.out_proj"]),
    ("ffn_norm", &["post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"]),
    ("ffn_gate", &["mlp.gate_proj"]),
    ("ffn_up", &["mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "mlp.dense_h_to_4h", "intermediate.dense"]),
    ("ffn_down", &["mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "output.dense"]),
    ("ffn_gate_inp", &["mlp.gate", "mlp.router", "router.proj"]),
    ("ffn_gate_inp.scale", &["router.scale"]),
    ("exp_probs_b.bias", &["mlp.gate.e_score_correction_bias"]),
    ("ffn_gate_up_exps.weight", &["mlp.experts.gate_up_proj", "experts.gate_up_proj"]),
    ("ffn_gate_exps.weight", &["mlp.experts.gate_proj", "experts.gate_proj"]),
    ("ffn_up_exps.weight", &["mlp.experts.up_proj", "experts.up_proj"]),
    ("ffn_down_exps.weight", &["mlp.experts.down_proj", "experts.down_proj"]),
    ("ffn_gate_exps.bias", &["mlp.experts.gate_proj_bias"]),
    ("ffn_up_exps.bias", &["mlp.experts.up_proj_bias"]),
    ("ffn_down_exps.bias", &["mlp.experts.down_proj_bias"]),
    ("ffn_down_exps.scale", &["router.per_expert_scale"]),
    ("ffn_gate_inp_shexp", &["mlp.shared_expert_gate"]),
    ("ffn_gate_shexp", &["mlp.shared_experts.gate_proj", "mlp.shared_expert.gate_proj"]),
    ("ffn_up_shexp", &["mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj"]),
    ("ffn_down_shexp", &["mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"]),
    ("pre_ffw_norm_2", &["pre_feedforward_layernorm_2"]),
    ("post_ffw_norm", &["post_feedforward_layernorm"]),
    ("post_ffw_norm_1", &["post_feedforward_layernorm_1"]),
    ("post_ffw_norm_2", &["post_feedforward_layernorm_2"]),
    ("inp_gate", &["per_layer_input_gate"]),
    ("proj", &["per_layer_projection"]),
    ("post_norm", &["post_per_layer_input_norm"]),
    ("layer_output_scale.weight", &["layer_scalar"]),
    ("layer_output_norm", &["output.LayerNorm"]),
];

/// The file's name for what transformers calls `name`.
pub fn stored_name(name: &str) -> Option<String> {
    let find = |names: Names, name: &str| {
        let stored =
            |part| names.iter().find(|(_, theirs)| theirs.contains(&part)).map(|own| own.0);
        let (module, parameter) = name.rsplit_once('.').unwrap_or_default();
        stored(name).map(String::from).or_else(|| Some(format!("{}.{parameter}", stored(module)?)))
    };
    match LAYERS.iter().find_map(|prefix| name.strip_prefix(prefix)?.split_once('.')) {
        Some((layer, name)) => Some(format!("blk.{layer}.{}", find(IN_A_LAYER, name)?)),
        None => find(OUTSIDE_LAYERS, name),
    }
}

/// The same, where the norm after attention is not counted to the feed-forward block.
pub fn literal_name(name: &str) -> Option<String> {
    let is_after = name.contains(".post_attention_layernorm.");
    stored_name(name)
        .map(|own| if is_after { own.replace("ffn_norm", "post_attention_norm") } else { own })
}

pub fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Notes it for the tensors of these modules, in every layer.
pub fn arrange(tensors: &mut Tensors, modules: &[&str], arrangement: Arrangement) {
    for (name, tensor) in tensors {
        if name.split('.').nth(2).is_some_and(|module| modules.contains(&module)) {
            tensor.arrangement = arrangement;
        }
    }
}

/// Where a family adds one to its norms' weights, the converter has done so.
pub fn mark_added_ones(tensors: &mut Tensors) {
    for (name, tensor) in tensors {
        if name.ends_with("norm.weight") && !name.ends_with("ssm_norm.weight") {
            tensor.arrangement = Arrangement::Changed(|weight| weight - 1.0);
        }
    }
}

/// Some converters drop an axis of size one.
pub fn as_one_row(tensor: &mut Stored) {
    if tensor.shape.len() == 1 {
        tensor.shape.insert(0, 1);
    }
}

/// Ollama keeps the encoders of images and sound in the same file as the language model.
pub fn drop_other_senses(tensors: &mut Tensors) {
    let before = tensors.len();
    tensors.retain(|name, _| !["v.", "a.", "mm."].iter().any(|prefix| name.starts_with(prefix)));
    if tensors.len() < before {
        tracing::info!("loading only the language model of this file");
    }
}
