//! The turns of a chat.

use super::ToolCall;

/// Who wrote a [`Message`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole chat.
    System,
    /// OpenAI's newer name for `System`. A template that does not know it is given `System`.
    Developer,
    /// The person who asks.
    User,
    /// The model.
    Assistant,
    /// The result of a tool.
    Tool,
}

/// One turn of a chat.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub(super) role: Role,
    pub(super) content: String,
    pub(super) name: Option<String>,
    pub(super) reasoning: String,
    pub(super) calls: Vec<ToolCall>,
    /// Of the call that it answers.
    pub(super) call_id: Option<String>,
}

impl Message {
    /// A turn in any role.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (name, reasoning, calls, call_id) = Default::default();
        Self { role, content: content.into(), name, reasoning, calls, call_id }
    }

    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A turn of the person who asks.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// A turn of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// What the call with this id gave.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// What the model thought before it wrote this. The chat template decides whether to show it.
    #[must_use]
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        Self { reasoning: reasoning.into(), ..self }
    }

    /// Adds a call that the model made in this turn.
    #[must_use]
    pub fn with_call(mut self, call: ToolCall) -> Self {
        self.calls.push(call);
        self
    }

    /// Names the author. Only some chat templates show the name to the model.
    #[must_use]
    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Who wrote it.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Its text.
    pub fn content(&self) -> &str {
        &self.content
    }

    pub(crate) fn instructs(&self) -> bool {
        matches!(self.role, Role::System | Role::Developer)
    }

    /// Adds a paragraph.
    pub(super) fn append(&mut self, text: &str) {
        if !self.content.is_empty() && !text.is_empty() {
            self.content += "\n\n";
        }
        self.content += text;
    }
}
