//! Constraints, tools and reasoning. The fixtures' weights are random, so only a mask can make
//! their answers right.

use serde_json::{Value, json};

use crate::server::{Server, joined_choices, merged};
use crate::support::{LLAMA, Variant, on_cpu, succeeds};

fn tools() -> Value {
    let schema = json!({"properties": {"on": {"type": "boolean"}}, "required": ["on"]});
    json!([{"type": "function", "function": {"name": "lamp", "parameters": schema}}])
}

fn thinking() -> Variant {
    Variant::of(LLAMA).edit("chat_template.jinja", |template| template.extend(b"<think>\n"))
}

/// The whole reply's choice, after checking that a stream gives the same.
fn both_ways(server: &Server, changes: Value) -> Value {
    let changes = merged(json!({"max_tokens": 400, "ignore_eos": false}), changes);
    let whole = server.chat(changes.clone()).first_choice();
    let joined = joined_choices(&server.chat(merged(changes, json!({"stream": true}))).events());
    for key in ["content", "reasoning_content"] {
        assert_eq!(
            joined[0]["delta"][key].as_str().unwrap_or(""),
            whole["message"][key].as_str().unwrap_or("")
        );
    }
    assert_eq!(joined[0]["finish_reason"], whole["finish_reason"]);
    whole
}

#[test]
fn a_constraint_holds_for_each_choice_and_with_guesses() {
    let changes = json!({"guided_regex": "(ab|c){20}!", "n": 4, "seed": 1, "temperature": 50, "max_tokens": 99});
    let [plain, guessing] = [&[][..], &["--speculate", "ngram"]].map(|options| {
        let server = Server::start(&[&[&*format!("m={LLAMA}")], options].concat());
        [4, 1].map(|n| {
            server.complete(merged(changes.clone(), json!({"n": n}))).json()["choices"].take()
        })
    });
    assert_eq!(plain, guessing);
    assert_ne!(plain[0][0]["text"], plain[0][1]["text"]);
    for choice in plain[0].as_array().unwrap() {
        assert_eq!(choice["text"].as_str().unwrap().replace("ab", "c"), "c".repeat(20) + "!");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn json_is_content_although_the_template_opens_reasoning() {
    let model = thinking();
    let server = Server::start(&[&format!("m={}", model.path())]);
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}});
    for (effort, reasons) in [("high", true), ("none", false)] {
        let choice =
            both_ways(&server, json!({"response_format": format, "reasoning_effort": effort}));
        assert_eq!(choice["message"]["content"].as_str().unwrap().replace(' ', ""), r#"{"a":1}"#);
        assert_eq!(choice["message"]["reasoning_content"].is_string(), reasons);
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_refused_only_where_the_api_is_strict() {
    let server = Server::llama();
    let schema =
        json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    let post = |path, body| server.post(path, &body);
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let chat = |fields| server.chat(merged(json!({"max_tokens": 1}), fields));
    let respond = |fields| {
        post("/v1/responses", merged(json!({"input": "Hello", "max_output_tokens": 1}), fields))
    };
    let message = |fields| {
        post("/v1/messages", merged(json!({"messages": messages, "max_tokens": 1}), fields))
    };
    for strict in [None, Some(false), Some(true)] {
        let format = json!({"type": "json_schema", "schema": schema, "strict": strict});
        let nested =
            json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}});
        let function = json!({"name": "f", "parameters": schema, "strict": strict});
        let flat = merged(json!({"type": "function"}), function.clone());
        let tool = json!({"name": "f", "input_schema": schema, "strict": strict});
        for reply in [
            chat(json!({"response_format": nested})),
            chat(
                json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"}),
            ),
            respond(json!({"text": {"format": format}})),
            respond(json!({"tools": [flat], "tool_choice": "required"})),
            message(json!({"tools": [tool], "tool_choice": {"type": "any"}})),
        ] {
            let expected = if strict == Some(true) { (400, true) } else { (200, false) };
            let is_named = reply.status != 200 && reply.text.contains("uniqueItems");
            assert_eq!((reply.status, is_named), expected, "{strict:?}: {}", reply.text);
        }
    }
    let reply =
        message(json!({"output_config": {"format": {"type": "json_schema", "schema": schema}}}));
    assert!(reply.status == 400 && reply.text.contains("uniqueItems"), "{}", reply.text);
}

#[test]
fn run_keeps_reasoning_out_of_its_output() {
    let model = thinking();
    let ended = succeeds(&mut on_cpu(&["run", model.path(), "Hello", "--max-tokens", "9"]));
    assert!(ended.stdout == "\n" && ended.stderr.contains("[end of reasoning]"), "{ended:?}");
}

#[test]
fn two_streamed_calls_have_their_own_indexes_and_ids() {
    let call = r#"[TOOL_CALLS]lamp[ARGS]{"on": true}"#;
    let server = Server::start(&[&format!("m={LLAMA}"), "--tool-format", "mistral"]);
    // The prefix keeps the tools' own grammar out of it.
    let changes =
        json!({"tools": tools(), "guided_choice": [format!(" {call}{call}")], "max_tokens": 400});
    let events = server.chat(merged(changes.clone(), json!({"stream": true}))).events();
    let choice = joined_choices(&events)[0].take();
    let pieces = choice["delta"]["tool_calls"].as_array().unwrap();
    let firsts = Vec::from_iter(pieces.iter().filter(|piece| piece["id"].is_string()));
    assert_eq!(json!([firsts[0]["index"], firsts[1]["index"], firsts.len()]), json!([0, 1, 2]));
    assert_ne!(firsts[0]["id"], firsts[1]["id"]);
    let second = pieces.iter().filter(|piece| piece["index"] == 1);
    assert_eq!(
        String::from_iter(second.map(|piece| piece["function"]["arguments"].as_str().unwrap())),
        r#"{"on": true}"#
    );
    assert_eq!(choice["finish_reason"], "tool_calls");
    let one = both_ways(&server, merged(changes, json!({"parallel_tool_calls": false})));
    assert_eq!(one["message"]["tool_calls"].as_array().unwrap().len(), 1);
}

#[test]
fn a_tool_result_of_one_repeated_character_is_refused_or_counted() {
    let server = Server::llama();
    for character in ["a", " ", "\n"] {
        let result =
            json!({"role": "tool", "tool_call_id": "a", "content": character.repeat(131_072)});
        let messages = json!({"messages": [{"role": "user", "content": "Hello"}, result]});
        assert_eq!(
            server.chat(messages.clone()).error(400, "tokens")["code"],
            "context_length_exceeded"
        );
        assert!(server.post("/tokenize", &messages).json()["count"].as_u64().unwrap() > 2048);
    }
}

#[test]
fn bad_tools_and_constraints_are_refused_and_stay_out_of_the_log() {
    let server = Server::llama();
    let tool = |name: &str| json!({"type": "function", "function": {"name": name}});
    let nested = (0..130).fold(json!({}), |inner, _| json!({"secret": inner}));
    for (changes, cause) in [
        (json!({"tools": [tool("a secret")]}), "tool name"),
        (json!({"tools": [tool("secret"), tool("secret")]}), "two tools"),
        (
            json!({"tools": Value::from_iter((0..1025).map(|n| tool(&format!("t{n}"))))}),
            "at most 1024 tools",
        ),
        (json!({"tool_choice": "required"}), "no tools"),
        (json!({"tools": tools(), "tool_choice": tool("secret")}), "not among the tools"),
        (json!({"guided_regex": "a", "grammar": "start: \"a\""}), "second constraint"),
        (json!({"guided_regex": "(secret"}), "cannot be used"),
        (json!({"guided_json": nested}), "recursion limit"),
        (json!({"guided_json": {"description": "a".repeat(1 << 20)}}), "at most 1048576 bytes"),
        (json!({"chat_template_kwargs": {"a": nested}}), "recursion limit"),
        (json!({"reasoning_effort": "secret"}), "reasoning_effort"),
    ] {
        server.chat(merged(changes, json!({"stream": true}))).error(400, cause);
    }
    server.chat(json!({"messages": [{"role": "user", "content": "secret"}]})).json();
    assert!(!server.log_until("finished").contains("secret"));
}
