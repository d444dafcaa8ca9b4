use std::path::PathBuf;
use std::{env, fs};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::Tokenizer;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::scratch::{Draft, Scratch, assert_refused, open, with_token_list};
use crate::testing::{fixture, seeded};
use crate::text::{self, Chat, LastTurn, Message, samples};

/// The last tokens of the fixtures, which no merge but their own needs.
const LAST: usize = 402;

fn load(draft: &Draft) -> Result<Tokenizer> {
    text::load(&draft.save().open()?, None).map(|(tokenizer, _)| tokenizer)
}

fn with(key: &str, value: Value) -> Draft {
    Draft::of("qwen3").set(json!({format!("tokenizer.ggml.{key}"): value}))
}

/// Puts other tokens, each with its type, in place of the last learned ones.
fn ending_with(tokens: &[(&str, f64)]) -> Draft {
    let kept = LAST + 1 - tokens.len();
    Draft::of("qwen3")
        .edit_list("merges", |merges| merges.truncate(merges.len() - tokens.len()))
        .edit_list("tokens", |list| drop(list.splice(kept.., tokens.iter().map(|t| json!(t.0)))))
        .edit_list("token_type", |list| {
            drop(list.splice(kept.., tokens.iter().map(|t| json!(t.1))))
        })
}

/// Any Unicode, mixed with what the splitting rules treat specially.
fn texts() -> impl Strategy<Value = String> {
    #[rustfmt::skip]
    let parts = vec![
        " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "\u{3000}", "the", " the", " cat", "'s", "'LL",
        "1", "2024", "½", "٣", "é", "e\u{301}", "漢字", "😀", "▁", "...", "<|im_end|>", "<s>",
        "<think>", "<|im_", "\0",
    ];
    let part = prop_oneof![
        3 => select(parts).prop_map(String::from),
        1 => "[ -~]{1,8}",
        1 => vec(any::<char>(), 1..4).prop_map(String::from_iter),
    ];
    vec(part, 0..24).prop_map(|parts| parts.concat())
}

fn assert_same(ours: &Tokenizer, reference: &Tokenizer, cases: u32) {
    assert_eq!(ours.len(), reference.len());
    assert!((0..ours.len() as u32).all(|id| ours.token_bytes(id) == reference.token_bytes(id)));
    proptest!(seeded(cases), |(text in texts())| {
        let tokens = ours.encode(&text, true).unwrap();
        prop_assert_eq!(&tokens, &reference.encode(&text, true).unwrap());
        prop_assert_eq!(ours.decode(&tokens, false), reference.decode(&tokens, false));
        prop_assert!(ours.fewest_tokens(&text) <= tokens.len());
    });
}

fn of(checkpoint: Result<Checkpoint>) -> Tokenizer {
    Tokenizer::load(&checkpoint.unwrap()).unwrap()
}

#[test]
fn a_bpe_list_gives_the_ids_of_its_tokenizer_json() {
    assert_same(&of(open(fixture("qwen3.gguf"))), &of(open(fixture("qwen3"))), 1000);
}

#[test]
fn a_sentencepiece_list_gives_the_ids_of_its_tokenizer_json() {
    let sample = samples::sentencepiece();
    let ids = 0..sample.ours.len() as u32;
    let tokens: Vec<_> = ids.clone().map(|id| sample.reference.id_to_token(id).unwrap()).collect();
    let kind = |id: u32| match id {
        0 => 2,
        1 | 2 => 3,
        _ if samples::BYTE_TOKENS.contains(&id) => 6,
        _ if tokens[id as usize] == "<think>" => 4,
        _ => 1,
    };
    let draft = Draft::of("qwen3").set(json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": Vec::from_iter(ids.clone().map(|id| -f64::from(id))),
        "tokenizer.ggml.token_type": Vec::from_iter(ids.map(kind)),
        "tokenizer.ggml.bos_token_id": null, "tokenizer.ggml.eos_token_id": null,
    }));
    assert_same(&load(&draft).unwrap(), &sample.ours, 1000);
    let think = |tokenizer: &Tokenizer, text| tokenizer.encode(text, false).unwrap();
    let phi =
        load(&draft.clone().set(json!({"general.architecture": "phi3", "phi3.block_count": 1,
        "phi3.context_length": 8, "phi3.embedding_length": 8, "phi3.attention.head_count": 1,
        "phi3.feed_forward_length": 8, "phi3.attention.layer_norm_rms_epsilon": 1e-5})))
        .unwrap();
    assert_eq!(think(&phi, "<think>\nhe<s>\n"), think(&sample.ours, "<think>he<s>\n"));
    let bare =
        json!({"tokenizer.ggml.add_space_prefix": false, "tokenizer.ggml.add_bos_token": false});
    let tokens = load(&draft.set(bare)).unwrap().encode("he", true).unwrap();
    assert_eq!(tokens, [sample.reference.token_to_id("he").unwrap()]);
}

#[test]
fn each_rule_splits_in_its_own_way() {
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
    for (name, expected) in [
        ("gpt-2", "aB|'|S|Ġ12345|./|Ċ"),
        ("smollm", "aB|'|S|Ġ|1|2|3|4|5|./|Ċ"),
        ("llama-bpe", "aB|'S|Ġ|123|45|./Ċ"),
        ("qwen2", "aB|'S|Ġ|1|2|3|4|5|./Ċ"),
        ("gpt-4o", "a|B'S|Ġ|123|45|./Ċ"),
        ("deepseek-v3", "aB|'S|Ġ|123|45|./Ċ"),
        ("bloom", "aB'S|Ġ12345|.|/|Ċ"),
        ("tekken", "a|B|'S|Ġ|1|2|3|4|5|./Ċ"),
    ] {
        let encoder = load(&with("pre", json!(name))).unwrap().encoder.unwrap();
        let mut text = PreTokenizedString::from("aB'S 12345./\n");
        encoder.get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
        let words = text.get_splits(OffsetReferential::Original, OffsetType::None);
        assert_eq!(Vec::from_iter(words.iter().map(|word| word.0)).join("|"), expected, "{name}");
    }
}

#[test]
fn the_default_for_a_bos_follows_the_rule() {
    let added = |name: &str, flag: &str, value: Value| {
        let draft = with("pre", json!(name)).set(json!({format!("tokenizer.ggml.{flag}"): value}));
        load(&draft).unwrap().encode("", true).unwrap()
    };
    assert_eq!(added("llama-bpe", "add_bos_token", json!(null)), [1]);
    assert_eq!(added("llama-bpe", "add_bos_token", json!(false)), [0; 0]);
    assert_eq!(added("qwen2", "add_bos_token", json!(null)), [0; 0]);
    assert_eq!(added("qwen2", "add_bos_token", json!(true)), [1]);
    assert_eq!(added("qwen2", "add_eos_token", json!(true)), [2]);
    let gemma = with("model", json!("gemma4")).set(json!({"tokenizer.ggml.add_bos_token": false}));
    assert_eq!(load(&gemma).unwrap().encode("", true).unwrap(), [1]);
}

#[test]
fn a_pair_keeps_both_its_texts() {
    let tokenizer = load(&with("add_eos_token", json!(true))).unwrap();
    let [a, b] = ["a", "b"].map(|text| tokenizer.encode(text, false).unwrap()[0]);
    let opening = tokenizer.opening("a", 9).unwrap();
    assert_eq!(tokenizer.encode_within(Some(&opening), "b", None).unwrap().0, [a, 2, 2, b, 2]);
}

#[test]
fn added_tokens_are_plain_text_and_padding_is_no_token() {
    let draft = ending_with(&[("<café>", 4.0), ("[PAD401]", 4.0), ("<unused>", 5.0)]);
    let tokenizer = load(&draft).unwrap();
    assert_eq!(tokenizer.len(), 401);
    assert_eq!(tokenizer.encode("<café><|im_end|>", false).unwrap(), [400, 2]);
    assert_eq!(tokenizer.decode(&[400, 2], false).unwrap(), "<café>");
}

#[test]
fn every_source_of_stop_tokens_counts() {
    let stops = |fields: Value| {
        let tokenizer = load(&ending_with(&[("<end>", 3.0)]).set(fields)).unwrap();
        Vec::from_iter((0..403).filter(|&token| tokenizer.is_stop(token)))
    };
    let ids = json!({"tokenizer.ggml.eot_token_id": 5, "tokenizer.ggml.eom_token_id": 6,
        "tokenizer.ggml.eos_token_ids": [7]});
    assert_eq!(stops(ids), [0, 2, 5, 6, 7]);
    let ending = |end: &str| {
        let template = format!("{{% for m in messages %}}{{{{ m.content }}}}{end}{{% endfor %}}");
        stops(json!({"tokenizer.chat_template": template}))
    };
    assert_eq!(ending(" <end>\n<|im_start|>"), [0, 2, 402]);
    assert_eq!(ending("\nuser: <end>"), [0, 2]);
}

#[test]
fn known_ends_of_a_turn_stop_whatever_their_type_but_for_the_inner_end_of_gpt_oss() {
    for (other, stops) in [("<turn|>", [true, true]), ("<|return|>", [false, true])] {
        let tokenizer = load(&ending_with(&[("<|end|>", 4.0), (other, 4.0)])).unwrap();
        assert_eq!([401, 402].map(|token| tokenizer.is_stop(token)), stops, "{other}");
    }
}

#[test]
fn a_list_that_cannot_be_followed_exactly_is_refused() {
    let push = |key, item| Draft::of("qwen3").edit_list(key, |list| list.push(item));
    for (draft, words) in [
        (with("pre", json!(null)), "pre is missing; pass the model's tokenizer.json"),
        (with("pre", json!("default")), "pre is default; only bloom, deepseek-v3"),
        (with("model", json!("rwkv")), "model is rwkv"),
        (with("model", json!("llama")), "scores is missing"),
        (with("tokens", json!("a")), "tokens must be a list of strings"),
        (with("eos_token_id", json!(403)), "eos_token_id is 403, which is not in the vocabulary"),
        (push("tokens", json!("more")), "tokens has 404 tokens, but token_embd.weight has 403"),
        (push("token_type", json!(1.0)), "token_type has 404 items for 403 tokens"),
        (push("merges", json!("ab")), "merges item 144 is not two halves"),
        (push("merges", json!("<|endoftext|> <|im_end|>")), "merges item 144"),
        (push("merges", json!("~ ~")), "merges is invalid"),
        (ending_with(&[("!", 1.0)]), "tokens has \"!\" twice, as 3 and 402"),
        (ending_with(&[("<a>", 9.0)]), "token_type gives token 402 the unknown type 9"),
    ] {
        assert_refused(load(&draft), &[&format!("model.gguf: tokenizer.ggml.{words}")]);
    }
}

#[test]
fn a_users_tokenizer_and_template_replace_the_files_own() {
    let (saved, files) = (with("pre", json!("novel")).save(), Scratch::of("qwen3"));
    files.write("own.jinja", "\u{feff}{{ eos_token }}\r\n{{ messages[0].content }}");
    files.write("own.json", json!({"chat_template": "{{ eos_token }}\nHi"}).to_string());
    files.write("renamed.json", files.read(samples::FILE)).write("empty.jinja", "");
    for (tokenizer, template) in [("", "own.jinja"), ("renamed.json", "own.json")] {
        let mut checkpoint = saved.open().unwrap();
        checkpoint.use_tokenizer(&files.path(tokenizer)).unwrap();
        checkpoint.use_chat_template(&files.path(template)).unwrap();
        let (tokenizer, template) = text::load(&checkpoint, None).unwrap();
        assert_same(&tokenizer, &of(files.open()), 10);
        let prompt = template.unwrap().render(Chat::of([Message::user("Hi")], LastTurn::New));
        assert_eq!(prompt.unwrap().0, "<|im_end|>\nHi");
    }
    let mut checkpoint = saved.open().unwrap();
    assert_refused(checkpoint.use_tokenizer(&files.path("none")), &["none: "]);
    assert_refused(checkpoint.use_chat_template(&files.path("empty.jinja")), &["is empty"]);
    assert_refused(checkpoint.use_chat_template(&files.path("config.json")), &["is missing"]);
}

fn path_in(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

#[test]
#[ignore = "needs SMOLLM2_GGUF, the path of a GGUF file of SmolLM2, and the hub"]
fn smollm2s_list_gives_the_ids_of_its_tokenizer_json() {
    let reference = of(open("HuggingFaceTB/SmolLM2-135M-Instruct"));
    assert_same(&of(open(path_in("SMOLLM2_GGUF"))), &reference, 20_000);
}

#[test]
#[ignore = "needs LLAMA_CPP_VOCABS, the path of the models folder in llama.cpp's source"]
fn llama_cpps_vocabularies_give_the_ids_of_their_out_files() {
    let names = [
        "llama-spm",
        "llama-bpe",
        "qwen2",
        "gpt-2",
        "starcoder",
        "refact",
        "deepseek-coder",
        "phi-3",
        "qwen35",
        "gemma-4",
        "bert-bge",
    ];
    for name in names {
        let path = path_in("LLAMA_CPP_VOCABS").join(format!("ggml-vocab-{name}.gguf"));
        let tokenizer = with_token_list(&path, Tokenizer::listed).unwrap();
        let [texts, ids] =
            ["inp", "out"].map(|end| fs::read_to_string(path.with_added_extension(end)).unwrap());
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert!(texts.len() > 40 && texts.len() == ids.lines().count(), "{name}");
        // transformers composes these accents first, and llama.cpp does not.
        let is_comparable = |text: &str| name != "qwen35" || !text.contains(['\u{300}', '\u{301}']);
        for (text, ids) in texts.into_iter().zip(ids.lines()).filter(|own| is_comparable(own.0)) {
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false).unwrap(), ids, "{name}: {text:?}");
            // WordPiece loses case and spaces.
            assert!(name == "bert-bge" || tokenizer.decode(&ids, false).unwrap() == text, "{name}");
        }
    }
}
