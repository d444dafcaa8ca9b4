//! What the chats of all APIs have in common: turns, contents and the template's settings.

use std::collections::BTreeMap;

use orihon::{Effort, Message, Request, Role, ToolCall};
use serde_json::value::RawValue;

use super::fields::{Field, Fields, warn_once};
use super::{Result, unsupported};

/// It differs in every request, so no prefix that begins with it would ever be cached.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// The fields of a content part that have no bearing on its text.
pub const DECORATIONS: &[&str] =
    &["annotations", "cache_control", "citations", "logprobs", "parsed"];

/// Gathers messages. Some APIs give the assistant's turn in pieces.
#[derive(Default)]
pub struct Transcript {
    messages: Vec<Message>,
    open: Option<Turn>,
}

#[derive(Default)]
struct Turn {
    reasoning: String,
    texts: Vec<String>,
    calls: Vec<ToolCall>,
}

impl Transcript {
    pub fn push(&mut self, mut message: Message) {
        self.close_turn();
        let instructs =
            |message: &Message| matches!(message.role(), Role::System | Role::Developer);
        if message.content().starts_with(BILLING_HEADER)
            && self.messages.len() < 2
            && self.messages.iter().chain([&message]).all(instructs)
        {
            let rest =
                message.content().split_once('\n').map(|(_, rest)| rest.trim_start_matches('\n'));
            let Some(rest) = rest.filter(|rest| !rest.is_empty()) else { return };
            message = Message::new(message.role(), rest);
        }
        self.messages.push(message);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.open.get_or_insert_default().reasoning += text;
    }

    pub fn add_text(&mut self, text: String) {
        self.open.get_or_insert_default().texts.push(text);
    }

    pub fn add_call(&mut self, call: ToolCall) {
        self.open.get_or_insert_default().calls.push(call);
    }

    pub fn ends_with_text(&self) -> bool {
        self.open.as_ref().is_some_and(|turn| turn.calls.is_empty() && !turn.texts.is_empty())
    }

    pub fn into_request(mut self) -> Request {
        self.close_turn();
        Request::chat(self.messages)
    }

    fn close_turn(&mut self) {
        let Some(Turn { reasoning, texts, calls }) = self.open.take() else { return };
        let message = Message::assistant(texts.join("\n")).with_reasoning(reasoning);
        self.messages.push(calls.into_iter().fold(message, Message::with_call));
    }
}

pub fn role(field: &Field) -> Result<Role> {
    match field.parse::<String>()?.as_str() {
        "system" => Ok(Role::System),
        "developer" => Ok(Role::Developer),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" => Ok(Role::Tool),
        other => Err(field
            .invalid(format!("must be system, developer, user, assistant or tool, not {other:?}"))),
    }
}

/// A string, or parts that are joined by newlines.
pub fn text(content: &Field) -> Result<String> {
    joined(content, false)
}

/// The same, but a part that is no text becomes a note. An agent cannot take a tool's result back
/// out of its history, so a refusal would end its session.
pub fn result_text(content: Option<Field>) -> Result<String> {
    content.map_or(Ok(String::new()), |content| joined(&content, true))
}

fn joined(content: &Field, is_result: bool) -> Result<String> {
    if content.is_string() {
        return content.parse();
    }
    let read = |part: Field| {
        let (kind, mut fields) = part.tagged()?;
        let text = match &*kind.name {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                fields.text("text")?
            }
            "refusal" => fields.text("refusal")?,
            other if is_result => {
                warn_once("leaving out the parts of tools' results that have the type", other);
                return Ok(format!(
                    "[The tool gave a part of type {other:?}, which you cannot read.]"
                ));
            }
            _ => return Err(kind.unknown("text")),
        };
        fields.skip(DECORATIONS);
        fields.finish();
        Ok(text)
    };
    let parts =
        content.items().map_err(|_| content.invalid("must be a string or a list of parts"))?;
    Ok(parts.map(read).collect::<Result<Vec<_>>>()?.join("\n"))
}

pub fn effort(field: Option<Field>) -> Result<Option<Effort>> {
    let read = |field: Field| {
        field.parse::<String>()?.parse().map_err(|e| field.invalid(format!("is not valid: {e}")))
    };
    field.map(read).transpose()
}

/// vLLM's fields for the template and for reasoning.
pub fn tune(fields: &mut Fields, request: Request) -> Result<Request> {
    fields.refuse(unsupported::TEMPLATE)?;
    let variables = fields.optional::<BTreeMap<String, &RawValue>>("chat_template_kwargs")?;
    let set = |request: Request, (name, value): (String, &RawValue)| {
        request.template_variable(name, value.get())
    };
    let request = variables.into_iter().flatten().fold(request, set);
    Ok(fields
        .optional("thinking_token_budget")?
        .into_iter()
        .fold(request, Request::reasoning_budget))
}
