//! Attention in f64, as the public documentation states it, and how far rounding may move it.

use std::ops::Range;

use super::Case;
use crate::attention::DataType;
use crate::ops::attention::Dropout;

/// The highest relative error of rounding to `f32`.
pub const F32_UNIT: f64 = 1.0 / (1 << 24) as f64;
/// A sum of independent errors stays within this many times the root of the sum of their bounds'
/// squares. That is some seven standard deviations.
const SPREAD: f64 = 3.0;

/// The whole keys and the values of one head of one sequence.
pub struct Head {
    pub keys: Vec<f64>,
    pub values: Vec<f64>,
    key_norms: Vec<f64>,
}

/// A right answer, and how far from it a result may be.
#[derive(Debug, Clone, Copy)]
pub struct Bounded {
    pub value: f64,
    pub tolerance: f64,
}

/// A sum of terms whose errors are independent.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub value: f64,
    worst: f64,
    squares: f64,
}

pub struct Expected {
    pub output: Vec<Bounded>,
    pub log_sum: Bounded,
}

impl Sum {
    pub fn add(&mut self, term: Bounded, factor: f64) {
        let error = term.tolerance * factor.abs();
        (self.value, self.worst) = (self.value + term.value * factor, self.worst + error);
        self.squares += error * error;
    }

    pub fn error(&self) -> f64 {
        self.worst.min(SPREAD * self.squares.sqrt())
    }

    /// With an error that all terms share, and rounded to a type.
    pub fn stored(&self, shared_error: f64, data_type: DataType) -> Bounded {
        let ((unit, least), error) = (rounding(data_type), self.error() + shared_error);
        let tolerance = error + (unit * (self.value.abs() + error)).max(least);
        Bounded { value: self.value, tolerance }
    }
}

/// The highest error of rounding to a type: relative, and absolute among its smallest numbers.
pub fn rounding(data_type: DataType) -> (f64, f64) {
    let (relative, absolute) = match data_type {
        DataType::F16 => (11, 25),
        DataType::Bf16 => (8, 100),
        // A kernel scales the weights up by 2^8 to use its range.
        DataType::Fp8 => (4, 10 + 8),
        _ => (24, 100),
    };
    (0.5f64.powi(relative), 0.5f64.powi(absolute))
}

impl Case {
    /// The keys in a token's window.
    pub(super) fn reach(&self, sequence: usize, token: usize) -> Range<usize> {
        let (before, after) = self.window.unwrap_or((usize::MAX, usize::MAX));
        let own = i128::from(self.position(sequence, token));
        let clamp = |key: i128| key.clamp(0, self.lengths[sequence].1 as i128) as usize;
        clamp(own - before as i128)..clamp(own + after as i128 + 1)
    }

    fn position(&self, sequence: usize, token: usize) -> i64 {
        let (tokens, keys) = self.lengths[sequence];
        token as i64 + if self.top_left { 0 } else { keys as i64 - tokens as i64 }
    }

    pub(super) fn head(&self, sequence: usize, kv_head: usize) -> Head {
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for key in 0..self.lengths[sequence].1 {
            let [key, value] = self.whole(sequence, key, kv_head);
            keys.extend(key.into_iter().map(f64::from));
            values.extend(value.into_iter().map(f64::from));
        }
        let key_norms = keys.chunks(self.key_size).map(|key| dot(key, key).sqrt()).collect();
        Head { keys, values, key_norms }
    }

    /// The answer for `[sequence, token, head]`. The tolerances allow for scores and sums in `f32`,
    /// and for weights and output rounded to the queries' type. Against an FP8 cache the weights
    /// have the range of f16. `in_fp8` also allows for queries, keys, weights and values in FP8.
    pub(super) fn expected(&self, cached: &Head, index: [usize; 3], in_fp8: bool) -> Expected {
        let scores = self.scores(cached, index, in_fp8);
        let sink = if self.sinks { self.sink(index[2]).into() } else { f64::NEG_INFINITY };
        let highest = scores.iter().map(|(_, score)| score.value).fold(sink, f64::max);
        let exact = |value| Bounded { value, tolerance: 0.0 };
        if highest == f64::NEG_INFINITY {
            return Expected { output: vec![exact(0.0); self.value_size], log_sum: exact(highest) };
        }
        let all = scores.iter().map(|(_, score)| score.value).chain([sink]);
        let total: f64 = all.map(|score| (score - highest).exp()).sum();
        let (unit, least) = rounding(if in_fp8 { DataType::Fp8 } else { self.query_type });
        let unit = if in_fp8 { 2.0 * unit } else { unit };
        let in_f16 = self.cache_type == DataType::Fp8 && self.query_type == DataType::Bf16;
        let least = if in_f16 { rounding(DataType::F16).1 } else { least };
        let summing = F32_UNIT * (8.0 + 2.0 * (scores.len() as f64).sqrt() + 2.0 * highest.abs());

        let (mut sums, mut total_error) = (vec![Sum::default(); self.value_size], summing);
        let factors = self.dropout_factors(index);
        for (key, score) in scores {
            let weight = (score.value - highest).exp() / total;
            let shift = weight * score.tolerance.exp_m1();
            let tolerance = shift + weight * (unit + summing) + least / total;
            total_error += shift;
            for (sum, value) in sums.iter_mut().zip(&cached.values[key * self.value_size..]) {
                sum.add(Bounded { value: weight, tolerance }, factors[key] * value);
            }
        }
        let bounded = |sum: Sum| sum.stored(total_error * sum.value.abs(), self.query_type);
        Expected {
            output: sums.into_iter().map(bounded).collect(),
            log_sum: Bounded { value: highest + total.ln(), tolerance: total_error + summing },
        }
    }

    /// For each key. Only the choice of weights is the library's own.
    pub(super) fn dropout_factors(&self, [sequence, token, head]: [usize; 3]) -> Vec<f64> {
        let mut kept = vec![1.0; self.lengths[sequence].1];
        Dropout::new(self.dropout, self.seed).apply([sequence, head, token], 0, &mut kept);
        kept.into_iter().map(|own| f64::from(own) / (1.0 - f64::from(self.dropout))).collect()
    }

    /// Of the keys that the query sees.
    pub(super) fn scores(
        &self,
        cached: &Head,
        index: [usize; 3],
        in_fp8: bool,
    ) -> Vec<(usize, Bounded)> {
        let [sequence, token, head] = index;
        let query = Vec::from_iter(self.query(sequence, token, head).into_iter().map(f64::from));
        let (scale, query_norm) = (f64::from(self.score_scale()), dot(&query, &query).sqrt());
        let (position, reach) = (self.position(sequence, token), self.reach(sequence, token));
        let slope = if self.alibi { self.slope(sequence, head).into() } else { 0.0 };
        let mask = self
            .mask
            .map(|mask| (mask.data_type, self.mask_row(&mask, [sequence, head, token], reach.end)));
        // In FP8, five deviations of a sum of products whose factors are each 2.7% off.
        let product_error = if in_fp8 { 0.2 / (self.key_size as f64).sqrt() } else { 0.0 };
        let score = |key: usize| {
            let addend = match &mask {
                Some((DataType::Bool, row)) => (row[key] != 0.0).then_some(0.0)?,
                Some((_, row)) => (row[key] >= -65_000.0).then_some(f64::from(row[key]))?,
                None => 0.0,
            };
            let mut value = scale * dot(&query, &cached.keys[key * self.key_size..]);
            let most = scale * query_norm * cached.key_norms[key];
            let mut tolerance = most * (4.0 * F32_UNIT + product_error);
            if let Some(cap) = self.softcap.map(f64::from) {
                value = cap * (value / cap).tanh();
                tolerance += 8.0 * F32_UNIT * cap;
            }
            let penalty = slope * (position - key as i64).abs() as f64;
            tolerance += 4.0 * F32_UNIT * (value.abs() + penalty + addend.abs());
            Some((key, Bounded { value: value - penalty + addend, tolerance }))
        };
        reach.filter_map(score).collect()
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
