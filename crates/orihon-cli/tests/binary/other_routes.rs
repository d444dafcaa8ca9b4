//! Health, the list of models, and tokenizing.

use orihon::Request;
use serde_json::json;

use crate::server::Server;
use crate::support::{LLAMA, QWEN3, library_text};

#[test]
fn several_models_are_listed_and_answer_by_name() {
    let server = Server::start(&[&format!("org/a={LLAMA}"), QWEN3, "--max-context", "512"]);
    assert_eq!(server.get("/health").json()["status"], "ok");
    let list = server.get("/v1/models").json();
    assert_eq!([&list["data"][0]["id"], &list["data"][1]["id"]], ["org/a", QWEN3]);
    assert_eq!(list["data"][0]["max_model_len"], 512);
    for path in ["/v1/models/org/a", "/v1/models/org%2Fa"] {
        assert_eq!(server.get(path).json(), list["data"][0]);
    }
    let request = Request::text("Hello").max_tokens(8).temperature(0.0).ignore_eos(true);
    for (name, source) in [("org/a", LLAMA), (QWEN3, QWEN3)] {
        let choice = server.complete(json!({"model": name})).first_choice();
        assert_eq!(choice["text"], library_text(source, &request));
    }
    server.complete(json!({"model": null})).error(400, "model is required");
    for reply in [server.get("/v1/models/org"), server.chat(json!({"model": "b"}))] {
        assert_eq!(reply.error(404, "org/a")["code"], "model_not_found");
    }
}

#[test]
fn a_text_comes_back_from_its_tokens() {
    let server = Server::llama();
    let text = "<|im_start|>café 猫";
    let reply =
        server.post("/tokenize", &json!({"prompt": text, "return_token_strs": true})).json();
    assert_eq!(reply["count"], reply["tokens"].as_array().unwrap().len());
    assert_eq!(reply["token_strs"][0], "<|im_start|>");
    assert_eq!(reply["max_model_len"], 2048);
    let back = server.post("/detokenize", &json!({"model": "m", "tokens": reply["tokens"]}));
    assert_eq!(back.json(), json!({"prompt": text}));
}

#[test]
fn messages_are_tokenized_as_a_chat_reads_them() {
    let server = Server::llama();
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let turn = "<|im_start|>user\nHello<|im_end|>\n";
    for (open, expected) in
        [(None, format!("{turn}<|im_start|>assistant\n")), (Some(false), turn.into())]
    {
        let body = json!({"messages": messages, "add_generation_prompt": open});
        let tokens = server.post("/tokenize", &body).json()["tokens"].take();
        assert_eq!(
            server.post("/detokenize", &json!({"tokens": tokens})).json()["prompt"],
            expected
        );
    }
    let counted = server.post("/tokenize", &json!({"messages": messages})).json();
    assert_eq!(counted["count"], server.chat(json!({})).json()["usage"]["prompt_tokens"]);
}

#[test]
fn bad_tokenizer_requests_are_refused() {
    let server = Server::llama();
    for (path, body, cause) in [
        ("/tokenize", json!({}), "prompt or messages"),
        ("/tokenize", json!({"prompt": "a", "messages": []}), "not both"),
        ("/tokenize", json!({"prompt": 3}), "prompt"),
        (
            "/tokenize",
            json!({"messages": [{"role": "user", "content": ""}], "tools": [{}]}),
            "tools",
        ),
        ("/detokenize", json!({}), "tokens is required"),
        ("/detokenize", json!({"tokens": [-1]}), "tokens"),
        ("/detokenize", json!({"tokens": [403]}), "403"),
    ] {
        server.post(path, &body).error(400, cause);
    }
}
