//! `/v1/completions`.

use orihon::{Request, Token};
use serde_json::{Value, json};

use crate::server::{Server, joined_choices, merged};
use crate::support::{LLAMA, library_text, library_tokens};

fn greedy(request: Request) -> Request {
    request.max_tokens(8).temperature(0.0).ignore_eos(true)
}

#[test]
fn a_reply_has_the_librarys_text_and_its_counts() {
    let server = Server::llama();
    let reply = server.complete(json!({"prompt": [219, 135, 197]})).json();
    let text = library_text(LLAMA, &greedy(Request::tokens([219, 135, 197])));
    let choice = json!({"index": 0, "text": text, "logprobs": null, "finish_reason": "length"});
    assert_eq!(reply["choices"], json!([choice]));
    assert_eq!([&reply["object"], &reply["model"]], ["text_completion", "m"]);
    let usage = json!({
        "prompt_tokens": 3,
        "completion_tokens": 8,
        "total_tokens": 11,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    });
    assert_eq!(reply["usage"], usage);
    assert_ne!(reply["id"], server.complete(json!({})).json()["id"]);
}

#[test]
fn logprobs_survive_json_bit_for_bit() {
    let changes = json!({"logprobs": 3, "return_tokens_as_token_ids": true});
    let reply = Server::llama().complete(changes);
    let tokens = library_tokens(LLAMA, &greedy(Request::text("Hello")).logprobs(3));
    let entry = |&(id, logprob): &(u32, f32)| (format!("token_id:{id}"), f64::from(logprob));
    let top = |token: &Token| token.top_logprobs().iter().map(entry).collect::<Value>();
    let own = |token: &Token| token.logprob().map(f64::from);
    // As text, since serde_json's own parser may be off by a bit.
    let expected = format!(
        r#""token_logprobs":{},"top_logprobs":{}"#,
        tokens.iter().map(own).collect::<Value>(),
        tokens.iter().map(top).collect::<Value>()
    );
    assert!(reply.text.contains(&expected), "{expected} is not in {}", reply.text);
}

#[test]
fn each_setting_reaches_the_engine() {
    let server = Server::llama();
    let sampled = json!({"temperature": 1, "seed": 5, "max_tokens": 60});
    let base = || greedy(Request::text("Hello")).temperature(1.0).seed(5).max_tokens(60);
    let text =
        |changes| server.complete(merged(sampled.clone(), changes)).first_choice()["text"].take();
    let plain = library_text(LLAMA, &base());
    for (changes, request) in [
        (json!({"temperature": 0.5}), base().temperature(0.5)),
        (json!({"seed": -1}), base().seed(u64::MAX)),
        (json!({"seed": u64::MAX}), base().seed(u64::MAX)),
        (json!({"top_k": 2}), base().top_k(2)),
        (json!({"top_p": 0.3}), base().top_p(0.3)),
        (json!({"min_p": 0.3}), base().min_p(0.3)),
        (json!({"repetition_penalty": 2}), base().repetition_penalty(2.0)),
        (json!({"frequency_penalty": -2}), base().frequency_penalty(-2.0)),
        (json!({"presence_penalty": -2}), base().presence_penalty(-2.0)),
        (json!({"logit_bias": {"70": 100}}), base().logit_bias([(70, 100.0)])),
    ] {
        let expected = library_text(LLAMA, &request);
        assert_ne!(expected, plain, "{changes} would go unnoticed");
        assert_eq!(text(changes.clone()), expected, "{changes}");
    }
    for all in [-1, 0, 1_i64 << 32] {
        assert_eq!(text(json!({"top_k": all})), plain);
    }
}

#[test]
fn the_end_token_and_stop_strings_end_an_answer() {
    let server = Server::llama();
    for (ignore_eos, reason, tokens) in [(false, "stop", 1), (true, "length", 8)] {
        let reply = server.complete(json!({"logit_bias": {"2": 100}, "ignore_eos": ignore_eos}));
        assert_eq!(reply.first_choice()["finish_reason"], reason);
        assert_eq!(reply.json()["usage"]["completion_tokens"], tokens);
    }
    let full = library_text(LLAMA, &greedy(Request::text("Hello")));
    let stop: String = full.chars().skip(3).take(3).collect();
    for stops in [json!(stop), json!(["never", stop])] {
        let choice = server.complete(json!({"stop": stops})).first_choice();
        assert_eq!(choice["text"], full.split_once(&stop).unwrap().0);
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn a_batch_numbers_its_choices_prompt_by_prompt_and_counts_each_prompt_once() {
    let server = Server::llama();
    let sampled = |prompt| json!({"prompt": prompt, "n": 2, "temperature": 1, "seed": 1});
    for prompts in [json!(["one", "and two"]), json!([[5, 6, 7], [8]])] {
        let batch = server.complete(sampled(prompts.clone())).json();
        let alone = [0, 1].map(|index| server.complete(sampled(prompts[index].clone())).json());
        for index in 0..4 {
            assert_eq!(batch["choices"][index]["index"], index);
            assert_eq!(
                batch["choices"][index]["text"],
                alone[index / 2]["choices"][index % 2]["text"]
            );
        }
        assert_ne!(batch["choices"][0]["text"], batch["choices"][1]["text"]);
        assert_eq!(batch["usage"]["completion_tokens"], 32);
    }
    assert_eq!(
        server.complete(sampled(json!([[5, 6, 7], [8]]))).json()["usage"]["prompt_tokens"],
        4
    );
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let server = Server::llama();
    for (salt, changes) in [
        json!({"max_tokens": 300}),
        json!({"logprobs": 2, "stop": ["e", "zz"]}),
        json!({"prompt": ["café 猫", "two"], "n": 3, "temperature": 1, "seed": 7, "echo": true}),
        json!({"prompt": "café 猫", "echo": true, "logprobs": 1}),
        json!({"echo": true, "logprobs": 0, "max_tokens": 0}),
    ]
    .into_iter()
    .enumerate()
    {
        let whole = server.complete(changes.clone()).json();
        let streaming = json!({
            "stream": true,
            "stream_options": {"include_usage": true},
            "cache_salt": salt.to_string(),
        });
        let mut events = server.complete(merged(changes.clone(), streaming)).events();
        let last = events.pop().unwrap();
        assert_eq!(joined_choices(&events), whole["choices"], "{changes}");
        assert_eq!((&last["usage"], &last["choices"]), (&whole["usage"], &json!([])));
        assert!(events.iter().all(|event| event["id"] == last["id"] && event["usage"].is_null()));
    }
}

#[test]
fn echo_puts_the_prompt_before_the_answer() {
    let server = Server::llama();
    let ids = server.post("/tokenize", &json!({"prompt": "Hello"})).json()["tokens"].take();
    let answer = library_text(LLAMA, &greedy(Request::text("Hello")));
    for prompt in [json!("Hello"), ids] {
        let echo = |max_tokens| json!({"prompt": prompt, "echo": true, "max_tokens": max_tokens});
        assert_eq!(server.complete(echo(8)).first_choice()["text"], format!("Hello{answer}"));
        assert_eq!(server.complete(echo(0)).first_choice()["text"], "Hello");
    }
}

#[test]
fn echo_scores_a_prompt_as_it_was_generated() {
    let server = Server::llama();
    let tokens = library_tokens(LLAMA, &greedy(Request::tokens([70])));
    let prompt: Vec<_> = [70].into_iter().chain(tokens.iter().map(Token::id)).collect();
    let generated = server.complete(json!({"prompt": [70], "logprobs": 2})).first_choice();
    let scoring = json!({"prompt": prompt, "logprobs": 2, "echo": true, "max_tokens": 0});
    let scored = server.complete(scoring).first_choice();
    for column in ["token_logprobs", "top_logprobs"] {
        let (first, rest) = scored["logprobs"][column].as_array().unwrap().split_first().unwrap();
        assert_eq!((first, &json!(rest)), (&Value::Null, &generated["logprobs"][column]));
    }
}

#[test]
fn offsets_count_the_characters_of_the_text() {
    let server = Server::llama();
    let x = server.post("/tokenize", &json!({"prompt": "x"})).json()["tokens"][0].to_string();
    let changes = json!({
        "prompt": "<|im_start|>猫x",
        "echo": true,
        "logprobs": 0,
        "max_tokens": 3,
        "logit_bias": {x: 100},
        "stop": "xxxy",
    });
    let choice = server.complete(changes).first_choice();
    assert_eq!(choice["text"], "<|im_start|>猫xxxx");
    assert_eq!(choice["logprobs"]["tokens"][1], r"bytes:\xe7");
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 12, 13, 13, 13, 14, 15, 16]));
}

#[test]
fn cached_tokens_are_reported_and_a_salt_keeps_them_apart() {
    let server = Server::llama();
    let prompt: Vec<_> = (10..310).collect();
    let cached = |salt| {
        let reply = server.complete(json!({"prompt": prompt, "cache_salt": salt})).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!([cached("a"), cached("b")], [0, 0]);
    assert!((200..300).contains(&cached("a")));
}

#[test]
fn max_tokens_must_fit_the_context_but_its_default_is_only_a_ceiling() {
    let server = Server::start(&[&format!("m={LLAMA}"), "--max-context", "64"]);
    let ask = |length, limit: Option<usize>| {
        server.complete(json!({"prompt": vec![9; length], "max_tokens": limit}))
    };
    for (length, limit, generated) in [(1, None, 16), (60, None, 4), (60, Some(4), 4)] {
        assert_eq!(ask(length, limit).json()["usage"]["completion_tokens"], generated);
    }
    for (length, limit) in [(60, Some(5)), (64, None), (65, Some(0))] {
        let error = ask(length, limit).error(400, "64 tokens");
        assert_eq!([&error["code"], &error["param"]], ["context_length_exceeded", "prompt"]);
    }
}
