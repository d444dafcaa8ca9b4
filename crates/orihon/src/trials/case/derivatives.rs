//! Attention's gradients in f64, and how far rounding may move them.

use super::Case;
use super::reference::{Bounded, F32_UNIT, Head, Sum, dot, rounding};
use crate::attention::DataType;

/// The gradients of queries, keys and values, each by sequence, token or key, and head. Those of the
/// sinks follow as one row.
pub type Derivatives<Number> = [Vec<Vec<Number>>; 4];

impl Case {
    /// The tolerances allow for the forward pass's errors in the output and its log-sum-exp, for sums
    /// in `f32`, and for weights and their gradients rounded to the queries' type.
    pub(super) fn derivatives(&self) -> Derivatives<Bounded> {
        let [mut queries, mut keys, mut values] = [(); 3].map(|()| Vec::new());
        let mut sinks = vec![Sum::default(); self.query_heads];
        for (sequence, &(tokens, length)) in self.lengths.iter().enumerate() {
            let cached = Vec::from_iter((0..self.kv_heads).map(|head| self.head(sequence, head)));
            let mut sums = [self.key_size, self.value_size]
                .map(|size| vec![vec![Sum::default(); size]; length * self.kv_heads]);
            for token in 0..tokens {
                for (head, sink) in sinks.iter_mut().enumerate() {
                    queries.push(self.add_query(&cached, [sequence, token, head], &mut sums, sink));
                }
            }
            for (all, sums) in [&mut keys, &mut values].into_iter().zip(sums) {
                all.extend(sums.iter().map(|row| stored(row, self.query_type)));
            }
        }
        [queries, keys, values, Vec::from_iter(self.sinks.then(|| stored(&sinks, DataType::F32)))]
    }

    /// Adds a query's part to the gradients of keys, values and its sink, and returns its own.
    fn add_query(
        &self,
        cached: &[Head],
        index @ [sequence, token, head]: [usize; 3],
        [key_sums, value_sums]: &mut [Vec<Vec<Sum>>; 2],
        sink: &mut Sum,
    ) -> Vec<Bounded> {
        let kv_head = head / (self.query_heads / self.kv_heads);
        let (cached, scale) = (&cached[kv_head], f64::from(self.score_scale()));
        let [query, gradient] = [Self::query, Self::output_gradient]
            .map(|row| Vec::from_iter(row(self, sequence, token, head).into_iter().map(f64::from)));
        let (forward, factors) = (self.expected(cached, index, false), self.dropout_factors(index));
        let (log_sum, (unit, least)) = (forward.log_sum, rounding(self.query_type));
        let (tokens, keys) = self.lengths[sequence];
        let summing = F32_UNIT * (8.0 + 2.0 * (keys.max(tokens * self.query_heads) as f64).sqrt());
        // Of every weight alike.
        let drift = log_sum.tolerance + summing + 4.0 * F32_UNIT * log_sum.value.abs().min(1e9);

        let mut share = Sum::default();
        forward.output.iter().zip(&gradient).for_each(|(output, own)| share.add(*output, *own));
        let share_error = share.error() + drift * share.value.abs();
        if self.sinks {
            let weight = (f64::from(self.sink(head)) - log_sum.value).exp();
            sink.add(Bounded { value: share.value, tolerance: 2.0 * share_error }, -weight);
        }

        // The second is what an error of one in the share would add.
        let mut sums = vec![(Sum::default(), 0.0); self.key_size];
        for (key, score) in self.scores(cached, index, false) {
            let own_key = &cached.keys[key * self.key_size..][..self.key_size];
            let value = &cached.values[key * self.value_size..][..self.value_size];
            let weight = (score.value - log_sum.value).exp();
            let relative = score.tolerance.exp_m1() + drift + unit;
            let tanh = self
                .softcap
                .map_or(0.0, |cap| (scale * dot(&query, own_key) / f64::from(cap)).tanh());
            let (slope, change) =
                (1.0 - tanh * tanh, factors[key] * dot(&gradient, value) - share.value);
            let product_error = 4.0
                * F32_UNIT
                * factors[key]
                * (dot(value, value) * dot(&gradient, &gradient)).sqrt();
            let slope_error =
                self.softcap.map_or(0.0, |cap| 2.0 * score.tolerance / f64::from(cap));
            let error = change.abs() * (slope * (relative + unit) + slope_error) + product_error;
            let of_score =
                Bounded { value: weight * change * slope, tolerance: weight * error + least };
            for ((sum, shift), column) in sums.iter_mut().zip(own_key) {
                sum.add(of_score, scale * column);
                *shift += weight * slope * scale * column;
            }

            let at = key * self.kv_heads + kv_head;
            let tolerance = of_score.tolerance + weight * slope * share_error;
            for (sum, column) in key_sums[at].iter_mut().zip(&query) {
                sum.add(Bounded { tolerance, ..of_score }, scale * column);
            }
            let of_value = Bounded { value: weight, tolerance: weight * relative + least };
            for (sum, column) in value_sums[at].iter_mut().zip(&gradient) {
                sum.add(of_value, factors[key] * column);
            }
        }
        let shared = |(sum, shift): (Sum, f64)| {
            sum.stored(share_error * shift.abs() + drift * sum.value.abs(), self.query_type)
        };
        sums.into_iter().map(shared).collect()
    }
}

fn stored(sums: &[Sum], data_type: DataType) -> Vec<Bounded> {
    sums.iter().map(|sum| sum.stored(0.0, data_type)).collect()
}
