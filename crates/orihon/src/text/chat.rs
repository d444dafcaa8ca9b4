//! A conversation, and all else that its prompt is made from.

use std::str::FromStr;

use serde_json::{Map, Value};

use super::{Message, Signature};
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Signature>,
    pub effort: Option<Effort>,
    pub variables: Map<String, Value>,
    pub last_turn: LastTurn,
}

/// How the prompt of a chat ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LastTurn {
    /// With the start of a new turn of the assistant.
    #[default]
    New,
    /// Inside the last message, so that the model goes on with it.
    Continued,
    /// After the last message.
    Closed,
}

/// How much a model should reason before it answers.
///
/// Most models know only whether to reason. It parses from its name in lower case.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// No reasoning, even if the model has no switch for it.
    None,
    /// Also `minimal`.
    Low,
    /// What most models do by default.
    Medium,
    /// Also `xhigh` and `max`.
    High,
}

impl Effort {
    /// The words that templates have for it, and then for the nearest others.
    pub(super) fn words(self) -> &'static [&'static str] {
        match self {
            Self::None => &["none", "low"],
            Self::Low => &["low", "medium", "high"],
            Self::Medium => &["medium", "high"],
            Self::High => &["high", "xhigh"],
        }
    }
}

impl FromStr for Effort {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "none" => Ok(Self::None),
            "minimal" | "low" => Ok(Self::Low),
            "medium" => Ok(Self::Medium),
            "high" | "xhigh" | "max" => Ok(Self::High),
            _ => Err(Error::invalid(format!(
                "an effort is none, minimal, low, medium, high, xhigh or max, not {name:?}"
            ))),
        }
    }
}

impl Chat {
    pub fn of(messages: impl Into<Vec<Message>>, last_turn: LastTurn) -> Self {
        Self { messages: messages.into(), last_turn, ..Self::default() }
    }

    /// Changes every text that a client wrote.
    pub fn edit_texts(&mut self, edit: &impl Fn(&mut String)) {
        for Message { content, name, reasoning, calls, call_id, .. } in &mut self.messages {
            [content, reasoning].into_iter().chain(name).chain(call_id).for_each(edit);
            for call in calls {
                // Parsed first, since JSON has more than one way to write a character.
                let mut arguments = call.object();
                edit_strings(&mut arguments, edit);
                call.arguments = arguments.to_string();
                [&mut call.id, &mut call.name].into_iter().for_each(edit);
            }
        }
        for tool in &mut self.tools {
            edit(&mut tool.description);
            edit_strings(&mut tool.parameters, edit);
        }
        self.variables.values_mut().for_each(|value| edit_strings(value, edit));
    }
}

fn edit_strings(value: &mut Value, edit: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_strings(item, edit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                edit(&mut key);
                edit_strings(&mut field, edit);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}
