use serde::Deserialize;
use serde_json::{Value, json};

use super::{load, program};
use crate::checkpoint::scratch::{Scratch, assert_refused, references};
use crate::ops::{Op, Program};

fn configured(fixture: &str, fields: Value) -> Program {
    program(Scratch::of(fixture).configure(fields))
}

/// Each layer's group, its place there, and its rope.
fn places(program: &Program) -> Vec<(usize, usize, usize)> {
    let place = |op: &Op| match op {
        Op::RopeAndStore(op) => Some((op.cache.group, op.cache.layer, op.rope?)),
        _ => None,
    };
    program.ops.iter().filter_map(place).collect()
}

#[test]
fn ropes_match_transformers() {
    #[derive(Deserialize)]
    struct Case {
        fields: Value,
        frequencies: Vec<f32>,
        magnitude: f32,
    }
    for Case { fields, frequencies, magnitude } in references("ropes") {
        let scratch = Scratch::of("llama");
        scratch.configure(json!({"rope_parameters": "absent"})).configure(fields.clone());
        let rope = &program(&scratch).ropes[0];
        assert_eq!((rope.frequencies.len(), rope.magnitude), (16, magnitude), "{fields}");
        for (ours, theirs) in rope.frequencies.iter().zip(frequencies) {
            assert!((ours / theirs - 1.0).abs() < 4e-7, "{fields}: {ours} is not {theirs}");
        }
    }
}

#[test]
fn scaling_added_by_hand_keeps_the_base_and_extends_the_context() {
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 2048});
    let by_hand = load(Scratch::of("qwen3").configure(json!({"rope_scaling": yarn}))).unwrap();
    let fields = json!({"rope_parameters": yarn, "rope_theta": 50_000});
    assert_eq!(by_hand.program.ropes, configured("qwen3", fields).ropes);
    assert_eq!(by_hand.context, 8192);
}

#[test]
fn layers_of_each_kind_get_their_own_group_and_rope() {
    let fields = json!({
        "use_sliding_window": true, "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2},
            "sliding_attention": {"rope_theta": 100},
        },
    });
    let program = configured("qwen3", fields);
    assert_eq!(places(&program), [(0, 0, 1), (1, 0, 0)]);
    assert_eq!((program.groups[0].window, program.groups[1].window), (Some(8), None));
    assert_eq!((program.ropes[0].frequencies[0], program.ropes[1].frequencies[32]), (0.5, 0.1));
}

#[test]
fn a_window_applies_where_the_config_says() {
    let windows = |fixture, fields| {
        let scratch = Scratch::of(fixture);
        let program = program(scratch.configure(json!({"layer_types": null})).configure(fields));
        Vec::from_iter(places(&program).iter().map(|place| program.groups[place.0].window))
    };
    let from_second =
        json!({"sliding_window": 8, "use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(windows("qwen2", from_second), [None, Some(8)]);
    assert_eq!(windows("qwen2", json!({"sliding_window": 8, "max_window_layers": 0})), [None; 2]);
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 2]);
    assert_eq!(windows("mistral", json!({"sliding_window": 2048})), [None; 2]);
    let unstated = json!({"sliding_window": "absent", "max_position_embeddings": "absent"});
    assert_eq!(windows("mistral", unstated), [Some(4096); 2]);
    assert_eq!(windows("llama", json!({"sliding_window": 8})), [Some(8); 2]);
}

#[test]
fn unstated_fields_have_their_defaults_and_unknown_ones_are_ignored() {
    let head_size = |fixture, fields| configured(fixture, fields).groups[0].head_size;
    assert_eq!(head_size("llama", json!({"head_dim": null, "hidden_size": 192.0})), 32);
    assert_eq!(head_size("qwen3", json!({"head_dim": "absent", "novel": [1]})), 128);
    let epsilon = |fields| configured("llama_legacy", fields).head().unwrap().norm.epsilon;
    assert_eq!(epsilon(json!({"model_type": "absent"})), 0.03);
    assert_eq!(epsilon(json!({"rms_norm_eps": 1, "architectures": null})), 1.0);
    assert_eq!(epsilon(json!({"rms_norm_eps": "absent"})), 1e-6);
    let scratch = Scratch::of("mistral");
    scratch.configure(json!({"num_key_value_heads": "absent"}));
    assert_refused(load(&scratch), &["k_proj.weight is [64, 128]", "implies [128, 128]"]);
}

#[test]
fn a_bad_config_is_refused_by_field_before_the_weights_are_touched() {
    let llama3 =
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4});
    for (fields, words) in [
        (json!({"model_type": "mamba"}), "model_type is mamba, which is not supported; the fam"),
        (json!({"model_type": "own", "auto_map": {}}), "the code in auto_map is never run"),
        (json!({"model_type": null, "architectures": []}), "model_type is missing"),
        (json!({"model_type": "qwen2_vl", "text_config": {"model_type": "qwen2"}}), "qwen2_vl"),
        (json!({"architectures": ["Qwen3ForSequenceClassification"]}), "architectures is Qwen3"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "quantised with hqq"),
        (json!({"quantization": {"bits": 4}}), "quantised with MLX"),
        (json!({"hidden_act": "relu"}), "hidden_act is relu"),
        (json!({"hidden_size": "absent"}), "hidden_size is missing"),
        (json!({"hidden_size": "64"}), "hidden_size must be"),
        (json!({"intermediate_size": 1.5}), "intermediate_size must be"),
        (json!({"num_attention_heads": 0}), "num_attention_heads must be"),
        (json!({"num_hidden_layers": u64::MAX}), "num_hidden_layers must be"),
        (json!({"vocab_size": -1}), "vocab_size must be"),
        (json!({"max_position_embeddings": 1e30}), "max_position_embeddings must be"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads is 3"),
        (json!({"head_dim": 33}), "head_dim comes to 33"),
        (json!({"head_dim": null, "hidden_size": 2}), "head_dim comes to 0"),
        (json!({"rms_norm_eps": 0}), "rms_norm_eps must be"),
        (json!({"attention_bias": "yes"}), "attention_bias is invalid"),
        (json!({"use_sliding_window": true, "sliding_window": 0}), "sliding_window must be"),
        (json!({"layer_types": ["full_attention"]}), "layer_types has 1 entries"),
        (json!({"layer_types": ["full_attention", "mamba"]}), "layer_types has mamba"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "unset or off"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor must be 1"),
        (json!({"rope_parameters": {"rope_theta": 0}}), "rope_parameters.rope_theta must be"),
        (json!({"rope_parameters": {"sliding_attention": {}}}), "full_attention is missing"),
        (json!({"rope_scaling": {"type": "dynamic"}}), "rope_scaling.type is dynamic"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "rope_scaling.rope_type is longrope"),
        (json!({"rope_scaling": {"factor": 2}}), "rope_scaling.rope_type is missing"),
        (json!({"rope_scaling": {"type": "linear"}}), "rope_scaling.factor is missing"),
        (json!({"rope_scaling": llama3}), "high_freq_factor must be above"),
    ] {
        let scratch = Scratch::of("qwen3");
        scratch.remove("model.safetensors").configure(fields);
        assert_refused(load(&scratch), &["config.json: ", words]);
    }
}
