//! Gated DeltaNet. Prefill and decode both go token by token, and so give the same bits.
//!
//! A layer's state is its heads and then its history. A head is a panel for each sixteen values,
//! whose steps are the key's dimensions. The history goes by column, oldest first.

use std::ops::Range;

use super::activation::{store, times_sigmoid, update};
use super::cache::{Cache, Writer};
use super::norm::{normalise, sum_of_squares};
use super::pool::Pool;
use super::rows::{Rows, SharedRows};
use super::simd::{LANES, Simd, padded};
use crate::ops::{Entry, Recur, Step, sigmoid};

/// Panels that are updated together: enough to hide the latency of their sums.
const TOGETHER: usize = 2;

/// One op, and the cache as its tasks share it.
struct Layer<'a> {
    op: &'a Recur,
    cache: Writer<'a>,
    heads: usize,
    key_size: usize,
    value_size: usize,
}

pub fn run<S: Simd>(
    simd: S,
    pool: &mut Pool,
    (op, step): (&Recur, &Step),
    cache: &mut Cache,
    [qkv, output]: [&mut Rows; 2],
) {
    let group = cache.shape.group;
    let (heads, key_size, value_size) = (group.kv_heads, group.head_size, group.value_size());
    let layer = Layer { op, cache: cache.writer(), heads, key_size, value_size };
    let entries = Vec::from_iter(step.entries_with_rows());
    let (mixing, parts) = (qkv.share(), 2 * op.key_heads + heads);
    pool.run(entries.len() * parts, |task, _| {
        simd.enable(
            #[inline(always)]
            || layer.convolve(simd, entries[task / parts].clone(), task % parts, &mixing),
        );
    });
    let output = output.share();
    pool.run(entries.len() * heads, |task, _| {
        simd.enable(
            #[inline(always)]
            || layer.follow(simd, entries[task / heads].clone(), task % heads, (qkv, &output)),
        );
    });
}

impl Layer<'_> {
    /// Of a head of queries, keys, values or gates, counted through all four.
    fn columns(&self, part: usize) -> Range<usize> {
        let start = |part: usize| {
            let keyed = part.min(2 * self.op.key_heads);
            keyed * self.key_size + (part - keyed) * self.value_size
        };
        start(part)..start(part + 1)
    }

    fn head_numbers(&self) -> usize {
        self.key_size * self.value_size.next_multiple_of(LANES)
    }

    /// Some numbers of the state before `entry`, in the place of that after it.
    ///
    /// # Safety
    /// No other task has these numbers of this entry.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    unsafe fn state(&self, entry: &Entry, numbers: Range<usize>) -> &mut [f32] {
        let (blocks, layer) = (&entry.blocks[self.op.cache.group], self.op.cache.layer);
        // SAFETY: the caller's promise, and no other entry reads or writes this block.
        let state = unsafe { self.cache.state_mut(blocks[1], layer, numbers.clone()) };
        if entry.position == 0 {
            state.fill(0.0);
        } else if blocks[0] != blocks[1] {
            // SAFETY: no entry writes a state that another reads.
            state.copy_from_slice(unsafe { self.cache.state(blocks[0], layer, numbers) });
        }
        state
    }

    /// Replaces one head of queries, keys or values with what the recurrence takes.
    #[inline(always)]
    fn convolve<S: Simd>(
        &self,
        simd: S,
        (entry, rows): (&Entry, Range<usize>),
        part: usize,
        qkv: &SharedRows,
    ) {
        let (columns, delays) = (self.columns(part), self.op.taps.len() - 1);
        let start = self.heads * self.head_numbers() + columns.start * delays;
        // SAFETY: each task has its own columns.
        let history = unsafe { self.state(entry, start..start + columns.len() * delays) };
        for row in rows {
            // SAFETY: likewise.
            let values = unsafe { qkv.part(row, columns.clone()) };
            let (earlier, last) = self.op.taps.split_at(delays);
            for at in (0..values.len()).step_by(LANES) {
                let (lanes, size) = (at..values.len().min(at + LANES), columns.len());
                let tap = |taps: &[f32]| padded(&taps[columns.start + at..], 0.0);
                let mut newer = simd.load(&padded(&values[lanes.clone()], 0.0));
                let mut sum = simd.mul(newer, simd.load(&tap(&last[0])));
                for (delay, taps) in earlier.iter().enumerate().rev() {
                    let kept = &mut history[delay * size..][lanes.clone()];
                    let older = simd.load(&padded(kept, 0.0));
                    store(simd, newer, kept);
                    (sum, newer) = (simd.mul_add(older, simd.load(&tap(taps)), sum), older);
                }
                store(simd, times_sigmoid(simd, sum, sum), &mut values[lanes]);
            }
            if part < 2 * self.op.key_heads {
                let size = if part < self.op.key_heads { self.key_size as f32 } else { 1.0 };
                let scale = 1.0 / ((sum_of_squares(simd, values) + 1e-6) * size).sqrt();
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }

    /// Takes one head's state through an entry's rows.
    #[inline(always)]
    fn follow<S: Simd>(
        &self,
        simd: S,
        (entry, rows): (&Entry, Range<usize>),
        head: usize,
        (qkv, output): (&Rows, &SharedRows),
    ) {
        let Self { op, heads, key_size, value_size, .. } = *self;
        let (numbers, key_head) = (self.head_numbers(), op.key_head(head, heads));
        // SAFETY: each task has its own head.
        let state = unsafe { self.state(entry, head * numbers..(head + 1) * numbers) };
        let state = state.as_chunks_mut::<LANES>().0;
        let values = 2 * op.key_heads;
        let parts = [key_head, op.key_heads + key_head, values + head, values + heads + head];
        for row in rows {
            let [query, key, value, gate] = parts.map(|part| &qkv.row(row)[self.columns(part)]);
            let scalars = &qkv.row(row)[self.columns(values + 2 * heads).start..];
            let rate = scalars[heads + head] + op.decay_biases[head];
            let softplus = if rate > 20.0 { rate } else { rate.exp().ln_1p() };
            let token = Token {
                query,
                key,
                decay: (-op.decay_rates[head] * softplus).exp(),
                strength: sigmoid(scalars[head]),
            };
            // SAFETY: each task has its own head.
            let output = unsafe { output.part(row, head * value_size..(head + 1) * value_size) };
            output.copy_from_slice(value);
            let pieces = output.chunks_mut(TOGETHER * LANES);
            for (panels, values) in state.chunks_mut(TOGETHER * key_size).zip(pieces) {
                match panels.len() / key_size {
                    TOGETHER => token.apply::<S, TOGETHER>(simd, panels, values),
                    _ => token.apply::<S, 1>(simd, panels, values),
                }
            }
            normalise(simd, &op.norm, output);
            update(
                simd,
                (output, gate),
                #[inline(always)]
                |x, gate| times_sigmoid(simd, simd.mul(x, gate), gate),
            );
        }
    }
}

struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    decay: f32,
    strength: f32,
}

impl Token<'_> {
    /// Updates `P` panels with their `values`, which it replaces with the outputs.
    #[inline(always)]
    fn apply<S: Simd, const P: usize>(
        &self,
        simd: S,
        panels: &mut [[f32; LANES]],
        values: &mut [f32],
    ) {
        let (size, decay) = (self.key.len(), simd.splat(self.decay));
        assert!(panels.len() == P * size && self.query.len() == size);
        let mut sums = [simd.splat(0.0); P];
        for (step, &key) in self.key.iter().enumerate() {
            for (panel, sum) in sums.iter_mut().enumerate() {
                *sum = simd.mul_add(simd.load(&panels[panel * size + step]), simd.splat(key), *sum);
            }
        }
        let mut changes = sums;
        for (change, values) in changes.iter_mut().zip(values.chunks(LANES)) {
            let missing = simd.sub(simd.load(&padded(values, 0.0)), simd.mul(*change, decay));
            *change = simd.mul(missing, simd.splat(self.strength));
        }
        sums = [simd.splat(0.0); P];
        for (step, (&key, &query)) in self.key.iter().zip(self.query).enumerate() {
            for (panel, (sum, change)) in sums.iter_mut().zip(changes).enumerate() {
                let state = &mut panels[panel * size + step];
                let new = simd.mul_add(change, simd.splat(key), simd.mul(simd.load(state), decay));
                *state = simd.to_array(new);
                *sum = simd.mul_add(new, simd.splat(query), *sum);
            }
        }
        for (sum, values) in sums.into_iter().zip(values.chunks_mut(LANES)) {
            store(simd, sum, values);
        }
    }
}
