//! One device and one pool of memory, for any number of models.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Ceiling, Commons, Driver};
use super::{MemoryUse, Model, ModelBuilder};
use crate::backend::{self, Backend};
use crate::device::host;
use crate::memory::Pool;
use crate::{Device, Error, Result};

/// A prefix costs far more to get back than weights do, so it stays for longer.
const CACHE_IDLE: Duration = Duration::from_secs(30 * 60);
const SLEEP_IDLE: Duration = Duration::from_secs(15 * 60);
const PATIENCE: Duration = Duration::from_secs(10);

/// Runs models on one device, and moves memory between them as their requests come.
///
/// It takes more models than fit. One that is not in use may be put to sleep, and its next request
/// wakes it. Clones share the engine, which lasts as long as any of its models.
#[derive(Clone)]
pub struct Engine {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) pool: Pool,
    pub(super) host_pool: Pool,
    pub(super) ceiling: Arc<Ceiling>,
    pub(super) driver: Arc<Driver>,
}

/// Starts an [`Engine`]. Made by [`Engine::builder`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct EngineBuilder {
    device: Device,
    threads: Option<usize>,
    memory_limit: Option<usize>,
    host_memory: Option<usize>,
    cache_idle: Option<Duration>,
    sleep_idle: Option<Duration>,
}

impl Engine {
    /// An engine with the default settings, to be changed.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Downloads what is missing and checks the checkpoint. A model that can never fit is refused.
    ///
    /// The model starts asleep unless it is pinned. Models that read the same files in the same
    /// format share their weights. Dropping a model and its answers unloads it.
    pub fn open(&self, model: ModelBuilder) -> Result<Model> {
        model.open_in(self)
    }

    /// What all models take together. It waits for the step that is running.
    pub fn memory(&self) -> Result<MemoryUse> {
        self.driver.memory()
    }

    /// The fault of the device that has stopped the engine for good, if there was one. All running
    /// and later requests fail.
    pub fn fault(&self) -> Option<Error> {
        self.driver.fault()
    }
}

impl EngineBuilder {
    /// Where to run. The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How many threads compute on the CPU, or read the weights for a GPU. The default is one for
    /// each core that the process may use.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// The most memory for the weights, working buffers and caches of all models. The default
    /// follows what is free on the device.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The most host memory for the models that sleep outside a GPU. The default is half of what
    /// is free. Beyond it, the coldest are read from their files again. On the CPU all are.
    pub fn host_memory(self, bytes: usize) -> Self {
        Self { host_memory: Some(bytes), ..self }
    }

    /// How long a model without requests keeps the prefixes beyond its floor. The default is 30
    /// minutes.
    pub fn cache_idle(self, time: Duration) -> Self {
        Self { cache_idle: Some(time), ..self }
    }

    /// How long a model without requests stays awake. The default is 15 minutes.
    pub fn sleep_idle(self, time: Duration) -> Self {
        Self { sleep_idle: Some(time), ..self }
    }

    /// Opens the device.
    pub fn build(self) -> Result<Engine> {
        let backend: Arc<dyn Backend> = backend::open(self.device, self.threads)?.into();
        let ceiling = Arc::new(match self.memory_limit {
            Some(bytes) => Ceiling::fixed(bytes),
            None => Ceiling::following(backend.clone())?,
        });
        let pool = Pool::new(backend.device(), ceiling.bytes())?;
        let host_memory = self.host_memory.unwrap_or_else(|| host::available_bytes() / 2);
        let host_pool = Pool::new(Device::Cpu, host_memory)?;
        let driver = Driver::start(Commons {
            pool: pool.clone(),
            host_pool: host_pool.clone(),
            ceiling: ceiling.clone(),
            shares_the_host: backend.device() == Device::Cpu && self.memory_limit.is_none(),
            prefix_cost: backend.prefix_cost(),
            cache_idle: self.cache_idle.unwrap_or(CACHE_IDLE),
            sleep_idle: self.sleep_idle.unwrap_or(SLEEP_IDLE),
            patience: PATIENCE,
        })?;
        Ok(Engine { backend, pool, host_pool, ceiling, driver })
    }
}

/// Stops an engine as a fault of its device would, to test what is built on it.
pub fn simulate_fault(engine: &Engine) {
    engine.driver.fail(Error::device("a simulated fault"));
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.backend.describe()).finish()
    }
}
