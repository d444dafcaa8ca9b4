//! Attention straight over the pages.
//!
//! Keys are cut into spans at fixed positions. Each span gives a partial softmax of its own, and a
//! query folds its partials in order. Prefill folds them as it goes; decode computes them on
//! different threads and folds them afterwards. Both do the same arithmetic, and get the same bits.

mod pages;

use std::ops::Range;

use super::activation::{times_sigmoid, update};
use super::cache::{Cache, HeadIndex, Shape, with_cached};
use super::partial;
use super::pool::{PerThread, Pool};
use super::rows::{Rows, SharedRows};
use super::simd::Simd;
use super::span::SPAN_TOKENS;
use super::tile::{self, MAX_ROWS};
use crate::ops::{Attend, Form, Step};
use pages::{Keys, Query, SpanScratch};

/// The most tokens of one task. All their query heads meet a span while it is in the core's cache.
const TASK_TOKENS: usize = 24;
/// An entry of at most this many tokens has too few tasks unless its spans are shared out.
const SPLIT_TOKENS: usize = 4;
/// The most query heads of one task. A latent has a hundred, which would leave threads idle.
const TASK_HEADS: usize = 16;

/// The attention of one cache group.
pub struct Attention {
    shape: Shape,
    query_heads: usize,
    /// The query heads of a task, which all have one key head.
    sharing: usize,
    tasks: Vec<Task>,
    /// For each split, the tasks that make its partials.
    splits: Vec<Range<usize>>,
    /// The partials of tasks that have a `saved_at`.
    saved: Rows,
    scratch: PerThread<(Rows, SpanScratch)>,
}

/// Some tokens of one entry, with some query heads, against some spans.
#[derive(Clone)]
struct Task {
    entry: usize,
    first_head: usize,
    rows: Range<usize>,
    position: usize,
    /// The end of the entry.
    length: usize,
    spans: Range<usize>,
    saved_at: Option<usize>,
}

impl Attention {
    pub fn new(shape: Shape, query_heads: usize, pool: &Pool) -> Self {
        let (all, width) =
            (query_heads / shape.group.kv_heads, partial::width(shape.group.value_size()));
        let sharing = (1..=TASK_HEADS).rfind(|&heads| all.is_multiple_of(heads)).unwrap_or(1);
        let scratch = || (Rows::new(TASK_TOKENS * sharing, width), SpanScratch::new(width));
        let (saved, scratch) = (Rows::new(0, width), PerThread::new(pool, scratch));
        Self { shape, query_heads, sharing, tasks: Vec::new(), splits: Vec::new(), saved, scratch }
    }

    /// Cuts a step into tasks, once for all layers.
    pub fn plan(&mut self, step: &Step) {
        self.tasks.clear();
        self.splits.clear();
        let (mut first_row, mut saved_rows) = (0, 0);
        for (index, entry) in step.entries.iter().enumerate() {
            for first_head in (0..self.query_heads).step_by(self.sharing) {
                for offset in (0..entry.rows()).step_by(TASK_TOKENS) {
                    let count = TASK_TOKENS.min(entry.rows() - offset);
                    let (row, position) = (first_row + offset, entry.position + offset);
                    let (rows, length) = (row..row + count, entry.end());
                    let spans = self.visible(position, length).start / SPAN_TOKENS
                        ..self.visible(position + count - 1, length).end.div_ceil(SPAN_TOKENS);
                    let task = Task {
                        entry: index,
                        first_head,
                        rows,
                        position,
                        length,
                        spans,
                        saved_at: None,
                    };
                    if entry.rows() > SPLIT_TOKENS || task.spans.len() == 1 {
                        self.tasks.push(task);
                        continue;
                    }
                    self.splits.push(self.tasks.len()..self.tasks.len() + task.spans.len());
                    for span in task.spans.clone() {
                        let saved_at = Some(saved_rows);
                        self.tasks.push(Task { spans: span..span + 1, saved_at, ..task.clone() });
                        saved_rows += count * self.sharing;
                    }
                }
            }
            first_row += entry.rows();
        }
        self.saved.grow(saved_rows);
    }

    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        (op, step): (&Attend, &Step),
        cache: &Cache,
        qkv: &Rows,
        output: &mut Rows,
    ) {
        let (output, width) = (output.share(), partial::width(self.shape.group.value_size()));
        let mut saved = std::mem::replace(&mut self.saved, Rows::new(0, 0));
        let saving = saved.share();
        pool.run(self.tasks.len(), |task, thread| {
            let (task, (totals, scratch)) = (&self.tasks[task], &mut *self.scratch.get(thread));
            let keys = Keys {
                cache,
                blocks: &step.entries[task.entry].blocks[op.cache.group],
                index: HeadIndex {
                    layer: op.cache.layer,
                    head: task.first_head * self.shape.group.kv_heads / self.query_heads,
                },
                op,
            };
            self.attend(simd, task, &keys, qkv, totals, scratch);
            for query in 0..self.queries(task) {
                let total = &mut totals.row_mut(query)[..width];
                match task.saved_at {
                    // SAFETY: `plan` gave each task its own rows.
                    Some(at) => unsafe { saving.part(at + query, 0..width) }.copy_from_slice(total),
                    None => self.emit(simd, (op, task, query), total, qkv, &output),
                }
            }
        });
        pool.run(self.splits.len(), |split, thread| {
            let tasks = &self.tasks[self.splits[split].clone()];
            let totals = &mut self.scratch.get(thread).0;
            for query in 0..self.queries(&tasks[0]) {
                let total = &mut totals.row_mut(0)[..width];
                partial::begin(total, self.sink(op, &tasks[0], query));
                for at in tasks.iter().filter_map(|task| task.saved_at) {
                    partial::fold(simd, total, &saved.row(at + query)[..width]);
                }
                self.emit(simd, (op, &tasks[0], query), total, qkv, &output);
            }
        });
        self.saved = saved;
    }

    /// Leaves in `totals` the fold of the task's spans, for each of its queries.
    fn attend<S: Simd>(
        &self,
        simd: S,
        task: &Task,
        keys: &Keys,
        qkv: &Rows,
        totals: &mut Rows,
        scratch: &mut SpanScratch,
    ) {
        let width = partial::width(self.shape.group.value_size());
        for query in 0..self.queries(task) {
            // The parts of a split meet the sink when they are folded.
            let sink = self.sink(keys.op, task, query).filter(|_| task.saved_at.is_none());
            partial::begin(&mut totals.row_mut(query)[..width], sink);
        }
        for start in task.spans.clone().map(|span| span * SPAN_TOKENS) {
            for tile in tile::cut(self.queries(task), S::ACCUMULATORS.min(MAX_ROWS)) {
                let queries: [Query; MAX_ROWS] = std::array::from_fn(|index| {
                    let query = (tile.start + index).min(tile.end - 1);
                    let ((token, head), size) =
                        (self.locate(task, query), self.shape.group.head_size);
                    let position = task.position + token;
                    let Range { start: first, end } = self.visible(position, task.length);
                    let within =
                        |position: usize| position.clamp(start, start + SPAN_TOKENS) - start;
                    let vector = &qkv.row(task.rows.start + token)[head * size..][..size];
                    Query { vector, head, position, visible: within(first)..within(end) }
                });
                let queries = &queries[..tile.len()];
                with_cached!(self.shape.element, E => {
                    scratch.attend::<S, E>(simd, keys, start, queries);
                });
                for (index, query) in
                    tile.enumerate().filter(|(i, _)| !queries[*i].visible.is_empty())
                {
                    let part = &scratch.partials.row(index)[..width];
                    partial::fold(simd, &mut totals.row_mut(query)[..width], part);
                }
            }
        }
    }

    fn sink(&self, op: &Attend, task: &Task, query: usize) -> Option<f32> {
        op.sinks.as_ref().map(|sinks| sinks[self.locate(task, query).1])
    }

    fn emit<S: Simd>(
        &self,
        simd: S,
        (op, task, query): (&Attend, &Task, usize),
        total: &[f32],
        qkv: &Rows,
        output: &SharedRows,
    ) {
        let ((token, head), group) = (self.locate(task, query), &self.shape.group);
        let (row, size) = (task.rows.start + token, group.value_size());
        // SAFETY: one task, or one split, has this token and head.
        let output = unsafe { output.part(row, head * size..(head + 1) * size) };
        partial::finish(total, output);
        if op.gated {
            let gates = &qkv.row(row)[(self.query_heads + 2 * group.kv_heads + head) * size..];
            simd.enable(
                #[inline(always)]
                || {
                    update(
                        simd,
                        (output, gates),
                        #[inline(always)]
                        |x, gate| times_sigmoid(simd, x, gate),
                    );
                },
            );
        }
    }

    /// A task's queries go by token, and within a token by head.
    fn queries(&self, task: &Task) -> usize {
        task.rows.len() * self.sharing
    }

    /// A query's token within its task, and its head.
    fn locate(&self, task: &Task, query: usize) -> (usize, usize) {
        (query / self.sharing, task.first_head + query % self.sharing)
    }

    /// In an entry that ends at `length`.
    fn visible(&self, position: usize, length: usize) -> Range<usize> {
        let end = if self.shape.group.form == Form::Scratch { length } else { position + 1 };
        end.saturating_sub(self.shape.group.window.unwrap_or(usize::MAX))..end
    }
}
