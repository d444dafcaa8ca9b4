//! The types, the range and the listed values of a JSON schema.

use std::collections::BTreeSet;

use serde_json::Value;

/// The types that a schema names, each once.
pub fn named(schema: &Value) -> BTreeSet<&str> {
    let listed = schema["type"].as_array().into_iter().flatten();
    listed.chain([&schema["type"]]).filter_map(Value::as_str).collect()
}

/// The type of a value as it is written, so 2.0 is no integer.
pub fn of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether a type is among these, or within one of them.
pub fn allows(kinds: &BTreeSet<&str>, kind: &str) -> bool {
    kinds.contains(kind) || (kind == "integer" && kinds.contains("number"))
}

/// The types that a schema names, less those that none of its listed values has. If it names none,
/// those of its values.
pub fn possible(schema: &Value) -> BTreeSet<&str> {
    let mut kinds = named(schema);
    match constants(schema) {
        Some(listed) if kinds.is_empty() => return listed.into_iter().map(of).collect(),
        Some(listed) => {
            kinds.retain(|kind| listed.iter().any(|value| allows(&[*kind].into(), of(value))));
        }
        None => {}
    }
    kinds
}

pub fn is_in_range(schema: &Value, number: f64) -> bool {
    let bound = |key: &str| schema[key].as_f64();
    bound("minimum").is_none_or(|least| number >= least)
        && bound("maximum").is_none_or(|most| number <= most)
        && bound("exclusiveMinimum").is_none_or(|below| number > below)
        && bound("exclusiveMaximum").is_none_or(|above| number < above)
}

/// Whether a grammar for the `listed` value allows this one, as it does 2 for 2.0.
pub fn spells(listed: &Value, value: &Value) -> bool {
    match (listed, value) {
        (Value::Array(own), Value::Array(items)) => {
            own.len() == items.len() && own.iter().zip(items).all(|(own, item)| spells(own, item))
        }
        (Value::Object(own), Value::Object(fields)) => {
            let has = |(key, own)| fields.get::<String>(key).is_some_and(|it| spells(own, it));
            own.len() == fields.len() && own.iter().all(has)
        }
        _ if listed.is_f64() => listed.as_f64() == value.as_f64(),
        _ => listed == value,
    }
}

/// The values that a schema lists, less those of another type unless all are.
pub fn constants(schema: &Value) -> Option<Vec<&Value>> {
    let listed = schema["enum"].as_array().filter(|values| !values.is_empty());
    let all = schema.get("const").map(std::slice::from_ref).or(listed.map(Vec::as_slice))?;
    let kinds = named(schema);
    let typed = Vec::from_iter(all.iter().filter(|value| allows(&kinds, of(value))));
    Some(if typed.is_empty() { all.iter().collect() } else { typed })
}
