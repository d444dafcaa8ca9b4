//! `orihon worker`, `orihon keygen`, and the options that name a swarm.

use std::fs::{self, File};
use std::io::Write;
use std::net::ToSocketAddrs;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use orihon::{KvType, ModelBuilder, Quantization, Swarm, SwarmKey};

use crate::load::{DeviceOptions, MODEL_HELP, builder, parse_limit};

#[derive(Args, Clone)]
#[command(next_help_heading = "Swarm")]
pub struct SwarmOptions {
    /// A worker of the swarm, through which the others are found. It may be repeated
    #[arg(long, value_name = "HOST:PORT", requires = "swarm_key")]
    peer: Vec<String>,
    /// The swarm's key, as `orihon keygen` writes it
    #[arg(long, value_name = "FILE")]
    swarm_key: Option<PathBuf>,
}

#[derive(Args)]
#[command(mut_arg("swarm_key", |key| key.required(true)))]
pub struct Worker {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The layers from A up to but without B; or auto, for the least-covered ones that fit
    #[arg(long, value_name = "A..B|auto", default_value = "auto", value_parser = parse_layers)]
    layers: Layers,
    /// The address to listen on; other machines need 0.0.0.0 or the like
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 7600)]
    port: u16,
    /// Quantise floating-point weights as they load: fp8, q8_0, q4_0 or q4_k. Fronts have to name the same type
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// A tokenizer.json, or a folder with one, in place of the model's own
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    swarm: SwarmOptions,
    #[command(flatten)]
    hardware: DeviceOptions,
    /// The most memory for weights, buffers and cache [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_limit: Option<usize>,
    /// The cache's format: f16, bf16, f32, fp8 or q8_0, as far as the device has it
    #[arg(long, value_name = "TYPE")]
    kv_type: Option<KvType>,
    /// Give the same bits in any batch. The CPU always does
    #[arg(long)]
    deterministic: bool,
}

#[derive(Clone)]
struct Layers(Option<Range<usize>>);

#[derive(Args)]
pub struct Keygen {
    /// Where to write it. An existing file is left alone
    file: PathBuf,
}

fn parse_layers(text: &str) -> Result<Layers, &'static str> {
    let span = || {
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?))
    };
    if text == "auto" { Some(None) } else { span().map(Some) }
        .map(Layers)
        .ok_or("expected A..B, such as 0..16, or auto")
}

impl SwarmOptions {
    pub fn is_given(&self) -> bool {
        self.swarm_key.is_some()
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

impl Worker {
    pub fn execute(self) -> Result<()> {
        let address =
            (self.host.as_str(), self.port).to_socket_addrs().ok().and_then(|mut all| all.next());
        let address =
            address.with_context(|| format!("{} is no address of this machine", self.host))?;
        let model =
            builder(&self.model).device(self.hardware.device).deterministic(self.deterministic);
        let model = self
            .hardware
            .threads
            .map(NonZeroUsize::get)
            .into_iter()
            .fold(model, ModelBuilder::threads);
        let model = self.memory_limit.into_iter().fold(model, ModelBuilder::memory_limit);
        let model = self.quantize.into_iter().fold(model, ModelBuilder::quantize);
        let model = self.kv_type.into_iter().fold(model, ModelBuilder::kv_type);
        let model = self.tokenizer.into_iter().fold(model, ModelBuilder::tokenizer);
        let model = self.swarm.swarm()?.into_iter().fold(model, ModelBuilder::swarm);
        let worker = orihon::Worker::start(model, self.layers.0, address)?;
        tracing::info!("serving layers {:?} on {}", worker.layers(), worker.address());
        Err(worker.wait().into())
    }
}

impl Keygen {
    pub fn execute(self) -> Result<()> {
        let (key, mut options) = (SwarmKey::generate()?, File::options());
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(&self.file);
        let written = file.and_then(|mut file| file.write_all(key.to_file_text().as_bytes()));
        written.with_context(|| format!("cannot write {}", self.file.display()))
    }
}
