//! Embedding and reranking: one pass over a text, and one vector out.

mod texts;

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
pub use texts::Texts;

use super::driver::{self, Updates};
use super::request::{MAX_SALT_BYTES, within};
use super::{Model, Task};
use crate::error::require;
use crate::ops::{Manner, Readout};
use crate::schedule::{Finish, Job, Update};
use crate::text::Opening;
use crate::{Error, Result};
use texts::Item;

/// Tokenizing takes hundreds of bytes of memory for each byte of text.
pub const MAX_TEXT_BYTES: usize = 1 << 20;

/// A result for each of some [`Texts`], in their order. Dropping it cancels the rest.
///
/// Iterating blocks the thread. Asynchronous programs use [`poll_next`](Self::poll_next), with any
/// runtime.
pub struct Results<T> {
    /// Declared before `model`, so that the jobs are cancelled before the last handle waits for the
    /// engine.
    updates: VecDeque<Updates>,
    model: Model,
    tokens: usize,
    dimensions: Option<usize>,
    present: fn(Vec<f32>) -> T,
}

impl Model {
    /// Checks and tokenizes texts, and starts to compute a vector for each.
    ///
    /// ```
    /// use orihon::{Model, Texts};
    ///
    /// let source = "sentence-transformers/all-MiniLM-L6-v2";
    /// # let source = "../../fixtures/bert";
    /// let model = Model::load(source)?;
    /// for vector in model.embed(&Texts::new(["A dog runs.", "It rains."]))? {
    ///     assert_eq!(Some(vector?.len()), model.info().dimensions());
    /// }
    /// # Ok::<(), orihon::Error>(())
    /// ```
    pub fn embed(&self, texts: &Texts) -> Result<Results<Vec<f32>>> {
        self.require_task(Task::Embed)?;
        within("dimensions", texts.dimensions, 1..=self.info().dimensions().unwrap_or(0))?;
        self.pool(None, texts, |vector| vector)
    }

    /// The same for a cross-encoder, which scores how well each document answers the query.
    pub fn rerank(&self, query: &str, documents: &Texts) -> Result<Results<f32>> {
        self.require_task(Task::Rerank)?;
        require!(documents.dimensions.is_none(), "a score has no dimensions to keep");
        let query =
            self.tokenizer().opening(&self.prepared(query, true)?, self.info().context())?;
        if documents.truncate.is_none() && query.tokens > self.info().context() {
            let need =
                format!("the query has {} tokens and truncation was not asked for", query.tokens);
            return Err(self.too_long(query.tokens, 0, need));
        }
        self.pool(Some(&query), documents, |vector| vector[0])
    }

    fn pool<T>(
        &self,
        query: Option<&Opening>,
        texts: &Texts,
        present: fn(Vec<f32>) -> T,
    ) -> Result<Results<T>> {
        within("the length of cache_salt", [texts.cache_salt.len()], 0..=MAX_SALT_BYTES)?;
        let context = self.info().context();
        let job = |(index, item)| {
            self.pooled_job(query, item, texts, context).map_err(|error| match texts.items.len() {
                1 => error,
                _ => error.reworded(|error| format!("{error} (at index {index})")),
            })
        };
        let jobs = texts.items.iter().enumerate().map(job).collect::<Result<Vec<_>>>()?;
        let tokens = jobs.iter().map(|job| job.prompt.len()).sum();
        let updates = self.loaded().seat.submit(jobs.into_iter())?.into();
        Ok(Results { updates, model: self.clone(), tokens, dimensions: texts.dimensions, present })
    }

    fn pooled_job(
        &self,
        query: Option<&Opening>,
        item: &Item,
        texts: &Texts,
        context: usize,
    ) -> Result<Job> {
        let most = texts.truncate.map(|most| most.min(context));
        let (tokens, second_text) = match item {
            Item::Text(text) => self.tokenizer().encode_within(
                query,
                &self.prepared(text, query.is_none())?,
                most,
            )?,
            Item::Tokens(_) if query.is_some() => {
                return Err(Error::invalid("a document has to be text"));
            }
            Item::Tokens(tokens) => {
                (tokens[..tokens.len().min(most.unwrap_or(usize::MAX))].into(), None)
            }
        };
        require!(!tokens.is_empty(), "the input is empty: it needs at least one token");
        if tokens.len() > context {
            let need =
                format!("the input has {} tokens and truncation was not asked for", tokens.len());
            return Err(self.too_long(tokens.len(), 0, need));
        }
        self.check_tokens("the input", tokens.iter().copied())?;
        let (manner, cache_salt) =
            (Manner { second_text, ..self.manner(&tokens) }, texts.cache_salt.clone());
        Ok(Job { prompt: Arc::from(tokens), manner, pools: true, cache_salt, ..Job::default() })
    }

    fn prepared(&self, text: &str, comes_first: bool) -> Result<String> {
        within("the number of bytes in a text", [text.len()], 0..=MAX_TEXT_BYTES)?;
        let sentences = &self.loaded().sentences;
        let text = if comes_first { format!("{}{text}", sentences.prompt) } else { text.into() };
        Ok(if sentences.lowercase { text.to_lowercase() } else { text })
    }
}

impl<T> Results<T> {
    /// The number of tokens in all the texts.
    pub fn prompt_tokens(&self) -> usize {
        self.tokens
    }

    /// The next result if it is ready; otherwise `context` is woken when it may be.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        while let Some(updates) = self.updates.front_mut() {
            let update = ready!(Pin::new(updates).poll_next(context));
            let result = match update.unwrap_or_else(|| Err(driver::stopped())) {
                Ok((update, _)) if update.finish.is_none() => continue,
                Ok((Update { finish: Some(Finish::Failed(cause)), .. }, _)) => {
                    Err(Error::device(cause))
                }
                Ok((update, _)) if update.finish == Some(Finish::NotFinite) => {
                    Err(self.model.not_finite())
                }
                Ok((update, _)) => Ok((self.present)(self.read_out(update.pooled))),
                Err(error) => Err(error),
            };
            self.updates.pop_front();
            return Poll::Ready(Some(result));
        }
        Poll::Ready(None)
    }

    fn read_out(&self, pooled: Vec<f32>) -> Vec<f32> {
        let steps = &self.model.loaded().sentences.readout[..];
        let (steps, last) = match steps {
            [before @ .., last @ Readout::Normalise] => (before, Some(last)),
            _ => (steps, None),
        };
        let mut vector = steps.iter().fold(pooled, |vector, step| step.apply(vector));
        vector.truncate(self.dimensions.unwrap_or(usize::MAX));
        last.into_iter().fold(vector, |vector, step| step.apply(vector))
    }
}

impl<T> Iterator for Results<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        pollster::block_on(poll_fn(|context| self.poll_next(context)))
    }
}

impl<T> fmt::Debug for Results<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Results").field("left", &self.updates.len()).finish_non_exhaustive()
    }
}
