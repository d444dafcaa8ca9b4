//! Rotates queries and keys, and stores keys and values.

use std::ops::Range;

use super::cache::{BLOCK_TOKENS, Cache, HeadIndex, Shape, with_cached};
use super::norm::normalise;
use super::pool::Pool;
use super::rows::Rows;
use super::simd::Simd;
use crate::ops::{Form, Norm, Rope, RopeAndStore, Step};

/// The cosines and then the sines of one rotary embedding, for each row of the current step.
pub struct Angles {
    rope: Rope,
    table: Rows,
}

/// The rows of a step that go into one block, and so to one task.
pub struct Run {
    entry: usize,
    rows: Range<usize>,
    position: usize,
}

impl Angles {
    pub fn new(rope: &Rope, rows: usize) -> Self {
        Self { rope: rope.clone(), table: Rows::new(rows, 2 * rope.frequencies.len()) }
    }

    pub fn fill(&mut self, step: &Step) {
        let positions = step.entries.iter().flat_map(|entry| {
            (entry.position..entry.end()).map(move |position| (position, entry.manner))
        });
        for (row, (position, manner)) in positions.enumerate() {
            let (cosines, sines) =
                self.table.row_mut(row).split_at_mut(self.rope.frequencies.len());
            for (pair, [cosine, sine]) in self.rope.turns(position, manner).enumerate() {
                (cosines[pair], sines[pair]) = (cosine, sine);
            }
        }
    }

    #[inline(always)]
    fn rotate(&self, row: usize, head: &mut [f32]) {
        let (cosines, sines) = self.table.row(row).split_at(self.rope.frequencies.len());
        let (first, second) = head.split_at_mut(cosines.len());
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines))
        {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }
}

pub fn plan_runs(step: &Step, runs: &mut Vec<Run>) {
    runs.clear();
    let mut row = 0;
    for (index, entry) in step.entries.iter().enumerate() {
        let mut position = entry.position;
        while position < entry.end() {
            let count = (BLOCK_TOKENS - position % BLOCK_TOKENS).min(entry.end() - position);
            runs.push(Run { entry: index, rows: row..row + count, position });
            (row, position) = (row + count, position + count);
        }
    }
}

pub fn rope_and_store<S: Simd>(
    simd: S,
    pool: &mut Pool,
    op: &RopeAndStore,
    (step, runs): (&Step, &[Run]),
    angles: Option<&Angles>,
    [qkv, latents]: [&mut Rows; 2],
    cache: &mut Cache,
) {
    let Shape { group, element } = cache.shape;
    let (size, is_latent) = (group.head_size, matches!(group.form, Form::Latent { .. }));
    let unrotated = if is_latent { group.value_size() } else { 0 };
    let kv_width = if op.stores && !is_latent { group.kv_heads * size } else { 0 };
    let (query_width, qkv, latents, cache) =
        (op.query_heads * size, qkv.share(), latents.share(), cache.writer());
    pool.run(runs.len(), |task, _| {
        let run = &runs[task];
        let block = step.entries[run.entry].blocks[op.cache.group][run.position / BLOCK_TOKENS];
        let mut copy = Vec::new();
        for (row, position) in run.rows.clone().zip(run.position..) {
            // SAFETY: each task has its own rows.
            let all = unsafe { qkv.part(row, 0..query_width + 2 * kv_width) };
            let (queries, rest) = all.split_at_mut(query_width);
            let (mut keys, values) = rest.split_at_mut(kv_width);
            if is_latent {
                // SAFETY: as above.
                keys = unsafe { latents.part(row, 0..size) };
            }
            simd.enable(
                #[inline(always)]
                || {
                    for (heads, norm) in [(queries, &op.query_norm), (&mut *keys, &op.key_norm)] {
                        for head in heads.chunks_exact_mut(size) {
                            normalise_start(simd, norm.as_ref(), head);
                            if let Some(angles) = angles {
                                angles.rotate(row, &mut head[unrotated..]);
                            }
                        }
                    }
                    keys[..unrotated].clone_into(&mut copy);
                    let values = if is_latent { &mut copy[..] } else { values };
                    let heads = keys
                        .chunks_exact_mut(size)
                        .zip(values.chunks_exact_mut(group.value_size()));
                    for (head, (key, value)) in heads.enumerate() {
                        normalise_start(simd, op.value_norm.as_ref(), value);
                        let index = HeadIndex { layer: op.cache.layer, head };
                        let place = (block, position);
                        with_cached!(element, E => {
                            // SAFETY: a block belongs to one run, as no two entries write the same.
                            unsafe { cache.write::<S, E>(simd, place, index, key, value) }
                        });
                    }
                },
            );
        }
    });
}

#[inline(always)]
fn normalise_start<S: Simd>(simd: S, norm: Option<&Norm>, head: &mut [f32]) {
    if let Some(norm) = norm {
        normalise(simd, norm, &mut head[..norm.weight.len()]);
    }
}
