//! What an answer is made of.

use std::time::Duration;

/// One piece of an [`Answer`](crate::Answer).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A token of the prompt. These come first, and only with
    /// [`Request::prompt_logprobs`](crate::Request::prompt_logprobs).
    PromptToken(Token),
    /// A generated token. Those of reasoning, of calls and of the turn's end have no text.
    Token(Token),
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// The start of a call of the tool with this name.
    ToolCall(String),
    /// More of the last call's arguments. Together they are a JSON object, unless the answer is cut
    /// short, or the model errs where no schema holds it.
    ToolArguments(String),
    /// The last event.
    Done(Summary),
}

/// A token, with the text that it releases.
#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    pub(super) id: u32,
    pub(super) text: String,
    pub(super) logprob: Option<f32>,
    pub(super) top_logprobs: Vec<(u32, f32)>,
}

impl Token {
    /// Its number in the vocabulary.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// What to append to the text so far. Part of a character, or what may begin a stop string or a
    /// call, is held back and comes with a later token.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its log probability before any bias, penalty or temperature, if the request asked for it.
    /// The first token of a prompt has none.
    pub fn logprob(&self) -> Option<f32> {
        self.logprob
    }

    /// The ids and logprobs of the likeliest tokens at its position, likeliest first.
    pub fn top_logprobs(&self) -> &[(u32, f32)] {
        &self.top_logprobs
    }
}

/// Why an answer ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or completed its constraint.
    StopToken,
    /// It ended its turn after calling tools.
    ToolCalls,
    /// The text reached this stop string.
    StopString(String),
    /// It reached [`max_tokens`](crate::Request::max_tokens).
    MaxTokens,
    /// With its prompt it fills the model's [context](crate::ModelInfo::context).
    ContextFull,
}

/// The counts and timings of a finished answer.
#[derive(Debug, Clone, PartialEq)]
pub struct Summary {
    pub(super) finish_reason: FinishReason,
    pub(super) prompt_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) generated_tokens: usize,
    pub(super) guessed_tokens: usize,
    pub(super) reasoning_tokens: usize,
    pub(super) time_to_first_token: Duration,
    pub(super) total_time: Duration,
}

impl Summary {
    /// Why the answer ended.
    pub fn finish_reason(&self) -> &FinishReason {
        &self.finish_reason
    }

    /// The prompt's length, cached tokens included.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How many tokens of the prompt came from the prefix cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// The number of [`Event::Token`]s.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    /// How many of them came before the end of the reasoning.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// How many of them [speculation](crate::ModelBuilder::speculate) had guessed.
    pub fn guessed_tokens(&self) -> usize {
        self.guessed_tokens
    }

    /// From the request to its first token, waiting included. With no token, the total time.
    pub fn time_to_first_token(&self) -> Duration {
        self.time_to_first_token
    }

    /// From the request to its last token, however slowly the events were read.
    pub fn total_time(&self) -> Duration {
        self.total_time
    }

    /// The rate of generation after the first token. `None` with fewer than two tokens.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let seconds = (self.total_time - self.time_to_first_token).as_secs_f64();
        (self.generated_tokens > 1).then(|| (self.generated_tokens - 1) as f64 / seconds)
    }
}
