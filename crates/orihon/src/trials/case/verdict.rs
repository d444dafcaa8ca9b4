//! Compares what a run gave with the reference.

use super::reference::Bounded;
use super::{Case, Hazard, Outcome};
use crate::Result;
use crate::ops::random;
use crate::trials::ensure;

/// Of a larger case, a sample of the queries is compared, and the others only have to be finite.
const MAX_COMPARED_PRODUCTS: usize = 1 << 25;
/// The root mean square error of FP8 attention, as a share of the output's, may be this times one
/// plus the sharpness. Rounding to e4m3 costs 2.7% in each of weights and values, and 3.8% of the
/// sharpness in the scores.
const FP8_ERROR: f64 = 0.04;
/// Roundings average out around a mean of the values. What is left is bias, as from coarse sums.
const FP8_BIAS: f64 = 0.005;

impl Bounded {
    /// The error as a share of the tolerance. It is NaN if the result is.
    pub(super) fn share(&self, result: f32) -> f64 {
        let result = f64::from(result);
        if result == self.value { 0.0 } else { (result - self.value).abs() / self.tolerance }
    }
}

impl Case {
    pub(in crate::trials) fn judge(&self, outcome: &Outcome, kernels: &str) -> Result<String> {
        let in_fp8 = self.allow_fp8 && kernels.contains("FP8");
        let one_in = self.products().div_ceil(MAX_COMPARED_PRODUCTS).max(1) as u64;
        let (heads, sharing) = (self.query_heads, self.query_heads / self.kv_heads);
        let (mut worst, mut errors, mut answers) = (0.0f64, 0.0, f64::MIN_POSITIVE);
        for (sequence, rows) in outcome.0.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let cached = Vec::from_iter((0..self.kv_heads).map(|head| self.head(sequence, head)));
            for (number, row) in rows.iter().enumerate() {
                let (token, head) = (number / heads, number % heads);
                let place =
                    || format!("{kernels}: sequence {sequence}, token {token}, head {head}");
                if !random::bits(sequence as u64, number as u64).is_multiple_of(one_in) {
                    let finite = row.output.iter().all(|number| number.is_finite());
                    ensure!(finite && !row.log_sum.is_some_and(f32::is_nan), "{}: NaN", place());
                    continue;
                }
                let expected =
                    self.expected(&cached[head / sharing], [sequence, token, head], in_fp8);
                for (column, (right, &result)) in
                    expected.output.iter().zip(&row.output).enumerate()
                {
                    let share = right.share(result);
                    ensure!(share <= 1.0, "{}, column {column}: {result}, {right:?}", place());
                    worst = worst.max(share);
                    errors += (f64::from(result) - right.value).powi(2);
                    answers += right.value.powi(2);
                }
                if let (Some(result), right) = (row.log_sum, expected.log_sum) {
                    let share = right.share(result);
                    ensure!(share <= 1.0, "{}, log-sum-exp: {result}, {right:?}", place());
                    worst = worst.max(share);
                }
            }
        }
        let limit = match self.hazard {
            Some(Hazard::Drift) => FP8_BIAS,
            _ => FP8_ERROR * f64::from(1.0 + self.sharpness),
        };
        let error = (errors / answers).sqrt();
        ensure!(!in_fp8 || error <= limit, "{kernels}: error {error:.1e}, limit {limit:.1e}");
        Ok(format!("error {error:.1e}, at most {worst:.2} of the tolerance, {kernels}"))
    }
}
