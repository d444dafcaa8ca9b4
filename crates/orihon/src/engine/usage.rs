//! Reports of the memory in use.

/// What the models of an [`Engine`](crate::Engine) take together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EngineMemory {
    pub(super) limit_bytes: usize,
    pub(super) committed_bytes: usize,
    pub(super) host_bytes: usize,
}

/// What one [`Model`](crate::Model) takes. Models that share weights each count them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ModelMemory {
    pub(super) awake: bool,
    pub(super) weight_bytes: usize,
    pub(super) cache_bytes: usize,
    pub(super) host_bytes: usize,
    pub(super) activity: Activity,
}

/// What a model's sequences are doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Activity {
    /// Those that hold blocks of the cache.
    pub running: usize,
    /// Those that wait for their turn, or for memory.
    pub waiting: usize,
    /// How often one has had to give its blocks back.
    pub preemptions: u64,
}

/// What was going on when the report was made.
pub fn activity(report: &ModelMemory) -> Activity {
    report.activity
}

impl EngineMemory {
    /// The limit that was set, or else the one that follows from what is free now.
    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Weights, working buffers and caches on the devices.
    pub fn committed_bytes(&self) -> usize {
        self.committed_bytes
    }

    /// The copies that a GPU's models keep on the host.
    pub fn host_bytes(&self) -> usize {
        self.host_bytes
    }
}

impl ModelMemory {
    /// Whether it can compute without reading its weights first.
    pub fn is_awake(&self) -> bool {
        self.awake
    }

    /// Its weights on the devices.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// Its cache on the devices.
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }

    /// The copies of both that it keeps on the host, if it runs on a GPU.
    pub fn host_bytes(&self) -> usize {
        self.host_bytes
    }
}
