//! A process's share of a model, for the fronts of a swarm.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;

use super::ModelBuilder;
use super::opening::fit_vocabulary;
use super::placing::Site;
use crate::backend::StageOptions;
use crate::bytes::Bytes;
use crate::error::require;
use crate::memory::Pool;
use crate::ops::Program;
use crate::swarm::{self, BLOCK_TOKENS, Card, Host, Identity, Node, Running};
use crate::text::Tokenizer;
use crate::{Device, Error, Result};

/// Computes some layers of a model for the fronts of a [`Swarm`](crate::Swarm), until it is dropped.
///
/// A front is a model that was opened with [`ModelBuilder::swarm`].
///
/// ```
/// use orihon::{Device, Model, Request, Swarm, SwarmKey, Worker};
///
/// let source = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let source = "../../fixtures/llama";
/// let model = || Model::builder(source).device(Device::Cpu).threads(1);
/// let swarm = Swarm::new(SwarmKey::generate()?);
/// let worker = Worker::start(model().swarm(swarm.clone()), None, ([127, 0, 0, 1], 0).into())?;
///
/// let front = model().swarm(swarm.peer(worker.address().to_string())).load()?;
/// let answer = front.generate(&Request::text("Once upon a time").max_tokens(4))?;
/// assert!(!answer.collect::<Result<Vec<_>, _>>()?.is_empty());
/// # Ok::<(), orihon::Error>(())
/// ```
pub struct Worker {
    /// Dropped first, so that no more work comes.
    node: Node,
    host: Running,
    layers: Range<usize>,
}

impl Worker {
    /// Listens on `address`, joins the model's [`swarm`](ModelBuilder::swarm), and downloads and
    /// loads `layers`. With `None` it takes the least-covered layers that fit its memory.
    ///
    /// Of the model's settings it takes the source, the tokenizer, the device, threads, the memory limit, the
    /// cache's type and cap, quantisation and determinism. The others belong to the front.
    pub fn start(
        model: ModelBuilder,
        layers: Option<Range<usize>>,
        address: SocketAddr,
    ) -> Result<Self> {
        let swarm = model.swarm.as_ref().ok_or_else(|| Error::invalid("a worker needs a swarm"))?;
        require!(model.engine.has_one_device(), "a worker has one device: start another for each");
        let (backend, ceiling) = model.engine.open_first()?;
        model.check_cache_type(&*backend)?;
        let (orders, inbox) = swarm::orders();
        let node = Node::worker(swarm, address, orders.clone())?;

        let checkpoint = model.open(model.fetch(true))?;
        let (tokenizer, mut outline) =
            (Tokenizer::load(&checkpoint)?, model.architecture(&checkpoint, Some(0..0))?);
        let vocabulary = fit_vocabulary(&mut outline.program, &tokenizer);
        let identity = model.identity(&checkpoint, &outline.program, vocabulary)?;
        // Prefixes fill whatever they are given, and the host's memory is not ours alone.
        let is_shared = backend.shares_the_host() && !ceiling.is_fixed();
        let pools =
            [Pool::for_stages(backend.device(), ceiling.bytes())?, Pool::new(Device::Cpu, 0)?];
        let options = StageOptions {
            kv_type: model.kv_type.map(|kind| kind.0),
            context: outline.context,
            deterministic: model.deterministic,
            cache_cap: model.cache_cap.min(ceiling.bytes() >> u32::from(is_shared)),
            ..StageOptions::within(&pools[0], &pools[1], ceiling.bytes())?
        };
        let site = Site { backend: &*backend, options };
        let layers =
            layers.map_or_else(|| choose(&node, &identity, &outline.program, &site), Ok)?;
        outline.program.slice(layers.clone())?;
        let card = Card { identity, layers: Some(layers.clone()), offer: None };
        node.announce(card.clone());

        let mut program = model.architecture(&checkpoint, Some(layers.clone()))?.program;
        fit_vocabulary(&mut program, &tokenizer);
        let part = site.part(&program, layers.clone(), Some(BLOCK_TOKENS))?;
        require!(
            !part.stage.calibrates(),
            "a worker cannot take the scales for an fp8 cache on a GPU"
        );
        let size = Bytes(part.stage.needs().weight_bytes);
        let (host, offer) = Host::wake(part, &program, &layers)?;
        tracing::info!(
            "loaded {size} on {}; a token takes {:.1?}",
            backend.describe(),
            offer.step_time
        );
        let host = host.start(orders, inbox)?;
        node.announce(Card { offer: Some(offer), ..card });
        Ok(Self { node, host, layers })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.node.address.expect("a worker listens")
    }

    /// The layers that it holds.
    pub fn layers(&self) -> Range<usize> {
        self.layers.clone()
    }

    /// The cache that it holds for all fronts. It waits for the step that is running.
    pub fn cache_bytes(&self) -> usize {
        self.host.cache_bytes()
    }

    /// Serves until its device fails, and returns that fault.
    pub fn wait(mut self) -> Error {
        self.host.wait()
    }
}

fn choose(
    node: &Node,
    identity: &Identity,
    program: &Program,
    site: &Site,
) -> Result<Range<usize>> {
    let (taken, cuts) = (node.take_turn(identity), program.cuts());
    let wanted = swarm::least_covered(&taken, program.layers.len());
    let ends =
        Vec::from_iter(cuts.into_iter().filter(|&cut| wanted.start < cut && cut <= wanted.end));
    // If not even the first fits, loading it says by how much.
    let fitting = &ends[..site.fitting(program, wanted.start, &ends).max(1).min(ends.len())];
    let meets = |end: &&usize| **end == wanted.end || taken.iter().any(|span| span.start == **end);
    let end = fitting.iter().rfind(meets).or(fitting.last());
    Ok(wanted.start
        ..*end.ok_or_else(|| Error::invalid(format!("layers {wanted:?} cannot stand alone")))?)
}

/// Has a worker fail one step, to test what is built on it.
pub fn fail_next_step(worker: &Worker) {
    worker.host.fail_next_step();
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("address", &self.address())
            .field("layers", &self.layers)
            .finish()
    }
}
