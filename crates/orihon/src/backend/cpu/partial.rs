//! One query's softmax over some of its keys.
//!
//! A partial is a row of f32: the weighted sum of values in whole vectors, then the highest score
//! (as a power of two), then the sum of the weights relative to that.

use std::f32::consts::{LN_2, LOG2_E};

use super::simd::{LANES, Simd};

pub const fn width(value_size: usize) -> usize {
    value_size.next_multiple_of(LANES) + 2
}

/// The partial of no key.
pub fn clear(partial: &mut [f32]) {
    begin(partial, None);
}

/// The same, but for a sink: a key with this score, whose value is zero.
pub fn begin(total: &mut [f32], sink: Option<f32>) {
    total.fill(0.0);
    let (highest, weight) = sink.map_or((f32::NEG_INFINITY, 0.0), |sink| (sink * LOG2_E, 1.0));
    set_statistics(total, highest, weight);
}

#[inline(always)]
pub fn set_statistics(partial: &mut [f32], highest: f32, weight: f32) {
    *partial.last_chunk_mut().expect("a partial has statistics") = [highest, weight];
}

#[inline(always)]
fn statistics(partial: &[f32]) -> [f32; 2] {
    *partial.last_chunk().expect("a partial has statistics")
}

/// Adds `part` to `total`. Folding into a cleared total copies the part bit for bit.
pub fn fold<S: Simd>(simd: S, total: &mut [f32], part: &[f32]) {
    let ([old, old_weight], [new, new_weight]) = (statistics(total), statistics(part));
    if new_weight == 0.0 {
        return;
    }
    simd.enable(
        #[inline(always)]
        || {
            let highest = old.max(new);
            let old_share = simd.exp2(simd.splat(old - highest));
            let new_share = simd.exp2(simd.splat(new - highest));
            for (sums, more) in total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0) {
                let kept = simd.mul(simd.load(sums), old_share);
                *sums = simd.to_array(simd.mul_add(simd.load(more), new_share, kept));
            }
            let (old_share, new_share) = (simd.to_array(old_share)[0], simd.to_array(new_share)[0]);
            set_statistics(total, highest, old_weight * old_share + new_weight * new_share);
        },
    );
}

/// What turns the sums into the output. No key gives zeros.
#[inline(always)]
pub fn normaliser(total: &[f32]) -> f32 {
    let weight = statistics(total)[1];
    if weight == 0.0 { 0.0 } else { 1.0 / weight }
}

pub fn finish(total: &[f32], output: &mut [f32]) {
    let scale = normaliser(total);
    output.iter_mut().zip(total).for_each(|(value, sum)| *value = sum * scale);
}

/// The natural logarithm of the sum of the scores' exponentials.
pub fn log_sum(total: &[f32]) -> f32 {
    let [highest, weight] = statistics(total);
    highest * LN_2 + weight.ln()
}
