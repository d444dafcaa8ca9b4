//! A loaded model: its text functions, and the way from a request to the engine.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use super::driver::Seat;
use super::placing::Outage;
use super::request::within;
use super::{Answer, FinishReason, ModelBuilder, ModelInfo, ModelMemory, Request, Task};
use crate::checkpoint::{GenerationDefaults, Sentences};
use crate::error::require;
use crate::grammar::{Demands, Grammars, Place};
use crate::memory::Charge;
use crate::ops::{Manner, random};
use crate::schedule::Job;
use crate::text::markup::Expected;
use crate::text::{ChatTemplate, Tokenizer};
use crate::{Error, Result};

const MAX_CHOICES: usize = 128;

/// A model that is ready to answer.
///
/// Clones share one engine, which batches the requests of all threads. Its memory is freed when
/// the last clone and the last [`Answer`] are dropped.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

pub(super) struct Loaded {
    pub info: ModelInfo,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<ChatTemplate>,
    pub grammars: Grammars,
    pub defaults: GenerationDefaults,
    pub stop_tokens: Vec<u32>,
    /// The longest prompt that takes LongRoPE's short factors.
    pub short_prompt: Option<usize>,
    pub sentences: Sentences,
    pub seat: Seat,
    pub outage: Option<Outage>,
    pub _pins: Vec<Charge>,
}

/// A request that has been checked and tokenized. All its choices share it.
pub(super) struct Admitted {
    pub job: Job,
    pub expected: Option<Expected>,
    /// What it means that the job has all its tokens.
    pub limit: FinishReason,
}

impl Model {
    /// Loads a hub id such as `HuggingFaceTB/SmolLM2-360M-Instruct` or `ORG/REPO:Q4_K_M`, a
    /// folder, a GGUF file or `ollama:NAME[:TAG]`, on the best device there is.
    pub fn load(source: impl Into<String>) -> Result<Self> {
        Self::builder(source).load()
    }

    /// The same, with settings.
    pub fn builder(source: impl Into<String>) -> ModelBuilder {
        ModelBuilder::new(source.into())
    }

    pub(super) fn new(loaded: Loaded) -> Self {
        Self(Arc::new(loaded))
    }

    /// What the model is, and where it runs.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// Why it cannot answer now, if it cannot: a fault of the device has stopped the engine, or
    /// the workers of its swarm lack some layers.
    pub fn fault(&self) -> Option<Error> {
        self.0.seat.fault().or_else(|| self.0.outage.as_ref()?())
    }

    /// Makes room for the model and reads its weights, unless it is awake. A request does the same.
    /// Its idle time starts anew.
    pub fn wake(&self) -> Result<()> {
        self.0.seat.wake()
    }

    /// Waits for the running requests, and gives up the weights and working buffers. The prefix
    /// cache survives while there is room. Requests that have not started wake it again.
    pub fn sleep(&self) -> Result<()> {
        self.0.seat.sleep()
    }

    /// What it takes now. It waits for the step that is running.
    pub fn memory(&self) -> Result<ModelMemory> {
        self.0.seat.memory()
    }

    /// The ids of a text. `add_special` adds what the tokenizer puts around a whole prompt.
    pub fn tokenize(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        self.0.tokenizer.encode(text, add_special)
    }

    /// The text of some ids, special tokens included.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        self.0.tokenizer.decode(tokens, true)
    }

    /// The bytes that one token stands for, which may be part of a character. Empty if unknown.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.tokenizer.token_bytes(token)
    }

    /// Checks and tokenizes a request, and starts to compute its answer.
    pub fn generate(&self, request: &Request) -> Result<Answer> {
        Ok(self.generate_choices(request, 1)?.remove(0))
    }

    /// Starts up to 128 answers that share their prompt and draw their tokens independently. The
    /// first is the one that [`generate`](Self::generate) gives.
    pub fn generate_choices(&self, request: &Request, choices: usize) -> Result<Vec<Answer>> {
        within("the number of choices (n)", [choices], 1..=MAX_CHOICES)?;
        let admitted = self.admit(request)?;
        let Admitted { job, expected, .. } = &admitted;
        let start = self.0.grammars.start(&Demands {
            constraint: request.constraint.as_ref(),
            expected: expected.as_ref(),
            tool_choice: &request.chat.tool_choice,
            reasoning_budget: request.chat.budget(),
            max_tokens: job.max_tokens,
            stop_tokens: &job.stop_tokens,
        })?;
        let choice = |index| {
            let (seed, guide) =
                (random::bits(job.seed, index as u64), start.as_ref().map(Place::guide));
            Job { seed, guide, ..job.clone() }
        };
        let started = Instant::now();
        let updates = self.0.seat.submit((0..choices).map(choice))?;
        let answer = |updates| Answer::new(self, request, &admitted, updates, started);
        Ok(updates.into_iter().map(answer).collect())
    }

    pub(super) fn loaded(&self) -> &Loaded {
        &self.0
    }

    pub(super) fn require_task(&self, wanted: Task) -> Result<()> {
        let ([own, _], [_, asked]) = (self.info().task.in_words(), wanted.in_words());
        require!(self.info().task == wanted, "this model is {own}, so it cannot {asked}");
        Ok(())
    }

    pub(super) fn manner(&self, prompt: &[u32]) -> Manner {
        let long_rope = self.0.short_prompt.is_some_and(|most| prompt.len() > most);
        Manner { long_rope, second_text: None }
    }

    pub(super) fn not_finite(&self) -> Error {
        Error::device(format!(
            "the model gave a value that is NaN or infinite: its weights are damaged, or its \
             values overflow the {} cache",
            self.info().kv_type()
        ))
    }

    pub(super) fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.0.tokenizer
    }

    /// The request's own, or else the model's, which end a turn as its stop tokens do.
    pub(super) fn stop_strings<'a>(&'a self, request: &'a Request) -> &'a [String] {
        let is_unset = request.stop.is_empty() && !request.ignore_eos;
        if is_unset { &self.0.defaults.stop } else { &request.stop }
    }

    fn admit(&self, request: &Request) -> Result<Admitted> {
        self.require_task(Task::Generate)?;
        request.check()?;
        self.check_tokens("logit_bias", request.logit_bias.iter().map(|(token, _)| *token))?;
        let (prompt, expected) = self.prompt(request, self.info().context())?;
        if prompt.is_empty() {
            return Err(Error::invalid("the prompt is empty: it needs at least one token"));
        }
        self.check_tokens("the prompt", prompt.iter().copied())?;
        let wanted = request.max_tokens.or(self.0.defaults.max_tokens).unwrap_or(usize::MAX);
        let room = self.room_after(prompt.len(), request.room.max(wanted.min(1)))?;
        let job = Job {
            manner: self.manner(&prompt),
            prompt: prompt.into(),
            pools: false,
            max_tokens: wanted.min(room),
            sampling: request.sampling(&self.0.defaults),
            seed: request
                .seed
                .or(self.0.defaults.seed)
                .unwrap_or_else(|| RandomState::new().hash_one(())),
            logit_bias: request.logit_bias.clone(),
            stop_tokens: if request.ignore_eos { Vec::new() } else { self.0.stop_tokens.clone() },
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            cache_salt: request.cache_salt.clone(),
            guide: None,
        };
        // Decided now, since the context follows the memory.
        let limit = if wanted < room { FinishReason::MaxTokens } else { FinishReason::ContextFull };
        Ok(Admitted { job, expected, limit })
    }

    fn room_after(&self, prompt: usize, needed: usize) -> Result<usize> {
        let need = match self.info().context().checked_sub(prompt) {
            Some(room) if room >= needed => return Ok(room),
            Some(_) => format!("the prompt has {prompt} tokens and the answer needs {needed} more"),
            None => format!("the prompt has {prompt} tokens"),
        };
        Err(self.too_long(prompt, needed, need))
    }

    /// For a prompt that has to leave `room` in the context.
    pub(super) fn too_long(&self, prompt: usize, room: usize, need: String) -> Error {
        let context = self.info().context();
        let message = format!("{need}, but the model's maximum context length is {context} tokens");
        let shortage = self.info().context.shortage(prompt.saturating_add(room));
        let message = message + &shortage.map(|why| format!(": {why}")).unwrap_or_default();
        Error::too_long(message, prompt, context.saturating_sub(room))
    }

    pub(super) fn check_tokens(
        &self,
        place: &str,
        tokens: impl Iterator<Item = u32>,
    ) -> Result<()> {
        within(&format!("a token id in {place}"), tokens, 0..=self.info().vocabulary as u32 - 1)
    }
}

/// As [`Model::wake`], if it is pinned or nothing has to make way. Returns whether it is awake.
pub fn wake_if_room(model: &Model) -> Result<bool> {
    model.0.seat.wake_if_room()
}

/// The temperature of requests that set none, if the checkpoint or the builder names one.
pub fn default_temperature(model: &Model) -> Option<f32> {
    model.0.defaults.temperature
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(self.info()).finish()
    }
}
