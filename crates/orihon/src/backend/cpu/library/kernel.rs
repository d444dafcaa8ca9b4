//! One task against one span at a time, with the products and the softmax that the engine uses.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::division::Task;
use super::pack::Source;
use super::rows::Rows;
use super::simd::{LANES, Simd};
use super::span::{self, BLOCK_TOKENS, SPAN_TOKENS};
use super::sweep::Sweep;
use super::{bend, numbers, partial};
use crate::ops::attention::{Dropout, Operands, Variant, View};

pub struct Kernel<'a, S> {
    pub simd: S,
    variant: &'a Variant,
    tables: &'a [u32],
    operands: &'a Operands,
    dropout: Dropout,
}

/// One thread's memory. All but `packed` have a row for each of a task's.
pub struct Scratch {
    queries: Rows,
    scores: Rows,
    partials: Rows,
    totals: Rows,
    /// For each query of a key head, the keys of the current span that it sees.
    visible: Vec<Range<usize>>,
    packed: Rows,
}

impl Scratch {
    pub fn new(variant: &Variant) -> Self {
        let width = partial::width(variant.value_size);
        let panels = variant.key_size.max(variant.value_size).div_ceil(LANES);
        Self {
            queries: Rows::new(0, variant.key_size),
            scores: Rows::new(0, SPAN_TOKENS),
            partials: Rows::new(0, width),
            totals: Rows::new(0, width),
            visible: Vec::new(),
            packed: Rows::new((SPAN_TOKENS + 1) * panels, LANES),
        }
    }

    pub fn grow(&mut self, rows: usize) {
        let all = [&mut self.queries, &mut self.scores, &mut self.partials, &mut self.totals];
        all.into_iter().for_each(|each| each.grow(rows));
        self.visible.resize(rows, 0..0);
    }
}

impl<'a, S: Simd> Kernel<'a, S> {
    /// # Safety
    /// The operands are live and fit the variant, the tables and every task that is given to this
    /// kernel. No row of a task is emitted by two threads.
    pub unsafe fn new(
        simd: S,
        variant: &'a Variant,
        tables: &'a [u32],
        operands: &'a Operands,
    ) -> Self {
        Self {
            simd,
            variant,
            tables,
            operands,
            dropout: Dropout::new(variant.dropout, operands.seed),
        }
    }

    /// Of a partial.
    pub fn width(&self) -> usize {
        partial::width(self.variant.value_size)
    }

    pub fn whole(&self, task: &Task, scratch: &mut Scratch) {
        let (rows, width) = (0..task.rows(), self.width());
        self.load_queries(task, scratch);
        rows.clone()
            .for_each(|row| self.begin(task, row, &mut scratch.totals.row_mut(row)[..width]));
        for span in task.spans.clone() {
            self.attend(task, span * SPAN_TOKENS, scratch);
            for row in rows.clone() {
                let total = &mut scratch.totals.row_mut(row)[..width];
                partial::fold(self.simd, total, &scratch.partials.row(row)[..width]);
            }
        }
        rows.for_each(|row| self.emit(task, row, &scratch.totals.row(row)[..width]));
    }

    /// The partials of one span.
    pub fn one_span<'s>(&self, task: &Task, span: usize, scratch: &'s mut Scratch) -> &'s Rows {
        self.load_queries(task, scratch);
        self.attend(task, span * SPAN_TOKENS, scratch);
        &scratch.partials
    }

    /// Makes `total` the partial of no key, or of the sink alone.
    pub fn begin(&self, task: &Task, row: usize, total: &mut [f32]) {
        let sink = self.operands.sinks.as_ref().map(|sinks| {
            // SAFETY: promised to `new`.
            unsafe { numbers::number(sinks, [0; 3], self.locate(task, row)[2]) }
        });
        partial::begin(total, sink);
    }

    pub fn emit(&self, task: &Task, row: usize, total: &[f32]) {
        let sums =
            (&total[..self.variant.value_size], partial::normaliser(total) * self.dropout.gain);
        let at = self.locate(task, row);
        // SAFETY: promised to `new`.
        unsafe { numbers::write(self.simd, &self.operands.output, at, 0, sums) };
        if let Some(log_sums) = &self.operands.log_sums {
            // SAFETY: promised to `new`.
            unsafe { numbers::set_log_sum(log_sums, at, partial::log_sum(total)) };
        }
    }

    /// A row's index in the queries and the output.
    fn locate(&self, task: &Task, row: usize) -> [usize; 3] {
        let (count, sharing) = (task.queries.len(), self.variant.sharing());
        let (kv_head, query) = (task.heads.start + row / count, task.queries.start + row % count);
        let head = kv_head * sharing + query % sharing;
        [task.sequence.batch, task.sequence.row + query / sharing, head]
    }

    fn load_queries(&self, task: &Task, scratch: &mut Scratch) {
        for row in 0..task.rows() {
            let query = &mut scratch.queries.row_mut(row)[..self.variant.key_size];
            // SAFETY: promised to `new`.
            unsafe {
                numbers::read(self.simd, &self.operands.queries, self.locate(task, row), 0, query)
            };
        }
    }

    /// Leaves in `partials` those of the span that begins at key `start`.
    fn attend(&self, task: &Task, start: usize, scratch: &mut Scratch) {
        let Scratch { queries, scores, partials, visible, packed, .. } = scratch;
        let (visible, sharing) = (&mut visible[..task.queries.len()], self.variant.sharing());
        for (own, query) in visible.iter_mut().zip(task.queries.clone()) {
            *own = self.visible(task, query / sharing..query / sharing + 1, start);
        }
        let (visible, width) = (&*visible, self.width());
        let Self { simd, variant, operands, .. } = *self;
        let Some([keys, values]) = self.sources(task, start, [&operands.keys, &operands.values])
        else {
            return (0..task.rows())
                .for_each(|row| partial::clear(&mut partials.row_mut(row)[..width]));
        };
        let key_parts = if variant.latent { &[&values, &keys][..] } else { &[&keys] };
        let mut sweep =
            Sweep { simd, heads: task.heads.clone(), visible, vectors: packed.vectors_mut() };
        // SAFETY: promised to `new`.
        unsafe { sweep.score(key_parts, &values, queries, scores) };
        for (row, visible) in (0..task.rows()).zip(visible.iter().cycle()) {
            let (highest, weight) = self.weigh(task, row, (start, visible), scores.row_mut(row));
            partial::set_statistics(&mut partials.row_mut(row)[..width], highest, weight);
        }
        let next = self.sources(task, start + SPAN_TOKENS, [key_parts[0].view]);
        // SAFETY: promised to `new`.
        unsafe { sweep.mix(&values, next.as_ref().map(|[keys]| keys), scores, partials) };
    }

    /// The keys that these tokens see in the span that begins at `start`, counted from there.
    fn visible(&self, task: &Task, tokens: Range<usize>, start: usize) -> Range<usize> {
        let keys = self.variant.visible(&task.sequence, tokens);
        let within = |key: usize| key.clamp(start, start + SPAN_TOKENS) - start;
        within(keys.start)..within(keys.end)
    }

    /// Absent if the task sees no key of the span.
    fn sources<const N: usize>(
        &self,
        task: &Task,
        start: usize,
        views: [&'a View; N],
    ) -> Option<[Source<'a>; N]> {
        let (seen, layout) =
            (self.visible(task, task.tokens(self.variant), start), (self.variant, self.tables));
        (!seen.is_empty())
            .then(|| views.map(|view| Source::new(view, layout, &task.sequence, start, &seen)))
    }

    /// Turns a row's products into weights for the whole span. Returns a partial's statistics.
    fn weigh(
        &self,
        task: &Task,
        row: usize,
        (start, visible): (usize, &Range<usize>),
        scores: &mut [f32],
    ) -> (f32, f32) {
        let (simd, sequence) = (self.simd, &task.sequence);
        if visible.is_empty() {
            // Its sums may be anything, since a partial of no weight is never read.
            return (f32::NEG_INFINITY, 0.0);
        }
        let mut scale = self.variant.scale * LOG2_E;
        if self.variant.bends() {
            let [_, row, head] = self.locate(task, row);
            let (token, visible) = (row - sequence.row, visible.clone());
            let query = bend::Query { sequence, token, head, start, visible };
            // SAFETY: promised to `new`.
            unsafe { bend::apply(simd, (self.variant, self.operands), &query, scores) };
            scale = 1.0;
        }
        let blocks = span::blocks_of(visible);
        let covered = blocks.start * BLOCK_TOKENS..blocks.end * BLOCK_TOKENS;
        scores[..covered.start].fill(0.0);
        scores[covered.end..SPAN_TOKENS].fill(0.0);
        let statistics = simd.enable(
            #[inline(always)]
            || span::soften(simd, scores, covered, visible, scale),
        );
        if self.variant.drops() {
            let [_, row, head] = self.locate(task, row);
            let (query, weights) =
                ([sequence.index, head, row - sequence.row], &mut scores[visible.clone()]);
            simd.enable(
                #[inline(always)]
                || self.dropout.apply(query, start + visible.start, weights),
            );
        }
        statistics
    }
}
