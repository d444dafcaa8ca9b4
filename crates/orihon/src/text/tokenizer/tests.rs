use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::ErrorKind;
use crate::checkpoint::scratch::{Scratch, assert_refused, open, references};
use crate::testing::seeded;
use crate::text::samples::{self, FILE, Sample, added, byte_level_files};

const CONFIG: &str = "tokenizer_config.json";

fn load(scratch: &Scratch) -> Result<Tokenizer> {
    Tokenizer::load(&scratch.open()?)
}

/// Splits before the bytes are spelled, and composes first, as Qwen's tokenizer does.
fn splitting() -> Sample {
    let pattern = json!({"Regex": r" ?\p{L}+|\p{N}|\s*[\r\n]+|\s+(?!\S)|\s+"});
    let steps = json!([
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    ]);
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
    Sample::of(&byte_level_files(
        json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer}),
    ))
}

#[test]
fn ids_match_the_reference_in_each_form_of_the_file() {
    #[derive(Deserialize)]
    struct Case {
        text: String,
        copies: usize,
        runs: Vec<(u32, usize)>,
    }
    let older = Scratch::of("llama");
    older.edit(FILE, |file| {
        for merge in file["model"]["merges"].as_array_mut().unwrap() {
            *merge = json!([0, 1].map(|side| merge[side].as_str().unwrap()).join(" "));
        }
        file["truncation"] = json!({"max_length": 4, "strategy": "LongestFirst", "stride": 0});
        file["padding"] = json!({"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0,
            "pad_type_id": 0, "pad_token": "<|endoftext|>"});
    });
    older.write(FILE, ["\u{feff}".as_bytes(), &older.read(FILE), b"\r\n"].concat());
    for scratch in [Scratch::of("llama"), older] {
        let tokenizer = load(&scratch).unwrap();
        for Case { text, copies, runs } in references("tokens") {
            let expected = runs.into_iter().flat_map(|(id, count)| vec![id; count]);
            let tokens = tokenizer.encode(&text.repeat(copies), true).unwrap();
            assert!(expected.eq(tokens), "{text:?}");
        }
    }
}

#[test]
fn a_long_run_of_one_character_survives_each_kind_of_tokenizer() {
    for sample in [splitting(), samples::sentencepiece()] {
        for text in ["a", " ", "\n"].map(|character| character.repeat(131_072)) {
            let tokens = sample.ours.encode(&text, true).unwrap();
            assert!(sample.ours.decode(&tokens, false).unwrap() == text);
        }
    }
}

#[test]
fn a_bos_is_added_on_request_and_never_twice() {
    let tokenizer = samples::metaspace().ours;
    let count =
        |text, add| tokenizer.encode(text, add).unwrap().iter().filter(|&&t| t == 1).count();
    assert_eq!([count("the", false), count("the", true), count("", true)], [0, 1, 1]);
    assert_eq!([count("<s>the", true), count("<s>the", false)], [1, 1]);
    assert_eq!([count("<s><s>", true), count("<s><s>", false), count("the<s>", true)], [2, 2, 2]);
}

#[test]
fn every_source_of_stop_tokens_counts() {
    let scratch = Scratch::of("llama");
    let stops = || {
        let tokenizer = load(&scratch).unwrap();
        Vec::from_iter((0..403).filter(|&token| tokenizer.is_stop(token)))
    };
    scratch.configure(json!({"eos_token_id": 5}));
    scratch.set("generation_config.json", json!({"eos_token_id": [6, 7]}));
    assert_eq!(stops(), [2, 5, 6, 7]);
    scratch.configure(json!({"eos_token_id": null})).remove("generation_config.json");
    assert_eq!(stops(), [2]);
    assert_refused(
        load(scratch.set(CONFIG, json!({"eos_token": "<end>"}))),
        &["eos_token", "<end>"],
    );
}

#[test]
fn tokens_have_their_exact_bytes() {
    let sample = samples::sentencepiece();
    let bytes = |token| sample.ours.token_bytes(sample.reference.token_to_id(token).unwrap());
    assert_eq!(["▁the", "<0xE2>", "</s>"].map(bytes), [&b" the"[..], b"\xe2", b"</s>"]);
    let unknown = sample.ours.len() as u32;
    assert_eq!(unknown as usize, sample.reference.get_vocab_size(true));
    assert_eq!(sample.ours.token_bytes(unknown), b"");
    assert_eq!(sample.ours.decode(&[unknown], true).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn tokens_that_only_the_config_names_are_matched_whole() {
    let scratch = Scratch::of("llama");
    let next = load(&scratch).unwrap().len();
    let with_id = |id: usize| {
        let listed = json!({id.to_string(): {"content": "<café>"}, "2": {"content": "<|im_end|>"}});
        load(scratch.set(CONFIG, json!({"added_tokens_decoder": listed})))
    };
    let tokenizer = with_id(next).unwrap();
    assert_eq!(tokenizer.encode("<café>", true).unwrap(), [next as u32]);
    assert_eq!(tokenizer.decode(&[next as u32, 2], false).unwrap(), "<café>");
    assert_refused(with_id(next + 5), &[CONFIG, "added_tokens_decoder gives <café> the id"]);

    let tokenizer = load(Scratch::of("llama").set(FILE, json!({"added_tokens": []}))).unwrap();
    assert_eq!(tokenizer.encode("<|im_start|><|im_end|>", false).unwrap(), [1, 2]);
}

#[test]
fn a_file_that_cannot_be_followed_exactly_is_refused() {
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let strip_each = json!({"type": "Sequence", "decoders":
        [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, strip]});
    let cases: [(&str, Value, &str); 9] = [
        ("/model", json!(1), "is not a tokenizer"),
        ("/model/merges", json!([["<|endoftext|>", "<|im_end|>"]]), "is not a tokenizer"),
        ("/model/dropout", json!(0.1), "model.dropout"),
        ("/model/vocab/!", json!(4_000_000_000u32), "the limit is"),
        ("/model/vocab/!", json!(4), "the id 4 to two tokens"),
        ("/added_tokens/0", added(900, "<gap>", true), "added_tokens gives <gap> the id 900"),
        ("/decoder", json!(null), "decoder is []"),
        ("/decoder", json!({"type": "WordPiece", "prefix": "@@", "cleanup": true}), "WordPiece"),
        ("/decoder", strip_each, "Strip"),
    ];
    for (pointer, value, words) in cases {
        let scratch = Scratch::of("llama");
        scratch.edit(FILE, |file| *file.pointer_mut(pointer).unwrap() = value);
        assert_refused(load(&scratch), &[FILE, words]);
    }
}

#[test]
fn a_random_model_can_print_every_token() {
    let tokenizer = Tokenizer::load(&open("random:llama-3-8b").unwrap()).unwrap();
    assert_eq!(tokenizer.len(), 128_256);
    assert_eq!(tokenizer.encode("aé", true).unwrap(), [0x61, 0xc3, 0xa9]);
    assert_eq!(tokenizer.decode(&[0x61, 0xc3, 0xa9], false).unwrap(), "aé");
    assert!((256..128_256).all(|token| matches!(tokenizer.token_bytes(token), [b' '..=b'~'])));
    assert!(!(0..128_256).any(|token| tokenizer.is_stop(token)));
}

#[test]
fn the_lower_bound_is_never_above_the_count() {
    let stripping = byte_level_files(json!({}));
    stripping.edit(FILE, |file| file["added_tokens"][3]["lstrip"] = json!(true));
    let lossy = byte_level_files(json!({}));
    lossy.edit(FILE, |file| {
        let vocab = file["model"]["vocab"].as_object_mut().unwrap();
        let id = vocab.remove("~").unwrap();
        vocab.insert("~~".into(), id);
    });
    let trimming =
        json!({"normalizer": {"type": "Strip", "strip_left": true, "strip_right": true}});
    let altered = [stripping, lossy, byte_level_files(trimming)].map(|files| Sample::of(&files));
    let plain =
        [samples::byte_level(), splitting(), samples::sentencepiece(), samples::metaspace()];
    let parts = vec![
        " ",
        "\n",
        "\u{3000}",
        "▁",
        "~",
        "7",
        "é",
        "e\u{301}",
        "\u{212a}",
        "\u{1fbe}\u{308}\u{301}",
        " the",
        "<think>",
        "<|endoftext|>",
        "<s>",
        "😀",
    ];
    for Sample { ours, .. } in plain.into_iter().chain(altered) {
        proptest!(seeded(200), |(runs in vec((select(parts.clone()), 1..60usize), 0..4))| {
            let text: String = runs.iter().map(|(part, count)| part.repeat(*count)).collect();
            prop_assert!(ours.fewest_tokens(&text) <= ours.encode(&text, false).unwrap().len());
        });
    }
}

#[test]
fn the_lower_bound_is_high_enough_to_refuse_a_huge_prompt() {
    for sample in [samples::byte_level(), splitting(), samples::sentencepiece()] {
        for text in ["the cat ", " ", "漢字"].map(|part| part.repeat(1_000_000 / part.len())) {
            assert!(sample.ours.fewest_tokens(&text) > 10_000);
        }
    }
    assert_eq!(samples::bytes().fewest_tokens("aé"), 3);
}
