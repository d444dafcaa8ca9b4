//! The envelope around choices: one JSON object, or a stream of events.

use axum::Json;
use axum::response::{IntoResponse, Response};
use orihon::FinishReason;
use serde::Serialize;
use serde_json::{Value, json};

use super::error;
use crate::server::generation::{Generation, Piece, Usage};
use crate::server::streaming::{self, Events, Narrator};
use crate::server::{Result, aside_if, fresh_id, unix_time};

/// A whole reply with more tokens may take over a millisecond to write.
const QUICK_TOKENS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Streamed { with_usage: bool },
}

/// How one kind of completion writes its choices.
pub trait Format: Send + 'static {
    const ID_PREFIX: &str;
    const WHOLE_OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Choice: Serialize;

    /// What a stream says of a choice before anything is computed.
    fn opening(&self, _index: usize) -> Option<Self::Choice> {
        None
    }

    /// Is given each choice's pieces in order. Also says whether this one had anything to tell.
    fn choice(&mut self, piece: &Piece) -> (Self::Choice, bool);
}

pub fn finish_reason(piece: &Piece) -> Option<&'static str> {
    piece.finish.as_ref().map(|reason| match reason {
        FinishReason::MaxTokens | FinishReason::ContextFull => "length",
        FinishReason::ToolCalls => "tool_calls",
        _ => "stop",
    })
}

pub async fn send<F: Format>(
    generation: Generation,
    format: F,
    delivery: Delivery,
) -> Result<Response> {
    let (id, model) = (fresh_id(F::ID_PREFIX), generation.served.name.clone());
    let finished = vec![false; generation.choices()];
    let reply = Reply { id, created: unix_time(), model, format, delivery, finished };
    match delivery {
        Delivery::Whole => reply.whole(generation).await,
        Delivery::Streamed { .. } => Ok(streaming::streamed(generation, reply)),
    }
}

struct Reply<F> {
    id: String,
    created: u64,
    model: String,
    format: F,
    delivery: Delivery,
    finished: Vec<bool>,
}

#[derive(Serialize)]
struct Envelope<'a, Choice> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [Choice],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<F: Format> Reply<F> {
    async fn whole(mut self, mut generation: Generation) -> Result<Response> {
        let (pieces, usage) = (generation.whole().await?, generation.usage);
        let tokens: usize = pieces.iter().map(|p| p.prompt_tokens.len() + p.tokens.len()).sum();
        aside_if(tokens > QUICK_TOKENS, move || {
            let choices: Vec<_> = pieces.iter().map(|piece| self.format.choice(piece).0).collect();
            Ok(Json(self.envelope(F::WHOLE_OBJECT, &choices, Some(usage))).into_response())
        })
        .await
    }

    fn chunk(&self, choices: &[F::Choice], usage: Option<Usage>, events: &mut Events) {
        events.push(None, || self.envelope(F::CHUNK_OBJECT, choices, usage));
    }

    fn envelope<'a>(
        &'a self,
        object: &'static str,
        choices: &'a [F::Choice],
        usage: Option<Usage>,
    ) -> Envelope<'a, F::Choice> {
        let (id, model, usage) = (&self.id, &self.model, usage.map(usage_json));
        Envelope { id, object, created: self.created, model, choices, usage }
    }
}

impl<F: Format> Narrator for Reply<F> {
    fn begin(&mut self, events: &mut Events) {
        let openings = (0..self.finished.len()).filter_map(|index| self.format.opening(index));
        openings.for_each(|choice| self.chunk(&[choice], None, events));
    }

    fn piece(&mut self, piece: Piece, events: &mut Events) {
        self.finished[piece.choice] = piece.finish.is_some();
        if let (choice, true) = self.format.choice(&piece) {
            self.chunk(&[choice], None, events);
        }
    }

    /// It has a choice, since many clients index the list without a look.
    fn heartbeat(&mut self, events: &mut Events) {
        let unfinished = self.finished.iter().position(|finished| !finished);
        let empty =
            unfinished.map(|choice| self.format.choice(&Piece { choice, ..Piece::default() }).0);
        self.chunk(empty.as_slice(), None, events);
    }

    fn end(&mut self, outcome: Result<Usage>, events: &mut Events) {
        match outcome {
            Ok(usage) if self.delivery == (Delivery::Streamed { with_usage: true }) => {
                self.chunk(&[], Some(usage), events);
            }
            Ok(_) => {}
            Err(failure) => events.push(None, || error::to_json(&failure)),
        }
        events.push_done();
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}
