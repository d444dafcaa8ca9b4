use serde_json::{Value, json};

use super::{is_tied, linears};
use crate::Result;
use crate::checkpoint::scratch::{Draft, DraftTensor, Scratch, assert_refused, open};
use crate::model::{Architecture, build};
use crate::ops::quant::Quant;
use crate::ops::{Element, Program};
use crate::testing::fixture;

pub fn load(draft: &Draft) -> Result<Architecture> {
    build(&draft.save().open()?)
}

fn configured(name: &str, fields: Value) -> Program {
    load(&Draft::of(name).set(fields)).unwrap().program
}

fn filled(element: Element, shape: &[usize]) -> DraftTensor {
    DraftTensor::of(element, shape, &vec![1.0; shape.iter().product()])
}

#[test]
fn a_file_gives_the_matrices_and_the_rope_of_the_folder_that_it_was_made_from() {
    for name in ["llama", "llama_legacy", "qwen2", "qwen3"] {
        let [file, folder] = [fixture(name).with_extension("gguf"), fixture(name)]
            .map(|path| build(&open(path).unwrap()).unwrap());
        assert_eq!((file.family, file.context), (folder.family, folder.context));
        let (file, folder) = (file.program, folder.program);
        assert_eq!(is_tied(&file), is_tied(&folder), "{name}");
        for (ours, theirs) in file.matrices().zip(folder.matrices()) {
            assert!(ours.to_f32() == theirs.to_f32(), "{name}: {}", ours.name);
        }
        assert_eq!(file.ropes[0].magnitude, folder.ropes[0].magnitude);
        for (ours, theirs) in file.ropes[0].frequencies.iter().zip(&folder.ropes[0].frequencies) {
            assert!((ours / theirs - 1.0).abs() < 4e-7, "{name}: {ours} is not {theirs}");
        }
    }
}

#[test]
fn mistral3_is_llama_under_another_name_unless_it_scales_by_position() {
    let mut draft = Draft::of("llama").set(json!({"general.architecture": "mistral3"}));
    let renamed = |(key, value): (String, _)| (key.replacen("llama.", "mistral3.", 1), value);
    draft.keys = draft.keys.into_iter().map(renamed).collect();
    let [own, llama] = [load(&draft).unwrap().program, configured("llama", json!({}))]
        .map(|program| Vec::from_iter(program.matrices().map(|matrix| matrix.to_f32())));
    assert!(own == llama);
    let refusal = load(&draft.set(json!({"mistral3.attention.temperature_scale": 0.1})));
    assert!(refusal.unwrap_err().to_string().contains("temperature_scale"));
}

#[test]
fn scaling_metadata_means_what_it_means_in_a_config() {
    let of_config = |scaling| {
        let scratch = Scratch::of("qwen3");
        super::program(scratch.configure(json!({"rope_scaling": scaling}))).ropes
    };
    let linear = json!({"type": "linear", "factor": 4});
    for (fields, scaling) in [
        (json!({"qwen3.rope.scaling.type": "linear", "qwen3.rope.scaling.factor": 4}), &linear),
        (json!({"qwen3.rope.scale_linear": 4}), &linear),
        (json!({"qwen3.rope.scaling.type": "none", "qwen3.rope.scaling.factor": 4}), &json!(null)),
        (json!({"qwen3.rope.scaling.factor": 0}), &json!(null)),
        (
            json!({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4,
                "qwen3.rope.scaling.yarn_beta_fast": 8, "qwen3.rope.scaling.yarn_truncate": false}),
            &json!({"type": "yarn", "factor": 4, "beta_fast": 8, "truncate": false}),
        ),
        (
            json!({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4,
                "qwen3.rope.scaling.beta_fast": 8, "qwen3.rope.scaling.extrapolation_factor": 1}),
            &json!({"type": "yarn", "factor": 4, "beta_fast": 8}),
        ),
    ] {
        assert_eq!(configured("qwen3", fields.clone()).ropes, of_config(scaling), "{fields}");
    }
}

#[test]
fn gemma_has_its_defaults_and_ollamas_keys() {
    let config = |name, fields| {
        let scratch = Draft::of(name).set(fields).save();
        let config = scratch.open().unwrap().config().clone();
        move |key| config.value(key).cloned().unwrap_or_default()
    };
    let ollamas = |layers| {
        let fields = json!({"gemma3.block_count": layers, "gemma3.final_logit_softcapping": 0,
            "gemma3.attention.layer_norm_rms_epsilon": null, "gemma3.rope.freq_base": null,
            "gemma3.rope.freq_base_swa": null, "gemma3.rope.scaling.type": null,
            "gemma3.rope.scaling.factor": null, "gemma3.attention.sliding_window_pattern": null,
            "gemma3.rope.local.freq_base": 500, "gemma3.rope.global.freq_base": 7000});
        config("gemma3_plain", fields)
    };
    let large = ollamas(34);
    let numbers = ["rms_norm_eps", "rope_local_base_freq", "rope_theta", "final_logit_softcapping"];
    assert_eq!(numbers.map(|key| large(key).as_f64()), [Some(1e-6), Some(500.0), Some(7e3), None]);
    assert_eq!(large("rope_scaling"), json!({"rope_type": "linear", "factor": 8}));
    assert_eq!(ollamas(26)("rope_scaling"), Value::Null);
    let second = config("gemma2_plain", json!({"gemma2.attention.sliding_window": null}));
    assert_eq!(second("sliding_window"), 4096);
}

#[test]
fn a_value_may_be_written_for_each_layer_and_a_window_is_honoured() {
    let fields = json!({"llama.attention.head_count_kv": [2, 2], "llama.expert_count": 0,
        "llama.feed_forward_length": [96, 96], "llama.attention.sliding_window": 8});
    let group = configured("llama", fields).groups[0];
    assert_eq!((group.kv_heads, group.window), (2, Some(8)));
}

#[test]
fn each_tensor_has_its_own_type_and_one_that_we_lack_is_named() {
    let [q5, q8] = [Quant::Q5_0, Quant::Q8_0].map(Element::Quant);
    let mut draft = Draft::of("llama")
        .with_tensor("blk.0.attn_k.weight", filled(q5, &[64, 192]))
        .with_tensor("blk.0.attn_v.weight", filled(q8, &[64, 192]));
    let program = load(&draft).unwrap().program;
    let weights = &linears(&program).next().unwrap().weights;
    assert_eq!(Vec::from_iter(weights.iter().map(|w| w.element)), [Element::Bf16, q5, q8]);
    assert!(weights[1].to_f32().unwrap().iter().all(|value| (value - 1.0).abs() < 0.01));
    for (kind, words) in [(16, "has type IQ2_XXS; only F32"), (999, "has type number 999")] {
        draft.tensors.get_mut("blk.0.attn_v.weight").unwrap().kind = kind;
        assert_refused(load(&draft), &["model.gguf: tensor blk.0.attn_v.weight", words]);
    }
}

#[test]
fn biases_are_found_by_their_tensors() {
    let mut draft = Draft::of("llama");
    for (name, tensor) in draft.tensors.clone() {
        if name.starts_with("blk") && tensor.shape.len() == 2 {
            let bias = filled(Element::F32, &tensor.shape[..1]);
            draft = draft.with_tensor(&name.replace("weight", "bias"), bias);
        }
    }
    assert!(linears(&load(&draft).unwrap().program).all(|linear| linear.bias.is_some()));
}

/// As the converter's `--fuse-qkv` leaves it.
fn fused(mut draft: Draft) -> Draft {
    for name in Vec::from_iter(draft.tensors.keys().filter(|n| n.contains(".attn_v.")).cloned()) {
        let [mut whole, keys, values] = ["attn_q", "attn_k", "attn_v"]
            .map(|module| draft.tensors.remove(&name.replace("attn_v", module)).unwrap());
        for part in [keys, values] {
            assert_eq!(part.kind, whole.kind, "{name}");
            whole.shape[0] += part.shape[0];
            whole.data.extend(part.data);
        }
        draft.tensors.insert(name.replace("attn_v", "attn_qkv"), whole);
    }
    draft
}

#[test]
fn fused_queries_keys_and_values_give_the_same_products() {
    let mut quantised = Draft::of("llama");
    for (name, tensor) in &mut quantised.tensors {
        if name.contains(".attn_") && tensor.shape.len() == 2 {
            let values = (0..tensor.shape.iter().product()).map(|at: usize| (at as f32).sin());
            *tensor = DraftTensor::of(
                Element::Quant(Quant::Q4_0),
                &tensor.shape,
                &Vec::from_iter(values),
            );
        }
    }
    let products = |draft: &Draft| {
        let saved = draft.save();
        let program = build(&saved.open().unwrap()).unwrap().program;
        let matrices = Vec::from_iter(program.matrices().map(|matrix| matrix.to_f32().unwrap()));
        (matrices, Vec::from_iter(linears(&program).map(|linear| linear.bias.clone())))
    };
    let names = [
        "llama",
        "qwen2",
        "qwen3_5_text",
        "gemma3_text",
        "gemma4",
        "gemma4_moe",
        "gpt_oss",
        "bert",
    ];
    for (name, draft) in
        names.map(|name| (name, Draft::of(name))).into_iter().chain([("q4_0", quantised)])
    {
        let joined = fused(draft.clone());
        assert!(joined.tensors.len() < draft.tensors.len(), "{name}");
        assert!(products(&joined) == products(&draft), "{name}");
    }
}

#[test]
fn a_fused_tensor_that_cannot_be_cut_is_refused_by_its_own_name() {
    const NAME: &str = "blk.0.attn_qkv.weight";
    let draft = fused(Draft::of("llama"));
    let with = |name, tensor| load(&draft.clone().with_tensor(name, tensor));
    for rows in [100, 192, 321] {
        assert_refused(with(NAME, filled(Element::F32, &[rows, 192])), &[NAME, "cannot be cut"]);
    }
    let unknown = DraftTensor { kind: 16, ..draft.tensors[NAME].clone() };
    assert_refused(with(NAME, unknown), &[NAME, "has type IQ2_XXS"]);
    let keys = filled(Element::F32, &[64, 192]);
    assert_refused(with("blk.0.attn_k.weight", keys), &[NAME, "also stored by itself"]);
}

#[test]
fn vision_tensors_are_skipped_and_other_faults_name_the_files_own_tensor() {
    let with = |name, shape: &[usize]| {
        load(&Draft::of("llama").with_tensor(name, filled(Element::F32, shape)))
    };
    with("v.blk.0.attn_q.weight", &[3]).unwrap();
    with("mm.0.weight", &[3]).unwrap();
    assert_refused(with("blk.2.attn_q.weight", &[3]), &["blk.2.attn_q.weight has no place"]);
    let words = ["tensor blk.1.ffn_up.weight is [3, 4], but the metadata implies [96, 192]"];
    assert_refused(with("blk.1.ffn_up.weight", &[3, 4]), &words);
    assert_refused(with("rope_freqs.weight", &[15]), &["rope_freqs.weight is [15]"]);
    for bad in [0.0, -1.0, f32::NAN] {
        let divisors = DraftTensor::of(Element::F32, &[16], &[bad; 16]);
        let draft = Draft::of("llama").with_tensor("rope_freqs.weight", divisors);
        assert_refused(load(&draft), &["model.gguf: tensor rope_freqs.weight"]);
    }
    let mut draft = Draft::of("qwen3");
    draft.tensors.remove("token_embd.weight");
    assert_refused(load(&draft), &["model.gguf: tensor token_embd.weight is missing"]);
}

#[test]
fn bad_metadata_is_refused_by_its_own_key() {
    for (key, value, words) in [
        ("general.architecture", json!(null), "is missing"),
        ("general.architecture", json!("mamba"), "is mamba; only llama, qwen2, qwen3"),
        ("general.architecture", json!("mllama"), "is mllama"),
        ("general.architecture", json!("clip"), "is clip: this is an mmproj file"),
        ("general.type", json!("adapter"), "is adapter"),
        ("llama.expert_count", json!(-8), "must be"),
        ("llama.pooling_type", json!(1), "is not supported for a decoder"),
        ("llama.pooling_type", json!(4), "is 4"),
        ("prism.hadamard.version", json!(1), "says that the weights are rotated"),
        ("llama.attention.causal", json!(false), "is false"),
        ("llama.block_count", json!(null), "is missing"),
        ("llama.block_count", json!(1u64 << 40), "must be"),
        ("llama.context_length", json!(-1), "must be"),
        ("llama.embedding_length", json!("192"), "must be"),
        ("llama.attention.head_count", json!(0), "must be"),
        ("llama.attention.head_count_kv", json!(4), "is 4, which does not divide"),
        ("llama.attention.head_count_kv", json!([2, 1]), "differs between layers"),
        ("llama.feed_forward_length", json!([96]), "has 1 entries for 2 layers"),
        ("llama.attention.value_length", json!(16), "is 16"),
        ("llama.rope.dimension_count", json!(16), "is 16"),
        ("llama.rope.scaling.type", json!("longrope"), "is \"longrope\""),
        ("llama.rope.scaling.factor", json!(0.5), "must be 1 or more"),
        ("llama.rope.scaling.yarn_attn_factor", json!(0.8), "is 0.8"),
        ("llama.rope.scaling.alpha", json!(1000), "is set, and this scaling is not supported"),
    ] {
        let result = load(&Draft::of("llama").set(json!({key: value})));
        assert_refused(result, &[&format!("model.gguf: {key} {words}")]);
    }
    let draft = Draft::of("llama").set_raw("llama.rope.freq_base", 6, &f32::NAN.to_le_bytes());
    assert_refused(load(&draft), &["llama.rope.freq_base must be above 1, not \"NaN\""]);
}
