//! `orihon serve`: its options, and from them the engine and the models on offer.

mod config;
mod listen;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use orihon::{Engine, EngineBuilder, ToolFormat, internal};
use tokio::net::TcpListener;

use crate::options::{GeneratorOptions, HOST_MEMORY_HELP, MODEL_HELP, TemplateOptions};
use crate::server::{Access, Catalog, Offer, Rules};
use crate::settings::ModelSettings;
use crate::units::{parse_seconds, parse_size};

/// Enough that a few huge prompts keep no small one waiting for the tokenizer.
const TEXT_THREADS: usize = 8;

#[derive(Args)]
pub struct Serve {
    #[arg(value_name = "[NAME=]MODEL", value_parser = parse_named)]
    #[arg(help = format!("{MODEL_HELP}. Requests ask for it by NAME, or else as it is written \
        [default: all that `orihon list` shows]"))]
    models: Vec<(String, ModelSettings)>,
    /// A TOML file of more models, each with its own settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Let /models/load name new sources and files
    #[arg(long)]
    allow_load: bool,
    /// The most sequences of one model that may be waiting, running or unread
    #[arg(long, value_name = "N", default_value = "4096")]
    max_queue: NonZeroU32,
    /// How long a stream may be silent before it sends an empty event
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_heartbeat)]
    heartbeat: Duration,
    /// How long running requests may go on after SIGTERM or SIGINT
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    shutdown_grace: Duration,
    /// How models write tool calls: hermes, qwen-xml, llama3, mistral, mistral-json, gemma,
    /// function-gemma, deepseek, deepseek-v3 or harmony [default: as the chat template shows]
    #[arg(long, value_name = "FORMAT")]
    tool_format: Option<ToolFormat>,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    options: GeneratorOptions,
    #[command(flatten)]
    template: TemplateOptions,
    #[command(flatten)]
    idle: IdleOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Idle models")]
struct IdleOptions {
    /// Give back a model's cached prefixes after this long without requests [default: 1800]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    cache_idle: Option<Duration>,
    /// Put a model to sleep after this long without requests [default: 900]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    sleep_idle: Option<Duration>,
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help = HOST_MEMORY_HELP)]
    host_memory: Option<usize>,
}

fn parse_named(text: &str) -> Result<(String, ModelSettings)> {
    let split = text.split_once('=').filter(|_| !Path::new(text).exists());
    let (name, source) = split.unwrap_or((text, text));
    ensure!(!name.is_empty() && !source.is_empty(), "expected MODEL or NAME=MODEL");
    Ok(named(name, &config::at_home(source.as_ref()).to_string_lossy()))
}

fn named(name: &str, source: &str) -> (String, ModelSettings) {
    (name.into(), ModelSettings { source: Some(source.into()), ..ModelSettings::default() })
}

fn parse_heartbeat(text: &str) -> Result<Duration, &'static str> {
    let period = parse_seconds(text)?;
    (period >= Duration::from_millis(1)).then_some(period).ok_or("expected at least 0.001 seconds")
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        let offers = self.offers()?;
        // One thread does all the I/O, and leaves the cores to the kernels.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(TEXT_THREADS)
            .build()?;
        let listener = runtime
            .block_on(TcpListener::bind((self.host.as_str(), self.port)))
            .with_context(|| format!("cannot listen on {}, port {}", self.host, self.port))?;
        let given = self.defaults();
        if offers.len() > 1 && (given.speculate.is_some() || given.quantize.is_some()) {
            tracing::info!(
                "--speculate and --quantize apply to every model; in --config, \"none\" spares one"
            );
        }
        let catalog = Catalog::new(self.engine()?, self.rules()?, offers)?;
        if !self.offers_the_disk() {
            catalog.fill()?;
        }
        runtime.block_on(listen::listen(
            listener,
            catalog,
            self.access.known_as(self.host),
            self.shutdown_grace,
        ))
    }

    fn offers_the_disk(&self) -> bool {
        self.models.is_empty() && self.config.is_none()
    }

    fn offers(&self) -> Result<Vec<Offer>> {
        let mut models = self.models.clone();
        if let Some(path) = &self.config {
            models.extend(config::read(path).with_context(|| path.display().to_string())?);
        }
        let defaults = self.defaults();
        ensure!(
            models.len() == 1 || defaults.replaced_file().is_none(),
            "--chat-template, --tokenizer and a draft model belong to one model, so they need a \
             single MODEL: --config sets them for each"
        );
        ensure!(
            !(self.offers_the_disk() && self.options.loading.swarm.is_given()),
            "a front needs the MODEL that its workers have"
        );
        if self.offers_the_disk() {
            let found = internal::local_models()?;
            let sources = Vec::from_iter(found.iter().map(|model| &*model.source));
            tracing::info!("offering the models on this disk: {sources:?}");
            models.extend(found.iter().map(|model| named(&model.source, &model.source)));
        }
        if models.is_empty() {
            tracing::warn!("there are no models to offer: name a MODEL, or `orihon pull` one");
        }
        let offer = |(name, settings): (_, ModelSettings)| Offer::new(name, settings.or(&defaults));
        Ok(models.into_iter().map(offer).collect())
    }

    fn defaults(&self) -> ModelSettings {
        let given = self.template.added_to(self.options.settings());
        ModelSettings {
            max_context: None,
            context_ceiling: given.max_context,
            tool_format: self.tool_format,
            ..given
        }
    }

    fn engine(&self) -> Result<Engine> {
        let IdleOptions { cache_idle, sleep_idle, host_memory } = self.idle;
        let builder =
            cache_idle.into_iter().fold(self.options.loading.engine(), EngineBuilder::cache_idle);
        let builder = sleep_idle.into_iter().fold(builder, EngineBuilder::sleep_idle);
        Ok(host_memory.into_iter().fold(builder, EngineBuilder::host_memory).build()?)
    }

    fn rules(&self) -> Result<Rules> {
        let given = self.defaults();
        let speculate = given.speculate.clone().filter(|_| given.draft().is_none());
        let defaults = ModelSettings { chat_template: None, tokenizer: None, speculate, ..given };
        Ok(Rules {
            swarm: self.options.loading.swarm.swarm()?,
            defaults,
            allow_load: self.allow_load,
            offline: self.offers_the_disk(),
            max_queue: self.max_queue.get(),
            heartbeat: self.heartbeat,
        })
    }
}
