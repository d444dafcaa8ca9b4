//! Functions that a model may call.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::kinds;
use crate::error::require;
use crate::{Error, Result};

/// How many `$ref`s, `anyOf`s and lists of types are opened to learn what one value may be.
const MAX_OPENED: usize = 16;
const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// A function that the model may ask to have called.
///
/// ```
/// use orihon::{Event, Message, Request, Tool, ToolChoice};
///
/// # let model = orihon::Model::load("../../fixtures/llama")?;
/// let schema = r#"{"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}"#;
/// let light = Tool::new("light").description("Switches the light").parameters(schema);
/// let request = Request::chat([Message::user("It is dark.")]).tools([light]);
/// let mut arguments = String::new();
/// for event in model.generate(&request.tool_choice(ToolChoice::Named("light".into())))? {
///     match event? {
///         Event::ToolCall(name) => assert_eq!(name, "light"),
///         Event::ToolArguments(more) => arguments += &more,
///         _ => {}
///     }
/// }
/// assert!(arguments.contains(r#""on""#));
/// # Ok::<(), orihon::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Tool {
    name: String,
    description: String,
    parameters: Option<String>,
    strict: bool,
}

/// Whether an answer calls tools.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// A call that the model made earlier in a chat.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) arguments: String,
}

/// A tool that has been checked.
#[derive(Debug, Clone)]
pub struct Signature {
    pub name: String,
    pub description: String,
    pub parameters: Value,
    pub strict: bool,
}

impl Tool {
    /// One that takes no arguments. A name has letters, digits and any of `_-.:/`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), description: String::new(), parameters: None, strict: false }
    }

    /// What a model calls it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Tells the model what it is for.
    pub fn description(self, description: impl Into<String>) -> Self {
        Self { description: description.into(), ..self }
    }

    /// The JSON schema of the object that holds its arguments.
    pub fn parameters(self, schema: impl Into<String>) -> Self {
        Self { parameters: Some(schema.into()), ..self }
    }

    /// Holds its arguments to the schema even under [`ToolChoice::Auto`], and refuses a schema that
    /// cannot be enforced.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }
}

impl ToolCall {
    /// `arguments` is a JSON object. The message with the result names the same `id`.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// A model's own calls may be broken, and come back in the history all the same.
    pub(super) fn object(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if self.arguments.trim().is_empty() => json!({}),
            _ => json!({"raw": self.arguments}),
        }
    }
}

pub fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_in_name)
}

/// `what` names it in a refusal.
pub fn read_schema(what: &str, json: &str) -> Result<Value> {
    require!(json.len() <= MAX_SCHEMA_BYTES, "{what} may have at most {MAX_SCHEMA_BYTES} bytes");
    let schema: Value = serde_json::from_str(json)
        .map_err(|error| Error::invalid(format!("{what} is not valid JSON: {error}")))?;
    require!(schema.is_object(), "{what} must be a JSON object");
    Ok(schema)
}

impl Signature {
    /// The tools that the model is told of.
    pub fn offered(tools: &[Tool], choice: &ToolChoice) -> Result<Vec<Self>> {
        require!(tools.len() <= MAX_TOOLS, "there may be at most {MAX_TOOLS} tools");
        let mut names = HashSet::new();
        for Tool { name, .. } in tools {
            require!(
                is_name(name),
                "the tool name {name:?} must have 1 to {MAX_NAME_BYTES} letters, digits or _-.:/"
            );
            require!(names.insert(name), "two tools are named {name:?}");
        }
        match choice {
            ToolChoice::None => return Ok(Vec::new()),
            ToolChoice::Named(name) if !names.contains(name) => {
                return Err(Error::invalid(format!(
                    "tool_choice names {name:?}, which is not among the tools"
                )));
            }
            ToolChoice::Required if tools.is_empty() => {
                return Err(Error::invalid("tool_choice asks for a call, but there are no tools"));
            }
            _ => {}
        }
        let read = |Tool { name, description, parameters, strict }: &Tool| {
            let json = parameters.as_deref().unwrap_or(r#"{"type": "object", "properties": {}}"#);
            let parameters = read_schema(&format!("the schema of the tool {name:?}"), json)?;
            Ok(Self {
                name: name.clone(),
                description: description.clone(),
                parameters,
                strict: *strict,
            })
        };
        tools.iter().map(read).collect()
    }

    /// As templates expect it.
    pub(super) fn declaration(&self) -> Value {
        let Self { name, description, parameters, .. } = self;
        json!({
            "type": "function",
            "function": {"name": name, "description": description, "parameters": parameters},
        })
    }

    /// What a `$ref` points at, if `part` of the schema is one.
    pub fn referent(&self, part: &Value) -> Option<&Value> {
        let fragment = part["$ref"].as_str()?.strip_prefix('#')?;
        self.parameters.pointer(&percent_decode_str(fragment).decode_utf8().ok()?)
    }

    /// The schema of its arguments, which may be behind a `$ref`.
    pub fn object(&self) -> &Value {
        self.referent(&self.parameters).unwrap_or(&self.parameters)
    }

    /// The schemas of which a value that fits `part` fits one, and the keyword that names them.
    pub fn alternatives<'a>(&'a self, part: &'a Value) -> Option<(&'static str, &'a [Value])> {
        let listed = |key| Some((key, &part[key].as_array().filter(|list| !list.is_empty())?[..]));
        let referent = self.referent(part).map(|only| ("$ref", std::slice::from_ref(only)));
        referent.or_else(|| listed("anyOf")).or_else(|| listed("oneOf"))
    }

    /// Schemas of one type at most, of which a value that fits `part` fits one. `replaced` gets each
    /// schema whose alternatives stand in for it, since its other keywords are lost.
    pub fn options(&self, part: &Value, mut replaced: impl FnMut(Value)) -> Vec<Value> {
        let (mut closed, mut options, mut opened) = (vec![part.clone()], Vec::new(), 0);
        while let Some(part) = closed.pop() {
            let kinds = kinds::possible(&part);
            let is_list = part["type"].is_array() || kinds.len() > 1;
            match self.alternatives(&part) {
                _ if opened == MAX_OPENED => options.push(part),
                Some((_, listed)) => {
                    closed.extend_from_slice(listed);
                    replaced(part);
                }
                _ if is_list && (1..=MAX_OPENED).contains(&kinds.len()) => {
                    closed.extend(kinds.into_iter().map(|kind| {
                        let mut own = part.clone();
                        own["type"] = kind.into();
                        own
                    }));
                }
                _ => {
                    options.push(part);
                    continue;
                }
            }
            opened = MAX_OPENED.min(opened + 1);
        }
        options
    }
}
