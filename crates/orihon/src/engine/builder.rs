//! The options for loading a model.

use std::fmt;
use std::path::PathBuf;

use super::{EngineBuilder, KvType, Model, Quantization, Speculation};
#[cfg(doc)]
use crate::Request;
use crate::checkpoint::{Download, GenerationDefaults};
use crate::{Device, Result, ToolFormat};

/// Loads a [`Model`] with other settings than the defaults. Made by [`Model::builder`].
///
/// ```
/// use orihon::{Device, KvType, Model};
///
/// let source = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let source = "../../fixtures/llama";
/// let model = Model::builder(source).device(Device::Cpu).kv_type(KvType::F32).max_context(512).load()?;
/// assert_eq!(model.info().context(), 512);
/// # Ok::<(), orihon::Error>(())
/// ```
#[must_use]
pub struct ModelBuilder {
    pub(super) name: String,
    pub(super) source: String,
    /// For `load`.
    pub(super) engine: EngineBuilder,
    pub(super) max_context: Option<usize>,
    pub(super) context_ceiling: Option<usize>,
    pub(super) cache_floor: usize,
    pub(super) cache_cap: usize,
    pub(super) pinned: bool,
    pub(super) starts_asleep: bool,
    pub(super) deterministic: bool,
    pub(super) offline: bool,
    pub(super) defaults: GenerationDefaults,
    pub(super) kv_type: Option<KvType>,
    pub(super) quantization: Option<Quantization>,
    pub(super) speculation: Option<Speculation>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) chat_template: Option<PathBuf>,
    pub(super) tool_format: Option<ToolFormat>,
    #[cfg(feature = "swarm")]
    pub(super) swarm: Option<crate::Swarm>,
    pub(super) on_download: Box<dyn Fn(&Download) + Send + Sync>,
}

impl ModelBuilder {
    pub(super) fn new(source: String) -> Self {
        Self {
            name: source.clone(),
            source,
            engine: EngineBuilder::default(),
            max_context: None,
            context_ceiling: None,
            cache_floor: 0,
            cache_cap: usize::MAX,
            pinned: false,
            starts_asleep: false,
            deterministic: false,
            offline: false,
            defaults: GenerationDefaults::default(),
            kv_type: None,
            quantization: None,
            speculation: None,
            tokenizer: None,
            chat_template: None,
            tool_format: None,
            #[cfg(feature = "swarm")]
            swarm: None,
            on_download: Box::new(|_| {}),
        }
    }

    /// What errors and logs call it. The default is its source.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// As [`EngineBuilder::device`], for [`load`](Self::load).
    pub fn device(self, device: Device) -> Self {
        Self { engine: self.engine.device(device), ..self }
    }

    /// As [`EngineBuilder::devices`], for [`load`](Self::load).
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { engine: self.engine.devices(devices), ..self }
    }

    /// Leaves all layers to the [`Worker`](crate::Worker)s of a swarm, and reads only the headers
    /// of the weights here. Waking waits up to 30 s for workers that cover the model.
    #[cfg(feature = "swarm")]
    pub fn swarm(self, swarm: crate::Swarm) -> Self {
        Self { swarm: Some(swarm), ..self }
    }

    /// As [`EngineBuilder::threads`], for [`load`](Self::load).
    pub fn threads(self, count: usize) -> Self {
        Self { engine: self.engine.threads(count), ..self }
    }

    /// As [`EngineBuilder::memory_limit`], for [`load`](Self::load).
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { engine: self.engine.memory_limit(bytes), ..self }
    }

    /// Cuts the context to this many tokens, which may not exceed the model's own.
    pub fn max_context(self, tokens: usize) -> Self {
        Self { max_context: Some(tokens), ..self }
    }

    /// The cache that it has whenever it is awake, used or not. It is rounded up to whole slabs,
    /// within the cap. The default is one slab.
    pub fn cache_floor(self, bytes: usize) -> Self {
        Self { cache_floor: bytes, ..self }
    }

    /// The most cache that it may have. That may cut its context.
    pub fn cache_cap(self, bytes: usize) -> Self {
        Self { cache_cap: bytes, ..self }
    }

    /// Wakes it when it is opened, and never puts it to sleep.
    pub fn pinned(self, pinned: bool) -> Self {
        Self { pinned, ..self }
    }

    /// Makes logprobs the same bits in any batch and from the prefix cache, at some cost in speed.
    /// On the CPU they always are.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Refuses to download anything.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// The [`Request::temperature`] of requests that set none, in place of the checkpoint's.
    pub fn default_temperature(mut self, temperature: f32) -> Self {
        self.defaults.temperature = Some(temperature);
        self
    }

    /// The [`Request::top_k`] of requests that set none, in place of the checkpoint's.
    pub fn default_top_k(mut self, top_k: u32) -> Self {
        self.defaults.top_k = Some(top_k);
        self
    }

    /// The [`Request::top_p`] of requests that set none, in place of the checkpoint's.
    pub fn default_top_p(mut self, top_p: f32) -> Self {
        self.defaults.top_p = Some(top_p);
        self
    }

    /// The [`Request::min_p`] of requests that set none, in place of the checkpoint's.
    pub fn default_min_p(mut self, min_p: f32) -> Self {
        self.defaults.min_p = Some(min_p);
        self
    }

    /// The [`Request::repetition_penalty`] of requests that set none, in place of the checkpoint's.
    pub fn default_repetition_penalty(mut self, repetition_penalty: f32) -> Self {
        self.defaults.repetition_penalty = Some(repetition_penalty);
        self
    }

    /// The [`Request::max_tokens`] of requests that set none, in place of the checkpoint's.
    pub fn default_max_tokens(mut self, max_tokens: usize) -> Self {
        self.defaults.max_tokens = Some(max_tokens);
        self
    }

    /// The format of the cache. The default is `f16`, but that of the weights on CUDA.
    pub fn kv_type(self, kv_type: KvType) -> Self {
        Self { kv_type: Some(kv_type), ..self }
    }

    /// Quantises the weights of a floating-point checkpoint as they are loaded.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantization: Some(quantization), ..self }
    }

    /// Guesses the next tokens and checks several in one step, while few requests run and the
    /// guesses hold. Answers are those of plain decoding wherever the kernels are invariant.
    pub fn speculate(self, speculation: Speculation) -> Self {
        Self { speculation: Some(speculation), ..self }
    }

    /// Uses a `tokenizer.json`, or the one in a folder, in place of the model's own tokenizer.
    pub fn tokenizer(self, path: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(path.into()), ..self }
    }

    /// Uses a Jinja file, or the `chat_template` of a `.json` file, in place of the model's own.
    pub fn chat_template(self, path: impl Into<PathBuf>) -> Self {
        Self { chat_template: Some(path.into()), ..self }
    }

    /// Reads tool calls in this format, in place of the one that the chat template shows.
    pub fn tool_format(self, format: ToolFormat) -> Self {
        Self { tool_format: Some(format), ..self }
    }

    /// Is called again and again while a file is downloaded.
    pub fn on_download(self, report: impl Fn(&Download) + Send + Sync + 'static) -> Self {
        Self { on_download: Box::new(report), ..self }
    }

    /// Starts an engine for this model alone, downloads what is missing and loads the weights.
    pub fn load(mut self) -> Result<Model> {
        let model = std::mem::take(&mut self.engine).build()?.open(self)?;
        model.wake().map(|()| model)
    }
}

/// As [`ModelBuilder::max_context`], for a model of any context: a shorter one stays as it is.
pub fn context_ceiling(model: ModelBuilder, tokens: usize) -> ModelBuilder {
    ModelBuilder { context_ceiling: Some(tokens), ..model }
}

/// Even a pinned model is only checked when it is opened. The caller goes on to `wake_if_room`.
pub fn asleep(model: ModelBuilder) -> ModelBuilder {
    ModelBuilder { starts_asleep: true, ..model }
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelBuilder").field("source", &self.source).finish_non_exhaustive()
    }
}
