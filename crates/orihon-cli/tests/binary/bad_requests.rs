//! Each refusal has OpenAI's shape and names its cause.

use serde_json::{Value, json};

use crate::server::{CHAT, COMPLETIONS, Server, merged};
use crate::support::{QWEN3, Variant};

/// Each field as a request of its own.
fn one_by_one(fields: Value) -> Vec<(String, Value)> {
    let fields = fields.as_object().unwrap().iter();
    fields.map(|(name, value)| (name.clone(), json!({name: value}))).collect()
}

#[test]
fn invalid_settings_are_refused_before_any_stream() {
    let server = Server::llama();
    let wrong_types = json!({
        "model": 1, "temperature": "hot", "top_k": 1.5, "n": -1, "seed": 0.5, "stop": [1],
        "max_tokens": -5, "logit_bias": {"cat": 1}, "stream": "yes", "stream_options": true,
        "ignore_eos": 1, "cache_salt": [], "logprobs": "all",
    });
    for (name, change) in one_by_one(wrong_types) {
        for reply in [server.complete(change.clone()), server.chat(change.clone())] {
            let error = reply.error(400, &name);
            assert_eq!([&error["type"], &error["param"]], ["invalid_request_error", &name]);
        }
    }
    let too_low = json!({
        "temperature": -1, "top_k": -2, "n": 0, "stop": "", "repetition_penalty": 0,
        "presence_penalty": -3, "logit_bias": {"1": -101},
    });
    let too_high = json!({
        "temperature": 1e300, "top_p": 1.5, "min_p": 2, "n": 1_u64 << 40, "frequency_penalty": 3,
        "logit_bias": {"403": 1},
    });
    for (name, change) in [too_low, too_high].into_iter().flat_map(one_by_one) {
        let change = merged(change, json!({"stream": true}));
        server.complete(change.clone()).error(400, &name);
        server.chat(change).error(400, &name);
    }
    server.complete(json!({"cache_salt": "a".repeat(1025)})).error(400, "cache_salt");
    server
        .post("/tokenize", &json!({"prompt": "1 ".repeat(1 << 20) + "1"}))
        .error(400, "at most 2097152 bytes");
    server.complete(json!({"logprobs": 21})).error(400, "logprobs");
    server.chat(json!({"top_logprobs": 2})).error(400, "top_logprobs needs logprobs");
    server.chat(json!({"max_tokens": 0})).error(400, "max_tokens");
    server.complete(json!({})).json();
}

#[test]
fn invalid_prompts_and_messages_are_refused() {
    let server = Server::llama();
    for (prompt, cause) in [
        (json!(null), "prompt is required"),
        (json!(""), "prompt is empty"),
        (json!([]), "prompt is empty"),
        (json!({"a": 1}), "prompt"),
        (json!([1, -5]), "prompt"),
        (json!([1, 403]), "not 403"),
        (json!(["a", 1]), "prompt[1]"),
        (json!([[1], []]), "prompt[1]"),
        (json!(vec!["a"; 1025]), "from 1 to 1024"),
    ] {
        server.complete(json!({"prompt": prompt})).error(400, cause);
    }
    server.complete(json!({"prompt": vec!["a"; 9], "n": 128})).error(400, "at most 1024");
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    for (messages, field) in [
        (json!(null), "messages"),
        (json!([]), "messages"),
        (json!("Hello"), "messages"),
        (json!(["Hello"]), "messages[0]"),
        (json!([{"role": "wizard", "content": "a"}]), "messages[0].role"),
        (json!([{"role": "user"}]), "messages[0].content"),
        (json!([{"role": "user", "content": 3}]), "messages[0].content"),
        (json!([{"role": "user", "content": [image]}]), "messages[0].content[0].type"),
        (json!([{"role": "assistant", "tool_calls": [{}]}]), "messages[0].tool_calls[0].function"),
    ] {
        assert_eq!(server.chat(json!({"messages": messages})).error(400, field)["param"], field);
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_unless_it_changes_nothing() {
    let server = Server::llama();
    let refused = json!({
        "functions": [{}], "modalities": ["audio"], "min_tokens": 1, "chat_template": "a",
        "n_predict": 2, "typical_p": 0.2, "mirostat": 2,
    });
    for (name, change) in one_by_one(refused) {
        assert_eq!(server.chat(change).error(400, &name)["code"], "unsupported_parameter");
    }
    for (name, change) in one_by_one(json!({"suffix": "end", "best_of": 2, "length_penalty": 2})) {
        assert_eq!(server.complete(change).error(400, &name)["code"], "unsupported_parameter");
    }
    let harmless = json!({
        "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "audio": null,
        "suffix": "", "best_of": 1, "length_penalty": 1.0, "user": "u", "store": false, "stop": null,
    });
    for ask in [Server::chat, Server::complete] {
        assert_eq!(
            ask(&server, harmless.clone()).first_choice(),
            ask(&server, json!({})).first_choice()
        );
    }
}

#[test]
fn broken_bodies_and_wrong_routes_are_refused() {
    let server = Server::llama();
    let nested = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let nested = format!(r#"{{"prompt": {nested}, "messages": {nested}, "input": {nested}}}"#);
    for path in [COMPLETIONS, CHAT, "/v1/responses", "/tokenize", "/detokenize"] {
        for body in [&b""[..], b"[]", b"{\"model\": ", b"{\"a\": \"\xff\"}", b"{\"a\": NaN}"] {
            server.send("POST", path, body).error(400, "not a JSON object");
        }
        server.send("POST", path, nested.as_bytes()).error(400, " ");
        server.send("POST", path, &vec![b' '; 40 << 20]).error(413, "limit of 16");
        assert_eq!(server.get(path).headers["allow"], "POST");
        server.get(path).error(405, "GET");
    }
    server.send("POST", COMPLETIONS, br#"{"prompt": "a\ud800b"}"#).error(400, "prompt");
    server.get("/v2/anything").error(404, "/v2/anything");
    server.get("/v1/models/%ff").error(400, "UTF-8");
    let quoting = server.complete(json!({"n": "猫".repeat(100_000)})).error(400, "n is not valid");
    assert!(quoting["message"].as_str().unwrap().len() < 2000);
}

#[test]
fn an_unknown_field_is_logged_once_and_a_prompt_never() {
    let server = Server::llama();
    let ask = |changes| {
        server.complete(merged(json!({"prompt": "secret"}), changes)).json();
        server.log_until("finished")
    };
    let first = ask(json!({"odd\x1b\n": "secret", "user": "secret"}));
    assert_eq!(first.matches("unknown").count(), 1, "{first}");
    assert!(first.contains(r#""odd\u{1b}\n""#) && !first.contains("secret"), "{first}");
    assert!(!ask(json!({"odd\x1b\n": 1})).contains("unknown"));
    let flood = ask((0..1000).map(|number| (format!("f{number}"), 1)).collect());
    assert_eq!(flood.matches("unknown").count(), 255);
    assert!(!ask(json!({"late": 1})).contains("unknown"));
}

#[test]
fn a_fault_while_generating_is_a_500_or_an_error_event() {
    let all_nan = Variant::of(QWEN3).edit("model.safetensors", |bytes| {
        let header = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        bytes[8 + header..].fill(0xff);
    });
    let server = Server::start(&[&format!("m={}", all_nan.path())]);
    let error = server.complete(json!({})).error(500, "NaN");
    assert_eq!(error["type"], "server_error");
    let events = server.chat(json!({"stream": true})).events();
    assert_eq!(events.last().unwrap(), &json!({"error": error}));
    server.get("/health").json();
}
