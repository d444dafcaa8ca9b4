//! Walks grammars with the fixtures' tokenizer, along given texts and at random.

mod bare;
mod large_numbers;

use serde_json::{Value, json};

use super::*;
use crate::ops::random;
use crate::text::markup::{Markup, Part, Reader, Syntax};
use crate::text::{Detokenizer, Signature, Tool, samples};

struct Rig {
    tokenizer: Arc<Tokenizer>,
    grammars: Grammars,
    expected: Option<Expected>,
    choice: ToolChoice,
    budget: Option<usize>,
}

const STOP: u32 = 0;

impl Rig {
    fn plain() -> Self {
        Self::new(samples::byte_level().ours, None)
    }

    fn new(tokenizer: Arc<Tokenizer>, expected: Option<Expected>) -> Self {
        let grammars = Grammars::new(tokenizer.clone(), tokenizer.len());
        Self { tokenizer, grammars, expected, choice: ToolChoice::Auto, budget: None }
    }

    /// With `as_tokens`, each mark in angle or square brackets is a special token.
    fn chat(syntax: &'static Syntax, as_tokens: bool, tools: &[Tool]) -> Self {
        let (markup, files) =
            (Markup::new(syntax, "</think>"), samples::byte_level_files(json!({})));
        let thought =
            markup.thought.iter().flat_map(|marks| [marks.open, marks.close, marks.after]);
        let marks = syntax.marks().chain(thought).flat_map(|text| text.split_inclusive(['>', ']']));
        let marks = marks.filter_map(|text| Some(&text[text.find(['<', '['])?..]));
        files.edit(samples::FILE, |file| {
            let mut id = file["model"]["vocab"].as_object().unwrap().len();
            let added = file["added_tokens"].as_array_mut().unwrap();
            for mark in marks.filter(|mark| {
                as_tokens && mark.ends_with(['>', ']']) && !mark.contains("function>")
            }) {
                if added.iter().all(|token| token["content"] != mark) {
                    id += 1;
                    added.push(samples::added(id, mark, true));
                }
            }
        });
        let mut tokenizer = Tokenizer::load(&files.open().unwrap()).unwrap();
        tokenizer.learn(&markup);
        let tools = Signature::offered(tools, &ToolChoice::Auto).unwrap().into();
        Self::new(
            tokenizer.into(),
            Some(Expected {
                markup,
                start: Start::BeforeThought,
                tools,
                one_call: false,
                is_constrained: true,
            }),
        )
    }

    fn start(&self, constraint: Option<&Constraint>) -> Result<Place> {
        let demands = Demands {
            constraint,
            expected: self.expected.as_ref(),
            tool_choice: &self.choice,
            reasoning_budget: self.budget,
            max_tokens: 1000,
            stop_tokens: &[STOP],
        };
        self.grammars.start(&demands).map(Option::unwrap)
    }

    /// Whether some tokens that spell the text are allowed, and then the end.
    fn takes(&self, mut place: Place, text: &str) -> bool {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let allowed = place.allowed();
            let fitting = (0..self.tokenizer.len() as u32).filter(|&token| {
                allowed.has(token)
                    && allowed.ending.is_none()
                    && rest.starts_with(self.tokenizer.token_bytes(token))
            });
            let length = |token: &u32| self.tokenizer.token_bytes(*token).len();
            let Some(token) = fitting.max_by_key(length) else { return false };
            rest = &rest[length(&token)..];
            place.advance(token);
        }
        let allowed = place.allowed();
        allowed.has(STOP) && !matches!(allowed.ending, Some(Ending::Stuck(_)))
    }

    /// An answer of tokens drawn evenly from those that are allowed.
    fn wander(&self, mut place: Place, seed: u64) -> Vec<Part> {
        let mut reader = Reader::new(self.expected.as_ref().unwrap()).unwrap();
        let mut detokenizer = Detokenizer::new(self.tokenizer.clone(), true).keeping_marks(true);
        let mut text = String::new();
        for step in 0..4000 {
            let allowed = place.allowed();
            assert!(!matches!(allowed.ending, Some(Ending::Stuck(_))), "{allowed:?} after {text}");
            let tokens =
                Vec::from_iter((0..self.tokenizer.len() as u32).filter(|&t| allowed.has(t)));
            let token = tokens[random::bits(seed, step) as usize % tokens.len()];
            if token == STOP {
                return reader.push(&text, true);
            }
            text += &detokenizer.push(token);
            place.advance(token);
        }
        panic!("no end to {text}");
    }
}

#[test]
fn each_kind_of_constraint_takes_its_texts_and_no_others() {
    let gbnf = "# Lists.\nroot ::= \"[\" ws (item (\",\" ws item)*)? \"]\"\nitem ::= root |\n  word-1\n\
                word-1 ::= [^\\x00-`{-\\U0010FFFF-]{1,3} | \"\\\"\" . \nws ::= | \" \"";
    let schema = r#"{"type": "object", "properties": {"a": {"type": "integer", "maximum": 9}}, "required": ["a"], "additionalProperties": false}"#;
    let cases: [(_, &[_], &[_]); 10] = [
        (Constraint::json_object(), &[r#"{"é": [1,null]}"#], &["[]", "{ \n}", "{}x", "{"]),
        (
            Constraint::json_schema(schema),
            &[r#"{"a": -12}"#, r#"{"a":9}"#],
            &[r#"{"a": 10}"#, "{}"],
        ),
        (Constraint::regex(r"^\d{2}/[a-c]+\$$"), &["12/abc$"], &["1/a$", "12/a"]),
        (
            Constraint::choice(["yes", "yes \"sir\"", "猫\n"]),
            &["yes", "yes \"sir\"", "猫\n"],
            &["ye", "猫"],
        ),
        (Constraint::regex("^$"), &[""], &["a"]),
        (Constraint::regex("^a|b$"), &["a", "b"], &["ab"]),
        (Constraint::choice(["a\x7f"]), &["a\x7f"], &["a"]),
        (Constraint::grammar(r#"root ::= "\x7F""#), &["\x7f"], &["a"]),
        (Constraint::grammar("start: \"(\" start* \")\""), &["(()())"], &["(()", "())"]),
        (Constraint::grammar(gbnf), &["[]", "[ abc, [z,\"\n]]"], &["[abcd]", "[A]", "[a,]", "[-]"]),
    ];
    let rig = Rig::plain();
    for (constraint, good, bad) in cases {
        let place = rig.start(Some(&constraint)).unwrap();
        for text in good.iter().chain(bad) {
            assert_eq!(
                rig.takes(place.clone(), text),
                good.contains(text),
                "{constraint:?}: {text:?}"
            );
        }
    }
}

#[test]
fn a_broken_constraint_is_refused_with_its_cause() {
    let deep = "{\"items\": ".repeat(200) + "{}" + &"}".repeat(200);
    let rig = Rig::plain();
    for (constraint, words) in [
        (Constraint::json_schema(r#"{"type": "banana"}"#), "banana"),
        (Constraint::json_schema(r#"{"type": "array", "uniqueItems": true}"#), "uniqueItems"),
        (
            Constraint::json_schema(r#"{"type": "integer", "minimum": 2, "maximum": 1}"#),
            "nsatisfiable",
        ),
        (Constraint::json_schema(r#"{"$ref": "http://127.0.0.1:1/a.json"}"#), "a.json"),
        (Constraint::json_schema("{"), "not valid JSON"),
        (Constraint::json_schema(deep), "recursion limit"),
        (Constraint::regex("a".repeat(1 << 21)), "at most 1048576 bytes"),
        (Constraint::regex("(a"), "unclosed group"),
        (Constraint::choice([""; 0]), "at least one"),
        (Constraint::grammar("start: missing"), "missing"),
        (Constraint::grammar("root ::= missing"), "no rule missing"),
        (Constraint::grammar("root ::= \"a"), "not closed"),
    ] {
        let error = rig.start(Some(&constraint)).err().expect(words).to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn the_longest_chains_that_fit_the_limit_overflow_no_stack() {
    let link = |n: usize| (n.to_string(), json!({"$ref": format!("#/$defs/{}", n + 1)}));
    let definitions =
        Value::from_iter((0..30_000).map(link).chain([("30000".into(), json!({"const": 1}))]));
    let schema = json!({"$ref": "#/$defs/0", "$defs": definitions}).to_string();
    let terminals = String::from_iter((0..60_000).map(|n| format!("A{n}:A{}\n", n + 1)));
    let brackets = format!("start: {}\"1\"{}", "(".repeat(500_000), ")".repeat(500_000));
    let rig = Rig::plain();
    for constraint in [
        Constraint::json_schema(schema),
        Constraint::grammar(format!("start: A0\n{terminals}A60000: \"1\"")),
        Constraint::grammar(brackets),
    ] {
        match rig.start(Some(&constraint)) {
            Ok(place) => assert!(rig.takes(place, "1")),
            Err(error) => assert!(error.to_string().contains("cannot be used"), "{error}"),
        }
    }
}

fn tools() -> [Tool; 2] {
    let point = json!({"type": "object", "properties": {"x": {"enum": [1, "a"]}}, "required": ["x"], "additionalProperties": false});
    let schema = json!({
        "properties": {
            "word": {"type": "string", "pattern": "^[a-c\"]+$", "maxLength": 3},
            "size": {"type": "integer", "minimum": 3, "maximum": 12},
            "path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
            "mode": {"anyOf": [{"type": "string", "enum": ["1", "on"]}, {"type": "null"}]},
        },
        "required": ["size", "word"],
        "$defs": {"point": point},
    });
    [Tool::new("go").parameters(schema.to_string()).strict(true), Tool::new("go_home")]
}

fn assert_fits(name: &str, arguments: &Value) {
    let fields = arguments.as_object().unwrap();
    let is_point = |point: &Value| [json!({"x": 1}), json!({"x": "a"})].contains(point);
    let fits = |(key, value): (&String, &Value)| match &**key {
        "word" => value
            .as_str()
            .is_some_and(|s| (1..=3).contains(&s.len()) && s.chars().all(|c| "abc\"".contains(c))),
        "size" => value.as_u64().is_some_and(|size| (3..=12).contains(&size)),
        "path" => value
            .as_array()
            .is_some_and(|path| (1..=2).contains(&path.len()) && path.iter().all(is_point)),
        "mode" => [json!("1"), json!("on"), json!(null)].contains(value),
        _ => false,
    };
    let is_whole =
        fields.contains_key("size") && fields.contains_key("word") && fields.iter().all(fits);
    assert!(
        if name == "go" { is_whole } else { name == "go_home" && fields.is_empty() },
        "{name} {arguments}"
    );
}

#[test]
fn any_required_call_is_read_back_and_fits_its_schema_in_every_syntax() {
    for (syntax, as_tokens) in Syntax::all().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
        let rig = Rig {
            choice: ToolChoice::Required,
            budget: Some(3),
            ..Rig::chat(syntax, as_tokens, &tools())
        };
        let (start, mut most) = (rig.start(None).unwrap(), 0);
        for seed in 0..12 {
            let mut parts = rig.wander(start.clone(), seed);
            parts.retain(|part| !matches!(part, Part::Reasoning(_)));
            assert!(!parts.is_empty());
            most = most.max(parts.len() / 2);
            for pair in parts.chunks(2) {
                let [Part::Call(name), Part::Arguments(json)] = pair else {
                    panic!("{}: {parts:?}", syntax.name)
                };
                assert_fits(name, &serde_json::from_str(json).expect(json));
            }
        }
        assert_eq!(most > 1, syntax.between.is_some(), "{}", syntax.name);
    }
}

#[test]
fn a_strict_tool_leaves_text_free_and_holds_its_calls() {
    for (syntax, as_tokens) in Syntax::all().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
        let rig = Rig::chat(syntax, as_tokens, &tools());
        let call = |size| syntax.write(&[("go", json!({"word": "a", "size": size}))]);
        let call = |size| match syntax.arguments {
            crate::text::markup::Arguments::Marked(_) => {
                syntax.write(&[("go", json!({"size": size, "word": "a"}))])
            }
            _ => call(size),
        };
        let words =
            if syntax.open.is_empty() || !syntax.before_text.is_empty() { "" } else { "Well. " };
        let texts = [
            format!("{}Any < text", syntax.before_text),
            format!("{words}{}", call(5)),
            format!("{words}{}", call(50)),
        ];
        let start = rig.start(None).unwrap();
        assert_eq!(
            texts.map(|text| rig.takes(start.clone(), &text)),
            [true, true, false],
            "{}",
            syntax.name
        );
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_only_if_its_tool_is_strict() {
    let tool = Tool::new("f").parameters(r#"{"properties": {"a": {"type": "banana"}}}"#);
    for (syntax, strict) in Syntax::all().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
        let rig = Rig {
            choice: ToolChoice::Required,
            ..Rig::chat(syntax, true, &[tool.clone().strict(strict)])
        };
        let call = syntax.write(&[("f", json!({"b": [1, {"c": "d"}]}))]);
        assert_eq!(
            rig.start(None).ok().map(|start| rig.takes(start, &call)),
            (!strict).then_some(true),
            "{call}"
        );
    }
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent_and_the_constraint_then_holds() {
    for (as_tokens, budget) in [(false, 0), (false, 6), (true, 0), (true, 6)] {
        let mut rig = Rig {
            budget: Some(budget),
            ..Rig::chat(Syntax::all().next().unwrap(), as_tokens, &[])
        };
        rig.expected.as_mut().unwrap().start = Start::InThought;
        for seed in 0..8 {
            let parts = rig.wander(rig.start(Some(&Constraint::choice([" yes"]))).unwrap(), seed);
            assert_eq!(parts.last(), Some(&Part::Text(" yes".into())));
            assert_eq!(parts.len(), 1 + usize::from(budget > 0), "{parts:?}");
        }
    }
}

#[test]
fn both_the_answer_and_a_call_can_follow_a_schema_in_every_syntax() {
    let schema =
        json!({"properties": {"name": {"type": "string"}, "a": {"const": 3}}, "required": ["a"]});
    let constraint = Constraint::json_schema(schema.to_string());
    for (syntax, as_tokens) in Syntax::all().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
        let rig = Rig::chat(syntax, as_tokens, &tools());
        let answers = [r#"{"a": 3}"#, r#"{"name": "gone", "a": 3}"#]
            .map(|json| [syntax.before_text, json].concat());
        for text in answers.into_iter().chain([syntax.write(&[("go_home", json!({}))])]) {
            assert!(rig.takes(rig.start(Some(&constraint)).unwrap(), &text), "{text}");
        }
    }
}

#[test]
fn what_zod_and_pydantic_write_is_taken() {
    let guarded = r"^(?!\.)[a-z@.]+$";
    let properties = json!({
        "format": {"type": "string", "format": "path"},
        "mail": {"type": "string", "format": "email", "pattern": guarded},
        "record": {"type": "object", "propertyNames": {"type": "string"}},
    });
    let (rig, schema) = (Rig::plain(), json!({"properties": properties}).to_string());
    let start = rig.start(Some(&Constraint::json_schema(schema))).unwrap();
    let texts = [
        r#"{"format": "/", "mail": "a@b.cd", "record": {"a": 1}}"#,
        r#"{"format": 1}"#,
        r#"{"mail": "a"}"#,
    ];
    assert_eq!(texts.map(|text| rig.takes(start.clone(), text)), [true, false, false]);
    let schema = json!({"type": "string", "pattern": guarded}).to_string();
    assert!(rig.start(Some(&Constraint::json_schema(&schema))).is_err());
    assert!(
        rig.takes(rig.start(Some(&Constraint::lenient_json_schema(schema))).unwrap(), r#""a""#)
    );
}

fn strict_rig(format: &str, schema: &Value) -> (Rig, &'static Syntax) {
    let syntax = format.parse::<crate::ToolFormat>().unwrap().0;
    let tools = [
        Tool::new("f").parameters(schema.to_string()).strict(true),
        Tool::new("g").parameters(r#"{"type": 1}"#),
    ];
    (Rig { choice: ToolChoice::Required, ..Rig::chat(syntax, true, &tools) }, syntax)
}

fn strict_call(format: &str, schema: &Value, arguments: Value) -> Result<bool> {
    let (rig, syntax) = strict_rig(format, schema);
    Ok(rig.takes(rig.start(None)?, &syntax.write(&[("f", arguments)])))
}

#[test]
fn every_format_takes_the_listed_values_that_have_a_named_type() {
    let values = [("string", json!("a")), ("integer", json!(1)), ("null", json!(null))];
    let chosen = |mask: usize| {
        values.iter().enumerate().filter(move |(at, _)| mask >> at & 1 == 1).map(|(_, pair)| pair)
    };
    for (named, listed) in (1..8).flat_map(|named| (1..8).map(move |listed| (named, listed))) {
        if named & listed == 0 {
            continue;
        }
        let own = json!({
            "type": Value::from_iter(chosen(named).map(|(kind, _)| *kind)),
            "enum": Value::from_iter(chosen(listed).map(|(_, value)| value.clone())),
        });
        let schema = json!({"properties": {"a": own}, "required": ["a"]});
        for format in ["hermes", "qwen-xml", "gemma"] {
            for (at, (_, value)) in values.iter().enumerate() {
                let taken = strict_call(format, &schema, json!({"a": value}));
                assert_eq!(taken, Ok((named & listed) >> at & 1 == 1), "{format}: {value}, {own}");
            }
        }
    }
    let impossible = json!({"properties": {"a": {"type": "string", "enum": [1]}}});
    let refusal = strict_call("qwen-xml", &impossible, json!({})).unwrap_err().to_string();
    assert!(refusal.contains("Unsatisfiable"), "{refusal}");
}

#[test]
fn formats_without_json_enforce_a_strict_schema_or_refuse_it() {
    let properties = json!({
        "a": {"type": ["string", "null"], "pattern": r"^[0-9]\$"},
        "b": {"$ref": "#/$defs/all/properties/a"},
        "c": {"type": "array", "maxItems": 0},
    });
    let schema = json!({"$ref": "#/$defs/all", "$defs": {"all": {"type": "object", "properties": properties}}});
    for format in ["qwen-xml", "gemma"] {
        assert_eq!(
            strict_call(format, &schema, json!({"a": "1$ x", "b": null, "c": []})),
            Ok(true)
        );
        for wrong in [json!({"a": "1"}), json!({"b": 1}), json!({"c": [1]}), json!({"d": 1})] {
            assert_eq!(strict_call(format, &schema, wrong.clone()), Ok(false), "{format}: {wrong}");
        }
        let either = json!([{"required": ["a"]}, {"required": ["b"]}]);
        for (keyword, refused) in [
            ("uniqueItems", json!({"properties": {"a": {"type": "array", "uniqueItems": true}}})),
            ("anyOf", json!({"type": "object", "properties": {"a": {}, "b": {}}, "anyOf": either})),
            (
                "oneOf",
                json!({"properties": {"a": {"type": "string", "oneOf": [{"minLength": 2}]}}}),
            ),
            ("dependencies", json!({"properties": {"a": {}}, "dependencies": {"a": ["b"]}})),
            ("/$defs/absent", json!({"properties": {"a": {"$ref": "#/$defs/absent"}}})),
            (
                "/$defs/absent",
                json!({"properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/absent"}}}}),
            ),
        ] {
            let refusal = strict_call(format, &refused, json!({})).unwrap_err().to_string();
            assert!(
                refusal.contains(keyword) && !refusal.contains("orihon"),
                "{format}: {refusal}"
            );
        }
        let (short, either) =
            (json!({"minLength": 2}), json!([{"type": "string"}, {"type": "null"}]));
        let narrowed = json!({"type": "string", "oneOf": [short]});
        let defs = json!({"narrowed": narrowed, "text": {"type": "string"}});
        for (cause, hidden) in [
            ("`oneOf` beside `type`", json!({"$ref": "#/$defs/narrowed"})),
            ("`oneOf` beside `type`", json!({"anyOf": [{"type": "null"}, narrowed]})),
            ("`anyOf` beside `type`", json!({"anyOf": either, "type": "string"})),
            ("`$ref` beside `maxLength`", json!({"$ref": "#/$defs/text", "maxLength": 1})),
            ("`anyOf` beside `enum`", json!({"anyOf": either, "enum": ["x"]})),
            ("`enum` beside `maxLength`", json!({"enum": ["long", "x"], "maxLength": 1})),
            ("`not`", json!({"anyOf": either, "not": {"const": "x"}})),
            ("`not`", json!({"enum": ["x", "y"], "not": {"const": "x"}})),
        ] {
            let refused = json!({"properties": {"a": hidden}, "$defs": defs});
            let refusal = strict_call(format, &refused, json!({})).unwrap_err().to_string();
            assert!(refusal.contains(&format!(r#"{cause} in "a""#)), "{format}: {refusal}");
        }
        let typed = json!({"$defs": {"a b": {"type": "integer"}}, "properties": {
            "a": {"type": "number", "anyOf": [{"$ref": "#/$defs/a%20b"}, {"const": 0.5}]},
            "b": {"type": ["string", "null"], "enum": ["x", null, 1]},
        }});
        for (arguments, fits) in [
            (json!({"a": 2, "b": "x"}), true),
            (json!({"a": 0.5, "b": null}), true),
            (json!({"a": 1.5}), false),
            (json!({"b": 1}), false),
        ] {
            assert_eq!(
                strict_call(format, &typed, arguments.clone()),
                Ok(fits),
                "{format}: {arguments}"
            );
        }
        let doubling =
            (0..60).fold(json!({}), |items, _| json!({"type": ["array", "array"], "items": items}));
        let doubling = json!({"properties": {"a": doubling}});
        assert!(
            format != "gemma" || strict_call(format, &doubling, json!({"a": [[]]})) == Ok(true)
        );
    }
}
