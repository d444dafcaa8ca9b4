//! The settings of a request that only a chat has.

use serde_json::Value;

use super::Request;
use crate::text::{Chat, Effort, LastTurn, Message, Signature, Tool, ToolChoice};
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ChatOptions {
    tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    one_call: bool,
    effort: Option<Effort>,
    reasoning_budget: Option<usize>,
    variables: Vec<(String, String)>,
    last_turn: LastTurn,
}

/// These are refused unless the request is a [`chat`](Self::chat).
impl Request {
    /// Offers up to 1,024 tools. If the chat template has no place for them, the system message does.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Self {
        self.chat.tools = tools.into_iter().collect();
        self
    }

    /// Whether the answer calls a tool. A call that is demanded keeps to its tool's schema.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.chat.tool_choice = choice;
        self
    }

    /// With `false`, the answer ends after its first call.
    pub fn parallel_tool_calls(mut self, allowed: bool) -> Self {
        self.chat.one_call = !allowed;
        self
    }

    /// Tells the chat template how much the model should reason.
    pub fn reasoning_effort(mut self, effort: Effort) -> Self {
        self.chat.effort = Some(effort);
        self
    }

    /// Closes the reasoning after this many tokens. Where a constraint or a call is demanded, the
    /// default is half of what the answer may have.
    pub fn reasoning_budget(mut self, tokens: usize) -> Self {
        self.chat.reasoning_budget = Some(tokens);
        self
    }

    /// Gives the chat template a variable, such as `enable_thinking`. The value is JSON.
    pub fn template_variable(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.chat.variables.push((name.into(), value.into()));
        self
    }

    /// How the prompt ends.
    pub fn last_turn(mut self, last_turn: LastTurn) -> Self {
        self.chat.last_turn = last_turn;
        self
    }
}

impl ChatOptions {
    pub fn chat(&self, messages: Vec<Message>) -> Result<Chat> {
        let variable = |(name, json): &(String, String)| {
            let value = serde_json::from_str::<Value>(json).map_err(|error| {
                Error::invalid(format!(
                    "the template's variable {name:?} is not valid JSON: {error}"
                ))
            });
            Ok((name.clone(), value?))
        };
        Ok(Chat {
            messages,
            tools: Signature::offered(&self.tools, &self.tool_choice)?,
            effort: self.effort,
            variables: self.variables.iter().map(variable).collect::<Result<_>>()?,
            last_turn: self.last_turn,
        })
    }

    pub fn wants_one_call(&self) -> bool {
        self.one_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }

    pub fn budget(&self) -> Option<usize> {
        self.reasoning_budget.or((self.effort == Some(Effort::None)).then_some(0))
    }
}
