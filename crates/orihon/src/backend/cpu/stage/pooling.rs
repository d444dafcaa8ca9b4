//! From hidden states to one vector for each entry.

use super::norm::normalise;
use super::simd::Simd;
use crate::ops::{self, Pooling};

/// `rows` are an entry's, and not empty.
pub fn pool_rows<'a, S: Simd>(
    simd: S,
    op: &ops::Pool,
    rows: impl ExactSizeIterator<Item = &'a [f32]>,
) -> Vec<f32> {
    let (skipped, count) = match op.pooling {
        Pooling::First => (0, 1),
        Pooling::Last => (rows.len() - 1, 1),
        Pooling::Mean | Pooling::Highest => (0, rows.len()),
    };
    let normed = rows.skip(skipped).take(count).map(|row| {
        let mut row = row.to_vec();
        op.norm.iter().for_each(|norm| normalise(simd, norm, &mut row));
        row
    });
    let pooled = normed.reduce(|mut pooled, row| {
        let pairs = pooled.iter_mut().zip(row);
        match op.pooling {
            // Not `max`, which would hide a NaN.
            Pooling::Highest => {
                pairs.for_each(|(a, b)| *a = if b > *a || b.is_nan() { b } else { *a })
            }
            _ => pairs.for_each(|(a, b)| *a += b),
        }
        pooled
    });
    let share = if op.pooling == Pooling::Mean { (count as f32).recip() } else { 1.0 };
    pooled.into_iter().flatten().map(|value| value * share).collect()
}
