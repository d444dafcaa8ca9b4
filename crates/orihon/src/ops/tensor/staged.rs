//! Keeps a matrix in memory from its first row that is read to its last.
//!
//! A row of a transposed matrix is spread over all of its file, a few bytes at a time, and reading
//! those one by one would take minutes for a model.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::Tensor;
use super::packed::Packed;
use crate::Result;
use crate::lock::lock;

/// Stored rows that are read at once.
const SLAB_LINES: usize = 64;

/// What is kept, and the number of rows that it has served.
pub struct Staging<T>(Mutex<Option<(Arc<T>, usize)>>);

pub struct Staged {
    pub scales: Vec<f32>,
    pub zeros: Vec<[u8; 4]>,
    slabs: Vec<OnceLock<Result<Vec<u8>>>>,
    /// The first slab that no thread has started on.
    unclaimed: AtomicUsize,
}

impl<T> Default for Staging<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Staging<T> {
    /// For reading `count` of the matrix's `rows`. It is let go once as many as all have been read.
    pub fn lend(
        &self,
        count: usize,
        rows: usize,
        read: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut kept = lock(&self.0);
        let (staged, served) = match kept.take() {
            Some(kept) => kept,
            None => (Arc::new(read()?), 0),
        };
        *kept = (served + count < rows).then(|| (staged.clone(), served + count));
        Ok(staged)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_none()
    }
}

impl Staged {
    pub fn new(Packed { codes, zeros: stored, scales, .. }: &Packed) -> Result<Self> {
        let mut zeros = Vec::new();
        if let Some(stored) = stored {
            zeros.resize(stored.rows * stored.columns, [0; 4]);
            stored.read_rows(0..stored.rows, zeros.as_flattened_mut())?;
        }
        let slabs = (0..codes.rows.div_ceil(SLAB_LINES)).map(|_| OnceLock::new()).collect();
        Ok(Self { scales: scales.to_f32()?, zeros, slabs, unclaimed: AtomicUsize::new(0) })
    }

    /// The words of each stored row. The threads that ask share the reading.
    pub fn lines(&self, codes: &Tensor) -> Result<Vec<&[[u8; 4]]>> {
        let slab = |index: usize| {
            self.slabs[index].get_or_init(|| {
                let lines = index * SLAB_LINES..codes.rows.min((index + 1) * SLAB_LINES);
                let mut bytes = vec![0; lines.len() * codes.row_bytes()];
                codes.read_rows(lines, &mut bytes).map(|()| bytes)
            })
        };
        let claims = std::iter::repeat_with(|| self.unclaimed.fetch_add(1, Ordering::Relaxed));
        claims.take_while(|&index| index < self.slabs.len()).for_each(|index| _ = slab(index));
        let mut lines = Vec::with_capacity(codes.rows);
        for index in 0..self.slabs.len() {
            let bytes = slab(index).as_ref().map_err(Clone::clone)?;
            lines.extend(bytes.as_chunks().0.chunks_exact(codes.columns));
        }
        Ok(lines)
    }
}

impl<T> fmt::Debug for Staging<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Staging")
    }
}
