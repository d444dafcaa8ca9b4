//! The options that commands share. They come in small groups, so that no command takes one that
//! it has no use for.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{ArgAction, Args};
use orihon::{Device, Engine, EngineBuilder, KvType, Model, ModelBuilder, Quantization, Swarm};

use crate::download::builder;
use crate::settings::ModelSettings;
use crate::units::parse_limit;

pub const MODEL_HELP: &str = "A hub id ORG/REPO[@REVISION][:QUANT], a folder, a GGUF file, \
    ollama:NAME[:TAG], or random:SHAPE[:SEED]";
pub const HOST_MEMORY_HELP: &str =
    "The most host memory for the models that sleep beside a GPU [default: half of what is free]";
const THREADS_HELP: &str = "CPU threads [default: one for each core that the process may use]";

/// For a whole model, wherever its layers are.
#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct LoadOptions {
    /// Where to compute: auto, cpu, cuda[:N] or wgpu[:N]. Several, with commas, split the layers
    #[arg(long, default_value = "auto", value_delimiter = ',', action = ArgAction::Set)]
    device: Vec<Device>,
    #[arg(long, value_name = "N", help = THREADS_HELP)]
    threads: Option<NonZeroUsize>,
    /// Cut the context to this many tokens [default: the model's own]
    #[arg(long, value_name = "N", help_heading = "Model")]
    max_context: Option<usize>,
    #[command(flatten)]
    compute: ComputeOptions,
    #[command(flatten)]
    formats: FormatOptions,
    #[command(flatten)]
    pub swarm: SwarmOptions,
}

/// The same for a model that generates text.
#[derive(Args)]
pub struct GeneratorOptions {
    /// Guess tokens ahead: from repeats in the text, or with a smaller model of the same vocabulary
    #[arg(long, value_name = "ngram|MODEL", help_heading = "Model")]
    pub speculate: Option<String>,
    #[command(flatten)]
    pub loading: LoadOptions,
}

/// For models, or some of their layers, on a single device.
#[derive(Args)]
pub struct SingleDeviceOptions {
    #[command(flatten)]
    pub hardware: DeviceOptions,
    #[command(flatten)]
    compute: ComputeOptions,
    #[command(flatten)]
    formats: FormatOptions,
}

/// For other work on a single device.
#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// Where to compute: auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, default_value_t)]
    pub device: Device,
    #[arg(long, value_name = "N", help = THREADS_HELP)]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
struct ComputeOptions {
    /// The most memory for weights, buffers and cache, such as 600MiB or 8GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_limit: Option<usize>,
    /// Give the same logprobs, bit for bit, in any batch. The CPU always does
    #[arg(long)]
    deterministic: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct TemplateOptions {
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct FormatOptions {
    /// Quantise floating-point weights as they load: fp8, q8_0, q4_0 or q4_k
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// The cache's format: f16, bf16, f32, fp8 or q8_0, as far as the device has it [default: f16, but the weights' on CUDA]
    #[arg(long, value_name = "TYPE")]
    kv_type: Option<KvType>,
    /// A tokenizer.json or its folder, in place of the model's own tokenizer
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Swarm")]
pub struct SwarmOptions {
    /// A worker of the swarm, through which the others are found. It may be repeated
    #[arg(long, value_name = "HOST:PORT", requires = "swarm_key")]
    peer: Vec<String>,
    /// The swarm's key, as `orihon keygen` writes it
    #[arg(long, value_name = "FILE")]
    swarm_key: Option<PathBuf>,
}

impl LoadOptions {
    pub fn settings(&self) -> ModelSettings {
        ModelSettings { max_context: self.max_context, ..self.compute.settings(&self.formats) }
    }

    pub fn engine(&self) -> EngineBuilder {
        self.compute.engine(self.devices(), self.threads)
    }

    /// A model with the device to itself.
    pub fn load(&self, source: &str) -> Result<Model> {
        self.load_with(source, &self.settings())
    }

    /// The same, with these settings in place of its own.
    pub fn load_with(&self, source: &str, settings: &ModelSettings) -> Result<Model> {
        let model =
            self.compute.alone(settings.apply(builder(source)), self.devices(), self.threads);
        Ok(self.swarm.added_to(model)?.load()?)
    }

    /// A front computes nothing, so it opens no GPU.
    fn devices(&self) -> Vec<Device> {
        if !self.swarm.is_given() {
            return self.device.clone();
        }
        if self.device != [Device::Auto]
            || self.threads.is_some()
            || self.compute.memory_limit.is_some()
        {
            tracing::warn!(
                "--device, --threads and --memory-limit mean nothing to a front: give them to its workers"
            );
        }
        vec![Device::Cpu]
    }
}

impl GeneratorOptions {
    pub fn settings(&self) -> ModelSettings {
        ModelSettings { speculate: self.speculate.clone(), ..self.loading.settings() }
    }

    pub fn load(&self, source: &str) -> Result<Model> {
        self.loading.load_with(source, &self.settings())
    }
}

impl SingleDeviceOptions {
    pub fn engine(&self) -> EngineBuilder {
        self.compute.engine([self.hardware.device], self.hardware.threads)
    }

    /// For an engine that several share.
    pub fn model(&self, source: &str) -> ModelBuilder {
        self.compute.settings(&self.formats).apply(builder(source))
    }

    /// With an engine of its own.
    pub fn alone(&self, source: &str) -> ModelBuilder {
        self.compute.alone(self.model(source), [self.hardware.device], self.hardware.threads)
    }
}

impl ComputeOptions {
    fn settings(&self, formats: &FormatOptions) -> ModelSettings {
        ModelSettings { deterministic: Some(self.deterministic), ..formats.settings() }
    }

    fn engine(
        &self,
        devices: impl IntoIterator<Item = Device>,
        threads: Option<NonZeroUsize>,
    ) -> EngineBuilder {
        let engine = Engine::builder().devices(devices);
        let engine =
            threads.map(NonZeroUsize::get).into_iter().fold(engine, EngineBuilder::threads);
        self.memory_limit.into_iter().fold(engine, EngineBuilder::memory_limit)
    }

    /// Gives `model` an engine of its own.
    fn alone(
        &self,
        model: ModelBuilder,
        devices: impl IntoIterator<Item = Device>,
        threads: Option<NonZeroUsize>,
    ) -> ModelBuilder {
        let model = model.devices(devices);
        let model = threads.map(NonZeroUsize::get).into_iter().fold(model, ModelBuilder::threads);
        self.memory_limit.into_iter().fold(model, ModelBuilder::memory_limit)
    }
}

impl TemplateOptions {
    pub fn added_to(&self, settings: ModelSettings) -> ModelSettings {
        ModelSettings { chat_template: self.chat_template.clone(), ..settings }
    }
}

impl FormatOptions {
    pub fn settings(&self) -> ModelSettings {
        ModelSettings {
            quantize: self.quantize.map(Some),
            kv_type: self.kv_type,
            tokenizer: self.tokenizer.clone(),
            ..ModelSettings::default()
        }
    }
}

impl SwarmOptions {
    pub fn is_given(&self) -> bool {
        self.swarm_key.is_some()
    }

    pub fn added_to(&self, model: ModelBuilder) -> Result<ModelBuilder> {
        Ok(self.swarm()?.into_iter().fold(model, ModelBuilder::swarm))
    }

    pub fn swarm(&self) -> Result<Option<Swarm>> {
        let Some(path) = &self.swarm_key else { return Ok(None) };
        let key = fs::read_to_string(path)
            .map_err(anyhow::Error::from)
            .and_then(|text| Ok(text.parse()?));
        let key = key.with_context(|| format!("cannot read the swarm key {}", path.display()))?;
        Ok(Some(self.peer.iter().fold(Swarm::new(key), Swarm::peer)))
    }
}
