//! Holds arguments without quotes to their schema. The judge is llguidance, on the same call in JSON.

use super::*;

/// Each with the values that it allows, in JSON.
fn alternatives() -> [(Value, &'static [&'static str]); 14] {
    [
        (json!({"type": "string"}), &[r#""a""#, r#""1""#, r#""3.10""#, r#""None""#, r#""-7""#]),
        (json!({"type": "string", "pattern": "^[0-9]{5}$"}), &[r#""12345""#]),
        (json!({"const": "auto"}), &[r#""auto""#]),
        (json!({"enum": ["1", "2", null]}), &[r#""1""#, "null"]),
        (json!({"enum": ["None", "low", 0]}), &[r#""None""#, r#""low""#, "0"]),
        (json!({"enum": [0.5, 2.0, [1]]}), &["0.5", "2", "[1]"]),
        (json!({"type": "integer"}), &["1", "-0", "123456789012345678901"]),
        (json!({"type": "integer", "minimum": 2, "maximum": 9}), &["2", "9"]),
        (json!({"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 12345}), &["3.10"]),
        (json!({"type": "number", "exclusiveMaximum": 1}), &["0.9999999999999999"]),
        (json!({"type": ["boolean", "null"]}), &["true", "null"]),
        (json!({"type": "array"}), &["[]", r#"["a"]"#]),
        (json!({"const": {"$ref": "#/x"}}), &[r##"{"$ref": "#/x"}"##]),
        (
            json!({"type": "object", "properties": {"const": {"$ref": "#/$defs/flag"}}}),
            &[r#"{"const": true}"#],
        ),
    ]
}

/// Without passing through a `Value`, which would round it.
fn call(syntax: &Syntax, text: &str) -> String {
    syntax.write(&[("f", json!({"a": 777}))]).replace("777", text)
}

#[test]
fn any_two_alternatives_take_their_values_and_read_them_as_one_that_fits() {
    let all = alternatives();
    for (at, (first, own)) in all.iter().enumerate() {
        for (second, further) in &all[at..] {
            let schema = json!({
                "properties": {"a": {"anyOf": [first, second]}},
                "required": ["a"],
                "$defs": {"flag": {"type": "boolean"}},
            });
            let (tags, xml) = strict_rig("qwen-xml", &schema);
            let (judge, hermes) = strict_rig("hermes", &schema);
            let [in_tags, in_json] = [&tags, &judge].map(|rig| rig.start(None).unwrap());
            for json in own.iter().chain(*further) {
                let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_string());
                let answer = call(xml, &text);
                assert!(tags.takes(in_tags.clone(), &answer), "{text} in {first}, {second}");
                let mut reader = Reader::new(tags.expected.as_ref().unwrap()).unwrap();
                let arguments =
                    String::from_iter(reader.push(&answer, true).iter().map(|part| match part {
                        Part::Arguments(more) => more.as_str(),
                        _ => "",
                    }));
                let read = &arguments[r#"{"a": "#.len()..arguments.len() - 1];
                assert!(
                    judge.takes(in_json.clone(), &call(hermes, read)),
                    "{text} became {read} in {first}, {second}"
                );
            }
        }
    }
}
