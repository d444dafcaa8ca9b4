//! One device and one pool of memory, for any number of models.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Ceiling, Commons, Driver};
use super::{EngineMemory, Model, ModelBuilder};
use crate::backend::{self, Backend};
use crate::device::host;
use crate::error::require;
use crate::memory::Pool;
use crate::{Device, Error, Result};

/// A prefix costs far more to get back than weights do, so it stays for longer.
const CACHE_IDLE: Duration = Duration::from_secs(30 * 60);
const SLEEP_IDLE: Duration = Duration::from_secs(15 * 60);
/// More than any machines have, and still safe to add to.
pub const UNBOUNDED_BYTES: usize = usize::MAX >> 8;
const PATIENCE: Duration = Duration::from_secs(10);

/// Runs models on one device, and moves memory between them as their requests come.
///
/// It takes more models than fit. One that is not in use may be put to sleep, and its next request
/// wakes it. Clones share the engine, which lasts as long as any of its models.
///
/// ```
/// use orihon::{Engine, Model};
///
/// let source = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// # let source = "../../fixtures/llama";
/// let engine = Engine::builder().memory_limit(2 << 30).build()?;
/// let model = engine.open(Model::builder(source))?;
/// model.wake()?; // or just send it a request
/// assert!(engine.memory()?.committed_bytes() >= model.memory()?.weight_bytes());
/// model.sleep()?;
/// assert!(!model.memory()?.is_awake());
/// # Ok::<(), orihon::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) pool: Pool,
    pub(super) host_pool: Pool,
    pub(super) ceiling: Arc<Ceiling>,
    pub(super) driver: Arc<Driver>,
    pub(super) further: Vec<Further>,
    /// Whether those are only for a model that the first cannot hold.
    pub(super) spills: bool,
    /// For a cache, and for sleep.
    idle_times: [Duration; 2],
}

/// A device after the first.
#[derive(Clone)]
pub(super) struct Further {
    pub backend: Arc<dyn Backend>,
    pub pool: Pool,
    pub ceiling: Arc<Ceiling>,
    /// It only counts what the pinned models never give up there.
    pub pinned: Pool,
}

/// Starts an [`Engine`]. Made by [`Engine::builder`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct EngineBuilder {
    devices: Vec<Device>,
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

    /// What all models take together, on all devices. It waits for the step that is running.
    pub fn memory(&self) -> Result<EngineMemory> {
        let mut report = self.driver.memory()?;
        for own in self.further.iter().filter(|own| !Arc::ptr_eq(&own.ceiling, &self.ceiling)) {
            let committed = own.pool.statistics().committed_bytes();
            // Its free memory is the first device's too, or is only a last resort.
            let adds_no_room = self.backend.shares_the_host() || (self.spills && committed == 0);
            let limit = if adds_no_room { committed } else { own.ceiling.bytes() };
            report.limit_bytes = report.limit_bytes.saturating_add(limit);
            report.committed_bytes += committed;
        }
        Ok(report)
    }

    /// The fault of the device that has stopped the engine for good, if there was one. All running
    /// and later requests fail.
    pub fn fault(&self) -> Option<Error> {
        self.driver.fault()
    }
}

impl Engine {
    /// A driver for one model whose memory is on other machines. So no other model waits for those.
    pub(super) fn distant_driver(&self) -> Result<Arc<Driver>> {
        let [cache_idle, sleep_idle] = self.idle_times;
        Driver::start(Commons {
            pool: Pool::new(Device::Cpu, UNBOUNDED_BYTES)?,
            host_pool: Pool::new(Device::Cpu, 0)?,
            ceiling: Ceiling::fixed(UNBOUNDED_BYTES).into(),
            further: Vec::new(),
            shares_the_host: false,
            prefix_cost: 1.0,
            cache_idle,
            sleep_idle,
            patience: PATIENCE,
        })
    }
}

impl EngineBuilder {
    /// Where to run. The default is [`Device::Auto`], with which the layers that a GPU cannot hold
    /// run on the CPU.
    pub fn device(self, device: Device) -> Self {
        self.devices([device])
    }

    /// Splits each model's layers over these, in order: over GPUs by their memory, and onto a CPU
    /// at the end as few as can be.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        let devices = Vec::from_iter(devices);
        Self { devices: if devices == [Device::Auto] { Vec::new() } else { devices }, ..self }
    }

    /// How many threads compute on the CPU, or read the weights for a GPU. The default is one for
    /// each core that the process may use.
    pub fn threads(self, count: usize) -> Self {
        Self { threads: Some(count), ..self }
    }

    /// The most memory for the weights, working buffers and caches of all models. The default
    /// follows what is free on the device. With several GPUs it holds on each.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The most host memory for the models that sleep outside a GPU. The default is half of what
    /// is free. Beyond it, the coldest are read from their files again. On the CPU all are.
    ///
    /// Layers that a GPU leaves to the CPU come out of it first, and if it is set, stay within it.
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

    /// The first device, and the most that may be taken of it.
    pub(super) fn open_first(&self) -> Result<(Arc<dyn Backend>, Ceiling)> {
        let first = self.devices.first().copied().unwrap_or_default();
        let backend: Arc<dyn Backend> = backend::open(first, self.threads)?.into();
        Ceiling::new(self.memory_limit, &backend).map(|ceiling| (backend, ceiling))
    }

    pub(super) fn has_one_device(&self) -> bool {
        self.devices.len() < 2
    }

    /// Opens the devices.
    pub fn build(self) -> Result<Engine> {
        let devices = &self.devices;
        require!(!devices.contains(&Device::Auto), "`auto` cannot be one of several devices");
        require!(
            devices.is_sorted_by_key(|&device| device == Device::Cpu),
            "the CPU has to come after the GPUs"
        );
        let (backend, ceiling) = self.open_first()?;
        let (ceiling, first, is_unified) =
            (Arc::new(ceiling), backend.device(), backend.shares_the_host());
        let pool = Pool::for_stages(first, ceiling.bytes())?;
        // Where the GPU's memory is the host's, a given limit is of both, and the CPU adds nothing.
        let has_one_budget = is_unified && ceiling.is_fixed();
        let spills = devices.is_empty() && first != Device::Cpu && !has_one_budget;
        let open = |device| {
            let backend: Arc<dyn Backend> = backend::open(device, self.threads)?.into();
            let pinned = Pool::new(Device::Cpu, UNBOUNDED_BYTES)?;
            if device == Device::Cpu && has_one_budget {
                let (pool, ceiling) = (pool.on_the_host(), ceiling.clone());
                return Ok(Further { backend, pool, ceiling, pinned });
            }
            let limit = if device == Device::Cpu { self.host_memory } else { self.memory_limit };
            let ceiling = Arc::new(Ceiling::new(limit, &backend)?);
            Ok(Further {
                backend,
                pool: Pool::for_stages(device, ceiling.bytes())?,
                ceiling,
                pinned,
            })
        };
        let further =
            devices.iter().skip(1).copied().chain(spills.then_some(Device::Cpu)).map(open);
        let further = further.collect::<Result<Vec<_>>>()?;
        let idle_times =
            [self.cache_idle.unwrap_or(CACHE_IDLE), self.sleep_idle.unwrap_or(SLEEP_IDLE)];
        let host_memory = self.host_memory.unwrap_or_else(|| host::available_bytes() / 2);
        let host_pool = Pool::new(Device::Cpu, host_memory)?;
        let driver = Driver::start(Commons {
            pool: pool.clone(),
            host_pool: host_pool.clone(),
            ceiling: ceiling.clone(),
            further: further.iter().map(|own| (own.pool.clone(), own.ceiling.clone())).collect(),
            shares_the_host: is_unified && self.memory_limit.is_none(),
            prefix_cost: backend.prefix_cost(),
            cache_idle: idle_times[0],
            sleep_idle: idle_times[1],
            patience: PATIENCE,
        })?;
        Ok(Engine { backend, pool, host_pool, ceiling, driver, further, spills, idle_times })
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
