//! Turns a job's updates into events, on the thread that reads them.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_core::Stream;

use super::driver::{self, Updates};
use super::model::Admitted;
use super::telling::{News, Telling};
use super::{Event, FinishReason, Model, Request, Summary, Token};
use crate::ops::Picked;
use crate::schedule::{Finish, Update};
use crate::text::Detokenizer;
use crate::{Error, Result};

/// The events of one request, as they are computed. Dropping it cancels the request.
///
/// Iterating blocks the thread. Asynchronous programs use [`poll_next`](Self::poll_next), with
/// any runtime. After [`Event::Done`] or an error there are no more events.
pub struct Answer {
    /// `None` once the last event is in `ready`. Declared before `model`, so that the job is
    /// cancelled before the last handle waits for the engine.
    updates: Option<Updates>,
    model: Model,
    prompt: Arc<[u32]>,
    limit: FinishReason,
    ready: VecDeque<Result<Event>>,
    prompt_text: Detokenizer,
    prompt_tokens_told: usize,
    telling: Telling,
    generated_tokens: usize,
    guessed_tokens: usize,
    reasoning_tokens: usize,
    started: Instant,
    time_to_first_token: Option<Duration>,
}

impl Answer {
    pub(super) fn new(
        model: &Model,
        request: &Request,
        Admitted { job, expected, limit }: &Admitted,
        updates: Updates,
        started: Instant,
    ) -> Self {
        let first = Picked { token: job.prompt[0], logprob: None, top: Vec::new() };
        let mut answer = Self {
            updates: Some(updates),
            model: model.clone(),
            prompt: job.prompt.clone(),
            limit: limit.clone(),
            ready: VecDeque::new(),
            prompt_text: Detokenizer::new(model.tokenizer().clone(), true),
            prompt_tokens_told: 0,
            telling: Telling::new(model, request, expected.as_ref()),
            generated_tokens: 0,
            guessed_tokens: 0,
            reasoning_tokens: 0,
            started,
            time_to_first_token: None,
        };
        if request.prompt_logprobs.is_some() {
            answer.tell_prompt_token(first);
        }
        answer
    }

    /// The tokens that the model reads, with the chat template applied.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt
    }

    /// The next event if it is ready; otherwise `context` is woken when it may be.
    ///
    /// ```
    /// use std::future::poll_fn;
    ///
    /// use orihon::{Event, Request};
    ///
    /// # let model = orihon::Model::load("../../fixtures/llama")?;
    /// # pollster::block_on(async {
    /// let mut answer = model.generate(&Request::text("Once upon a time").max_tokens(8))?;
    /// let mut last = None;
    /// while let Some(event) = poll_fn(|context| answer.poll_next(context)).await {
    ///     last = Some(event?);
    /// }
    /// assert!(matches!(last, Some(Event::Done(_))));
    /// # Ok::<(), orihon::Error>(()) })?;
    /// # Ok::<(), orihon::Error>(())
    /// ```
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        while let (true, Some(updates)) = (self.ready.is_empty(), &mut self.updates) {
            match ready!(Pin::new(updates).poll_next(context)) {
                Some(Ok((update, at))) => self.take(update, at - self.started),
                Some(Err(error)) => self.end(Err(error)),
                None => self.end(Err(driver::stopped())),
            }
        }
        Poll::Ready(self.ready.pop_front())
    }

    fn take(&mut self, update: Update, elapsed: Duration) {
        update.scored.into_iter().for_each(|picked| self.tell_prompt_token(picked));
        let finish = match update.finish {
            None => None,
            Some(Finish::StopToken) => Some(FinishReason::StopToken),
            Some(Finish::Length) => Some(self.limit.clone()),
            Some(Finish::NotFinite) => return self.end(Err(self.model.not_finite())),
            Some(Finish::Failed(cause)) => return self.end(Err(Error::device(cause))),
            Some(Finish::Stuck(cause)) => {
                let problem =
                    format!("the answer cannot go on within its schema or grammar: {cause}");
                return self.end(Err(Error::invalid(problem)));
            }
        };
        if let Some(picked) = update.generated {
            self.time_to_first_token.get_or_insert(elapsed);
            self.guessed_tokens += usize::from(update.was_guessed);
            self.tell_generated_token(picked, finish.as_ref());
        }
        let Some(finish_reason) = self.telling.finish_reason(finish) else { return };
        self.end(Ok(Event::Done(Summary {
            finish_reason,
            prompt_tokens: self.prompt.len(),
            cached_tokens: update.cached_tokens,
            generated_tokens: self.generated_tokens,
            guessed_tokens: self.guessed_tokens,
            reasoning_tokens: self.reasoning_tokens,
            time_to_first_token: self.time_to_first_token.unwrap_or(elapsed),
            total_time: elapsed,
        })));
    }

    fn tell_prompt_token(&mut self, picked: Picked) {
        let mut text = self.prompt_text.push(picked.token);
        self.prompt_tokens_told += 1;
        if self.prompt_tokens_told == self.prompt.len() {
            text += &self.prompt_text.finish();
        }
        self.ready.push_back(Ok(Event::PromptToken(token(picked, text))));
    }

    fn tell_generated_token(&mut self, picked: Picked, finish: Option<&FinishReason>) {
        let said = Some(picked.token).filter(|_| finish != Some(&FinishReason::StopToken));
        let News { before, text, after } = self.telling.push(said, finish.is_some());
        self.generated_tokens += 1;
        if let Some(Event::Reasoning(_)) = before.first() {
            self.reasoning_tokens = self.generated_tokens;
        }
        let own = Event::Token(token(picked, text));
        self.ready.extend(before.into_iter().chain([own]).chain(after).map(Ok));
    }

    fn end(&mut self, last: Result<Event>) {
        self.ready.push_back(last);
        self.updates = None;
    }
}

fn token(picked: Picked, text: String) -> Token {
    Token { id: picked.token, text, logprob: picked.logprob, top_logprobs: picked.top }
}

impl Iterator for Answer {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        pollster::block_on(poll_fn(|context| self.poll_next(context)))
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer")
            .field("prompt_tokens", &self.prompt.len())
            .field("generated_tokens", &self.generated_tokens)
            .finish_non_exhaustive()
    }
}
