//! A response, item by item.

use std::sync::Arc;

use orihon::FinishReason;
use serde_json::{Value, json};

use super::input::item;
use super::output::{Event, Kind, Output};
use super::roster::Roster;
use super::store::{Item, Store, Stored};
use crate::server::fields::Fields;
use crate::server::generation::{Piece, Said, Usage};
use crate::server::streaming::{Events, Narrator};
use crate::server::{Result, fresh_id, unix_time};

pub struct Reply {
    id: String,
    /// All of the response but its output.
    head: Value,
    /// The last is open until the end.
    outputs: Vec<Output>,
    roster: Roster,
    /// Where it is to be stored, and with which input.
    keeping: Option<(Arc<Store>, Vec<Item>)>,
    is_cut_short: bool,
    events_sent: usize,
}

/// The fields of a request that its response repeats.
pub fn echo(mut fields: Fields) -> Result<Value> {
    let mut echo = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "reasoning": null, "store": true, "temperature": null,
        "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
        "truncation": "disabled",
    });
    for (name, value) in echo.as_object_mut().into_iter().flatten() {
        fields.optional(name)?.into_iter().for_each(|given| *value = given);
    }
    Ok(echo)
}

impl Reply {
    pub fn new(
        model: &str,
        echo: Value,
        roster: Roster,
        keeping: Option<(Arc<Store>, Vec<Item>)>,
    ) -> Self {
        let id = fresh_id("resp_");
        let mut head = json!({
            "id": id, "object": "response", "created_at": unix_time(), "model": model,
            "status": "in_progress", "error": null, "incomplete_details": null, "usage": null,
        });
        echo.as_object().into_iter().flatten().for_each(|(name, value)| head[name] = value.clone());
        Self { id, head, outputs: Vec::new(), roster, keeping, is_cut_short: false, events_sent: 0 }
    }

    pub fn response(&self) -> Value {
        let mut response = self.head.clone();
        response["output"] = self.outputs.iter().map(Output::json).collect();
        response
    }

    fn send(&mut self, events: &mut Events, kind: &str, fields: impl FnOnce(&Self) -> Value) {
        events.push_typed(kind, || {
            let mut event = fields(self);
            event["sequence_number"] = self.events_sent.into();
            event
        });
        self.events_sent += 1;
    }

    fn send_state(&mut self, events: &mut Events, state: &str) {
        self.send(
            events,
            &format!("response.{state}"),
            |reply| json!({"response": reply.response()}),
        );
    }

    /// They are about the last item.
    fn send_all(&mut self, events: &mut Events, about_item: impl IntoIterator<Item = Event>) {
        for (kind, mut fields) in about_item {
            fields["output_index"] = (self.outputs.len() - 1).into();
            self.send(events, &format!("response.{kind}"), |_| fields);
        }
    }

    fn close_item(&mut self, events: &mut Events, status: &'static str) {
        let closing = self.outputs.last_mut().map(|output| output.close(status));
        self.send_all(events, closing.into_iter().flatten());
    }

    fn keep(&mut self) {
        let Some((store, input)) = self.keeping.take() else { return };
        let output =
            self.outputs.iter().map(|output| (output.id.clone(), item(&output.json()))).collect();
        store.insert(Stored {
            id: self.id.clone(),
            response: item(&self.response()),
            input,
            output,
        });
    }
}

impl Narrator for Reply {
    fn begin(&mut self, events: &mut Events) {
        self.send_state(events, "created");
        self.send_state(events, "in_progress");
    }

    fn piece(&mut self, piece: Piece, events: &mut Events) {
        self.is_cut_short =
            matches!(piece.finish, Some(FinishReason::MaxTokens | FinishReason::ContextFull));
        for said in piece.said {
            let (kind, more) = match said {
                Said::Text(text) => (Some(Kind::Message), Some(text)),
                Said::Reasoning(text) => (Some(Kind::Reasoning), Some(text)),
                Said::Call(name) => (
                    Some(Kind::Call {
                        call_id: fresh_id("call_"),
                        callee: self.roster.callee(name),
                    }),
                    None,
                ),
                Said::Arguments(json) => (None, Some(json)),
            };
            if let Some(kind) =
                kind.filter(|kind| self.outputs.last().is_none_or(|open| open.kind != *kind))
            {
                self.close_item(events, "completed");
                let (output, opening) = Output::open(kind);
                self.outputs.push(output);
                self.send_all(events, opening);
            }
            let delta =
                self.outputs.last_mut().zip(more).and_then(|(output, more)| output.extend(&more));
            self.send_all(events, delta);
        }
    }

    fn heartbeat(&mut self, events: &mut Events) {
        self.send_state(events, "in_progress");
    }

    fn end(&mut self, outcome: Result<Usage>, events: &mut Events) {
        let status = match outcome {
            Ok(usage) => {
                let status = if self.is_cut_short { "incomplete" } else { "completed" };
                self.close_item(events, status);
                self.head["usage"] = usage_json(usage);
                self.head["incomplete_details"] =
                    self.is_cut_short.then(|| json!({"reason": "max_output_tokens"})).into();
                status
            }
            Err(failure) => {
                let code = failure.code.unwrap_or(if failure.status.is_server_error() {
                    "server_error"
                } else {
                    "invalid_prompt"
                });
                self.head["error"] = json!({"code": code, "message": failure.message});
                self.send(
                    events,
                    "error",
                    |_| json!({"code": code, "message": failure.message, "param": failure.field}),
                );
                self.keeping = None;
                "failed"
            }
        };
        self.head["status"] = status.into();
        self.keep();
        self.send_state(events, status);
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    })
}
