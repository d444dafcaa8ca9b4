//! Normalisation, within other ops and as one of its own.

use super::pool::{PerThread, Pool};
use super::rows::Rows;
use super::simd::{LANES, Simd, padded};
use crate::ops::{Norm, Normalise};

/// Fewer rows than this are not worth another thread in work that is linear in their width.
const ROWS_PER_TASK: usize = 8;

/// Calls `work(row, thread)` for each row.
pub fn each_row(pool: &mut Pool, rows: usize, work: impl Fn(usize, usize) + Sync) {
    pool.run(rows.div_ceil(ROWS_PER_TASK), |task, thread| {
        (task * ROWS_PER_TASK..rows).take(ROWS_PER_TASK).for_each(|row| work(row, thread));
    });
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut squares = simd.splat(0.0);
    for chunk in values.chunks(LANES) {
        let x = simd.load(&padded(chunk, 0.0));
        squares = simd.mul_add(x, x, squares);
    }
    simd.sum(squares)
}

#[inline(always)]
pub fn normalise<S: Simd>(simd: S, norm: &Norm, values: &mut [f32]) {
    if norm.bias.is_some() {
        let mut sums = simd.splat(0.0);
        for chunk in values.chunks(LANES) {
            sums = simd.add(sums, simd.load(&padded(chunk, 0.0)));
        }
        let mean = simd.sum(sums) / values.len() as f32;
        values.iter_mut().for_each(|value| *value -= mean);
    }
    let scale = 1.0 / (sum_of_squares(simd, values) / values.len() as f32 + norm.epsilon).sqrt();
    for (value, weight) in values.iter_mut().zip(&norm.weight) {
        *value = *value * scale * weight;
    }
    if let Some(bias) = &norm.bias {
        values.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
    }
}

/// `scratch` is as wide as any buffer.
pub fn run<S: Simd>(
    simd: S,
    pool: &mut Pool,
    op: &Normalise,
    (buffers, rows): (&mut [Rows], usize),
    scratch: &PerThread<Rows>,
) {
    let (input, output) = match buffers.get_disjoint_mut([op.input as usize, op.output as usize]) {
        Ok([input, output]) => (Some(&*input), output.share()),
        Err(_) => (None, buffers[op.output as usize].share()),
    };
    each_row(pool, rows, |row, thread| {
        // SAFETY: each task has its own rows.
        let output = unsafe { output.part(row, 0..op.width) };
        simd.enable(
            #[inline(always)]
            || {
                let mut scratch = scratch.get(thread);
                let added = &mut scratch.row_mut(0)[..op.width];
                input.iter().for_each(|input| added.copy_from_slice(&input.row(row)[..op.width]));
                let values = if input.is_some() { &mut *added } else { &mut *output };
                for run in values.chunks_mut(op.norm.weight.len()) {
                    normalise(simd, &op.norm, run);
                }
                if input.is_some() {
                    output.iter_mut().zip(added).for_each(|(sum, added)| *sum += *added);
                }
                if op.scale != 1.0 {
                    output.iter_mut().for_each(|value| *value *= op.scale);
                }
            },
        );
    });
}
