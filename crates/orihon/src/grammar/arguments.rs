//! The grammar of a call's arguments, in the model's own syntax.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::lark::Lark;
use super::schema;
use super::unenforced::{self, BOUNDS, plain_alternatives};
use crate::error::require;
use crate::text::markup::{Arguments, is_bare_string};
use crate::text::{Signature, kinds};
use crate::{Error, Result};

const END_OF_TAG: &str = "\n</parameter>\n";
/// Each part of a schema that refers to another takes a copy of the whole.
const MAX_COPIED_BYTES: usize = 16 << 20;
/// Where such a part has its copy. Refusals leave this out, so it is no name that a user would pick.
pub const PATH_OF_COPY: &str = "/$defs/orihon-copy";

pub fn write(lark: &mut Lark, tool: &Signature, style: Arguments) -> Result<String> {
    let mut tool = tool.clone();
    schema::tidy(&mut tool.parameters, tool.strict);
    let is_typed = ["type", "$ref", "anyOf", "oneOf", "allOf"]
        .iter()
        .any(|key| tool.parameters.get(key).is_some());
    if !is_typed {
        tool.parameters["type"] = "object".into();
    }
    // The default allows any others, which no tool wants.
    if tool.parameters["properties"].is_object()
        && tool.parameters.get("additionalProperties").is_none()
    {
        tool.parameters["additionalProperties"] = false.into();
    }
    let mut writer =
        Writer { lark, tool: &tool, references: HashMap::new(), anything: None, property: None };
    match style {
        Arguments::Json => {
            Ok(writer.lark.nest(schema::to_grammar(tool.parameters.clone(), tool.strict)?))
        }
        Arguments::Tags => writer.tags(),
        Arguments::Marked(quote) => writer.marked(&tool.parameters, quote),
    }
}

struct Writer<'a, 'b> {
    lark: &'a mut Lark<'b>,
    tool: &'a Signature,
    /// The rule of each `$ref`.
    references: HashMap<String, String>,
    /// The rule of a marked value that has no schema.
    anything: Option<String>,
    /// The innermost one that is being written, for a refusal to name.
    property: Option<String>,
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

/// Whether it has any reference. What looks like one in a listed value is only data.
fn refer_to_copy(schema: &mut Value) -> bool {
    fn in_each<'a>(parts: impl Iterator<Item = &'a mut Value>) -> bool {
        parts.fold(false, |found, part| found | refer_to_copy(part))
    }
    let fields = match schema {
        Value::Object(fields) => fields,
        Value::Array(parts) => return in_each(parts.iter_mut()),
        _ => return false,
    };
    let mut found = false;
    for (key, value) in fields {
        found |= match (&**key, value) {
            ("$ref", Value::String(target)) if target.starts_with('#') => {
                target.insert_str(1, PATH_OF_COPY);
                true
            }
            ("const", _) | ("enum", Value::Array(_)) => false,
            (key, Value::Object(parts)) if schema::NAMED_PARTS.contains(&key) => {
                in_each(parts.values_mut())
            }
            (_, part) => refer_to_copy(part),
        };
    }
    found
}

impl Writer<'_, '_> {
    fn refuse_if_strict(&self, lost: impl FnOnce() -> Option<String>) -> Result<()> {
        let Some(what) = self.tool.strict.then(lost).flatten() else { return Ok(()) };
        let place = self.property.as_ref().map_or("at its top".into(), |key| format!("in {key:?}"));
        Err(Error::invalid(format!(
            "the schema of the strict tool {:?} has {what} {place}, which this model's format of calls cannot enforce",
            self.tool.name
        )))
    }

    fn check(&self, schema: &Value) -> Result<()> {
        self.refuse_if_strict(|| unenforced::first(self.tool, schema))
    }

    /// For a schema whose alternatives are not looked at.
    fn check_alone(&self, schema: &Value) -> Result<()> {
        self.check(schema)?;
        self.refuse_if_strict(|| {
            self.tool.alternatives(schema).map(|(key, _)| format!("a further `{key}`"))
        })
    }

    fn json(&mut self, part: &Value) -> Result<String> {
        let mut schema = if part.is_object() { part.clone() } else { json!({}) };
        if refer_to_copy(&mut schema) {
            let (name, mut copy) =
                (PATH_OF_COPY.trim_start_matches("/$defs/"), self.tool.parameters.clone());
            refer_to_copy(&mut copy);
            schema = json!({"allOf": [schema], "$defs": {name: copy}});
        }
        self.lark.copied_bytes += schema.to_string().len();
        require!(
            self.lark.copied_bytes <= MAX_COPIED_BYTES,
            "the tools' schemas refer to themselves too often"
        );
        Ok(self.lark.nest(schema::to_grammar(schema, self.tool.strict)?))
    }

    /// A string without quotes, and the `end` after it.
    fn bare(&mut self, schema: &Value, end: &str) -> Result<String> {
        self.check_alone(schema)?;
        if let Some(values) = kinds::constants(schema) {
            let texts = values.iter().filter_map(|value| value.as_str());
            let options = texts.map(|text| self.lark.literal(&[text, end].concat()));
            return Ok(format!("({})", Vec::from_iter(options).join(" | ")));
        }
        let (least, most) =
            (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
        let mut text = format!(
            "/(?s:.{{{least},{}}})/",
            most.map(|most| most.to_string()).unwrap_or_default()
        );
        if let Some((body, anchors)) = schema["pattern"].as_str().map(schema::unanchored) {
            let [before, after] =
                anchors.map(|is_anchored| if is_anchored { "" } else { "(?s:.*)" });
            text += &format!(" & /{before}(?:{}){after}/", regex_to_lark(body, "dw"));
        }
        Ok(self.lark.through(&text, end))
    }

    fn tags(&mut self) -> Result<String> {
        let object = self.tool.object();
        self.check(&self.tool.parameters)?;
        self.check_alone(object)?;
        let Some(properties) = properties(object) else {
            let value = self.bare(&Value::Null, END_OF_TAG)?;
            return Ok(format!(r#"("<parameter=" /[^>\n]+>\n/ {value})*"#));
        };
        let mut tags = String::new();
        for (key, schema, is_required) in properties {
            self.property = Some(key.clone());
            let (mut replaced, mut values) = (Vec::new(), Vec::new());
            let options = self.tool.options(schema, |outer| replaced.push(outer));
            replaced.iter().try_for_each(|outer| self.check(outer))?;
            for option in options {
                values.push(match is_bare_string(&option) {
                    true => self.bare(&option, END_OF_TAG)?,
                    false => format!("{} {}", self.json(&option)?, self.lark.literal(END_OF_TAG)),
                });
            }
            let tag = self.lark.literal(&format!("<parameter={key}>\n"));
            tags +=
                &format!(" ({tag} ({})){}", values.join(" | "), if is_required { "" } else { "?" });
        }
        Ok(tags)
    }

    fn marked(&mut self, schema: &Value, quote: &'static str) -> Result<String> {
        self.check(schema)?;
        if let Some((name, referent)) = schema["$ref"].as_str().zip(self.tool.referent(schema)) {
            if let Some(rule) = self.references.get(name) {
                return Ok(rule.clone());
            }
            let rule = self.lark.reserve();
            self.references.insert(name.into(), rule.clone());
            let body = self.marked(referent, quote)?;
            self.lark.define(&rule, &body);
            return Ok(rule);
        }
        let listed = plain_alternatives(self.tool, schema);
        let options: Result<Vec<String>> = match (kinds::constants(schema), listed, &schema["type"])
        {
            (Some(values), ..) => Ok(values
                .iter()
                .map(|value| self.lark.literal(&Arguments::Marked(quote).write(value)))
                .collect()),
            (_, Some(options), _) => {
                options.iter().map(|option| self.marked(option, quote)).collect()
            }
            (.., Value::Null) => return self.anything(quote),
            _ => kinds::named(schema)
                .into_iter()
                .map(|kind| self.of_kind(schema, kind, quote))
                .collect(),
        };
        Ok(self.lark.rule(&options?.join(" | ")))
    }

    fn of_kind(&mut self, schema: &Value, kind: &str, quote: &'static str) -> Result<String> {
        Ok(match (kind, schema["maxItems"].as_u64()) {
            ("string", _) => format!("{} {}", self.lark.literal(quote), self.bare(schema, quote)?),
            ("array", Some(0)) => r#""[" "]""#.into(),
            ("array", most) => {
                let (item, least) = (
                    self.marked(&schema["items"], quote)?,
                    schema["minItems"].as_u64().unwrap_or(0),
                );
                let range = format!(
                    "{{{},{}}}",
                    least.saturating_sub(1),
                    most.map(|n| (n - 1).to_string()).unwrap_or_default()
                );
                let more =
                    if most == Some(1) { String::new() } else { format!(r#"("," {item}){range}"#) };
                format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" })
            }
            ("object", _) => format!(r#""{{" {} "}}""#, self.fields(schema, quote)?),
            _ => {
                let bounds =
                    BOUNDS.into_iter().filter_map(|key| Some((key, schema.get(key)?.clone())));
                self.json(&Value::from_iter(bounds.chain([("type", kind.into())])))?
            }
        })
    }

    /// In the order of their keys, as Gemma's template has them.
    fn fields(&mut self, schema: &Value, quote: &'static str) -> Result<String> {
        let Some(mut properties) = properties(schema) else {
            let field =
                format!(r"/[\w.-]+:/ {}", self.marked(&schema["additionalProperties"], quote)?);
            return Ok(format!(r#"({field} ("," {field})*)?"#));
        };
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // What may come at the start, and what after a field.
        let (mut first, mut later) = (self.lark.rule(""), self.lark.rule(""));
        for (key, own, is_required) in properties.into_iter().rev() {
            let outer = self.property.replace(key.clone());
            let has_mark = key.contains([':', '<', '}']);
            self.refuse_if_strict(|| has_mark.then(|| "one of `:<}`".into()))?;
            let value = self.marked(own, quote)?;
            self.property = outer;
            let field = format!("{} {value} {later}", self.lark.literal(&format!("{key}:")));
            let or =
                |skipped: &str| if is_required { String::new() } else { format!(" | {skipped}") };
            first = self.lark.rule(&format!("{field}{}", or(&first)));
            later = self.lark.rule(&format!(r#""," {field}{}"#, or(&later)));
        }
        Ok(first)
    }

    fn anything(&mut self, quote: &'static str) -> Result<String> {
        if let Some(rule) = &self.anything {
            return Ok(rule.clone());
        }
        let rule = self.anything.insert(self.lark.reserve()).clone();
        let kinds = json!({"type": ["string", "number", "boolean", "null", "array", "object"]});
        let body = self.marked(&kinds, quote)?;
        self.lark.define(&rule, &body);
        Ok(rule)
    }
}
