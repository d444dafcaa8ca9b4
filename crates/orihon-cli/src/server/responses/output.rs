//! One item of a response's output, and the events that build it up.

use serde_json::{Value, json};

use super::roster::{Callee, custom_input};
use crate::server::fresh_id;

#[derive(PartialEq)]
pub enum Kind {
    Message,
    Reasoning,
    Call { call_id: String, callee: Callee },
}

pub struct Output {
    pub id: String,
    pub kind: Kind,
    /// Or a call's arguments.
    text: String,
    status: &'static str,
}

/// Its type after `response.`, and its own fields.
pub type Event = (String, Value);

impl Output {
    pub fn open(kind: Kind) -> (Self, Vec<Event>) {
        let prefix = match &kind {
            Kind::Message => "msg_",
            Kind::Reasoning => "rs_",
            Kind::Call { callee, .. } if callee.is_custom => "ctc_",
            Kind::Call { .. } => "fc_",
        };
        let output =
            Self { id: fresh_id(prefix), kind, text: String::new(), status: "in_progress" };
        let mut events = vec![("output_item.added".into(), json!({"item": output.json()}))];
        events.extend(
            output.part().map(|part| output.event("content_part.added", json!({"part": part}))),
        );
        (output, events)
    }

    /// A custom tool's input is told at the end, when it can be taken out of its JSON.
    pub fn extend(&mut self, more: &str) -> Option<Event> {
        self.text += more;
        (!self.is_custom()).then(|| self.text_event("delta", "delta", more))
    }

    pub fn close(&mut self, status: &'static str) -> Vec<Event> {
        let (mut events, field) = (Vec::new(), self.names().1);
        if self.is_custom() {
            self.text = custom_input(&self.text);
            events.push(self.text_event("delta", "delta", &self.text));
        }
        self.status = status;
        events.push(self.text_event("done", field, &self.text));
        events
            .extend(self.part().map(|part| self.event("content_part.done", json!({"part": part}))));
        events.push(("output_item.done".into(), json!({"item": self.json()})));
        events
    }

    pub fn json(&self) -> Value {
        let content = Value::from_iter(self.part().filter(|_| !self.text.is_empty()));
        let mut item = match &self.kind {
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Call { call_id, callee } => {
                let kind = if callee.is_custom { "custom_tool_call" } else { "function_call" };
                let mut call = json!({"type": kind, "call_id": call_id, "name": callee.name, self.names().1: self.text});
                callee.namespace.iter().for_each(|namespace| call["namespace"] = json!(namespace));
                call
            }
        };
        (item["id"], item["status"]) = (json!(self.id), json!(self.status));
        item
    }

    fn is_custom(&self) -> bool {
        matches!(&self.kind, Kind::Call { callee, .. } if callee.is_custom)
    }

    /// Of the events about its text, and of the field that holds all of it.
    fn names(&self) -> (&'static str, &'static str) {
        match self.kind {
            Kind::Message => ("output_text", "text"),
            Kind::Reasoning => ("reasoning_text", "text"),
            _ if self.is_custom() => ("custom_tool_call_input", "input"),
            _ => ("function_call_arguments", "arguments"),
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Message => Some(
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}),
            ),
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Call { .. } => None,
        }
    }

    fn text_event(&self, stage: &str, field: &str, text: &str) -> Event {
        let mut fields = json!({field: text});
        match &self.kind {
            Kind::Message => fields["logprobs"] = json!([]),
            Kind::Call { callee, .. } if field == "arguments" => {
                fields["name"] = json!(callee.name)
            }
            _ => {}
        }
        self.event(&format!("{}.{stage}", self.names().0), fields)
    }

    fn event(&self, kind: &str, mut fields: Value) -> Event {
        fields["item_id"] = json!(self.id);
        if !matches!(self.kind, Kind::Call { .. }) {
            fields["content_index"] = json!(0);
        }
        (kind.into(), fields)
    }
}
