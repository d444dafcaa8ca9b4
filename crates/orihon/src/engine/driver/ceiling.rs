//! The most that a pool may have.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Result;
use crate::backend::Backend;
use crate::memory::Pool;

pub struct Ceiling {
    bytes: AtomicUsize,
    highest: AtomicUsize,
    /// The device whose free memory it follows, and what it leaves of that to others.
    follows: Option<(Arc<dyn Backend>, usize)>,
}

impl Ceiling {
    pub fn fixed(bytes: usize) -> Self {
        Self { bytes: bytes.into(), highest: bytes.into(), follows: None }
    }

    /// With no `limit`, it follows what is free.
    pub fn new(limit: Option<usize>, backend: &Arc<dyn Backend>) -> Result<Self> {
        if let Some(bytes) = limit {
            return Ok(Self::fixed(bytes));
        }
        let free = backend.free_bytes()?;
        // Graphs, tokenizers, requests and a desktop need some room too.
        let margin = (free / 20).max((384 << 20).min(free / 4));
        Ok(Self { follows: Some((backend.clone(), margin)), ..Self::fixed(free - margin) })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// The most that it has been. Contexts go by this, so that a passing shortage cuts none.
    pub fn highest(&self) -> usize {
        self.highest.load(Ordering::Relaxed)
    }

    pub fn is_fixed(&self) -> bool {
        self.follows.is_none()
    }

    pub fn update(&self, pool: &Pool) -> Result<()> {
        if let Some((backend, margin)) = &self.follows {
            let committed = pool.statistics().committed_bytes();
            let bytes = (committed + backend.free_bytes()?).saturating_sub(*margin);
            self.bytes.store(bytes, Ordering::Relaxed);
            self.highest.fetch_max(bytes, Ordering::Relaxed);
        }
        Ok(())
    }
}
