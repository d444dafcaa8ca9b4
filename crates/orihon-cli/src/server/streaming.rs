//! A generation as server-sent events, in the words of any API.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::Result;
use super::generation::{Generation, Piece, Usage};

/// Says what happens in one API's events.
pub trait Narrator: Send + 'static {
    fn begin(&mut self, events: &mut Events);

    /// It may have nothing to tell.
    fn piece(&mut self, piece: Piece, events: &mut Events);

    /// A real event, since clients' timers ignore comments.
    fn heartbeat(&mut self, events: &mut Events);

    fn end(&mut self, outcome: Result<Usage>, events: &mut Events);
}

/// Events to be sent together. A whole reply has a narrator too, and drops them.
pub struct Events(Option<Vec<u8>>);

impl Events {
    const UNHEARD: Self = Self(None);

    pub fn heard() -> Self {
        Self(Some(Vec::new()))
    }

    /// `data` is made only if it is heard.
    pub fn push<T: Serialize>(&mut self, name: Option<&str>, data: impl FnOnce() -> T) {
        let Some(bytes) = &mut self.0 else { return };
        name.iter().for_each(|name| bytes.extend(["event: ", name, "\n"].concat().bytes()));
        bytes.extend(b"data: ");
        serde_json::to_writer(&mut *bytes, &data()).expect("our replies are JSON");
        bytes.extend(b"\n\n");
    }

    /// An event whose name is also the `type` of its data.
    pub fn push_typed(&mut self, kind: &str, fields: impl FnOnce() -> Value) {
        self.push(Some(kind), || {
            let mut event = fields();
            event["type"] = kind.into();
            event
        });
    }

    pub fn push_done(&mut self) {
        self.0.iter_mut().for_each(|bytes| bytes.extend(b"data: [DONE]\n\n"));
    }

    fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(Vec::is_empty)
    }
}

impl IntoResponse for Events {
    fn into_response(self) -> Response {
        respond(self.0.unwrap_or_default().into())
    }
}

fn respond(body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        // Otherwise nginx holds events back.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}

/// The response owns the generation, so a client that leaves cancels it.
pub fn streamed(generation: Generation, mut narrator: impl Narrator) -> Response {
    let mut events = Events::heard();
    narrator.begin(&mut events);
    let chunks = stream::unfold(Some((generation, narrator, events)), |state| async move {
        let (mut generation, mut narrator, mut events) = state?;
        let (deadline, mut goes_on) = (Instant::now() + generation.served.heartbeat, true);
        while goes_on && events.is_empty() {
            match timeout_at(deadline, generation.next()).await {
                Ok(Ok(Some(piece))) => narrator.piece(piece, &mut events),
                Ok(outcome) => {
                    narrator.end(outcome.map(|_| generation.usage), &mut events);
                    goes_on = false;
                }
                Err(_) => narrator.heartbeat(&mut events),
            }
        }
        let next = goes_on.then(|| (generation, narrator, Events::heard()));
        Some((Ok::<_, Infallible>(events.0?), next))
    });
    respond(Body::from_stream(chunks))
}

/// A stream, or else what `whole` makes of a narrator that went through it all unheard.
pub async fn deliver<N: Narrator, W: Serialize>(
    mut generation: Generation,
    mut narrator: N,
    streams: bool,
    whole: fn(&N) -> W,
) -> Result<Response> {
    if streams {
        return Ok(streamed(generation, narrator));
    }
    let mut events = Events::UNHEARD;
    while let Some(piece) = generation.next().await? {
        narrator.piece(piece, &mut events);
    }
    narrator.end(Ok(generation.usage), &mut events);
    Ok(Json(whole(&narrator)).into_response())
}
