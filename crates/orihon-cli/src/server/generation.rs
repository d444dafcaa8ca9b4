//! What all APIs have in common: one kind of request, and one stream of pieces in reply.

use std::iter;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use orihon::{Answer, Event, FinishReason, Request, Summary, Token};
use tokio::sync::OwnedSemaphorePermit;

use super::offer::Served;
use super::{Failure, Result};

/// The most prompts times choices in one request.
pub const MAX_SEQUENCES: usize = 1024;

/// The work that one HTTP request asks for.
pub struct Order<R> {
    pub served: Arc<Served>,
    /// One for each prompt. Each is made when its turn comes, as it holds a copy of the settings.
    pub requests: R,
    /// The number of answers to each.
    pub choices: usize,
    /// The field to blame for a prompt that is too long.
    pub prompt_field: &'static str,
}

/// The answers to an [`Order`], as they are computed. Dropping it cancels them.
pub struct Generation {
    pub served: Arc<Served>,
    /// Complete once every choice has finished, but for the prompts' tokens, which are known at once.
    pub usage: Usage,
    events: SelectAll<BoxStream<'static, (usize, orihon::Result<Event>)>>,
    choices_per_prompt: usize,
    unfinished: usize,
    has_failed: bool,
    started: Instant,
    /// For each choice.
    last_token_at: Vec<Option<Instant>>,
    _places_in_queue: OwnedSemaphorePermit,
}

/// A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub reasoning_tokens: usize,
}

/// A stretch of one choice: a single event of a stream, or all of a whole reply.
#[derive(Default)]
pub struct Piece {
    /// Counts through the choices of the first prompt, then those of the second, and so on.
    pub choice: usize,
    pub prompt_tokens: Vec<Token>,
    pub tokens: Vec<Token>,
    pub said: Vec<Said>,
    pub finish: Option<FinishReason>,
}

/// Never empty.
pub enum Said {
    Text(String),
    Reasoning(String),
    /// With the tool's name.
    Call(String),
    /// More of the last call's.
    Arguments(String),
}

impl Order<iter::Once<Request>> {
    pub fn single(served: &Arc<Served>, request: Request, prompt_field: &'static str) -> Self {
        Self { served: served.clone(), requests: iter::once(request), choices: 1, prompt_field }
    }
}

impl<R: ExactSizeIterator<Item = Request>> Order<R> {
    /// Slow if a prompt has to be tokenized.
    pub fn start(self) -> Result<Generation> {
        let prompts = self.requests.len();
        let choices = prompts.saturating_mul(self.choices);
        if choices > MAX_SEQUENCES {
            let problem = format!("times the number of prompts must be at most {MAX_SEQUENCES}");
            return Err(Failure::invalid("n", problem));
        }
        let places = self.served.admit(choices as u32)?;
        let mut answers = Vec::with_capacity(choices);
        for (index, request) in self.requests.enumerate() {
            let started = self.served.model.generate_choices(&request, self.choices);
            let among_several = (prompts > 1).then_some(index);
            answers
                .extend(started.map_err(|error| blame(error, self.prompt_field, among_several))?);
        }
        tracing::debug!("started {choices} sequences of {}", self.served.name);
        let prompts = answers.iter().step_by(self.choices).map(|answer| answer.prompt_ids().len());
        Ok(Generation {
            served: self.served,
            usage: Usage { prompt_tokens: prompts.sum(), ..Usage::default() },
            events: answers.into_iter().enumerate().map(numbered_events).collect(),
            choices_per_prompt: self.choices,
            unfinished: choices,
            has_failed: false,
            started: Instant::now(),
            last_token_at: vec![None; choices],
            _places_in_queue: places,
        })
    }
}

pub fn blame(error: orihon::Error, prompt_field: &'static str, index: Option<usize>) -> Failure {
    let too_long = error.kind() == orihon::ErrorKind::ContextLength;
    let mut failure = Failure::from(error);
    if let Some(index) = index {
        failure.message += &format!(" (at {prompt_field}[{index}])");
    }
    if too_long { failure.in_field(prompt_field) } else { failure }
}

fn numbered_events(
    (choice, mut answer): (usize, Answer),
) -> BoxStream<'static, (usize, orihon::Result<Event>)> {
    let events = stream::poll_fn(move |context| answer.poll_next(context));
    events.map(move |event| (choice, event)).boxed()
}

impl Generation {
    pub fn choices(&self) -> usize {
        self.last_token_at.len()
    }

    /// The next event of any choice, or `None` once all have finished. A wait that is given up
    /// loses nothing.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        // A backlog of ready events must not keep the other connections waiting.
        tokio::task::consume_budget().await;
        let next = tokio::select! {
            biased;
            next = self.events.next() => next,
            () = self.served.cut_off.notified() => {
                return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
            }
        };
        let Some((choice, event)) = next else { return Ok(None) };
        let event = event.inspect_err(|error| {
            self.has_failed = true;
            // The words of any other may quote a schema or an answer.
            let is_ours = error.kind() != orihon::ErrorKind::InvalidInput;
            tracing::error!(
                "a request failed: {}",
                if is_ours { error.to_string() } else { "its constraint".into() }
            );
        })?;
        let mut piece = Piece { choice, ..Piece::default() };
        match event {
            Event::PromptToken(token) => piece.prompt_tokens.push(token),
            Event::Token(token) => {
                self.count_token(choice);
                piece
                    .said
                    .extend((!token.text().is_empty()).then(|| Said::Text(token.text().into())));
                piece.tokens.push(token);
            }
            Event::Reasoning(text) => piece.said.push(Said::Reasoning(text)),
            Event::ToolCall(name) => piece.said.push(Said::Call(name)),
            Event::ToolArguments(json) => piece.said.push(Said::Arguments(json)),
            Event::Done(summary) => {
                self.count_end(choice, &summary);
                piece.finish = Some(summary.finish_reason().clone());
            }
            _ => {}
        }
        Ok(Some(piece))
    }

    fn count_token(&mut self, choice: usize) {
        let (meters, now) = (&self.served.meters, Instant::now());
        self.usage.generated_tokens += 1;
        meters.generated_tokens.inc();
        match self.last_token_at[choice].replace(now) {
            Some(last) => meters.between_tokens.observe((now - last).as_secs_f64()),
            None => meters.first_token.observe((now - self.started).as_secs_f64()),
        }
    }

    fn count_end(&mut self, choice: usize, summary: &Summary) {
        self.unfinished -= 1;
        self.usage.reasoning_tokens += summary.reasoning_tokens();
        if choice.is_multiple_of(self.choices_per_prompt) {
            self.usage.cached_tokens += summary.cached_tokens();
            self.served.meters.prompt_tokens.inc_by(summary.prompt_tokens() as u64);
            self.served.meters.cached_tokens.inc_by(summary.cached_tokens() as u64);
        }
    }

    /// Waits for the end, and returns one piece for each choice.
    pub async fn whole(&mut self) -> Result<Vec<Piece>> {
        let empty = |choice| Piece { choice, ..Piece::default() };
        let mut wholes: Vec<_> = (0..self.choices()).map(empty).collect();
        while let Some(piece) = self.next().await? {
            let whole = &mut wholes[piece.choice];
            whole.prompt_tokens.extend(piece.prompt_tokens);
            whole.tokens.extend(piece.tokens);
            whole.said.extend(piece.said);
            whole.finish = piece.finish;
        }
        Ok(wholes)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let (Served { name, meters, .. }, generated) = (&*self.served, self.usage.generated_tokens);
        match self.unfinished {
            0 => {
                meters.finished.inc();
                tracing::debug!(
                    "finished {} sequences of {name}: {generated} tokens",
                    self.choices()
                )
            }
            left => {
                if self.has_failed {
                    meters.failed.inc()
                } else {
                    meters.cancelled.inc()
                };
                tracing::debug!("cancelled {left} sequences of {name} after {generated} tokens")
            }
        }
    }
}

impl Piece {
    /// The generated text.
    pub fn text(&self) -> String {
        self.tokens.iter().map(Token::text).collect()
    }
}
