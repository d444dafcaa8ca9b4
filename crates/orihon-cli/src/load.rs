//! The options that the commands share, and loading a model with them.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use clap::{ArgAction, Args};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use orihon::{Device, Download, Engine, EngineBuilder, KvType, Model, ModelBuilder, Quantization};

use crate::settings::ModelSettings;
use crate::swarm::SwarmOptions;
use crate::terminal;

pub const MODEL_HELP: &str = "A hub id ORG/REPO[@REVISION][:QUANT], a folder, a GGUF file, \
    ollama:NAME[:TAG], or random:SHAPE[:SEED]";
const EXPECTED_SIZE: &str = "expected a size such as 600MiB or 8GB";

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// Where to compute: auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, default_value_t)]
    pub device: Device,
    /// CPU threads [default: one for each core that the process may use]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct LoadOptions {
    /// Where to compute: auto, cpu, cuda[:N] or wgpu[:N]. Several, with commas, split the layers
    #[arg(long, default_value = "auto", value_delimiter = ',', action = ArgAction::Set)]
    pub device: Vec<Device>,
    /// CPU threads [default: one for each core that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Cut the context to this many tokens [default: the model's own]
    #[arg(long, value_name = "TOKENS", help_heading = "Model")]
    max_context: Option<usize>,
    /// The most memory for weights, buffers and cache, such as 600MiB or 8GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    pub memory_limit: Option<usize>,
    /// Guess tokens ahead: from repeats in the text, or with a smaller model of the same vocabulary
    #[arg(long, value_name = "ngram|MODEL", help_heading = "Model")]
    pub speculate: Option<String>,
    /// Give the same logprobs, bit for bit, in any batch. The CPU always does
    #[arg(long)]
    deterministic: bool,
    #[command(flatten)]
    checkpoint: CheckpointOptions,
    #[command(flatten)]
    pub swarm: SwarmOptions,
}

/// The options that do not depend on a device.
#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct CheckpointOptions {
    /// Quantise floating-point weights as they load: fp8, q8_0, q4_0 or q4_k
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// The cache's format: f16, bf16, f32, fp8 or q8_0, as far as the device has it [default: f16, but the weights' on CUDA]
    #[arg(long, value_name = "TYPE")]
    kv_type: Option<KvType>,
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// A tokenizer.json or its folder, in place of the model's own tokenizer
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
}

impl LoadOptions {
    pub fn settings(&self) -> ModelSettings {
        let (max_context, speculate) = (self.max_context, self.speculate.clone());
        let deterministic = Some(self.deterministic);
        ModelSettings { max_context, speculate, deterministic, ..self.checkpoint.settings() }
    }

    /// A front computes nothing, so it opens no GPU.
    fn devices(&self) -> Vec<Device> {
        if !self.swarm.is_given() {
            return self.device.clone();
        }
        if self.device != [Device::Auto] || self.threads.is_some() || self.memory_limit.is_some() {
            tracing::warn!(
                "--device, --threads and --memory-limit mean nothing to a front: give them to its workers"
            );
        }
        vec![Device::Cpu]
    }

    pub fn engine(&self) -> EngineBuilder {
        let builder = Engine::builder().devices(self.devices());
        let threads = self.threads.map(NonZeroUsize::get);
        let builder = threads.into_iter().fold(builder, EngineBuilder::threads);
        self.memory_limit.into_iter().fold(builder, EngineBuilder::memory_limit)
    }

    /// A model with the device to itself.
    pub fn load(&self, source: &str) -> Result<Model> {
        let builder = self.settings().apply(builder(source)).devices(self.devices());
        let builder = self.swarm.swarm()?.into_iter().fold(builder, ModelBuilder::swarm);
        let threads = self.threads.map(NonZeroUsize::get);
        let builder = threads.into_iter().fold(builder, ModelBuilder::threads);
        Ok(self.memory_limit.into_iter().fold(builder, ModelBuilder::memory_limit).load()?)
    }
}

impl CheckpointOptions {
    pub fn settings(&self) -> ModelSettings {
        let Self { quantize, kv_type, chat_template, tokenizer } = self.clone();
        let quantize = quantize.map(Some);
        ModelSettings { quantize, kv_type, chat_template, tokenizer, ..ModelSettings::default() }
    }
}

/// One that shows the progress of its downloads.
pub fn builder(source: &str) -> ModelBuilder {
    let bar = DownloadBar::default();
    Model::builder(source).on_download(move |download| bar.update(download))
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::parse_size(text).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or(EXPECTED_SIZE)
}

pub fn parse_limit(text: &str) -> Result<usize, &'static str> {
    // A small number without a unit is meant as a share, or as gigabytes.
    let least = if text.parse::<f64>().is_ok() { 1 << 20 } else { 1 };
    parse_size(text).ok().filter(|&bytes| bytes >= least).ok_or(EXPECTED_SIZE)
}

/// The progress of the file that is being downloaded.
#[derive(Default)]
struct DownloadBar(Mutex<Option<(String, ProgressBar)>>);

impl DownloadBar {
    fn update(&self, download: &Download) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(file, _)| file != download.file());
        let (_, bar) =
            current.get_or_insert_with(|| (download.file().into(), Self::start(download.file())));
        bar.set_position(download.done_bytes());
        if let Some(total) = download.total_bytes() {
            bar.set_length(total);
            if download.done_bytes() >= total {
                bar.finish_and_clear();
            }
        }
    }

    /// The line is for logs, where no bar is drawn.
    fn start(file: &str) -> ProgressBar {
        terminal::note(format_args!("Downloading {file}"));
        let layout = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(layout).expect("the layout is valid");
        ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_and_decimal_units() {
        assert_eq!(parse_limit("600MiB"), Ok(600 << 20));
        assert_eq!(parse_limit("8GB"), Ok(8_000_000_000));
        assert_eq!(parse_limit("1.5 gib"), Ok(3 << 29));
        for text in ["", "0", "0.9", "8", "-1GB", "lots", "8 parsecs", "99999999EiB"] {
            assert!(parse_limit(text).is_err(), "{text}");
        }
    }
}
