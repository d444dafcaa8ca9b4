//! The attention library on the CPU, over the caller's own buffers.
//!
//! Every `View` in this module is one that the public API has checked, as `backend::library` says.

mod backward;
mod bend;
mod division;
mod kernel;
mod merge;
mod numbers;
mod pack;
mod plan;
mod slots;
mod sweep;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::pool::Pool;
use super::simd::Simd;
use super::{partial, pool, rows, simd, span, tile};
use crate::Result;
use crate::backend::library::{Backward, Library, Plan, Slots};
use crate::lock::lock;
use crate::ops::attention::{Part, Place, Variant, View};

/// Enough work to be worth handing to another thread.
const TASK_BYTES: usize = 64 << 10;

struct CpuLibrary<S> {
    simd: S,
    threads: usize,
    /// Started on first use, since most of the instruction sets are only listed.
    pool: Mutex<Option<Pool>>,
}

/// The attention library for each instruction set that this processor has, fastest first.
pub fn libraries(threads: usize) -> Vec<Arc<dyn Library>> {
    simd::each_set!(simd => {
        Arc::new(CpuLibrary { simd, threads, pool: Mutex::new(None) }) as Arc<dyn Library>
    })
}

impl<S> CpuLibrary<S> {
    fn with_pool<R>(&self, work: impl FnOnce(&mut Pool) -> R) -> Result<R> {
        Ok(work(match &mut *lock(&self.pool) {
            Some(pool) => pool,
            none => none.insert(Pool::new(self.threads)?),
        }))
    }

    /// Shares out `count` items that each touch about `bytes`.
    fn share(
        &self,
        count: usize,
        bytes: usize,
        work: &(dyn Fn(Range<usize>) + Sync),
    ) -> Result<()> {
        let each = TASK_BYTES.div_ceil(bytes.max(1));
        self.with_pool(|pool| {
            pool.run(count.div_ceil(each), |task, _| {
                work(task * each..count.min((task + 1) * each))
            })
        })
    }

    /// Calls `work` with the index of each row of `view`.
    fn each_row(&self, view: &View, work: impl Fn([usize; 3]) + Sync) -> Result<()> {
        let [batch, rows, heads, _] = view.shape;
        self.share(batch * rows, heads * view.row_bytes(), &|tokens| {
            for token in tokens {
                (0..heads).for_each(|head| work([token / rows, token % rows, head]));
            }
        })
    }
}

impl<S: Simd> Library for CpuLibrary<S> {
    fn describe(&self) -> String {
        super::describe::<S>(self.threads)
    }

    fn place(&self) -> Place {
        Place::Host
    }

    fn plan(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Plan>> {
        Ok(Box::new(plan::CpuPlan::new(self, variant)?))
    }

    fn backward(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Backward>> {
        Ok(Box::new(backward::CpuBackward::new(self, variant)?))
    }

    fn slots(self: Arc<Self>) -> Result<Box<dyn Slots>> {
        self.with_pool(|_| ())?;
        Ok(Box::new(slots::CpuSlots { library: self, slots: Vec::new() }))
    }

    unsafe fn copy_blocks(&self, caches: &[[View; 2]], blocks: &[[u32; 2]]) -> Result<()> {
        let bytes = |[from, _]: &[View; 2]| from.shape[1] * from.shape[2] * from.row_bytes();
        self.share(caches.len() * blocks.len(), caches.first().map_or(0, bytes), &|copies| {
            for copy in copies {
                let [from, to] = &caches[copy / blocks.len()];
                // SAFETY: the caller's promise.
                unsafe { from.copy_block(to, blocks[copy % blocks.len()]) };
            }
        })
    }

    unsafe fn merge(&self, parts: &[Part], output: &View, log_sums: Option<&View>) -> Result<()> {
        // SAFETY: the caller's promise, and each row is visited once.
        self.each_row(output, |at| unsafe { merge::row(self.simd, parts, output, log_sums, at) })
    }

    unsafe fn largest(&self, view: &View) -> Result<f32> {
        // Magnitudes are in the order of their bits.
        let largest = AtomicU32::new(0);
        self.each_row(view, |at| {
            let mut buffer = [0.0; numbers::RUN];
            for columns in numbers::runs(view) {
                let run = &mut buffer[..columns.len()];
                // SAFETY: the caller's promise.
                unsafe { numbers::read(self.simd, view, at, columns.start, run) };
                let finite = run.iter().map(|x| if x.is_finite() { x.abs().to_bits() } else { 0 });
                let own = finite.fold(0, u32::max);
                if own > largest.load(Relaxed) {
                    largest.fetch_max(own, Relaxed);
                }
            }
        })?;
        Ok(f32::from_bits(largest.into_inner()))
    }
}
