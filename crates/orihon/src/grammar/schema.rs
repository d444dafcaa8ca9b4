//! Prepares a JSON schema for llguidance.

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

use super::numbers;
use crate::Result;

/// Those that it enforces. By the standard, any other is only a remark.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
/// The keywords whose keys are a user's names, and whose values are schemas.
pub const NAMED_PARTS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const LOOK_AROUND: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];

/// On one line, so that a model cannot lose itself in white space.
pub fn to_grammar(mut schema: Value, strict: bool) -> Result<GrammarWithLexer> {
    tidy(&mut schema, strict);
    fit_numbers(&mut schema, strict)?;
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "coerce_one_of": !strict,
        "lenient": !strict,
    });
    Ok(GrammarWithLexer::from_json_schema(schema))
}

/// Drops what zod and pydantic write, and llguidance would refuse for no good reason.
pub fn tidy(schema: &mut Value, strict: bool) {
    let Value::Object(fields) = schema else { return };
    let has_format =
        fields.get("format").is_some_and(|format| FORMATS.iter().any(|known| format == known));
    fields.retain(|key, value| match &**key {
        "format" => has_format,
        "propertyNames" => *value != json!({"type": "string"}),
        "pattern" if has_format || !strict => !value
            .as_str()
            .is_some_and(|pattern| LOOK_AROUND.iter().any(|mark| pattern.contains(mark))),
        _ => true,
    });
    parts(fields).into_iter().for_each(|part| tidy(part, strict));
}

fn fit_numbers(schema: &mut Value, strict: bool) -> Result<()> {
    let Value::Object(fields) = schema else { return Ok(()) };
    numbers::fit(fields, strict)?;
    parts(fields).into_iter().try_for_each(|part| fit_numbers(part, strict))
}

/// The schemas that lie directly within one.
fn parts(fields: &mut Map<String, Value>) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (key, value) in fields {
        match &**key {
            key if NAMED_PARTS.contains(&key) => {
                found.extend(value.as_object_mut().into_iter().flat_map(Map::values_mut));
            }
            "anyOf" | "oneOf" | "allOf" | "prefixItems" => {
                found.extend(value.as_array_mut().into_iter().flatten());
            }
            "items" | "additionalProperties" => found.push(value),
            _ => {}
        }
    }
    found
}

/// A pattern without its anchors, and whether it had one at each end.
pub fn unanchored(pattern: &str) -> (&str, [bool; 2]) {
    let rest = pattern.strip_prefix('^').unwrap_or(pattern);
    let is_escaped = |body: &&str| (body.len() - body.trim_end_matches('\\').len()) % 2 == 1;
    let body = rest.strip_suffix('$').filter(|body| !is_escaped(body)).unwrap_or(rest);
    (body, [rest.len() < pattern.len(), body.len() < rest.len()])
}
