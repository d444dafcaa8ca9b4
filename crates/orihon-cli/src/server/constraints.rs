//! The many fields in which clients ask for structured output.

use orihon::Constraint;

use super::Result;
use super::fields::{Field, Fields};

type Reader = fn(&Field) -> Result<Option<Constraint>>;

/// vLLM's older names, and llama.cpp's.
const AT_TOP: [(&str, Reader); 7] = [
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
    ("json_schema", schema),
    ("grammar", grammar),
];
const IN_STRUCTURED_OUTPUTS: [(&str, Reader); 5] = [
    ("json", schema),
    ("json_object", any_object),
    ("regex", regex),
    ("choice", choice),
    ("grammar", grammar),
];

pub fn read(fields: &mut Fields, native: Option<Constraint>) -> Result<Option<Constraint>> {
    only_one(fields, &AT_TOP, native)
}

/// Whether a schema's keyword that cannot be enforced is refused or passed over.
#[derive(PartialEq)]
pub enum Strictness {
    Strict,
    Lenient,
}

/// OpenAI's and Anthropic's `{"type": ...}`. `default` holds where it has no `strict`.
pub fn format(field: Option<Field>, default: Strictness) -> Result<Option<Constraint>> {
    let Some(field) = field else { return Ok(None) };
    let (kind, mut fields) = field.tagged()?;
    if let Some(inner) = fields.take("json_schema") {
        std::mem::replace(&mut fields, inner.object()?).finish();
    }
    let is_strict = fields.optional("strict")?.unwrap_or(default == Strictness::Strict);
    let constraint = match &*kind.name {
        "text" => None,
        // llama.cpp's clients give a schema here too.
        "json_object" => {
            fields.take("schema").map_or(Ok(Some(Constraint::json_object())), |s| schema(&s))?
        }
        "json_schema" if !is_strict => {
            Some(Constraint::lenient_json_schema(schema_text(&fields.require("schema")?)?))
        }
        "json_schema" => schema(&fields.require("schema")?)?,
        _ => return Err(kind.unknown("text, json_object or json_schema")),
    };
    fields.skip(&["name", "description"]);
    fields.finish();
    Ok(constraint)
}

fn only_one(
    fields: &mut Fields,
    readers: &[(&str, Reader)],
    mut found: Option<Constraint>,
) -> Result<Option<Constraint>> {
    for (name, read) in readers {
        if let Some(field) = fields.take(name)
            && let Some(constraint) = read(&field)?
            && found.replace(constraint).is_some()
        {
            return Err(field.invalid("is a second constraint on the answer: give only one"));
        }
    }
    Ok(found)
}

fn structured_outputs(field: &Field) -> Result<Option<Constraint>> {
    let mut fields = field.object()?;
    fields.refuse(&[("structural_tag", &[]), ("whitespace_pattern", &[])])?;
    let constraint = only_one(&mut fields, &IN_STRUCTURED_OUTPUTS, None)?;
    fields.finish();
    Ok(constraint)
}

fn schema(field: &Field) -> Result<Option<Constraint>> {
    schema_text(field).map(|json| Some(Constraint::json_schema(json)))
}

fn schema_text(field: &Field) -> Result<String> {
    if field.is_string() { field.parse() } else { Ok(field.json().get().into()) }
}

fn any_object(field: &Field) -> Result<Option<Constraint>> {
    Ok(field.parse::<bool>()?.then(Constraint::json_object))
}

fn regex(field: &Field) -> Result<Option<Constraint>> {
    Ok(Some(Constraint::regex(field.parse::<String>()?)))
}

fn choice(field: &Field) -> Result<Option<Constraint>> {
    Ok(Some(Constraint::choice(field.parse::<Vec<String>>()?)))
}

fn grammar(field: &Field) -> Result<Option<Constraint>> {
    Ok(Some(field.parse::<String>()?).filter(|text| !text.is_empty()).map(Constraint::grammar))
}
