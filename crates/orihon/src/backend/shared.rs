//! Weights that several stages may share. They have memory while any of those is awake.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use crate::lock::lock;
use crate::memory::Region;
use crate::ops::Tensor;
use crate::{Error, Result};

/// Each matrix with its offset.
pub type Matrices = Vec<(Arc<Tensor>, usize)>;

/// The weights of one backend's stages, by what they hold.
pub struct Registry<T>(Mutex<HashMap<String, Weak<Shared<T>>>>);

/// `T` is what else the backend keeps with them.
pub struct Shared<T> {
    pub matrices: Matrices,
    identity: String,
    pub start: u64,
    pub bytes: usize,
    /// With the number of holds. Never locked for long.
    memory: Mutex<(Region, usize)>,
    /// Locked while they are read or copied.
    filled: Mutex<bool>,
    pub extra: T,
}

/// Keeps memory behind the weights.
pub struct Hold<T>(pub Arc<Shared<T>>);

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Default> Registry<T> {
    pub fn find(
        &self,
        matrices: Matrices,
        reserve: impl FnOnce() -> Result<Region>,
    ) -> Result<Arc<Shared<T>>> {
        let (identity, mut known) = (identity(&matrices), lock(&self.0));
        known.retain(|_, weights| weights.strong_count() > 0);
        if let Some(weights) = known.get(&identity).and_then(Weak::upgrade) {
            return Ok(weights);
        }
        let region = reserve()?;
        let weights = Arc::new(Shared {
            matrices,
            identity: identity.clone(),
            start: region.start(),
            bytes: region.bytes(),
            memory: Mutex::new((region, 0)),
            filled: Mutex::new(false),
            extra: T::default(),
        });
        known.insert(identity, Arc::downgrade(&weights));
        Ok(weights)
    }
}

impl<T> Shared<T> {
    pub fn hold(self: &Arc<Self>) -> Result<Hold<T>> {
        let (region, holds) = &mut *lock(&self.memory);
        region.commit(0..self.bytes)?;
        *holds += 1;
        Ok(Hold(self.clone()))
    }

    pub fn holds(&self) -> usize {
        lock(&self.memory).1
    }

    /// Fails if a file was written since it was opened: the cache would not fit the new weights.
    pub fn check_files(&self) -> Result<()> {
        match identity(&self.matrices) == self.identity {
            true => Ok(()),
            false => Err(Error::checkpoint("the model's files have changed: load it again")),
        }
    }
}

impl<T> Hold<T> {
    /// Calls `fill` unless another hold has filled them. Nothing else touches them meanwhile.
    pub fn fill(&self, fill: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut filled = lock(&self.0.filled);
        if *filled { Ok(()) } else { fill().map(|()| *filled = true) }
    }
}

impl<T> Drop for Hold<T> {
    fn drop(&mut self) {
        let (region, holds) = &mut *lock(&self.0.memory);
        *holds -= 1;
        if *holds == 0 {
            *lock(&self.0.filled) = false;
            if let Err(error) = region.release(0..self.0.bytes) {
                tracing::warn!("{error}");
            }
        }
    }
}

fn identity(matrices: &Matrices) -> String {
    let mut hasher = blake3::Hasher::new();
    for (tensor, offset) in matrices {
        hasher.update(format!("{offset} {};", tensor.identity()).as_bytes());
    }
    hasher.finalize().to_string()
}
