//! The settings of each model, from `--config`.

use std::fs;

use orihon::{Device, Event, KvType, Model, Quantization, Request};
use serde_json::{Value, json};

use crate::server::{COMPLETIONS, Server, serve};
use crate::support::{LLAMA, QWEN3, Variant, fails, library_text};

/// A copy of the Llama fixture with a config file inside, and the option that names the file.
pub fn config(text: &str) -> (Variant, String) {
    let folder = Variant::of(LLAMA);
    fs::write(format!("{}/models.toml", folder.path()), text).unwrap();
    let option = format!("--config={}/models.toml", folder.path());
    (folder, option)
}

#[test]
fn the_file_overrides_the_command_line_and_its_paths_are_its_own() {
    let text = "\u{feff}[models.z]\nsource = '.'\naliases = ['y', 'x']\nmax_context = 100\n\
        chat_template = 'own.jinja'\ntokenizer = 'tokenizer.json'\n[models.a]\nsource = './'\n";
    let (folder, option) = config(&text.replace('\n', "\r\n"));
    fs::write(format!("{}/own.jinja", folder.path()), "Q: {{ messages[0].content }}").unwrap();
    let server = Server::start(&[&option, &format!("q={QWEN3}"), "--max-context=200"]);
    assert_eq!(server.listed(), json!(["q", "z", "y", "x", "a"]));
    assert_eq!(server.states(), "q awake, z awake, a awake");
    for (name, context, start) in [("x", 100, "Q: Hi"), ("a", 200, "<|im_start|>")] {
        let body = json!({"model": name, "messages": [{"role": "user", "content": "Hi"}]});
        let reply = server.post("/tokenize", &body).json();
        assert_eq!(reply["max_model_len"], context);
        let text = server.post("/detokenize", &json!({"model": name, "tokens": reply["tokens"]}));
        assert!(text.json()["prompt"].as_str().unwrap().starts_with(start));
    }
    assert_eq!(server.complete(json!({"model": "y"})).json()["model"], "z");
}

#[test]
fn sampling_defaults_fill_in_what_a_request_leaves_out() {
    let base = || Request::text("Hello").seed(3).ignore_eos(true).max_tokens(24).temperature(2.0);
    let cases = [
        ("", base()),
        ("top_k = 3", base().top_k(3)),
        ("top_p = 0.2", base().top_p(0.2)),
        ("min_p = 0.5", base().min_p(0.5)),
        ("repetition_penalty = 9", base().repetition_penalty(9.0)),
    ];
    let table = |(index, (line, _))| {
        format!("[models.m{index}]\nsource = '.'\ntemperature = 2\nmax_tokens = 24\n{line}\n")
    };
    let (_folder, option) =
        config(&cases.iter().cloned().enumerate().map(table).collect::<String>());
    let server = Server::start(&[&option]);
    for (index, (line, request)) in cases.iter().enumerate() {
        let name = format!("m{index}");
        let body = json!({"model": name, "prompt": "Hello", "seed": 3, "ignore_eos": true});
        let choice = server.post(COMPLETIONS, &body).first_choice();
        assert_eq!(choice["text"], library_text(LLAMA, request), "{line}");
    }
    let own = server.complete(json!({"model": "m0"})).first_choice();
    assert_eq!(own["text"], library_text(LLAMA, &base().temperature(0.0).max_tokens(8)));
    let chat = server.chat(json!({"model": "m0", "max_tokens": null})).json();
    assert_eq!(chat["usage"]["completion_tokens"], 24);
}

#[test]
fn formats_reach_the_model() {
    let (_folder, option) = config("[models.m]\nsource = '.'\nquantize = 'q4_0'\nkv_type = 'q8_0'");
    let served = Server::start(&[&option]).scored("m", &[9; 20]);
    let model = Model::builder(LLAMA).device(Device::Cpu).threads(1);
    let model = model.quantize(Quantization::Q4_0).kv_type(KvType::Q8_0).load().unwrap();
    let request = Request::tokens([9; 20]).temperature(0.0).logprobs(0);
    let Some(Ok(Event::Token(first))) = model.generate(&request).unwrap().next() else { panic!() };
    let logprob = served["logprobs"]["token_logprobs"][0].as_f64().map(|value| value as f32);
    assert_eq!(logprob, first.logprob());
}

#[test]
fn a_draft_lies_beside_the_file_and_its_weights_count() {
    let (_folder, option) = config(&format!("[models.m]\nsource = '{LLAMA}'\nspeculate = '.'"));
    let server = Server::start(&[&option, &format!("n={LLAMA}"), "--speculate=ngram"]);
    let weights = |index: usize| server.memory()["models"][index]["weight_bytes"].as_u64().unwrap();
    assert_eq!(weights(1), 2 * weights(0));
    assert_eq!(server.scored("m", &[9; 20]), server.scored("n", &[9; 20]));
    server.load(json!({"model": "m", "speculate": "."})).json();
    server.manage("unload", "m").json();
    server.load(json!({"model": "m", "speculate": "none"})).json();
    assert_eq!(weights(1), weights(0));
    fails(&mut serve(&[LLAMA, QWEN3, "--speculate", LLAMA]), "single MODEL");
}

#[test]
fn a_cache_stays_between_its_floor_and_its_cap() {
    let (_folder, option) = config("[models.m]\nsource='.'\ncache_floor='4MiB'\ncache_cap=8388608");
    let server = Server::start(&[&option]);
    let cache = || server.memory()["models"][0]["cache_bytes"].as_u64().unwrap();
    assert_eq!(cache(), 4 << 20);
    // At 512 bytes for each token, these would take 10 MB.
    let prompts: Value = (0..40).map(|token| json!(vec![token; 500])).collect();
    server.complete(json!({"prompt": prompts, "max_tokens": 1})).json();
    assert_eq!(cache(), 8 << 20);
}

#[test]
fn a_fault_in_the_file_is_named() {
    for (lines, cause) in [
        ("pined = true", "[models.m]: pined is not valid: unknown field"),
        ("pinned = 'yes'", "pinned is not valid"),
        ("quantize = 'q3'", "quantize is not valid: unknown quantisation"),
        ("cache_cap = 'lots'", "cache_cap is not valid: expected a size"),
        ("cache_floor = -1", "cache_floor is not valid"),
        ("max_tokens = 0", "max_tokens is not valid"),
        ("top_p = 7", "top_p must be"),
        ("temperature = nan", "temperature must be"),
        (
            "cache_floor = '8MiB'\ncache_cap = '4MiB'",
            "cap of 4.0 MiB is below its floor of 8.0 MiB",
        ),
        ("chat_template = 'gone.jinja'", "gone.jinja"),
        ("aliases = ['m']", "two models are named \"m\""),
        ("aliases = ['']", "may not be empty"),
        ("[models.n]", "[models.n]: source is required"),
        ("[models.qwen2.5]", "a name with a dot needs quotes"),
        ("[model.n]", "unknown field `model`"),
        ("[models]\nn = 'x'", "[models.n]: invalid type"),
        ("pinned", "line 3"),
    ] {
        let (_folder, option) = config(&format!("[models.m]\nsource = '.'\n{lines}"));
        fails(&mut serve(&[&option]), cause);
    }
    fails(&mut serve(&["--config=gone.toml"]), "gone.toml");
}
