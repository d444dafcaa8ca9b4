//! What all APIs have in common: one kind of request, and one stream of pieces in reply.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use orihon::{Answer, Event, FinishReason, Request, Token};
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
    /// Complete once every choice has finished.
    pub usage: Usage,
    events: SelectAll<BoxStream<'static, (usize, orihon::Result<Event>)>>,
    choices_per_prompt: usize,
    choices: usize,
    unfinished: usize,
    _places_in_queue: OwnedSemaphorePermit,
}

/// A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
}

/// A stretch of one choice: a single event of a stream, or all of a whole reply.
#[derive(Default)]
pub struct Piece {
    /// Counts through the choices of the first prompt, then those of the second, and so on.
    pub choice: usize,
    pub prompt_tokens: Vec<Token>,
    pub tokens: Vec<Token>,
    pub finish: Option<FinishReason>,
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
        Ok(Generation {
            served: self.served,
            usage: Usage::default(),
            events: answers.into_iter().enumerate().map(numbered_events).collect(),
            choices_per_prompt: self.choices,
            choices,
            unfinished: choices,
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
    let events = stream::poll_fn(move |context| answer.poll_event(context));
    events.map(move |event| (choice, event)).boxed()
}

impl Generation {
    pub fn choices(&self) -> usize {
        self.choices
    }

    /// The next event of any choice, or `None` once all have finished.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        let Some((choice, event)) = self.events.next().await else { return Ok(None) };
        let mut piece = Piece { choice, ..Piece::default() };
        match event.inspect_err(|error| tracing::error!("a request failed: {error}"))? {
            Event::PromptToken(token) => piece.prompt_tokens.push(token),
            Event::Token(token) => {
                self.usage.generated_tokens += 1;
                piece.tokens.push(token);
            }
            Event::Done(summary) => {
                if choice.is_multiple_of(self.choices_per_prompt) {
                    self.usage.prompt_tokens += summary.prompt_tokens();
                    self.usage.cached_tokens += summary.cached_tokens();
                }
                self.unfinished -= 1;
                piece.finish = Some(summary.finish_reason().clone());
            }
            _ => {}
        }
        // A backlog of ready events must not keep the other connections waiting.
        tokio::task::consume_budget().await;
        Ok(Some(piece))
    }

    /// Waits for the end, and returns one piece for each choice.
    pub async fn whole(&mut self) -> Result<Vec<Piece>> {
        let empty = |choice| Piece { choice, ..Piece::default() };
        let mut wholes: Vec<_> = (0..self.choices).map(empty).collect();
        while let Some(piece) = self.next().await? {
            let whole = &mut wholes[piece.choice];
            whole.prompt_tokens.extend(piece.prompt_tokens);
            whole.tokens.extend(piece.tokens);
            whole.finish = piece.finish;
        }
        Ok(wholes)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let (name, generated) = (&self.served.name, self.usage.generated_tokens);
        match self.unfinished {
            0 => {
                tracing::debug!("finished {} sequences of {name}: {generated} tokens", self.choices)
            }
            left => {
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
