//! One model on offer: its names and settings, and once it is opened, its queue.

use std::iter;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::StatusCode;
use orihon::{Engine, Model};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::{Failure, Result};
use crate::load::builder;
use crate::settings::ModelSettings;

/// The most sequences of one model that may be waiting, running or unread.
const MAX_QUEUED_SEQUENCES: usize = 4096;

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

    /// Blocks the first time, while the checkpoint is fetched and checked.
    pub fn open(&self, engine: &Engine, offline: bool) -> orihon::Result<&Arc<Served>> {
        if let Some(served) = self.served() {
            return Ok(served);
        }
        let source = self.settings.source.as_ref().unwrap_or(&self.name);
        let builder = self.settings.apply(builder(source)).name(&self.name).offline(offline);
        let served = Served {
            name: self.name.clone(),
            model: engine.open(builder)?,
            max_tokens: self.settings.max_tokens.map(NonZeroUsize::get),
            queue: Arc::new(Semaphore::new(MAX_QUEUED_SEQUENCES)),
        };
        Ok(self.served.get_or_init(|| served.into()))
    }
}

impl Served {
    fn ensure_healthy(&self) -> Result<()> {
        if self.model.is_healthy() {
            return Ok(());
        }
        let message = format!("the model {:?} has stopped after a fault of its device", self.name);
        Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message))
    }

    /// Holds places in the queue until the result is dropped.
    pub fn admit(&self, sequences: u32) -> Result<OwnedSemaphorePermit> {
        self.ensure_healthy()?;
        Arc::clone(&self.queue).try_acquire_many_owned(sequences).map_err(|_| {
            let message = format!(
                "the queue of {:?} is full, at {MAX_QUEUED_SEQUENCES} sequences: try again soon",
                self.name
            );
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
