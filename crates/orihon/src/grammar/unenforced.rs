//! What a schema says that the grammars of `arguments` would lose.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::text::Signature;

pub const BOUNDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// The other keywords that narrow a type, and are enforced.
const ENFORCED: [&str; 8] = [
    "items",
    "maxItems",
    "maxLength",
    "minItems",
    "minLength",
    "pattern",
    "properties",
    "required",
];
/// The keywords that list all that a value may be. A grammar follows one, and nothing beside it.
const LISTINGS: [&str; 4] = ["anyOf", "oneOf", "const", "enum"];
const UNENFORCED: [&str; 17] = [
    "$dynamicRef",
    "allOf",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "format",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "patternProperties",
    "prefixItems",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

/// The first such thing among a schema's own keywords.
pub fn first(tool: &Signature, schema: &Value) -> Option<String> {
    if schema["$ref"].is_string() && tool.referent(schema).is_none() {
        return Some(format!("the unknown `$ref` {}", schema["$ref"]));
    }
    if let Some(key) = UNENFORCED.iter().find(|key| schema.get(key).is_some()) {
        return Some(format!("`{key}`"));
    }
    let (listing, other) = match tool.alternatives(schema) {
        Some((key, options)) => (key, narrowing(tool, schema, key, options)?),
        None => {
            let key = ["const", "enum"].into_iter().find(|key| schema.get(key).is_some())?;
            (key, beside(schema, key)?)
        }
    };
    Some(format!("`{listing}` beside `{other}`"))
}

/// `None` also if the keywords beside them would be lost.
pub fn plain_alternatives<'a>(tool: &'a Signature, schema: &'a Value) -> Option<&'a [Value]> {
    let (key, options) = tool.alternatives(schema)?;
    narrowing(tool, schema, key, options).is_none().then_some(options)
}

/// The values that it lists, less those of another type unless all are.
pub fn constants(schema: &Value) -> Option<Vec<&Value>> {
    let listed = schema["enum"].as_array().filter(|values| !values.is_empty());
    let all = schema.get("const").map(std::slice::from_ref).or(listed.map(Vec::as_slice))?;
    let kinds = Signature::kinds(schema);
    let typed = Vec::from_iter(all.iter().filter(|value| allows(&kinds, kind_of(value))));
    Some(if typed.is_empty() { all.iter().collect() } else { typed })
}

fn beside(schema: &Value, listing: &str) -> Option<&'static str> {
    let listings = LISTINGS.into_iter().filter(|key| *key != listing);
    ENFORCED.into_iter().chain(BOUNDS).chain(listings).find(|key| schema.get(key).is_some())
}

/// A keyword that each of the alternatives under `listing` would have to keep to as well.
fn narrowing(
    tool: &Signature,
    schema: &Value,
    listing: &str,
    options: &[Value],
) -> Option<&'static str> {
    let kinds = Signature::kinds(schema);
    let has_its_type = |option: &Value| {
        let own = match constants(option) {
            Some(values) => values.into_iter().map(kind_of).collect(),
            None => Signature::kinds(tool.referent(option).unwrap_or(option)),
        };
        !own.is_empty() && own.into_iter().all(|kind| allows(&kinds, kind))
    };
    let is_narrowed = schema.get("type").is_some() && !options.iter().all(has_its_type);
    beside(schema, listing).or(is_narrowed.then_some("type"))
}

fn allows(kinds: &BTreeSet<&str>, kind: &str) -> bool {
    kinds.contains(kind) || (kind == "integer" && kinds.contains("number"))
}

fn kind_of(value: &Value) -> &'static str {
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
