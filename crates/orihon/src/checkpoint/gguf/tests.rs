use std::fs;

use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use super::choice::choose;
use super::writer::{Draft, DraftTensor, Saved, write_parts};
use crate::Result;
use crate::checkpoint::scratch::{Scratch, assert_refused, open};
use crate::checkpoint::{Checkpoint, GenerationDefaults};
use crate::ops::Element;
use crate::testing::{fixture, seeded};

/// Two tensors, which lie in different parts of a split file.
fn norms(checkpoint: Result<Checkpoint>) -> Vec<Vec<f32>> {
    let mut weights = checkpoint.unwrap().weights().unwrap();
    let names = [("model.norm.weight", 64), ("model.layers.0.input_layernorm.weight", 64)];
    names.map(|(name, length)| weights.vector(name, length).unwrap()).into()
}

fn expected_norms() -> Vec<Vec<f32>> {
    norms(open(fixture("qwen3")))
}

#[test]
fn both_versions_and_any_alignment_give_the_same_values() {
    for (version, alignment) in [(2, 32), (3, 8), (3, 4096)] {
        let draft = Draft { version, alignment, ..Draft::of("qwen3") };
        let saved = draft.set(json!({"general.alignment": alignment})).save();
        assert_eq!(norms(saved.open()), expected_norms());
    }
}

#[test]
fn integers_have_any_width_and_unread_lists_any_form() {
    for (kind, width) in [(0, 1), (1, 1), (2, 2), (3, 2), (4, 4), (5, 4), (10, 8), (11, 8)] {
        let draft = Draft::of("qwen3").set(json!({"general.tags": [["a"], ["b", "c"]], "x": []}));
        let draft = draft.set_raw("qwen3.block_count", kind, &2u64.to_le_bytes()[..width]);
        let checkpoint = draft.save().open().unwrap();
        assert_eq!(checkpoint.config().size("num_hidden_layers", 9), Ok(Some(2)));
    }
}

#[test]
fn a_file_is_known_by_its_magic_number() {
    let saved = Draft::of("qwen3").save();
    let blob = saved.path.with_file_name("sha256-0123");
    fs::rename(&saved.path, &blob).unwrap();
    assert_eq!(norms(open(blob)), expected_norms());
}

#[test]
fn a_broken_header_says_how_it_is_broken() {
    let whole = Draft::of("qwen3").bytes();
    let after = |name: &str| {
        whole.windows(name.len()).position(|w| w == name.as_bytes()).unwrap() + name.len()
    };
    let patched = |at: usize, new: &[u8]| [&whole[..at], new, &whole[at + new.len()..]].concat();
    let (huge, norm) = (&u64::MAX.to_le_bytes(), after("output_norm.weight"));
    let tokens = after("tokenizer.ggml.tokens");
    let nested = (0..20).fold(json!([1]), |inner, _| json!([inner]));
    for (bytes, words) in [
        (vec![], "the magic number ends at byte 4 of 0: the file is cut short"),
        (b"version https://git-lfs.github.com/spec/v1".into(), "git lfs pull"),
        (b"<!DOCTYPE html>".into(), "is not a GGUF file"),
        (patched(4, &[1]), "the version is 1"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, huge), "the list of tensors has a length of"),
        (patched(16, huge), "the list of keys has a length of"),
        (patched(24, huge), "key 0 has a length of"),
        (patched(32, b"\x1b"), "key 0 is not a printable name"),
        (patched(tokens, &[13]), "tokenizer.ggml.tokens has the unknown value type 13"),
        (patched(tokens + 8, huge), "tokenizer.ggml.tokens has a length of"),
        (patched(tokens + 16, huge), "tokenizer.ggml.tokens item 0 ends at byte"),
        (patched(tokens + 24, &[0xff]), "tokenizer.ggml.tokens item 0 is not UTF-8"),
        (patched(after("tokenizer.ggml.b") - 1, b"e"), "eos_token_id appears twice"),
        (patched(after("blk.1") - 1, b"0"), "tensor blk.0.attn_k.weight appears twice"),
        (patched(norm, &[5]), "tensor output_norm.weight has 5 dimensions"),
        (patched(norm + 4, &[0]), "tensor output_norm.weight has the impossible shape"),
        (patched(norm + 12, &[12]), "has rows of 64, but q4_k needs multiples of 256"),
        (patched(norm + 16, huge), "tensor output_norm.weight ends at byte"),
        (patched(norm + 16, &[0; 8]), "overlaps tensor"),
        (patched(norm + 16, &[whole[norm + 16] + 1]), "but general.alignment is 32"),
        (whole[..whole.len() - 1].into(), "tensor token_embd.weight ends at byte"),
        (Draft::of("qwen3").set(json!({"general.alignment": 0})).bytes(), "a power of two"),
        (Draft::of("qwen3").set(json!({"deep": nested})).bytes(), "deep nests lists"),
    ] {
        assert_refused(Saved::of(&bytes).open(), &["model.gguf: ", words]);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let whole = fs::read(fixture("qwen3.gguf")).unwrap();
    proptest!(seeded(300), |(length in prop_oneof![0..12_000usize, 0..whole.len()])| {
        assert_refused(Saved::of(&whole[..length]).open(), &["model.gguf: ", "cut short"]);
    });
}

#[test]
fn a_split_model_opens_by_any_part_or_by_its_folder() {
    let folder = TempDir::new().unwrap();
    let paths = write_parts(&Draft::of("qwen3").split(), folder.path(), "Q8_0/m-Q8_0");
    for path in paths.iter().map(|path| &**path).chain([folder.path()]) {
        assert_eq!(norms(open(path)), expected_norms());
    }
    let merged = Draft::of("qwen3").set(json!({"split.count": 0, "split.no": 0}));
    assert_eq!(norms(merged.save().open()), expected_norms());
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    let (folder, parts) = (TempDir::new().unwrap(), Draft::of("qwen3").split());
    let with = |index: usize, part: Draft| {
        let mut parts = parts.clone();
        parts[index] = part;
        open(&write_parts(&parts, folder.path(), "m")[0])
    };
    let changed = |index: usize, fields| with(index, parts[index].clone().set(fields));
    assert_refused(changed(1, json!({"split.count": 4})), &["m-00002", "split.count is 4"]);
    assert_refused(with(2, parts[1].clone()), &["m-00003", "split.no is 1"]);
    assert_refused(with(2, parts[1].clone().set(json!({"split.no": 2}))), &["appears twice"]);
    let words = ["m-00001", "split.tensors.count is 25, but the files hold 24"];
    assert_refused(changed(0, json!({"split.tensors.count": 25})), &words);
    assert_refused(parts[0].save().open(), &["split.count is 3", "must keep names"]);
    let paths = write_parts(&parts, folder.path(), "m");
    fs::remove_file(&paths[2]).unwrap();
    assert_refused(open(&paths[0]), &["m-00003-of-00003.gguf: is missing"]);
}

#[test]
fn a_quantisation_is_chosen_by_its_whole_name() {
    #[rustfmt::skip]
    let names = [
        "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "m_IQ4_XS.gguf", "README.md",
        "mmproj-F16.gguf", "._m-Q4_K.gguf", "imatrix.gguf", "../m-Q2_K.gguf", "a-Q5_0.gguf",
        "b-Q5_0.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "mtp-m-Q4_K.gguf", "m-Q4_K_M-00001-of-00002.gguf",
    ].map(String::from);
    let pick = |wanted| choose(&names, wanted, "here");
    for (wanted, name) in [
        ("q4_k", "m-Q4_K.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("iq4_xs", "m_IQ4_XS.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("b-Q5_0.gguf", "b-Q5_0.gguf"),
    ] {
        assert_eq!(pick(Some(wanted)).unwrap(), name);
    }
    let both = "here holds several models; choose one:\n  here:a-Q5_0.gguf\n  here:b-Q5_0.gguf";
    assert_eq!(pick(Some("Q5_0")).unwrap_err().to_string(), both);
    assert_refused(pick(Some("Q2_K")), &["here has no Q2_K", "here:Q4_K_M"]);
    let listed = pick(None).unwrap_err().to_string();
    let choices: Vec<_> = listed.lines().filter_map(|line| line.strip_prefix("  here:")).collect();
    assert!(choices.len() == 8 && choices.iter().all(|c| pick(Some(c)).is_ok()), "{listed}");
}

#[test]
fn a_folder_means_its_safetensors_or_else_its_only_model() {
    let scratch = Scratch::of("qwen3");
    let family = |suffix: &str| {
        let checkpoint = open(format!("{}{suffix}", scratch.path("").display()))?;
        checkpoint.config().get::<String>("model_type").map(Option::unwrap)
    };
    scratch.write("m-Q8_0.gguf", Draft::of("llama").bytes()).write("mmproj-Q8_0.gguf", "");
    assert_eq!([family("").unwrap(), family(":q8_0").unwrap()], ["qwen3", "llama"]);
    scratch.remove("model.safetensors");
    assert_eq!(family("").unwrap(), "llama");
    scratch.write("m-F16.gguf", Draft::of("qwen2").bytes());
    assert_refused(family(""), &["holds several models", ":F16", ":Q8_0"]);
    assert_eq!(family(":F16").unwrap(), "qwen2");
    assert_refused(open(scratch.path("typo.gguf")), &["there is no file or folder"]);
}

#[test]
fn sampling_defaults_come_from_the_file() {
    let defaults = |fields| Draft::of("qwen3").set(fields).save().open().map(|c| c.generation);
    let stated = json!({"general.sampling.temp": 0.5, "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.25, "general.sampling.mirostat": 1});
    let expected = GenerationDefaults {
        temperature: Some(0.5),
        top_k: Some(20),
        repetition_penalty: Some(1.25),
        ..Default::default()
    };
    assert_eq!(defaults(stated).unwrap(), expected);
    assert_refused(defaults(json!({"general.sampling.top_p": 2})), &["sampling.top_p must be"]);
}

#[test]
fn paired_rows_come_out_in_halves_from_any_range() {
    let halves = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15].map(|row| row as f32);
    let stored: Vec<_> = (0..16).map(|row| row as f32).collect();
    let mut draft = Draft::of("llama")
        .set(json!({"llama.attention.key_length": 8, "llama.attention.value_length": 8,
            "llama.rope.dimension_count": 8}))
        .with_tensor("blk.0.attn_k.weight", DraftTensor::of(Element::F32, &[16, 1], &stored))
        .with_tensor("blk.0.attn_k.bias", DraftTensor::of(Element::F32, &[16], &stored));
    draft.tensors.remove("rope_freqs.weight");
    let mut weights = draft.save().open().unwrap().weights().unwrap();
    assert_eq!(weights.vector("model.layers.0.self_attn.k_proj.bias", 16).unwrap(), halves);
    let matrix = weights.matrix("model.layers.0.self_attn.k_proj.weight", 16, 1).unwrap();
    for rows in (0..=16).flat_map(|start| (start..=16).map(move |end| start..end)) {
        let mut values = vec![0f32; rows.len()];
        matrix.read_rows(rows.clone(), bytemuck::cast_slice_mut(&mut values)).unwrap();
        assert_eq!(values, halves[rows]);
    }
}
