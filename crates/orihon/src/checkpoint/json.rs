//! A JSON object whose errors name the file and the field.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Document;
use crate::{Error, Result};

/// An object in a file. Unless a method says otherwise, a null field counts as absent.
#[derive(Debug, Clone)]
pub struct Json {
    origin: String,
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
    /// What the file calls a field, if it is in another format. Keyed with the prefix.
    spellings: BTreeMap<String, String>,
}

impl Json {
    pub(super) fn new(origin: String, fields: Map<String, Value>) -> Self {
        Self { origin, prefix: String::new(), fields, spellings: BTreeMap::new() }
    }

    /// Other `fields`, which were made from the ones of this file that `spellings` gives.
    pub(super) fn translated(
        &self,
        fields: Map<String, Value>,
        spellings: BTreeMap<String, String>,
    ) -> Self {
        Self { spellings, ..Self::new(self.origin.clone(), fields) }
    }

    /// With the fields of the object `defaults` where it has none, not even a null.
    pub fn or(&self, defaults: Value) -> Self {
        let mut filled = self.with(defaults);
        filled.fields.extend(self.fields.clone());
        filled
    }

    /// With the fields of the object `changes` in the place of its own.
    pub fn with(&self, changes: Value) -> Self {
        let mut changed = self.clone();
        changed.fields.extend(changes.as_object().cloned().unwrap_or_default());
        changed
    }

    /// With the first field of each pair, if it has that, in the place of the second. Messages name
    /// the first.
    pub fn replaced(&self, pairs: &[(&str, &str)]) -> Self {
        let mut changed = self.clone();
        for (own, usual) in pairs {
            let Some(value) = self.value(own) else { continue };
            changed.fields.insert(usual.to_string(), value.clone());
            changed.spellings.insert(format!("{}{usual}", self.prefix), self.spelling(own));
        }
        changed
    }

    /// The same, but only where it lacks the second.
    pub fn aliased(&self, pairs: &[(&str, &str)]) -> Self {
        self.replaced(&Vec::from_iter(pairs.iter().copied().filter(|(_, usual)| !self.has(usual))))
    }

    pub(super) fn parse(document: &Document) -> Result<Self> {
        let fields = serde_json::from_str(&document.text)
            .map_err(|error| document.fault(format!("is not a valid JSON object: {error}")))?;
        Ok(Self::new(document.origin.clone(), fields))
    }

    pub(super) fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// The file and the field, for messages.
    pub fn place(&self, key: &str) -> String {
        format!("{}: {}", self.origin, self.spelling(key))
    }

    fn spelling(&self, key: &str) -> String {
        let key = format!("{}{key}", self.prefix);
        self.spellings.get(&key).cloned().unwrap_or(key)
    }

    pub fn fault(&self, key: &str, problem: impl Display) -> Error {
        Error::checkpoint(format!("{} {problem}", self.place(key)))
    }

    pub fn missing(&self, key: &str) -> Error {
        self.fault(key, "is missing")
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str).filter(|key| self.has(key))
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    /// Whether the field is written as null, which can switch a default off.
    pub fn is_null(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(Value::is_null)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.value(key).map(T::deserialize).transpose();
        parsed.map_err(|error| self.fault(key, format!("is invalid: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// A switch that is off unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn required_child(&self, key: &str) -> Result<Self> {
        self.child(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn child(&self, key: &str) -> Result<Option<Self>> {
        let (origin, prefix) = (self.origin.clone(), format!("{}{key}.", self.prefix));
        let spellings = self.spellings.clone();
        Ok(self.get(key)?.map(|fields| Self { origin, prefix, fields, spellings }))
    }

    /// A number that passes `valid`, which `wanted` puts in words.
    pub fn number(
        &self,
        key: &str,
        wanted: impl Display,
        valid: impl Fn(f64) -> bool,
    ) -> Result<Option<f64>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let number = value.as_f64().filter(|&number| (number as f32).is_finite() && valid(number));
        number.map(Some).ok_or_else(|| self.fault(key, format!("must be {wanted}, not {value}")))
    }

    /// A number that is above zero even as an f32.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.number(key, "a number above 0", |number| number as f32 >= f32::MIN_POSITIVE)
    }

    /// A whole number from 1 to `most`.
    pub fn size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.whole(key, 1, most)
    }

    pub fn required_size(&self, key: &str, most: usize) -> Result<usize> {
        self.size(key, most)?.ok_or_else(|| self.missing(key))
    }

    /// A whole number from 0 to `most`.
    pub fn count(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.whole(key, 0, most)
    }

    fn whole(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let valid = |n: f64| n.fract() == 0.0 && (least as f64..=most as f64).contains(&n);
        let size =
            self.number(key, format_args!("a whole number from {least} to {most}"), valid)?;
        Ok(size.map(|size| size as usize))
    }

    /// Refuses any value but the `supported` one.
    pub fn only(&self, key: &str, supported: Value) -> Result<()> {
        match self.value(key).filter(|&value| *value != supported) {
            Some(other) => {
                Err(self.fault(key, format!("is {other}; only {supported} is supported")))
            }
            None => Ok(()),
        }
    }
}
