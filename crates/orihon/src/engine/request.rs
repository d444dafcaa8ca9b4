//! A prompt with its settings, and the check of their values.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::chat_options::ChatOptions;
use crate::checkpoint::GenerationDefaults;
use crate::grammar::Constraint;
use crate::ops::{MAX_TOP_LOGPROBS, Sampling};
use crate::text::Message;
use crate::{Error, Result};

const MAX_STOP_STRINGS: usize = 64;
pub const MAX_SALT_BYTES: usize = 1024;
const MAX_STOP_BYTES: usize = 1024;

/// What to generate, and how.
///
/// A sampling setting that is left out comes from the checkpoint's own defaults, or
/// else leaves the model's distribution unchanged. [`Model::generate`](crate::Model::generate)
/// checks the values.
///
/// ```
/// use orihon::{Event, Request};
///
/// # let model = orihon::Model::load("../../fixtures/llama")?;
/// let request = Request::text("Once upon a time").temperature(0.8).seed(7).max_tokens(8).logprobs(3);
/// for event in model.generate(&request)? {
///     match event? {
///         Event::Token(token) => assert_eq!(token.top_logprobs().len(), 3),
///         Event::Done(summary) => assert!(summary.generated_tokens() <= 8),
///         _ => {}
///     }
/// }
/// # Ok::<(), orihon::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Request {
    pub(super) prompt: Prompt,
    pub(super) chat: ChatOptions,
    pub(super) constraint: Option<Constraint>,
    pub(super) max_tokens: Option<usize>,
    pub(super) room: usize,
    pub(super) seed: Option<u64>,
    pub(super) logit_bias: Arc<[(u32, f32)]>,
    pub(super) stop: Vec<String>,
    pub(super) ignore_eos: bool,
    pub(super) logprobs: Option<usize>,
    pub(super) prompt_logprobs: Option<usize>,
    pub(super) cache_salt: String,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
}

#[derive(Debug, Clone)]
pub enum Prompt {
    Chat(Vec<Message>),
    Text(String),
    Tokens(Vec<u32>),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

impl Request {
    /// The assistant's next turn in a conversation, through the checkpoint's chat template.
    /// A special token that a message spells out stays text.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { prompt: Prompt::Chat(messages.into_iter().collect()), ..Self::default() }
    }

    /// The continuation of a text. The tokenizer adds its start token, if it has one.
    pub fn text(prompt: impl Into<String>) -> Self {
        Self { prompt: Prompt::Text(prompt.into()), ..Self::default() }
    }

    /// The continuation of exactly these tokens.
    pub fn tokens(prompt: impl Into<Vec<u32>>) -> Self {
        Self { prompt: Prompt::Tokens(prompt.into()), ..Self::default() }
    }

    /// Stops after this many tokens. The end of the context stops an answer too.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Refuses the request unless the context has room for this many tokens after the prompt.
    pub fn require_room(self, tokens: usize) -> Self {
        Self { room: tokens, ..self }
    }

    /// Holds the answer's text to a form.
    pub fn constraint(self, constraint: Constraint) -> Self {
        Self { constraint: Some(constraint), ..self }
    }

    /// Divides the logits. From 0, which always takes the likeliest token, to 100.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Draws among this many of the likeliest tokens. 0 means all.
    pub fn top_k(self, count: u32) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Draws among the likeliest tokens that together have this probability, from 0 to 1.
    pub fn top_p(self, probability: f32) -> Self {
        Self { top_p: Some(probability), ..self }
    }

    /// Leaves out tokens under this share, from 0 to 1, of the likeliest one's probability.
    pub fn min_p(self, share: f32) -> Self {
        Self { min_p: Some(share), ..self }
    }

    /// Scales down the logits of tokens in the prompt or the answer. From 0.01 to 100; 1 is off.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Lowers a token's logit by this much for each time the answer has it. From -2 to 2.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency_penalty: penalty, ..self }
    }

    /// Lowers a token's logit by this much once the answer has it. From -2 to 2.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence_penalty: penalty, ..self }
    }

    /// Adds a bias from -100 to 100 to the logit of each of these tokens.
    pub fn logit_bias(self, biases: impl Into<Arc<[(u32, f32)]>>) -> Self {
        Self { logit_bias: biases.into(), ..self }
    }

    /// Makes the draws repeatable. Without it, each request gets a random seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Ends the text just before the first of these strings: up to 64, of up to 1,024 bytes each.
    pub fn stop(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { stop: strings.into_iter().map(Into::into).collect(), ..self }
    }

    /// Goes on past the tokens that end a turn.
    pub fn ignore_eos(self, ignore: bool) -> Self {
        Self { ignore_eos: ignore, ..self }
    }

    /// Reports each generated token's logprob, and up to 20 of the likeliest alternatives.
    pub fn logprobs(self, alternatives: usize) -> Self {
        Self { logprobs: Some(alternatives), ..self }
    }

    /// The same for the prompt's tokens. The prompt is then computed even if it is cached.
    pub fn prompt_logprobs(self, alternatives: usize) -> Self {
        Self { prompt_logprobs: Some(alternatives), ..self }
    }

    /// Shares cached prefixes only with requests that have the same salt, of up to 1,024 bytes.
    pub fn cache_salt(self, salt: impl Into<String>) -> Self {
        Self { cache_salt: salt.into(), ..self }
    }

    pub(super) fn is_chat(&self) -> bool {
        matches!(self.prompt, Prompt::Chat(_))
    }

    pub(super) fn sampling(&self, defaults: &GenerationDefaults) -> Sampling {
        let plain = Sampling::default();
        let repetition_penalty = self.repetition_penalty.or(defaults.repetition_penalty);
        Sampling {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(plain.temperature),
            top_k: self.top_k.or(defaults.top_k).unwrap_or(plain.top_k),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(plain.top_p),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(plain.min_p),
            repetition_penalty: repetition_penalty.unwrap_or(plain.repetition_penalty),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
        }
    }

    pub(super) fn check_defaults(defaults: &GenerationDefaults) -> Result<()> {
        let GenerationDefaults { temperature, top_p, min_p, repetition_penalty, .. } = *defaults;
        Self { temperature, top_p, min_p, repetition_penalty, ..Self::tokens(Vec::new()) }.check()
    }

    /// Checks all that can be checked without the model.
    pub(super) fn check(&self) -> Result<()> {
        within("temperature", self.temperature, 0.0..=100.0)?;
        within("top_p", self.top_p, 0.0..=1.0)?;
        within("min_p", self.min_p, 0.0..=1.0)?;
        within("repetition_penalty", self.repetition_penalty, 0.01..=100.0)?;
        within("frequency_penalty", [self.frequency_penalty], -2.0..=2.0)?;
        within("presence_penalty", [self.presence_penalty], -2.0..=2.0)?;
        within("logit_bias", self.logit_bias.iter().map(|(_, bias)| *bias), -100.0..=100.0)?;
        let alternatives = self.logprobs.into_iter().chain(self.prompt_logprobs);
        within("the number of logprobs", alternatives, 0..=MAX_TOP_LOGPROBS)?;
        within("the number of stop strings", [self.stop.len()], 0..=MAX_STOP_STRINGS)?;
        within("the length of cache_salt in bytes", [self.cache_salt.len()], 0..=MAX_SALT_BYTES)?;
        let lengths = self.stop.iter().map(String::len);
        within("a stop string's length in bytes", lengths, 1..=MAX_STOP_BYTES)
    }
}

pub fn within<T: PartialOrd + std::fmt::Debug>(
    name: &str,
    values: impl IntoIterator<Item = T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    match values.into_iter().find(|value| !range.contains(value)) {
        None => Ok(()),
        Some(value) => Err(Error::invalid(format!(
            "{name} must be from {:?} to {:?}, not {value:?}",
            range.start(),
            range.end()
        ))),
    }
}
