//! Keeps a schema's large numbers from llguidance, which rounds them to f64 and counts in i64.

use serde_json::{Map, Number, Value};

use crate::Result;
use crate::error::require;

/// From here on, an f64 may stand for more than one integer.
const INEXACT: f64 = (1u64 << 53) as f64;
const END_OF_I64: f64 = (1u64 << 63) as f64;
/// Each with the sign that makes it an upper bound.
const LIMITS: [(&str, f64); 4] =
    [("minimum", -1.0), ("exclusiveMinimum", -1.0), ("maximum", 1.0), ("exclusiveMaximum", 1.0)];

/// Of one schema's own keywords. A strict one then allows nothing that it did not before.
pub fn fit(keywords: &mut Map<String, Value>, strict: bool) -> Result<()> {
    for (key, sign) in LIMITS {
        let Some(bound) = keywords.get(key).and_then(Value::as_f64) else { continue };
        let upper = bound * sign;
        // Such as a float type's own range. A number without bounds may have an exponent.
        if !strict && upper > u64::MAX as f64 {
            keywords.shift_remove(key);
        } else if upper.abs() >= INEXACT {
            // A whole step outweighs the rounding, both in reading it and in printing it.
            keywords[key] = (upper.min(END_OF_I64).next_down() * sign).into();
        }
    }
    for key in ["const", "enum"] {
        if let Some(number) = keywords.get(key).and_then(first_inexact) {
            require!(
                !strict,
                "a strict schema's `{key}` cannot hold {number}: a listed number must lie within ±(2^53 - 1)"
            );
            keywords.shift_remove(key);
        }
    }
    Ok(())
}

fn first_inexact(value: &Value) -> Option<&Number> {
    match value {
        Value::Number(number) => (number.as_f64()?.abs() >= INEXACT).then_some(number),
        Value::Array(items) => items.iter().find_map(first_inexact),
        Value::Object(fields) => fields.values().find_map(first_inexact),
        _ => None,
    }
}
