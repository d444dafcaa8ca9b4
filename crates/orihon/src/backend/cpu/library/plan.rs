//! Runs a batch's tasks on the threads.
//!
//! A query folds the partials of its spans in order. A whole task folds them as it goes. A split
//! task's spans are computed on different threads, a round at a time, and folded after each round.
//! Both do the same arithmetic, and get the same bits.

use std::sync::Arc;

use super::division::Division;
use super::kernel::{Kernel, Scratch};
use super::pool::{PerThread, Pool};
use super::rows::Rows;
use super::simd::Simd;
use super::{CpuLibrary, partial};
use crate::Result;
use crate::backend::library::{Inputs, Plan};
use crate::ops::attention::{Batch, Operands, Variant};

/// The spans of a round, for each thread. It bounds the memory for their partials.
const ROUND_SPANS: usize = 16;

pub struct CpuPlan<S> {
    library: Arc<CpuLibrary<S>>,
    variant: Variant,
    tables: Vec<u32>,
    division: Division,
    scratch: PerThread<Scratch>,
    rounds: Rounds,
}

struct Rounds {
    count: usize,
    /// Of each split task in one round.
    spans: usize,
    /// For each query of a split task, its total and then its partials of this round.
    saved: Rows,
}

impl<S: Simd> CpuPlan<S> {
    pub(super) fn new(library: Arc<CpuLibrary<S>>, variant: &Variant) -> Result<Self> {
        let scratch = library.with_pool(|pool| PerThread::new(pool, || Scratch::new(variant)))?;
        let saved = Rows::new(0, partial::width(variant.value_size));
        let (division, rounds) = (Division::default(), Rounds { count: 0, spans: 0, saved });
        Ok(Self { library, variant: *variant, tables: Vec::new(), division, scratch, rounds })
    }
}

impl<S: Simd> Plan for CpuPlan<S> {
    fn update(&mut self, batch: &Batch) -> Result<bool> {
        let threads = self.library.threads;
        self.tables.clone_from(&batch.tables);
        self.division = Division::new(&self.variant, &batch.sequences, threads, S::IS_NARROW);
        let Division { splits, most_rows, .. } = &self.division;
        (0..threads).for_each(|thread| self.scratch.get(thread).grow(*most_rows));
        let longest = splits.iter().map(|task| task.spans.len().max(1)).max().unwrap_or(0);
        let spans = (ROUND_SPANS * threads).div_ceil(splits.len().max(1)).min(longest).max(1);
        (self.rounds.count, self.rounds.spans) = (longest.div_ceil(spans), spans);
        self.rounds.saved.grow(splits.len() * most_rows * (1 + spans));
        Ok(true)
    }

    fn kernels(&self) -> String {
        let split = if self.division.splits.is_empty() { "" } else { ", split by keys" };
        format!("packed spans ({}){split}", S::NAME)
    }

    unsafe fn run(&mut self, operands: &Operands, _: Inputs) -> Result<()> {
        let Self { library, variant, tables, division, scratch, rounds } = self;
        // SAFETY: the caller's promise, and the division is of the planned batch.
        let kernel = unsafe { Kernel::new(library.simd, variant, tables, operands) };
        library.with_pool(|pool| {
            pool.run(division.whole_tasks, |task, thread| {
                kernel.whole(&division.whole_task(variant, task), &mut scratch.get(thread));
            });
            (0..rounds.count).for_each(|round| rounds.run(round, pool, &kernel, division, scratch));
        })
    }
}

impl Rounds {
    fn run<S: Simd>(
        &mut self,
        round: usize,
        pool: &mut Pool,
        kernel: &Kernel<S>,
        division: &Division,
        scratch: &PerThread<Scratch>,
    ) {
        let (Division { splits, most_rows, .. }, spans) = (division, self.spans);
        let (saved, width) = (self.saved.share(), kernel.width());
        let place = |split, row, slot| (split * most_rows + row) * (1 + spans) + slot;
        let spans_of = |split: usize| splits[split].spans.clone().skip(round * spans).take(spans);
        pool.run(splits.len() * spans, |unit, thread| {
            let (split, slot, scratch) = (unit / spans, unit % spans, &mut *scratch.get(thread));
            let Some(span) = spans_of(split).nth(slot) else { return };
            let partials = kernel.one_span(&splits[split], span, scratch);
            for row in 0..splits[split].rows() {
                // SAFETY: the split and the slot are this unit's alone.
                let own = unsafe { saved.part(place(split, row, 1 + slot), 0..width) };
                own.copy_from_slice(&partials.row(row)[..width]);
            }
        });
        pool.run(splits.len() * most_rows, |unit, _| {
            let (split, row) = (unit / most_rows, unit % most_rows);
            if row >= splits[split].rows() {
                return;
            }
            // SAFETY: the split and the row are this unit's alone, and it takes each slot once.
            let part = |slot| unsafe { saved.part(place(split, row, slot), 0..width) };
            let total = part(0);
            if round == 0 {
                kernel.begin(&splits[split], row, total);
            }
            (1..=spans_of(split).len())
                .for_each(|slot| partial::fold(kernel.simd, total, part(slot)));
            if round + 1 == self.count {
                kernel.emit(&splits[split], row, total);
            }
        });
    }
}
