//! What a schema says that the grammars of `arguments` would lose.

use serde_json::Value;

use crate::text::{Signature, kinds};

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
    let named = kinds::named(schema);
    let has_its_type = |option: &Value| {
        let own = match kinds::constants(option) {
            Some(values) => values.into_iter().map(kinds::of).collect(),
            None => kinds::named(tool.referent(option).unwrap_or(option)),
        };
        !own.is_empty() && own.into_iter().all(|kind| kinds::allows(&named, kind))
    };
    let is_narrowed = schema.get("type").is_some() && !options.iter().all(has_its_type);
    beside(schema, listing).or(is_narrowed.then_some("type"))
}
