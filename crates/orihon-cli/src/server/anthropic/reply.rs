//! A message, block by block.

use orihon::FinishReason;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::error;
use crate::server::generation::{Generation, Piece, Said, Usage};
use crate::server::streaming::{Events, Narrator};
use crate::server::{Result, fresh_id};

pub struct Reply {
    id: String,
    model: String,
    shows_thinking: bool,
    /// Each with its text, or its input as JSON. The last is open until the end.
    blocks: Vec<(Block, String)>,
    finish: Option<FinishReason>,
    usage: Usage,
}

#[derive(PartialEq)]
enum Block {
    Text,
    Thinking,
    ToolUse { id: String, name: String },
}

#[derive(Serialize)]
pub struct Message {
    #[serde(flatten)]
    fields: Value,
    content: Vec<Content>,
}

/// No `Value`, which would round an input's long integers.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Content {
    Text { text: String },
    Thinking { thinking: String, signature: &'static str },
    ToolUse { id: String, name: String, input: Box<RawValue> },
}

impl Block {
    fn with(&self, text: &str) -> Content {
        match self {
            Self::Text => Content::Text { text: text.into() },
            Self::Thinking => Content::Thinking { thinking: text.into(), signature: "" },
            Self::ToolUse { id, name } => {
                // An empty object would pass a broken call off as one without arguments.
                let fallback = || if text.is_empty() { json!({}) } else { json!({"raw": text}) };
                let input = serde_json::from_str(text).or_else(|_| to_raw_value(&fallback()));
                let input = input.expect("a `Value` is JSON");
                Content::ToolUse { id: id.clone(), name: name.clone(), input }
            }
        }
    }

    fn delta(&self, text: &str) -> Value {
        match self {
            Self::Text => json!({"type": "text_delta", "text": text}),
            Self::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Self::ToolUse { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        }
    }
}

impl Reply {
    pub fn new(generation: &Generation, shows_thinking: bool) -> Self {
        let (model, usage) = (generation.served.name.clone(), generation.usage);
        Self {
            id: fresh_id("msg_"),
            model,
            shows_thinking,
            blocks: Vec::new(),
            finish: None,
            usage,
        }
    }

    pub fn message(&self) -> Message {
        let (stop_reason, stop_sequence) = self.stop();
        let fields = json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": self.usage(),
        });
        let content = self.blocks.iter().map(|(block, text)| block.with(text)).collect();
        Message { fields, content }
    }

    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.finish {
            None => (None, None),
            Some(FinishReason::ContextFull) => (Some("model_context_window_exceeded"), None),
            Some(FinishReason::MaxTokens) => (Some("max_tokens"), None),
            Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
            Some(FinishReason::StopString(text)) => (Some("stop_sequence"), Some(text)),
            Some(_) => (Some("end_turn"), None),
        }
    }

    /// The counts of input do not overlap.
    fn usage(&self) -> Value {
        json!({
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.generated_tokens,
        })
    }

    fn close_block(&self, events: &mut Events) {
        if let Some(index) = self.blocks.len().checked_sub(1) {
            events.push_typed("content_block_stop", || json!({"index": index}));
        }
    }
}

impl Narrator for Reply {
    fn begin(&mut self, events: &mut Events) {
        events.push_typed("message_start", || json!({"message": self.message()}));
    }

    fn piece(&mut self, piece: Piece, events: &mut Events) {
        self.finish = piece.finish;
        for said in piece.said {
            let (block, more) = match said {
                Said::Text(text) => (Some(Block::Text), text),
                Said::Reasoning(_) if !self.shows_thinking => continue,
                Said::Reasoning(text) => (Some(Block::Thinking), text),
                Said::Call(name) => {
                    (Some(Block::ToolUse { id: fresh_id("toolu_"), name }), String::new())
                }
                Said::Arguments(json) => (None, json),
            };
            if let Some(block) =
                block.filter(|block| self.blocks.last().is_none_or(|(open, _)| open != block))
            {
                self.close_block(events);
                let index = self.blocks.len();
                events.push_typed(
                    "content_block_start",
                    || json!({"index": index, "content_block": block.with("")}),
                );
                self.blocks.push((block, String::new()));
            }
            let index = self.blocks.len().saturating_sub(1);
            if let Some((block, text)) = self.blocks.last_mut().filter(|_| !more.is_empty()) {
                *text += &more;
                events.push_typed(
                    "content_block_delta",
                    || json!({"index": index, "delta": block.delta(&more)}),
                );
            }
        }
    }

    fn heartbeat(&mut self, events: &mut Events) {
        events.push_typed("ping", || json!({}));
    }

    fn end(&mut self, outcome: Result<Usage>, events: &mut Events) {
        match outcome {
            Ok(usage) => self.usage = usage,
            Err(failure) => return events.push_typed("error", || error::to_json(&failure)),
        }
        self.close_block(events);
        let (stop_reason, stop_sequence) = self.stop();
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        events.push_typed("message_delta", || json!({"delta": delta, "usage": self.usage()}));
        events.push_typed("message_stop", || json!({}));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_keeps_its_digits_and_a_broken_one_its_text() {
        let block = Block::ToolUse { id: "1".into(), name: "f".into() };
        let long = r#"{"a": 123456789012345678901}"#;
        for (arguments, input) in [
            (long, long),
            ("", "{}"),
            (&long[..9], r#"{"raw":"{\"a\": 123"}"#),
            (r#"{"a": True}"#, r#"{"raw":"{\"a\": True}"}"#),
        ] {
            let message = Message { fields: json!({}), content: vec![block.with(arguments)] };
            assert_eq!(
                serde_json::to_string(&message).unwrap(),
                format!(
                    r#"{{"content":[{{"type":"tool_use","id":"1","name":"f","input":{input}}}]}}"#
                )
            );
        }
    }
}
