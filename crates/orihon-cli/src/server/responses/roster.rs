//! This API's kinds of tool, as the plain functions that models know.

use std::collections::HashMap;

use orihon::Tool;
use serde_json::{Value, json};

use crate::server::Result;
use crate::server::fields::{Field, Fields};
use crate::server::tools::{function, qualified, skip_hosted};

/// What the client calls a tool.
#[derive(Clone, PartialEq)]
pub struct Callee {
    pub name: String,
    pub namespace: Option<String>,
    /// It takes text, which the model gives as the argument `input`.
    pub is_custom: bool,
}

/// By the name that the model knows.
#[derive(Default)]
pub struct Roster(HashMap<String, Callee>);

impl Roster {
    /// A model may call what does not exist, and the client then tells it so.
    pub fn callee(&self, name: String) -> Callee {
        self.0.get(&name).cloned().unwrap_or(Callee { name, namespace: None, is_custom: false })
    }

    fn add(
        &mut self,
        items: &[Field],
        namespace: Option<&str>,
        tools: &mut Vec<Tool>,
    ) -> Result<()> {
        for item in items {
            let (kind, mut fields) = item.tagged()?;
            match &*kind.name {
                "namespace" if namespace.is_some() => {
                    return Err(kind.unknown("function or custom"));
                }
                "namespace" => {
                    self.add(&fields.list("tools")?, Some(&fields.text("name")?), tools)?
                }
                "function" | "custom" => {
                    let (name, is_custom) = (fields.text("name")?, kind.name == "custom");
                    let known_as = qualified(namespace, &name);
                    tools.push(match is_custom {
                        true => custom(&known_as, fields)?,
                        false => function(&known_as, fields, "parameters")?,
                    });
                    self.0.insert(
                        known_as,
                        Callee { name, namespace: namespace.map(Into::into), is_custom },
                    );
                }
                hosted => skip_hosted(hosted),
            }
        }
        Ok(())
    }
}

pub fn read(items: &[Field]) -> Result<(Vec<Tool>, Roster)> {
    let (mut tools, mut roster) = (Vec::new(), Roster::default());
    roster.add(items, None, &mut tools)?;
    Ok((tools, roster))
}

fn custom(name: &str, mut fields: Fields) -> Result<Tool> {
    let mut input =
        json!({"type": "string", "description": "The tool's whole input, as plain text"});
    if let Some(format) = fields.take("format")
        && let Some(grammar) = format.object()?.optional::<String>("definition")?
    {
        input["description"] =
            format!("The tool's whole input. It has to match this:\n{grammar}").into();
    }
    let schema = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
    Ok(function(name, fields, "parameters")?.parameters(schema.to_string()))
}

pub fn custom_arguments(input: &str) -> String {
    json!({"input": input}).to_string()
}

/// As much as there is of it, also if the call was cut short.
pub fn custom_input(arguments: &str) -> String {
    let whole = ["", "}", "\"}"]
        .iter()
        .find_map(|end| serde_json::from_str::<Value>(&format!("{arguments}{end}")).ok());
    whole
        .and_then(|object| Some(object["input"].as_str()?.into()))
        .unwrap_or_else(|| arguments.into())
}
