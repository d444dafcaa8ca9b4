//! Takes a JSON object apart field by field, so that each error names its field and no field is
//! ignored unnoticed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::value::MapDeserializer;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Failure, Result};

/// llama.cpp's names for fields that we have.
const OUR_NAMES: [(&str, &str); 2] =
    [("n_predict", "max_tokens"), ("repeat_penalty", "repetition_penalty")];
const MAX_LOGGED_NAMES: usize = 256;
const MAX_LOGGED_NAME_BYTES: usize = 64;
/// No harmless value is longer, so a longer one need not be parsed.
const MAX_HARMLESS_BYTES: usize = 256;

/// A field that we cannot honour, and the JSON values with which it changes nothing.
pub type Unsupported = (&'static str, &'static [&'static str]);

/// The fields not yet taken. They stay text until then, so a hostile body builds no tree.
pub struct Fields<'a> {
    /// The way to this object, such as `messages[2].`.
    prefix: String,
    remaining: BTreeMap<String, &'a RawValue>,
}

/// One value, and the way to it.
pub struct Field<'a> {
    path: String,
    json: &'a RawValue,
}

pub struct Tag<'a> {
    pub name: String,
    field: Field<'a>,
}

impl Tag<'_> {
    /// `known` lists the names that would do.
    pub fn unknown(&self, known: &str) -> Failure {
        self.field.invalid(format!("is {:?}, but only {known} will do", self.name))
    }
}

pub enum Sequence {
    Text(String),
    Tokens(Vec<u32>),
}

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a [u8]) -> Result<Self> {
        let remaining = serde_json::from_slice(body).map_err(|error| {
            Failure::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}"))
        })?;
        Ok(Self { prefix: String::new(), remaining })
    }

    /// Takes a field out. Null counts as absent.
    pub fn take(&mut self, name: &str) -> Option<Field<'a>> {
        let json = self.remaining.remove(name).filter(|json| json.get() != "null")?;
        Some(Field { path: format!("{}{name}", self.prefix), json })
    }

    pub fn has(&self, name: &str) -> bool {
        self.remaining.contains_key(name)
    }

    pub fn require(&mut self, name: &str) -> Result<Field<'a>> {
        let field = self.take(name);
        field.ok_or_else(|| Failure::invalid(&format!("{}{name}", self.prefix), "is required"))
    }

    pub fn optional<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        self.take(name).map(|field| field.parse()).transpose()
    }

    pub fn text(&mut self, name: &str) -> Result<String> {
        self.require(name)?.parse()
    }

    /// Each item of a list that may be absent.
    pub fn list(&mut self, name: &str) -> Result<Vec<Field<'a>>> {
        Ok(self
            .take(name)
            .map(|list| list.items().map(Vec::from_iter))
            .transpose()?
            .unwrap_or_default())
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    /// Drops fields that have no bearing on the answer.
    pub fn skip(&mut self, names: &[&str]) {
        self.remaining.retain(|name, _| !names.contains(&name.as_str()));
    }

    pub fn refuse(&mut self, unsupported: &[Unsupported]) -> Result<()> {
        for (name, harmless) in unsupported {
            if let Some(field) = self.take(name).filter(|field| !field.is_one_of(harmless)) {
                let ours = OUR_NAMES.iter().find(|(theirs, _)| theirs == name);
                let instead = ours.map(|(_, ours)| ours).or(harmless.first());
                let remedy = instead.map(|instead| format!(", or send {instead}"));
                let problem =
                    format!("is not supported: leave it out{}", remedy.unwrap_or_default());
                return Err(field.invalid(problem).with_code("unsupported_parameter"));
            }
        }
        Ok(())
    }

    /// Reads all the fields that nobody took as one value.
    pub fn parse_rest<T: Deserialize<'a>>(self) -> Result<T> {
        let given = self.remaining.into_iter().filter(|(_, json)| json.get() != "null");
        serde_path_to_error::deserialize(MapDeserializer::new(given)).map_err(|error| {
            Failure::invalid(&format!("{}{}", self.prefix, error.path()), not_valid(error.inner()))
        })
    }

    /// Logs the names of the fields that nobody took, each once in the life of the process.
    pub fn finish(self) {
        let names = self.remaining.keys().take(MAX_LOGGED_NAMES);
        names.for_each(|name| warn_once("ignoring the unknown request field", name));
    }
}

/// For what a client sends with every request.
pub fn warn_once(what: &'static str, name: &str) {
    static LOGGED: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    let name = &name[..name.floor_char_boundary(MAX_LOGGED_NAME_BYTES)];
    if logged.len() < MAX_LOGGED_NAMES && logged.insert((what, name.into())) {
        tracing::warn!("{what} {name:?}");
    }
}

impl<'a> Field<'a> {
    pub fn new(path: impl Into<String>, json: &'a RawValue) -> Self {
        Self { path: path.into(), json }
    }

    pub fn json(&self) -> &'a RawValue {
        self.json
    }

    /// Its `type`, and its other fields.
    pub fn tagged(&self) -> Result<(Tag<'a>, Fields<'a>)> {
        let mut fields = self.object()?;
        let field = fields.require("type")?;
        Ok((Tag { name: field.parse()?, field }, fields))
    }

    pub fn parse<T: Deserialize<'a>>(&self) -> Result<T> {
        serde_json::from_str(self.json.get()).map_err(|error| self.invalid(not_valid(&error)))
    }

    pub fn object(&self) -> Result<Fields<'a>> {
        Ok(Fields { prefix: format!("{}.", self.path), remaining: self.parse()? })
    }

    pub fn items(&self) -> Result<impl Iterator<Item = Field<'a>>> {
        let items = self.parse::<Vec<&RawValue>>()?.into_iter().enumerate();
        Ok(items.map(|(index, json)| Field { path: format!("{}[{index}]", self.path), json }))
    }

    pub fn filled_items(&self) -> Result<Vec<Field<'a>>> {
        let items = Some(Vec::from_iter(self.items()?)).filter(|items| !items.is_empty());
        items.ok_or_else(|| self.invalid("is empty: it needs at least one item"))
    }

    /// The items of a list of from one to `most`.
    pub fn some_items(&self, most: usize) -> Result<Vec<Field<'a>>> {
        let items = Vec::from_iter(self.items()?.take(most + 1));
        match (1..=most).contains(&items.len()) {
            true => Ok(items),
            false => Err(self.invalid(format!("must list from 1 to {most} items"))),
        }
    }

    /// One text or list of token ids, or a list of up to `most` of them.
    pub fn sequences(&self, most: usize) -> Result<Vec<Sequence>> {
        let read = |field: &Field| match field.is_string() {
            true => field.parse().map(Sequence::Text),
            false => field.parse().map(Sequence::Tokens),
        };
        let inside = self.json.get().strip_prefix('[');
        match inside.is_some_and(|inside| inside.trim_start().starts_with(['"', '['])) {
            true => self.some_items(most)?.iter().map(read).collect(),
            false => Ok(vec![read(self)?]),
        }
    }

    pub fn is_string(&self) -> bool {
        self.json.get().starts_with('"')
    }

    pub fn invalid(&self, problem: impl AsRef<str>) -> Failure {
        Failure::invalid(&self.path, problem)
    }

    fn is_one_of(&self, values: &[&str]) -> bool {
        let read = |json: &str| match serde_json::from_str(json).ok()? {
            // So that 1 equals 1.0.
            Value::Number(number) => number.as_f64().map(Value::from),
            other => Some(other),
        };
        let given = Some(self.json.get()).filter(|json| json.len() <= MAX_HARMLESS_BYTES);
        given
            .and_then(read)
            .is_some_and(|given| values.iter().flat_map(|v| read(v)).any(|v| v == given))
    }
}

fn not_valid(error: &serde_json::Error) -> String {
    // The position counts from the field's start, so it would mislead.
    let position = format!(" at line {} column {}", error.line(), error.column());
    let problem = error.to_string().replace("a nonzero usize", "a whole number above 0");
    let problem = problem.replace("expected usize", "expected a whole number from 0 on");
    format!("is not valid: {}", problem.trim_end_matches(&position))
}
