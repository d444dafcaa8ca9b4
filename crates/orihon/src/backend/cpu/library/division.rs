//! How a batch is cut into tasks. No cut changes a bit of the results.
//!
//! Tasks are computed from their numbers, so that a plan is no larger than its list of sequences.

use std::ops::Range;

use super::span::SPAN_TOKENS;
use crate::ops::attention::{Sequence, Variant};

/// The queries of a task, for a batch with ever less work. Many of them pay for packing a span,
/// until their own rows outgrow the caches.
const TASK_ROWS: [usize; 6] = [384, 192, 96, 48, 24, 12];
/// With narrow vectors, whose processors' caches even the first of those outgrows.
const LONG_TASK_ROWS: usize = 1536;
/// A task is split by spans if it has more than a thread's share of the work divided by this.
const SHARES: usize = 4;

/// Some queries of some key heads of one sequence. A head's queries go by token, and within a token
/// by query head. The task's rows go by key head, and then by query.
#[derive(Debug, Clone)]
pub struct Task {
    pub sequence: Sequence,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    pub spans: Range<usize>,
}

#[derive(Default)]
pub struct Division {
    /// The sequences whose tasks run whole, each with the number of its first task.
    whole: Vec<(usize, Cut)>,
    pub whole_tasks: usize,
    /// The tasks whose spans are shared out. There are at most [`SHARES`] for each thread.
    pub splits: Vec<Task>,
    /// Of any task.
    pub most_rows: usize,
}

/// The tasks of one sequence.
#[derive(Clone, Copy)]
struct Cut {
    sequence: Sequence,
    /// The key heads of a task, and its queries for each.
    size: [usize; 2],
    /// How many pieces that makes of the heads, and of the queries.
    pieces: [usize; 2],
}

impl Task {
    pub fn rows(&self) -> usize {
        self.heads.len() * self.queries.len()
    }

    pub fn tokens(&self, variant: &Variant) -> Range<usize> {
        self.queries.start / variant.sharing()..self.queries.end.div_ceil(variant.sharing())
    }
}

impl Division {
    pub fn new(variant: &Variant, sequences: &[Sequence], threads: usize, is_narrow: bool) -> Self {
        let cuts = |rows| sequences.iter().map(move |sequence| Cut::new(variant, *sequence, rows));
        let units = |rows| cuts(rows).map(|cut| cut.tasks() * cut.spans(variant)).sum::<usize>();
        let enough = |rows: &usize| threads == 1 || units(*rows) >= 2 * threads;
        let rows = TASK_ROWS.into_iter().find(enough).unwrap_or(TASK_ROWS[TASK_ROWS.len() - 1]);
        let long_tasks = || cuts(LONG_TASK_ROWS).map(|cut| cut.tasks()).sum::<usize>();
        let rows =
            if is_narrow && long_tasks() >= 2 * SHARES * threads { LONG_TASK_ROWS } else { rows };
        let cost = |cut: &Cut| cut.rows() * cut.spans(variant);
        let share = cuts(rows).map(|cut| cut.tasks() * cost(&cut)).sum::<usize>() / threads;
        let mut division = Self::default();
        for cut in cuts(rows) {
            division.most_rows = division.most_rows.max(cut.rows());
            if threads > 1 && cut.spans(variant) > 1 && cost(&cut) * SHARES > share {
                division.splits.extend((0..cut.tasks()).map(|task| cut.task(variant, task)));
            } else {
                division.whole.push((division.whole_tasks, cut));
                division.whole_tasks += cut.tasks();
            }
        }
        division
    }

    pub fn whole_task(&self, variant: &Variant, task: usize) -> Task {
        let (first, cut) = &self.whole[self.whole.partition_point(|(first, _)| *first <= task) - 1];
        cut.task(variant, task - first)
    }
}

impl Cut {
    fn new(variant: &Variant, sequence: Sequence, rows: usize) -> Self {
        let queries = sequence.tokens * variant.sharing();
        // Few queries take several heads along, which lie side by side in most caches.
        let head_pieces = variant.kv_heads.div_ceil((rows / queries).max(1));
        let size = [variant.kv_heads.div_ceil(head_pieces), rows.min(queries)];
        Self { sequence, size, pieces: [head_pieces, queries.div_ceil(rows)] }
    }

    fn tasks(&self) -> usize {
        self.pieces[0] * self.pieces[1]
    }

    fn rows(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// About the most that a task has, and at least one.
    fn spans(&self, variant: &Variant) -> usize {
        let longer = self.task(variant, 0).spans.len();
        longer.max(self.task(variant, self.pieces[1] - 1).spans.len()).max(1)
    }

    /// A head's last queries come first. They see the most keys, and short tasks even out the end.
    fn task(&self, variant: &Variant, task: usize) -> Task {
        let (sequence, sharing) = (self.sequence, variant.sharing());
        let piece =
            |index: usize, size: usize, all: usize| index * size..all.min((index + 1) * size);
        let heads = piece(task / self.pieces[1], self.size[0], variant.kv_heads);
        let from_last = self.pieces[1] - 1 - task % self.pieces[1];
        let queries = piece(from_last, self.size[1], sequence.tokens * sharing);
        let task = Task { sequence, heads, queries, spans: 0..0 };
        let keys = variant.visible(&sequence, task.tokens(variant));
        Task { spans: keys.start / SPAN_TOKENS..keys.end.div_ceil(SPAN_TOKENS), ..task }
    }
}
