//! What the scheduler is asked for, and what it reports.

use std::fmt::Debug;
use std::sync::Arc;

use crate::ops::{Manner, Mask, Picked, Sampling};

/// One sequence to generate or to pool, in tokens only.
#[derive(Debug, Clone, Default)]
pub struct Job {
    pub prompt: Arc<[u32]>,
    pub manner: Manner,
    /// Whether its result is one vector. It then has no tokens to generate or score.
    pub pools: bool,
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// The draw at each position is a function of this and the position alone.
    pub seed: u64,
    pub logit_bias: Arc<[(u32, f32)]>,
    pub stop_tokens: Vec<u32>,
    /// How many alternatives to list for each generated token, if logprobs are wanted.
    pub logprobs: Option<usize>,
    /// The same for each token of the prompt but the first.
    pub prompt_logprobs: Option<usize>,
    /// Jobs share cached prefixes only under the same salt.
    pub cache_salt: String,
    pub guide: Option<Arc<dyn Guide>>,
}

/// Follows the answer of one job, and says which tokens may come next. Neither call waits.
pub trait Guide: Debug + Send + Sync {
    fn push(self: Arc<Self>, token: u32);

    /// For the draw after all tokens that are pushed before the mask is read, and then `guesses`.
    fn mask(self: Arc<Self>, guesses: &[u32]) -> Mask;
}

/// Later jobs have higher ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(super) u64);

/// What one step did for one job. Each further token of that step has one of its own.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Update {
    /// How much of the prompt was in the prefix cache when the job first ran.
    pub cached_tokens: usize,
    /// The next tokens of the prompt, with their logprobs.
    pub scored: Vec<Picked>,
    pub generated: Option<Picked>,
    /// Whether that token had been guessed.
    pub was_guessed: bool,
    pub pooled: Vec<f32>,
    pub finish: Option<Finish>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Finish {
    /// Or any token after all that its guide allows.
    StopToken,
    Length,
    NotFinite,
    /// Its guide cannot go on, for this cause.
    Stuck(String),
    /// Another machine failed at its step, for this cause.
    Failed(String),
}
