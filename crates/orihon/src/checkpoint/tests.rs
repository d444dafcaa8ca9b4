use std::fs;

use proptest::prelude::*;
use serde_json::json;

use super::scratch::{Scratch, assert_refused, open};
use super::*;
use crate::ops::Element;
use crate::testing::seeded;

const NORM: &str = "model.norm.weight";
const SHARD: &str = "model-00002-of-00002.safetensors";

fn weights(scratch: &Scratch) -> Result<Weights> {
    scratch.open()?.weights()
}

#[test]
fn a_main_file_stands_for_its_folder_and_others_say_what_to_pass() {
    let scratch = Scratch::of("qwen3");
    for name in [CONFIG, WEIGHTS] {
        assert!(open(scratch.path(name)).unwrap().weights().unwrap().stores(NORM));
    }
    scratch.write("other.safetensors", "");
    assert_refused(open(scratch.path("other.safetensors")), &["nor a folder; pass"]);
    assert_refused(open(scratch.path("none")), &["no file or folder", "nor is it a hub id"]);
    assert_refused(open("llama3.2:1b"), &["ollama:NAME"]);
}

#[test]
fn a_missing_file_is_explained_by_what_is_there_instead() {
    for (missing, present, words) in [
        (WEIGHTS, "pytorch_model.bin", "pickle"),
        (WEIGHTS, "consolidated.safetensors", "Mistral's own"),
        (WEIGHTS, "model-00001-of-00002.safetensors", WEIGHTS_INDEX),
        (CONFIG, "adapter_config.json", "LoRA"),
        (TOKENIZER, "tokenizer.model", "convert"),
        (TOKENIZER, "vocab.json", "convert"),
        (TOKENIZER, "tekken.json", "convert"),
    ] {
        let scratch = Scratch::of("qwen3");
        let checkpoint = scratch.remove(missing).write(present, "").open();
        let result = checkpoint.and_then(|c| c.weights().and(c.tokenizer().map(drop)));
        assert_refused(result, &[&format!("has no {missing}, only {present}"), words]);
    }
}

#[test]
fn json_may_have_a_byte_order_mark_or_crlf_but_must_be_json() {
    let scratch = Scratch::of("qwen3");
    let text = "\u{feff}{\r\n \"eos_token_id\": 7\r\n}\r\n";
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes().to_vec(), utf16] {
        assert_eq!(scratch.write(CONFIG, bytes).open().unwrap().stop_tokens(), [7, 2]);
    }
    assert_refused(scratch.write(CONFIG, "{\n\"a\": }").open(), &[CONFIG, "line 2"]);
    assert_refused(scratch.write(CONFIG, "[]").open(), &[CONFIG, "JSON object"]);
    assert_refused(scratch.write(CONFIG, [b'{', 0xff]).open(), &[CONFIG, "UTF-8"]);
}

#[test]
fn sampling_defaults_are_optional_and_checked() {
    let scratch = Scratch::of("qwen3");
    let defaults = |fields: serde_json::Value| {
        scratch.write(GENERATION_CONFIG, fields.to_string()).open().map(|c| c.generation().clone())
    };
    let all = json!({"temperature": 1, "top_p": 0.5, "min_p": 0.25, "top_k": 20,
        "repetition_penalty": 1.5, "max_length": 20});
    let expected = GenerationDefaults {
        temperature: Some(1.0),
        top_p: Some(0.5),
        min_p: Some(0.25),
        repetition_penalty: Some(1.5),
        top_k: Some(20),
        ..Default::default()
    };
    assert_eq!(defaults(all).unwrap(), expected);
    assert_eq!(defaults(json!({"top_k": 0, "top_p": null})).unwrap(), Default::default());
    assert_eq!(defaults(json!({"do_sample": false})).unwrap().temperature, Some(0.0));
    for (key, value) in [
        ("temperature", json!(-1)),
        ("temperature", json!(1e300)),
        ("top_p", json!(1.5)),
        ("min_p", json!("0.1")),
        ("top_k", json!(1.5)),
        ("repetition_penalty", json!(0)),
        ("eos_token_id", json!([1, "a"])),
    ] {
        assert_refused(defaults(json!({key: value})), &[GENERATION_CONFIG, key]);
    }
    let without = scratch.remove(GENERATION_CONFIG).open().unwrap();
    assert_eq!(*without.generation(), GenerationDefaults::default());
}

#[test]
fn shards_follow_the_index_and_other_files_are_left_alone() {
    let scratch = Scratch::of("llama");
    scratch.write("consolidated.safetensors", "junk").write("optimizer.safetensors", "junk");
    let found = weights(&scratch).unwrap();
    assert!(found.stores("model.embed_tokens.weight") && found.stores("lm_head.weight"));

    let listing = |shard: &str| {
        weights(scratch.edit(WEIGHTS_INDEX, |index| index["weight_map"]["extra"] = shard.into()))
    };
    assert_refused(listing(SHARD), &[WEIGHTS_INDEX, "puts extra in", "lacks it"]);
    assert_refused(listing("gone.safetensors"), &["gone.safetensors, which is missing"]);
    assert_refused(listing("../model.safetensors"), &["outside the folder"]);
}

#[test]
fn a_header_of_odd_length_gives_the_same_values() {
    let scratch = Scratch::of("qwen3");
    let expected = weights(&scratch).unwrap().vector(NORM, 64).unwrap();
    let mut bytes = scratch.read(WEIGHTS);
    let length = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert_eq!(length % 2, 0);
    bytes.insert(8 + length as usize, b' ');
    bytes[..8].copy_from_slice(&(length + 1).to_le_bytes());
    assert_eq!(weights(scratch.write(WEIGHTS, bytes)).unwrap().vector(NORM, 64).unwrap(), expected);
}

#[test]
fn broken_weights_say_how_they_are_broken() {
    let scratch = Scratch::of("qwen3");
    let whole = scratch.read(WEIGHTS);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for (bytes, words) in [
        (pointer.as_bytes(), "git lfs pull"),
        (&[], "cut short"),
        (&whole[..100], "cut short"),
        (&whole[..whole.len() - 1], "cut short"),
        (&[&whole[..], &[0]].concat(), "too long"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{[", "invalid header"),
    ] {
        assert_refused(weights(scratch.write(WEIGHTS, bytes)), &[WEIGHTS, words]);
    }
    let tokenizer = scratch.write(TOKENIZER, pointer).open().unwrap().tokenizer().map(drop);
    assert_refused(tokenizer, &[TOKENIZER, "git lfs pull"]);
}

#[test]
fn a_header_is_accepted_only_if_its_tensor_fills_the_file() {
    let scratch = Scratch::of("qwen3");
    let number = || prop_oneof![4 => 0..5u64, 1 => Just(u64::MAX), 1 => Just(1 << 62)];
    proptest!(seeded(500), |(rows in number(), start in number(), end in number())| {
        let header = json!({"t": {"dtype": "F16", "shape": [rows], "data_offsets": [start, end]}});
        let header = header.to_string().into_bytes();
        scratch.write(WEIGHTS, [&header.len().to_le_bytes()[..], &header, &[0; 4]].concat());
        prop_assert_eq!(weights(&scratch).is_ok(), (rows, start, end) == (2, 0, 4));
    });
}

#[test]
fn a_header_is_held_to_the_format() {
    let scratch = Scratch::of("qwen3");
    let entry = |name: &str, dtype: &str, shape: &[usize], offsets: [usize; 2]| {
        format!("{name:?}: {}", json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}))
    };
    // Each file has a 1 in F16 under the name `t`, and then two more bytes.
    let beside = |others: &str| {
        let header = format!(" {{{others}, {}}} ", entry("t", "F16", &[1], [0, 2]));
        let length = (header.len() as u64).to_le_bytes();
        weights(scratch.write(WEIGHTS, [&length, header.as_bytes(), &[0, 0x3c, 0, 0]].concat()))
    };
    let scalar = entry("u", "BF16", &[], [2, 4]);
    for others in [
        entry("u", "F4", &[4], [2, 4]),
        format!("{scalar}, {}", entry("empty", "F32", &[3, 0], [2, 2])),
        format!(r#"{scalar}, "__metadata__": {{"format": "pt"}}"#),
        format!(r#"{scalar}, "__metadata__": null"#),
    ] {
        assert_eq!(beside(&others).unwrap().vector("t", 1).unwrap(), [1.0], "{others}");
    }
    for (others, words) in [
        (format!("{scalar}, {}", entry("t", "BF16", &[1], [0, 2])), "t appears twice"),
        (format!(r#"{scalar}, "__metadata__": {{"step": 1}}"#), "expected a string"),
        (entry("hole", "U8", &[1], [3, 4]), "hole"),
        (entry("overlap", "U8", &[3], [1, 4]), "overlap"),
        (entry("u", "F17", &[1], [2, 4]), "F17"),
    ] {
        assert_refused(beside(&others), &[WEIGHTS, "invalid header", words]);
    }
    for (length, words) in [(100_000_000u64, "cut short"), (100_000_001, "length is impossible")] {
        assert_refused(weights(scratch.write(WEIGHTS, length.to_le_bytes())), &[words]);
    }
}

#[cfg(unix)]
#[test]
fn links_are_followed_from_their_own_folder_and_dangling_ones_are_named() {
    let (blobs, snapshot) = (Scratch::of("qwen3"), Scratch::of("qwen3"));
    fs::rename(blobs.remove(CONFIG).path(WEIGHTS), blobs.path("0123")).unwrap();
    std::os::unix::fs::symlink(blobs.path("0123"), snapshot.remove(WEIGHTS).path(WEIGHTS)).unwrap();
    assert!(open(snapshot.path(WEIGHTS)).unwrap().weights().unwrap().stores(NORM));
    blobs.remove("0123");
    assert_refused(weights(&snapshot), &[WEIGHTS, "0123, which is gone"]);
}

#[test]
fn templates_are_chosen_in_order() {
    let scratch = Scratch::of("qwen3");
    let chosen = || scratch.open().unwrap().chat_template().map(|found| found.map(|t| t.text));
    let embed = |value| scratch.set(TOKENIZER_CONFIG, json!({"chat_template": value}));
    let named = |name| json!({"name": name, "template": name});
    scratch.write(TEMPLATE, "\u{feff}file").write(TEMPLATE_JSON, r#"{"chat_template": "json"}"#);
    embed(json!("config"));
    assert_eq!(chosen().unwrap().unwrap(), "file");
    std::fs::create_dir(scratch.path(TOOLS_TEMPLATE).parent().unwrap()).unwrap();
    scratch.write(TOOLS_TEMPLATE, "tools");
    assert_eq!(chosen().unwrap().unwrap(), text_files::with_tool_use("file", Some("tools")));
    scratch.remove(TEMPLATE);
    assert_eq!(chosen().unwrap().unwrap(), "config");
    embed(json!([named("rag"), named("default")]));
    assert_eq!(chosen().unwrap().unwrap(), "default");
    embed(json!([named("tool_use")]));
    assert_refused(chosen(), &["chat_template has no template named default"]);
    embed(json!(null));
    assert_eq!(chosen().unwrap().unwrap(), "json");
    scratch.remove(TEMPLATE_JSON);
    assert_eq!(chosen().unwrap(), None);
}

#[test]
fn special_tokens_are_strings_objects_or_null_in_either_file() {
    let scratch = Scratch::of("qwen3");
    let text_of =
        |role| scratch.open().unwrap().special_tokens().unwrap().remove(role).map(|t| t.text);
    scratch.set(TOKENIZER_CONFIG, json!({"bos_token": null, "unk_token": {"content": "<u>"}}));
    scratch.write(SPECIAL_TOKENS, r#"{"eos_token": {"content": "<e>"}, "sep_token": "<p>"}"#);
    let texts = ["bos_token", "unk_token", "eos_token", "sep_token"].map(text_of);
    assert_eq!(texts, [None, Some("<u>".into()), Some("<e>".into()), Some("<p>".into())]);
    scratch.set(TOKENIZER_CONFIG, json!({"added_tokens_decoder": {}}));
    assert_eq!(text_of("eos_token").unwrap(), "<|im_end|>");
    scratch.set(TOKENIZER_CONFIG, json!({"pad_token": 0}));
    assert_refused(scratch.open().unwrap().special_tokens(), &[TOKENIZER_CONFIG, "pad_token"]);
}

#[test]
fn random_weights_depend_on_the_seed_and_the_name_alone() {
    let values = |source, name| {
        let tensor = open(source).unwrap().weights().unwrap().matrix(name, 100, 100).unwrap();
        assert_eq!(tensor.element, Element::Bf16);
        tensor.to_f32().unwrap()
    };
    let first = values("random:tiny", "a");
    assert_eq!(first, values("random:tiny:0", "a"));
    assert_ne!(first, values("random:tiny:1", "a"));
    assert_ne!(first, values("random:tiny", "b"));
    let deviation = (first.iter().map(|value| value * value).sum::<f32>() / 1e4).sqrt();
    assert!((deviation - 0.02).abs() < 0.001, "{deviation}");
    assert_refused(open("random:huge"), &["unknown shape", "llama-3-8b"]);
    assert_refused(open("random:tiny:x"), &["seed"]);
}
