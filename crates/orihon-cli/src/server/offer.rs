//! One model on offer: its names and settings, and once it is opened, its queue.

use std::iter;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use orihon::{Model, ModelBuilder, internal};
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

use super::metrics::Meters;
use super::{Catalog, Failure, Result, Rules, unix_time};
use crate::download::builder;
use crate::settings::ModelSettings;

pub struct Offer {
    pub name: String,
    pub settings: ModelSettings,
    pub created: u64,
    /// Lets a crowd of first requests wait for one opening, without a thread each.
    pub opening: Arc<Mutex<()>>,
    served: OnceLock<Arc<Served>>,
}

/// An opened model. Requests hold it, so that it outlives its offer until they finish.
pub struct Served {
    pub name: String,
    pub model: Model,
    /// The setting, which replaces the default of an API.
    pub max_tokens: Option<usize>,
    pub heartbeat: Duration,
    pub cut_off: Arc<Notify>,
    pub meters: Meters,
    max_queue: u32,
    queue: Arc<Semaphore>,
}

impl Offer {
    pub fn new(name: String, settings: ModelSettings) -> Self {
        let (opening, served) = Default::default();
        Self { name, settings, created: unix_time(), opening, served }
    }

    /// Its own name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        iter::once(&self.name).chain(self.settings.aliases.iter().flatten())
    }

    pub fn served(&self) -> Option<&Arc<Served>> {
        self.served.get()
    }

    /// Blocks the first time, while the checkpoint is fetched and checked. It loads no weights.
    pub fn open(&self, catalog: &Catalog) -> orihon::Result<&Arc<Served>> {
        if let Some(served) = self.served() {
            return Ok(served);
        }
        let Rules { offline, max_queue, heartbeat, .. } = catalog.rules;
        let source = self.settings.source.as_ref().unwrap_or(&self.name);
        let builder = self.settings.apply(builder(source)).name(&self.name).offline(offline);
        let builder = catalog.rules.swarm.clone().into_iter().fold(builder, ModelBuilder::swarm);
        let served = Served {
            name: self.name.clone(),
            model: catalog.engine.open(internal::asleep(builder))?,
            max_tokens: self.settings.max_tokens.map(NonZeroUsize::get),
            heartbeat,
            cut_off: catalog.cut_off.clone(),
            meters: Meters::default(),
            max_queue,
            queue: Arc::new(Semaphore::new(max_queue as usize)),
        };
        Ok(self.served.get_or_init(|| served.into()))
    }
}

impl Served {
    pub fn ensure_healthy(&self) -> Result<()> {
        let Some(fault) = self.model.fault() else { return Ok(()) };
        let message = format!("the model {:?} cannot answer: {fault}", self.name);
        Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message))
    }

    /// Holds places in the queue until the result is dropped.
    pub fn admit(&self, sequences: u32) -> Result<OwnedSemaphorePermit> {
        self.ensure_healthy()?;
        let (name, most) = (&self.name, self.max_queue);
        if sequences > most {
            let message =
                format!("the request has {sequences} sequences, and the queue holds {most}");
            return Err(Failure::new(StatusCode::BAD_REQUEST, message));
        }
        Arc::clone(&self.queue).try_acquire_many_owned(sequences).map_err(|_| {
            self.meters.refused.inc();
            let message =
                format!("the queue of {name:?} is full, at {most} sequences: try again soon");
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
        })
    }
}
