//! The grammar of tool calls, with their arguments in the model's own syntax.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use super::lark::{self, Lark, Rigour};
use crate::text::markup::{Arguments, Expected, is_bare_string};
use crate::text::{Signature, ToolChoice};

const END_OF_TAG: &str = "\n</parameter>\n";

impl Lark<'_> {
    /// All that follows the syntax's `open`.
    pub fn calls(&mut self, expected: &Expected, choice: &ToolChoice) -> String {
        let syntax = expected.markup.calls;
        let is_wanted =
            |tool: &&Signature| !matches!(choice, ToolChoice::Named(name) if *name != tool.name);
        let mut options = Vec::new();
        for tool in expected.tools.iter().filter(is_wanted) {
            let head = self.literal(&[&tool.name, syntax.after_name].concat());
            options.push(format!("{head} {}", self.arguments(tool, syntax.arguments)));
        }
        let [lead, before, after, close] =
            [syntax.lead, syntax.before_name, syntax.after, syntax.close]
                .map(|text| self.literal(text));
        let call = self.rule(&format!("{before} ({}) {after}", options.join(" | ")));
        let between = syntax.between.filter(|_| !expected.one_call);
        let more = between.map(|between| format!("({} {call})*", self.literal(between)));
        format!("{lead} {call} {} {close}", more.unwrap_or_default())
    }

    fn arguments(&mut self, tool: &Signature, style: Arguments) -> String {
        let mut tool = tool.clone();
        if !tool.strict && self.rigour == Rigour::StrictTools {
            tool.parameters = json!({});
        }
        let has_properties = tool.parameters["properties"].is_object();
        if let Value::Object(schema) = &mut tool.parameters {
            schema.entry("type").or_insert("object".into());
            // The default allows any others, which no tool wants.
            if has_properties {
                schema.entry("additionalProperties").or_insert(false.into());
            }
        }
        let mut writer =
            Writer { lark: self, tool: &tool, references: HashMap::new(), anything: None };
        match style {
            Arguments::Json => {
                writer.lark.nest(lark::json_grammar(tool.parameters.clone(), tool.strict))
            }
            Arguments::Tags => writer.tags(),
            Arguments::Marked(quote) => writer.marked(&tool.parameters, quote),
        }
    }
}

struct Writer<'a, 'b> {
    lark: &'a mut Lark<'b>,
    tool: &'a Signature,
    /// The rule of each `$ref`.
    references: HashMap<String, String>,
    /// The rule of a marked value that has no schema.
    anything: Option<String>,
}

/// Each with its schema, and whether it is required.
fn properties(schema: &Value) -> Option<Vec<(&String, &Value, bool)>> {
    let is_required =
        |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|k| k == key));
    Some(
        schema["properties"]
            .as_object()?
            .iter()
            .map(|(key, own)| (key, own, is_required(key)))
            .collect(),
    )
}

fn constants(schema: &Value) -> Option<Vec<&Value>> {
    let listed = schema["enum"].as_array().filter(|values| !values.is_empty());
    schema.get("const").map(|only| vec![only]).or(listed.map(|values| values.iter().collect()))
}

impl Writer<'_, '_> {
    fn json(&mut self, part: &Value) -> String {
        let mut schema = part.as_object().cloned().unwrap_or_else(Map::new);
        for key in
            ["$defs", "definitions"].into_iter().filter(|_| part.to_string().contains("\"$ref\""))
        {
            schema.extend(self.tool.parameters.get(key).map(|shared| (key.into(), shared.clone())));
        }
        self.lark.nest(lark::json_grammar(schema.into(), self.tool.strict))
    }

    /// A string without quotes, and the `end` after it.
    fn bare(&mut self, schema: &Value, end: &str) -> String {
        if let Some(values) = constants(schema) {
            let texts = values.iter().filter_map(|value| value.as_str());
            let options = texts.map(|text| self.lark.literal(&[text, end].concat()));
            return format!("({})", Vec::from_iter(options).join(" | "));
        }
        let (least, most) =
            (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
        let mut text = format!(
            "/(?s:.{{{least},{}}})/",
            most.map(|most| most.to_string()).unwrap_or_default()
        );
        if let Some(pattern) = schema["pattern"].as_str() {
            let around = |rest: Option<&str>| if rest.is_some() { "" } else { "(?s:.*)" };
            let (before, after) =
                (around(pattern.strip_prefix('^')), around(pattern.strip_suffix('$')));
            let body = regex_to_lark(pattern.trim_start_matches('^').trim_end_matches('$'), "dw");
            text += &format!(" & /{before}(?:{body}){after}/");
        }
        self.lark.through(&text, end)
    }

    fn tags(&mut self) -> String {
        let Some(properties) = properties(&self.tool.parameters) else {
            let value = self.bare(&Value::Null, END_OF_TAG);
            return format!(r#"("<parameter=" /[^>\n]+>\n/ {value})*"#);
        };
        let mut tags = String::new();
        for (key, schema, is_required) in properties {
            let value = match is_bare_string(schema) {
                true => self.bare(schema, END_OF_TAG),
                false => format!("{} {}", self.json(schema), self.lark.literal(END_OF_TAG)),
            };
            let tag = self.lark.literal(&format!("<parameter={key}>\n"));
            tags += &format!(" ({tag} {value}){}", if is_required { "" } else { "?" });
        }
        tags
    }

    fn marked(&mut self, schema: &Value, quote: &'static str) -> String {
        if let Some((name, referent)) = schema["$ref"].as_str().zip(self.tool.referent(schema)) {
            if let Some(rule) = self.references.get(name) {
                return rule.clone();
            }
            let rule = self.lark.reserve();
            self.references.insert(name.into(), rule.clone());
            let body = self.marked(referent, quote);
            self.lark.define(&rule, &body);
            return rule;
        }
        let listed = ["anyOf", "oneOf"].into_iter().find_map(|key| schema[key].as_array());
        let options: Vec<String> = match (constants(schema), listed, &schema["type"]) {
            (Some(values), ..) => values
                .iter()
                .map(|value| self.lark.literal(&Arguments::Marked(quote).write(value)))
                .collect(),
            (_, Some(options), _) => {
                options.iter().map(|option| self.marked(option, quote)).collect()
            }
            (.., Value::Array(kinds)) => {
                kinds.iter().map(|kind| self.of_kind(schema, kind, quote)).collect()
            }
            (.., Value::Null) => return self.anything(quote),
            (.., kind) => vec![self.of_kind(schema, kind, quote)],
        };
        self.lark.rule(&options.join(" | "))
    }

    fn of_kind(&mut self, schema: &Value, kind: &Value, quote: &'static str) -> String {
        match kind.as_str() {
            Some("string") => format!("{} {}", self.lark.literal(quote), self.bare(schema, quote)),
            Some("array") => {
                let (item, least) = (
                    self.marked(&schema["items"], quote),
                    schema["minItems"].as_u64().unwrap_or(0),
                );
                let most =
                    schema["maxItems"].as_u64().map(|most| most.saturating_sub(1).to_string());
                let more = format!("{{{},{}}}", least.saturating_sub(1), most.unwrap_or_default());
                format!(
                    r#""[" ({item} ("," {item}){more}){} "]""#,
                    if least == 0 { "?" } else { "" }
                )
            }
            Some("object") => format!(r#""{{" {} "}}""#, self.fields(schema, quote)),
            _ => {
                let mut scalar = schema.clone();
                scalar["type"] = kind.clone();
                self.json(&scalar)
            }
        }
    }

    /// In the order of their keys, as Gemma's template has them.
    fn fields(&mut self, schema: &Value, quote: &'static str) -> String {
        let Some(mut properties) = properties(schema) else {
            let field =
                format!(r"/[\w.-]+:/ {}", self.marked(&schema["additionalProperties"], quote));
            return format!(r#"({field} ("," {field})*)?"#);
        };
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // What may come at the start, and what after a field.
        let (mut first, mut later) = (self.lark.rule(""), self.lark.rule(""));
        for (key, own, is_required) in properties.into_iter().rev() {
            let value = self.marked(own, quote);
            let field = format!("{} {value} {later}", self.lark.literal(&format!("{key}:")));
            let or =
                |skipped: &str| if is_required { String::new() } else { format!(" | {skipped}") };
            first = self.lark.rule(&format!("{field}{}", or(&first)));
            later = self.lark.rule(&format!(r#""," {field}{}"#, or(&later)));
        }
        first
    }

    fn anything(&mut self, quote: &'static str) -> String {
        if let Some(rule) = &self.anything {
            return rule.clone();
        }
        let rule = self.anything.insert(self.lark.reserve()).clone();
        let kinds = json!({"type": ["string", "number", "boolean", "null", "array", "object"]});
        let body = self.marked(&kinds, quote);
        self.lark.define(&rule, &body);
        rule
    }
}
