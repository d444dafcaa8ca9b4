//! Every case is read whole, cut in two at every byte, and a byte at a time.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::tape::push_part;
use super::*;
use crate::testing::seeded;
use crate::text::{Detokenizer, Signature, samples};

fn expected(format: &str) -> Expected {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let properties = json!({
        "path": {"type": "string"},
        "lines": {"type": "integer"},
        "note": nullable,
        "version": {"type": ["integer", "string"]},
        "code": {"anyOf": [{"const": 7}, {"type": "integer", "enum": [8]}, {"type": "string"}]},
        "size": {"anyOf": [{"type": "integer", "minimum": 100}, {"enum": ["1"]}]},
        "level": {"enum": ["1", "None", 0, null]},
        "edition": {"anyOf": [{"enum": ["2.0", "3.0"]}, {"type": "null"}]},
        "limit": {"anyOf": [{"type": "integer"}, {"const": "auto"}]},
        "speed": {"type": ["string", "number", "array"], "enum": [0.5, 2.0, [{"x": 1.0}], "auto"]},
    });
    let parameters = json!({"type": "object", "properties": properties});
    let tool =
        Signature { name: "read".into(), description: String::new(), parameters, strict: false };
    let markup = Markup::new(format.parse::<ToolFormat>().unwrap().0, "</think>");
    Expected {
        markup,
        start: Start::BeforeThought,
        tools: [tool].into(),
        one_call: false,
        is_constrained: false,
    }
}

fn read_pieces<'a>(expected: &Expected, pieces: impl Iterator<Item = &'a [u8]>) -> Vec<Part> {
    let (mut reader, mut parts) = (Reader::new(expected).unwrap(), Vec::new());
    let mut text = Detokenizer::new(samples::bytes(), false);
    let pieces = pieces.map(|bytes| (bytes.iter().map(|&b| text.push(b.into())).collect(), false));
    for (piece, is_last) in pieces.chain([(String::new(), true)]) {
        reader.push(&piece, is_last).into_iter().for_each(|part| push_part(&mut parts, part));
    }
    parts
}

fn read(expected: &Expected, answer: &str) -> Vec<Part> {
    let bytes = answer.as_bytes();
    let parts = read_pieces(expected, bytes.chunks(1));
    for cut in 0..=bytes.len() {
        let halves = [&bytes[..cut], &bytes[cut..]];
        assert_eq!(read_pieces(expected, halves.into_iter()), parts, "{answer:?} cut at {cut}");
    }
    parts
}

/// Arguments are parsed where they can be, since their spacing is free.
fn summary(parts: Vec<Part>) -> Value {
    let entry = |part| match part {
        Part::Text(text) => json!(text),
        Part::Reasoning(text) => json!(["reasoning", text]),
        Part::Call(name) => json!(["call", name]),
        Part::Arguments(json) => serde_json::from_str(&json).unwrap_or(json!(["broken", json])),
        Part::Enough => json!(["enough"]),
    };
    parts.into_iter().map(entry).collect()
}

#[track_caller]
fn check(format: &str, answer: &str, parts: Value) {
    assert_eq!(summary(read(&expected(format), answer)), parts, "{format}: {answer:?}");
}

#[test]
fn two_calls_as_each_makers_template_writes_them() {
    let cases = [
        (
            "hermes",
            "<tool_call>\n{\"name\": \"read\", \"arguments\": ONE}\n</tool_call>\n<tool_call>\n{\"name\": \"quit\", \"arguments\": {}}\n</tool_call>",
        ),
        (
            "qwen-xml",
            "<tool_call>\n<function=read>\n<parameter=path>\n猫 \"}\n</parameter>\n<parameter=lines>\n3\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=quit>\n</function>\n</tool_call>",
        ),
        ("mistral", "[TOOL_CALLS]read[ARGS]ONE[TOOL_CALLS]quit[CALL_ID]a1b2c3d4e[ARGS]{}"),
        (
            "mistral-json",
            "[TOOL_CALLS] [{\"name\": \"read\", \"arguments\": ONE, \"id\": \"a1b2c3d4e\"}, {\"name\": \"quit\", \"arguments\": {}}]",
        ),
        (
            "gemma",
            "<|tool_call>call:read{lines:3,path:<|\"|>猫 \"}<|\"|>}<tool_call|><|tool_call>call:quit{}<tool_call|>",
        ),
        (
            "function-gemma",
            "<start_function_call>call:read{lines:3,path:<escape>猫 \"}<escape>}<end_function_call><start_function_call>call:quit{}<end_function_call>",
        ),
        (
            "deepseek",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read<｜tool▁sep｜>ONE<｜tool▁call▁end｜><｜tool▁call▁begin｜>quit<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "deepseek-v3",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>read\n```json\nONE\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>quit\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
    ];
    let one = json!({"path": "猫 \"}", "lines": 3});
    for (format, calls) in cases {
        let answer = format!("<think>\nWhy <b>?\n</think>\n\nOne moment.\n\n{calls}\nDone.");
        let parts = json!([
            ["reasoning", "Why <b>?"],
            "One moment.",
            ["call", "read"],
            one,
            ["call", "quit"],
            {},
            "Done."
        ]);
        check(format, &answer.replace("ONE", &one.to_string()), parts);
        let calls = calls.replace("ONE", &one.to_string());
        for (end, _) in calls.char_indices() {
            let mut reader = Reader::new(&expected(format)).unwrap();
            reader.cut_short();
            let parts = reader.push(&calls[..end], true);
            let has = |is: fn(&Part) -> bool| parts.iter().any(is);
            let leaks = has(|p| matches!(p, Part::Call(_))) && has(|p| matches!(p, Part::Text(_)));
            assert!(!leaks, "{format} cut at {end}: {parts:?}");
        }
    }
}

#[test]
fn text_after_a_call_is_kept_though_it_begins_like_another() {
    let (call, text) =
        (r#"<tool_call>{"name": "quit"}</tool_call>"#, "I use <tool_call>{tags. Bye");
    check("hermes", &format!("{call}{text}"), json!([["call", "quit"], {}, text]));
}

#[test]
fn llama_calls_only_at_the_start_or_after_its_tag_and_only_known_tools() {
    let call = r#"{"name": "read", "parameters": {"lines": 3}}"#;
    let parts = [json!(["call", "read"]), json!({"lines": 3})];
    check("llama3", call, json!(parts));
    check("llama3", &format!("<|python_tag|>{call}; {call}"), json!([&parts[..], &parts].concat()));
    check("llama3", &call.replacen('{', r#"{"type": "function", "#, 1), json!(parts));
    for text in
        [&format!("Like {call}"), r#" {"name": "Ann", "age": 3}"#, r#"{"age": 3, "name": "read"}"#]
    {
        check("llama3", text, json!([text]));
    }
}

#[test]
fn harmony_sorts_by_channel_and_recipient() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let call = json!([["reasoning", "Hm."], ["call", "read"], {"path": "<|end|>"}]);
    for header in [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        " to=functions.read<|channel|>commentary json",
    ] {
        check(
            "harmony",
            &format!(r#"{thought}{header}<|message|>{{"path":"<|end|>"}}"#),
            call.clone(),
        );
    }
    let answer = format!("{thought}<|channel|>final<|message|>a to=b");
    check("harmony", &answer, json!([["reasoning", "Hm."], "a to=b"]));
    check("harmony", "No header", json!(["No header"]));
}

#[test]
fn common_slips_are_still_calls() {
    let parts = json!([["call", "read"], {"path": "a\nb"}]);
    for body in [
        r#"{"arguments":{"path":"a\nb"},"name":"read"}</tool_call>"#,
        r#"{"name": "read", "arguments": "{\"path\": \"a\\nb\"}"}</tool_call>"#,
        "{\"name\": \"read\", \"arguments\": {\"path\": \"a\nb\"}}",
        r#"{"name": "read", "arguments": {"path": "a\nb"} </tool_call>"#,
    ] {
        check("hermes", &format!("<tool_call>{body}"), parts.clone());
    }
    check("hermes", r#"<tool_call>{"name": "quit"}</tool_call>"#, json!([["call", "quit"], {}]));
    check(
        "qwen-xml",
        "<function=read><parameter=path>a\nb</parameter></function></tool_call>",
        parts,
    );
}

#[test]
fn a_bare_value_gets_the_type_of_its_schema() {
    for (key, text, value) in [
        ("path", "12", json!("12")),
        ("path", "\n  indented\n", json!("\n  indented\n")),
        ("note", "12", json!("12")),
        ("note", "\"a\"", json!("\"a\"")),
        ("note", "None", json!(null)),
        ("lines", "many", json!("many")),
        ("version", "3", json!(3)),
        ("version", "3.0", json!("3.0")),
        ("version", "1234e56", json!("1234e56")),
        ("version", "3.10", json!("3.10")),
        ("code", "7", json!(7)),
        ("code", "8", json!(8)),
        ("code", "1", json!("1")),
        ("size", "1", json!("1")),
        ("size", "100", json!(100)),
        ("code", "7.0", json!("7.0")),
        ("speed", "2", json!(2)),
        ("speed", "0.50", json!(0.5)),
        ("speed", r#"[{"x": 1}]"#, json!([{"x": 1}])),
        ("speed", "auto", json!("auto")),
        ("lines", "2.0", json!(2.0)),
        ("level", "1", json!("1")),
        ("level", "None", json!("None")),
        ("level", "0", json!(0)),
        ("limit", "2.0", json!(2.0)),
        ("edition", "3.10", json!("3.10")),
        ("edition", "True", json!("True")),
        ("edition", "None", json!(null)),
        ("other", "[True]", json!("[True]")),
        ("other", "True", json!(true)),
    ] {
        let answer = format!(
            "<tool_call>\n<function=read>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
        );
        check("qwen-xml", &answer, json!([["call", "read"], {key: value}]));
    }
}

#[test]
fn a_number_keeps_its_digits_in_every_format() {
    let digits = "123456789012345678901";
    for format in ["hermes", "qwen-xml", "gemma"] {
        let expected = expected(format);
        let call = [("read", json!({"lines": 7, "version": 7}))];
        let parts = read(&expected, &expected.markup.calls.write(&call).replace('7', digits));
        let Part::Arguments(json) = &parts[1] else { panic!("{format}: {parts:?}") };
        assert_eq!(json.replace(' ', ""), format!(r#"{{"lines":{digits},"version":{digits}}}"#));
    }
}

#[test]
fn what_is_no_call_stays_text_and_a_cut_call_stays_cut() {
    for text in
        ["Use <tool_call> tags. \n", "a <tool_", "<tool_call>\n{\"nam", " x <think>y</think>"]
    {
        check("hermes", text, json!([text]));
    }
    let cut = json!([["call", "read"], ["broken", "{\"path\": \"ab"]]);
    check("hermes", "<tool_call>{\"name\": \"read\", \"arguments\": {\"path\": \"ab", cut.clone());
    check("qwen-xml", "<tool_call><function=read><parameter=path>\nab", cut);
}

#[test]
fn the_prompt_decides_where_an_answer_starts() {
    let markup = expected("hermes").markup;
    for (prompt, continued, parts) in [
        ("<think>\n", None, json!([["reasoning", "a"], "b"])),
        ("<think>\n\n</think>\n\n", None, json!(["a</think>b"])),
        ("", Some("<think>So"), json!([["reasoning", "a"], "b"])),
        ("<think>", Some("See <think>"), json!(["a</think>b"])),
    ] {
        let expected = Expected { start: markup.start(prompt, continued), ..expected("hermes") };
        assert_eq!(summary(read(&expected, "a</think>b")), parts);
    }
}

#[test]
fn arguments_and_text_are_told_as_they_come() {
    let mut reader = Reader::new(&Expected { one_call: true, ..expected("hermes") }).unwrap();
    assert_eq!(reader.push("Hi <tool", false), [Part::Text("Hi".into())]);
    let parts = reader.push("_call>{\"name\": \"read\", \"arguments\": {\"pa", false);
    assert_eq!(parts, [Part::Call("read".into()), Part::Arguments("{\"pa".into())]);
    assert_eq!(reader.push("th\": 1}}", false), [Part::Arguments("th\": 1}".into()), Part::Enough]);
}

fn any_value() -> impl Strategy<Value = Value> {
    let text = "[a\"\\\\{}\\[\\],:<é \n]{0,6}".prop_map(Value::from);
    let leaf =
        prop_oneof![any::<i32>().prop_map(Value::from), any::<bool>().prop_map(Value::from), text];
    leaf.prop_recursive(2, 6, 3, |inner| {
        let object = btree_map("[a-c]{1,2}", inner.clone(), 0..3).prop_map(Value::from_iter);
        prop_oneof![vec(inner, 0..3).prop_map(Value::from), object]
    })
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn what_is_written_is_read_back(path in "[a\"\\\\{}<é \n]{0,8}", value in any_value()) {
        let arguments = json!({"path": path, "other": [value]});
        for syntax in Syntax::all() {
            let answer = syntax.write(&[("read", arguments.clone())]);
            check(syntax.name, &answer, json!([["call", "read"], arguments]));
        }
    }

    #[test]
    fn no_jumble_of_marks_depends_on_its_cuts(picks in vec(any::<prop::sample::Index>(), 0..14)) {
        for syntax in Syntax::all() {
            let others = ["read", "{", "}", "\"", ":", ",", " ", "<think>", "</think>", "<parameter=", ">"];
            let words = Vec::from_iter(syntax.marks().chain(others));
            read(&expected(syntax.name), &String::from_iter(picks.iter().map(|pick| *pick.get(&words))));
        }
    }
}
