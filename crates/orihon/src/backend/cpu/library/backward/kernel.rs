//! One task: for each block of keys, five products with each chunk of the queries that see it.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::super::pack::Source;
use super::super::rows::Rows;
use super::super::simd::{LANES, Simd};
use super::super::{bend, numbers, span};
use super::Task;
use super::product::{Factor, Target, multiply};
use crate::ops::attention::{Dropout, Gradients, Operands, Sequence, Variant, View};

/// Of a block. Its three copies and two sums stay in the second-level cache.
pub const KEYS: usize = 128;
/// Of a chunk.
const TOKENS: usize = 64;

pub struct Kernel<'a, S> {
    simd: S,
    variant: &'a Variant,
    operands: &'a Operands,
    gradients: &'a Gradients,
    shares: &'a [f32],
    dropout: Dropout,
}

/// One thread's memory. Where there are two, they are for the keys and then for the values.
pub struct Scratch {
    /// The block, in panels whose lanes are the keys.
    packed: [Rows; 2],
    keys: Rows,
    /// The chunk's queries, and their output's gradients.
    asking: [Rows; 2],
    /// Their products with `packed`, which become the weights and the scores' gradients.
    products: [Rows; 2],
    block_sums: [Rows; 2],
    /// For all queries of a task, by head and token.
    query_sums: Rows,
}

/// Some tokens of one head, and the block of keys that begins at `start`.
struct Chunk<'a> {
    sequence: &'a Sequence,
    head: usize,
    tokens: Range<usize>,
    start: usize,
}

impl Scratch {
    pub fn new(variant: &Variant) -> Self {
        let sizes = [variant.key_size, variant.value_size];
        Self {
            packed: sizes.map(|size| Rows::new(KEYS / LANES * size, LANES)),
            keys: Rows::new(KEYS, variant.key_size),
            asking: sizes.map(|size| Rows::new(TOKENS, size)),
            products: sizes.map(|_| Rows::new(TOKENS, KEYS)),
            block_sums: sizes.map(|size| Rows::new(KEYS, size)),
            query_sums: Rows::new(0, variant.key_size),
        }
    }

    pub fn grow(&mut self, queries: usize) {
        self.query_sums.grow(queries);
    }
}

impl Chunk<'_> {
    /// The keys of the block that these tokens see, counted from its start.
    fn visible(&self, variant: &Variant, tokens: Range<usize>) -> Range<usize> {
        let keys = variant.visible(self.sequence, tokens);
        let within = |key: usize| key.clamp(self.start, self.start + KEYS) - self.start;
        within(keys.start)..within(keys.end)
    }

    fn place(&self, token: usize) -> [usize; 3] {
        [self.sequence.batch, self.sequence.row + token, self.head]
    }
}

impl<'a, S: Simd> Kernel<'a, S> {
    /// # Safety
    /// The views are live and fit the variant and every task that is given to this kernel. No two
    /// threads get tasks that sum the same row.
    pub unsafe fn new(
        simd: S,
        variant: &'a Variant,
        (operands, gradients): (&'a Operands, &'a Gradients),
        shares: &'a [f32],
    ) -> Self {
        let dropout = Dropout::new(variant.dropout, operands.seed);
        Self { simd, variant, operands, gradients, shares, dropout }
    }

    pub fn run(&self, task: &Task, scratch: &mut Scratch) {
        let (sequence, variant) = (&task.sequence, self.variant);
        let row_of =
            |head, token| (head - task.heads.start) * task.tokens.len() + token - task.tokens.start;
        if task.sums_queries {
            scratch.query_sums.clear(task.heads.len() * task.tokens.len());
        }
        for start in task.keys.clone().step_by(KEYS) {
            let keys = start..sequence.keys.min(start + KEYS);
            let seeing = variant.seeing(sequence, keys.clone());
            let tokens = seeing.start.max(task.tokens.start)..seeing.end.min(task.tokens.end);
            if !tokens.is_empty() {
                self.load_block(task, keys.clone(), scratch);
            }
            scratch.block_sums.iter_mut().for_each(|sums| sums.clear(keys.len()));
            for head in task.heads.clone() {
                for first in tokens.clone().step_by(TOKENS) {
                    let tokens = first..tokens.end.min(first + TOKENS);
                    let chunk = Chunk { sequence, head, tokens, start };
                    self.add(task, &chunk, row_of(head, first), scratch);
                }
            }
            for key in keys.filter(|_| task.sums_keys) {
                let (at, [of_keys, of_values]) = (self.key_place(task, key), &scratch.block_sums);
                self.emit(&self.gradients.keys, at, of_keys.row(key - start), variant.scale);
                self.emit(
                    &self.gradients.values,
                    at,
                    of_values.row(key - start),
                    self.dropout.gain,
                );
            }
        }
        for head in task.heads.clone().filter(|_| task.sums_queries) {
            for token in task.tokens.clone() {
                let (at, sums) =
                    ([sequence.batch, sequence.row + token, head], &scratch.query_sums);
                self.emit(
                    &self.gradients.queries,
                    at,
                    sums.row(row_of(head, token)),
                    variant.scale,
                );
            }
        }
    }

    pub fn sum_sink(&self, head: usize, [sinks, gradient]: [View; 2]) {
        let [batch, rows, ..] = self.operands.output.shape;
        // SAFETY: promised to `new`.
        let sink = unsafe { numbers::number(&sinks, [0; 3], head) } * LOG2_E;
        let terms = (0..batch * rows).map(|token| {
            let [origin, share] = self.notes([token / rows, token % rows, head]);
            f64::from((sink - origin).exp2() * share)
        });
        let address = gradient.address + (head * gradient.strides[3]) as u64;
        let own = View { address, shape: [1; 4], ..gradient };
        self.emit(&own, [0; 3], &[terms.sum::<f64>() as f32], -1.0);
    }

    /// A query's log-sum-exp as a power of two, and its share. If it has no score, no weight is left.
    fn notes(&self, at @ [batch, row, head]: [usize; 3]) -> [f32; 2] {
        let log_sums = self.operands.log_sums.as_ref().expect("a backward pass has them");
        // SAFETY: promised to `new`.
        let (log_sum, [_, rows, heads, _]) =
            (unsafe { numbers::number(log_sums, at, 0) }, log_sums.shape);
        let origin = if log_sum == f32::NEG_INFINITY { f32::INFINITY } else { log_sum * LOG2_E };
        [origin, self.shares[(batch * rows + row) * heads + head]]
    }

    fn key_place(&self, task: &Task, key: usize) -> [usize; 3] {
        [task.sequence.batch, task.sequence.source + key, task.heads.start / self.variant.sharing()]
    }

    fn emit(&self, view: &View, at: [usize; 3], sums: &[f32], factor: f32) {
        // SAFETY: promised to `new`.
        unsafe { numbers::write(self.simd, view, at, 0, (&sums[..view.shape[3]], factor)) };
    }

    fn read(&self, view: &View, at: [usize; 3], row: &mut [f32]) {
        // SAFETY: promised to `new`.
        unsafe { numbers::read(self.simd, view, at, 0, &mut row[..view.shape[3]]) };
    }

    fn load_block(&self, task: &Task, keys: Range<usize>, scratch: &mut Scratch) {
        let (start, reached) = (keys.start, self.variant.reached(&task.sequence, keys));
        let (own, [.., kv_head]) =
            (reached.start - start..reached.end - start, self.key_place(task, 0));
        for (view, packed) in
            [&self.operands.keys, &self.operands.values].into_iter().zip(&mut scratch.packed)
        {
            let source = Source::new(view, (self.variant, &[]), &task.sequence, start, &own);
            for block in span::blocks_of(&own) {
                let panel = &mut packed.vectors_mut()[block * view.shape[3]..];
                // SAFETY: promised to `new`.
                unsafe { source.keys(self.simd, kv_head, block, panel) };
            }
        }
        for key in reached.filter(|_| task.sums_queries) {
            self.read(
                &self.operands.keys,
                self.key_place(task, key),
                scratch.keys.row_mut(key - start),
            );
        }
    }

    /// `first_row` is the chunk's among the task's queries.
    fn add(&self, task: &Task, chunk: &Chunk, first_row: usize, scratch: &mut Scratch) {
        let Scratch { packed, keys, asking, products, block_sums, query_sums } = scratch;
        let (simd, count) = (self.simd, chunk.tokens.len());
        let seen = chunk.visible(self.variant, chunk.tokens.clone());
        let views = [&self.operands.queries, &self.gradients.output];
        for (side, view) in views.into_iter().enumerate() {
            for (row, token) in chunk.tokens.clone().enumerate() {
                self.read(view, chunk.place(token), asking[side].row_mut(row));
            }
            let (size, panels) = (view.shape[3], span::blocks_of(&seen));
            let target =
                Target { sums: &mut products[side], rows: 0..count, panels, resume: false };
            multiply(
                simd,
                [Factor::rows(&asking[side], 0), Factor::panels(&packed[side], size)],
                size,
                target,
            );
        }
        let [weights, changes] = products;
        for (row, token) in chunk.tokens.clone().enumerate() {
            let rows = [weights.row_mut(row), changes.row_mut(row)];
            simd.enable(
                #[inline(always)]
                || self.differentiate(chunk, token, span::blocks_of(&seen), rows),
            );
        }
        let target = |sums, rows, size: usize| Target {
            sums,
            rows,
            panels: 0..size.div_ceil(LANES),
            resume: true,
        };
        if task.sums_queries {
            let factors = [Factor::rows(changes, seen.start), Factor::terms(keys, seen.start)];
            multiply(
                simd,
                factors,
                seen.len(),
                target(query_sums, first_row..first_row + count, self.variant.key_size),
            );
        }
        if task.sums_keys {
            for (side, (sums, left)) in block_sums.iter_mut().zip([changes, weights]).enumerate() {
                let factors = [Factor::columns(left, seen.start), Factor::terms(&asking[side], 0)];
                multiply(simd, factors, count, target(sums, seen.clone(), views[side].shape[3]));
            }
        }
    }

    /// Turns these vectors of a token's products into its weights, and its scores' gradients.
    #[inline(always)]
    fn differentiate(
        &self,
        chunk: &Chunk,
        token: usize,
        vectors: Range<usize>,
        rows: [&mut [f32]; 2],
    ) {
        let (&Self { simd, variant, dropout, .. }, [scores, changes]) = (self, rows);
        let Chunk { sequence, head, start, .. } = *chunk;
        let visible = chunk.visible(variant, token..token + 1);
        let ([origin, share], query) =
            (self.notes(chunk.place(token)), [sequence.index, head, token]);
        let covered = vectors.start * LANES..vectors.end * LANES;
        if variant.drops() {
            dropout.apply(query, start + covered.start, &mut changes[covered.clone()]);
        }
        let changes = &mut changes.as_chunks_mut::<LANES>().0[vectors.clone()];
        for (change, product) in changes.iter_mut().zip(&scores.as_chunks().0[vectors.clone()]) {
            let mut own =
                simd.mul_add(simd.load(change), simd.splat(dropout.gain), simd.splat(-share));
            if let Some(cap) = variant.softcap {
                let tanh = simd.tanh(simd.mul(simd.load(product), simd.splat(variant.scale / cap)));
                own = simd.mul(own, simd.sub(simd.splat(1.0), simd.mul(tanh, tanh)));
            }
            *change = simd.to_array(own);
        }
        let mut scale = variant.scale * LOG2_E;
        if variant.bends() {
            let query = bend::Query { sequence, token, head, start, visible: visible.clone() };
            // SAFETY: promised to `new`.
            unsafe { bend::apply(simd, (variant, self.operands), &query, scores) };
            scale = 1.0;
        }
        scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
        for (score, change) in scores.as_chunks_mut().0[vectors].iter_mut().zip(changes) {
            let weight =
                simd.exp2(simd.mul_add(simd.load(score), simd.splat(scale), simd.splat(-origin)));
            (*score, *change) =
                (simd.to_array(weight), simd.to_array(simd.mul(weight, simd.load(change))));
        }
        if variant.drops() {
            dropout.apply(query, start + covered.start, &mut scores[covered]);
        }
    }
}
