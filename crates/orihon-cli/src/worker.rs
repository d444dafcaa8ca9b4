//! `orihon worker`: some layers of a model, for the fronts of a swarm.

use std::net::ToSocketAddrs;
use std::ops::Range;

use anyhow::{Context, Result};
use clap::Args;

use crate::options::{MODEL_HELP, SingleDeviceOptions, SwarmOptions};

#[derive(Args)]
#[command(mut_arg("swarm_key", |key| key.required(true)))]
#[command(after_help = "Its fronts have to be given the same --quantize.")]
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
    #[command(flatten)]
    swarm: SwarmOptions,
    #[command(flatten)]
    loading: SingleDeviceOptions,
}

#[derive(Clone)]
struct Layers(Option<Range<usize>>);

fn parse_layers(text: &str) -> Result<Layers, &'static str> {
    let span = || {
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?))
    };
    if text == "auto" { Some(None) } else { span().map(Some) }
        .map(Layers)
        .ok_or("expected A..B, such as 0..16, or auto")
}

impl Worker {
    pub fn execute(self) -> Result<()> {
        let address =
            (self.host.as_str(), self.port).to_socket_addrs().ok().and_then(|mut all| all.next());
        let address =
            address.with_context(|| format!("{} is no address of this machine", self.host))?;
        let model = self.swarm.added_to(self.loading.alone(&self.model))?;
        let worker = orihon::Worker::start(model, self.layers.0, address)?;
        tracing::info!("serving layers {:?} on {}", worker.layers(), worker.address());
        Err(worker.wait().into())
    }
}
