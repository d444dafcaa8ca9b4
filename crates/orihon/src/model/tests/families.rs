//! The forms of the later families' configs, and what they refuse.

use serde_json::{Value, json};

use super::{load, program};
use crate::checkpoint::scratch::{Draft, Scratch, assert_refused, open};
use crate::model::{Architecture, build};
use crate::ops::{Op, Pooling};
use crate::testing::fixture;

#[test]
fn a_feature_that_a_family_lacks_is_refused_by_name_before_the_weights_are_touched() {
    for (fixture, key, value) in [
        ("bert", "position_embedding_type", json!("relative_key")),
        ("bert", "is_decoder", json!(true)),
        ("bert", "max_position_embeddings", json!(1 << 20)),
        ("bert_reranker", "id2label", json!({"0": "no", "1": "yes"})),
        ("bert_reranker", "sbert_ce_default_activation_function", json!("torch.nn.ReLU")),
        ("xlm_roberta", "max_position_embeddings", json!(2)),
        ("bloom", "apply_residual_connection_post_layernorm", json!(true)),
        ("bloom", "n_head", json!(5)),
        ("gpt2", "add_cross_attention", json!(true)),
        ("gpt2", "activation_function", json!("relu")),
        ("gpt2", "n_embd", json!(0)),
        ("gemma2", "use_bidirectional_attention", json!(true)),
        ("gemma3_text", "attn_logit_softcapping", json!(50)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "num_kv_shared_layers", json!(5)),
        ("gemma4", "vocab_size_per_layer_input", json!(100)),
        ("gemma4", "per_layer_config", json!({"0": {"head_dim": 64}})),
        ("gemma4", "per_layer_config", json!({"1": {"intermediate_size": 64}})),
        ("gemma4_moe", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("gemma4_moe", "top_k_experts", json!(9)),
        ("phi3", "rope_parameters", json!({"rope_type": "longrope", "short_factor": [1]})),
        ("mixtral", "num_local_experts", json!(1 << 20)),
        ("gpt_oss", "swiglu_alpha", json!(1)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "topk_method", json!("greedy")),
        ("deepseek_v3", "n_group", json!(5)),
        ("deepseek_v3", "qk_rope_head_dim", json!(31)),
        (
            "qwen3_5_text",
            "layer_types",
            json!(["sliding_attention", "full_attention", "full_attention"]),
        ),
        ("qwen3_5_text", "linear_num_key_heads", json!(3)),
        ("qwen3_5_text", "attn_output_gate", json!(false)),
        ("qwen3_5_moe", "mlp_only_layers", json!([0])),
    ] {
        let scratch = Scratch::of(fixture);
        scratch.remove("model.safetensors").configure(json!({key: value}));
        assert_refused(load(&scratch), &[&format!("config.json: {key}")]);
    }
}

#[test]
fn older_spellings_of_rope_give_the_same_embeddings() {
    let scratch = Scratch::of("gemma3_text");
    let newer = program(&scratch).ropes;
    scratch.configure(json!({
        "rope_parameters": "absent", "rope_theta": 50_000, "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "layer_types": "absent", "sliding_window_pattern": 2,
    }));
    assert_eq!(program(&scratch).ropes, newer);

    let scratch = Scratch::of("phi3");
    let newer = program(&scratch).ropes;
    scratch.edit("config.json", |config| {
        let old = config["rope_parameters"].take();
        (config["rope_theta"], config["partial_rotary_factor"]) = (json!(50_000), json!(0.75));
        let [short, long] = [&old["short_factor"], &old["long_factor"]];
        config["rope_scaling"] = json!({"type": "su", "short_factor": short, "long_factor": long});
    });
    assert_eq!((program(&scratch).ropes, load(&scratch).unwrap().short_prompt), (newer, Some(128)));
}

#[test]
fn gpt2_may_scale_its_scores_by_depth_alone() {
    let fields = json!({"scale_attn_weights": false, "scale_attn_by_inverse_layer_idx": true});
    let ops = program(Scratch::of("gpt2").configure(fields)).ops;
    let scales =
        ops.iter().filter_map(|op| if let Op::Attend(op) = op { Some(op.scale) } else { None });
    assert_eq!(Vec::from_iter(scales), [1.0, 0.5, 1.0 / 3.0]);
}

#[test]
fn sentence_transformers_files_are_followed_or_refused() {
    let with = |fixture, file: &str, fields: Value| {
        let scratch = Scratch::of(fixture);
        scratch.edit(file, |config| *config = fields);
        load(&scratch)
    };
    let pooling = |fields| with("bert", "1_Pooling/config.json", fields);
    let highest =
        pooling(json!({"pooling_mode_max_tokens": true, "pooling_mode_cls_token": false}));
    assert_eq!(highest.unwrap().program.pool().unwrap().pooling, Pooling::Highest);
    assert_refused(
        pooling(json!({"pooling_mode": "weightedmean"})),
        &["pooling_mode is not supported"],
    );
    let two = json!({"pooling_mode_max_tokens": true, "pooling_mode_cls_token": true});
    assert_refused(pooling(two), &["exactly one"]);
    let mean = with("qwen3_embedding", "1_Pooling/config.json", json!({"pooling_mode": "mean"}));
    assert_refused(mean, &["1_Pooling", "only its last token"]);

    let short = with("bert", "sentence_bert_config.json", json!({"max_seq_length": 128}));
    assert_eq!(short.unwrap().context, 128);
    let prompted = json!({"default_prompt_name": "query", "prompts": {"query": "query: "}});
    assert_eq!(
        with("bert", "config_sentence_transformers.json", prompted).unwrap().sentences.prompt,
        "query: "
    );

    let first = json!({"path": "", "type": "sentence_transformers.models.Transformer"});
    for (path, class, words) in [
        ("1_Pooling", "sentence_transformers.models.LSTM", "LSTM in place 1"),
        ("1_Pooling", "own.Pooling", "own.Pooling"),
        ("../bert/1_Pooling", "sentence_transformers.models.Pooling", "no folder of the model"),
    ] {
        let modules = json!([first, {"path": path, "type": class}]);
        assert_refused(with("bert", "modules.json", modules), &["modules.json", words]);
    }
}

#[test]
fn a_reranker_whose_pooler_the_converter_dropped_is_refused() {
    assert_refused(
        build(&open(fixture("bert_reranker.gguf")).unwrap()),
        &["cls.weight is missing"],
    );
}

/// Whatever a size says, the model is refused with a message, or is whole.
#[test]
fn no_size_in_a_config_or_in_metadata_makes_a_family_panic() {
    let names = [
        "bert",
        "bloom",
        "deepseek_v3",
        "gemma3_text",
        "gemma4",
        "gemma4_moe",
        "gpt2",
        "gpt_oss",
        "mixtral",
        "phi3",
        "qwen3_5_text",
        "qwen3_5_moe",
        "xlm_roberta_reranker",
    ];
    let sizes = [json!(0), json!(1), json!(3), json!(1 << 20), json!(null)];
    let check = |outcome: crate::Result<Architecture>, what: &str| match outcome {
        Ok(model) => assert!(model.program.matrices().all(|m| m.to_f32().is_ok()), "{what}"),
        Err(error) => assert!(
            [".json", ".safetensors", ".gguf"].iter().any(|file| error.to_string().contains(file)),
            "{what}: {error}"
        ),
    };
    for name in names {
        let scratch = Scratch::of(name);
        let config: serde_json::Map<String, Value> =
            serde_json::from_slice(&scratch.read("config.json")).unwrap();
        for (key, original) in config.iter().filter(|(_, value)| value.is_u64()) {
            for size in sizes.iter().chain([original]) {
                check(
                    load(scratch.configure(json!({key: size}))),
                    &format!("{name}: {key} {size}"),
                );
            }
        }
        for key in Draft::of(name)
            .keys
            .into_keys()
            .filter(|key| !["general.", "tokenizer."].iter().any(|own| key.starts_with(own)))
        {
            for size in &sizes {
                let outcome = super::gguf::load(&Draft::of(name).set(json!({&key: size})));
                check(outcome, &format!("{name}: {key} {size}"));
            }
        }
    }
}
