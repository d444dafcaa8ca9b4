//! A case's inputs as functions of its seed. Each is a value that its type holds exactly.

use super::{Arrangement, Case, Form, Hazard, Mask};
use crate::attention::DataType;
use crate::ops::random;
use crate::trials::rig::Layout;

/// Keeps the tensors' series of numbers apart.
#[derive(Clone, Copy)]
enum Series {
    Queries,
    Keys,
    Values,
    Mask,
    Slopes,
    Sinks,
    Gradients,
}

impl Case {
    pub(in crate::trials) fn query(&self, sequence: usize, token: usize, head: usize) -> Vec<f32> {
        let gain = self.sharpness / (self.score_scale() * (self.key_size as f32).sqrt());
        let seed = self.seed_of(Series::Queries, [self.identity(sequence), token, head]);
        let layout = Layout::dense(self.query_type, [1, 1, 1, self.key_size]);
        row(seed, &layout, |column, x| gain * self.with_hazard(Series::Queries, token, column, x))
    }

    pub(super) fn output_gradient(&self, sequence: usize, token: usize, head: usize) -> Vec<f32> {
        let overflows = self.hazard == Some(Hazard::Overflow) && sequence > 0;
        let seed = self.seed_of(Series::Gradients, [self.identity(sequence), token, head]);
        row(seed, &Layout::dense(self.query_type, [1, 1, 1, self.value_size]), |_, x| {
            if overflows { f32::NAN } else { x }
        })
    }

    /// A key with its latent, if it has one, and its value.
    pub(in crate::trials) fn whole(
        &self,
        sequence: usize,
        key: usize,
        head: usize,
    ) -> [Vec<f32>; 2] {
        let [key, value] = self.cached(sequence, key, head);
        [if self.latent { [&value[..], &key].concat() } else { key }, value]
    }

    /// A row of the tensor of keys, and one of the tensor of values.
    pub(super) fn cached(&self, sequence: usize, key: usize, head: usize) -> [Vec<f32>; 2] {
        let index = match (self.arrangement, self.form) {
            (Arrangement::Broadcast, Form::Dense) => [self.identity(0), key, head],
            (Arrangement::Broadcast, _) => [self.identity(sequence), key, 0],
            _ => [self.identity(sequence), key, head],
        };
        let [keys, values] = self.cache_layouts([1; 3]);
        [(Series::Keys, keys), (Series::Values, values)].map(|(series, layout)| {
            row(self.seed_of(series, index), &layout, |column, x| {
                self.with_hazard(series, key, column, x)
            })
        })
    }

    fn with_hazard(&self, series: Series, token: usize, column: u64, number: f32) -> f32 {
        match (self.hazard, series) {
            (Some(Hazard::Outliers), Series::Queries | Series::Keys) => {
                number * if column % 61 == 7 { 5.0 } else { 0.5 }
            }
            (Some(Hazard::Drift), Series::Values) => number + 3.0,
            (Some(Hazard::Steps), Series::Keys) => number * [0.3, 1.0, 0.0][token / 200 % 3],
            (Some(Hazard::Steps), Series::Values) => number * [1e-3, 30.0, 1.0][token / 300 % 3],
            _ => number,
        }
    }

    /// Of keys and of values, without gaps.
    pub(in crate::trials) fn cache_layouts(&self, [a, b, c]: [usize; 3]) -> [Layout; 2] {
        let sizes =
            [self.key_size - if self.latent { self.value_size } else { 0 }, self.value_size];
        let scales = if self.cache_type == DataType::Fp8 { self.cache_scales } else { [1.0; 2] };
        [0, 1].map(|side| Layout {
            scale: scales[side],
            ..Layout::dense(self.cache_type, [a, b, c, sizes[side]])
        })
    }

    /// The mask's entries for the first `keys` keys. Some rows hide all, or all up to some key.
    pub(super) fn mask_row(&self, mask: &Mask, index: [usize; 3], keys: usize) -> Vec<f32> {
        let index = std::array::from_fn(|axis| if mask.broadcasts[axis] { 0 } else { index[axis] });
        let seed = self.seed_of(Series::Mask, index);
        let may_hide_all = !mask.broadcasts[2];
        let first = match seed % 8 {
            0 if may_hide_all => usize::MAX,
            1 | 2 => self.longest().1 * 2 / 3,
            _ => 0,
        };
        let layout = Layout::dense(mask.data_type, [1; 4]);
        let entry = |key: usize| {
            let key = if mask.broadcasts[3] { 0 } else { key };
            let bits = random::bits(!seed, key as u64) as usize;
            match (mask.data_type, key < first || bits.is_multiple_of(4)) {
                (DataType::Bool, hidden) => f32::from(!hidden),
                (_, true) => layout.rounded([f32::NEG_INFINITY, -65_504.0, f32::MIN][bits % 3]),
                (_, false) => layout.rounded(2.0 * random::bell(seed, key as u64)),
            }
        };
        (0..keys).map(entry).collect()
    }

    /// Odd seeds give each sequence slopes of its own.
    pub(super) fn slope_rows(&self) -> usize {
        if self.seed % 2 == 1 { self.lengths.len() } else { 1 }
    }

    pub(super) fn slope(&self, sequence: usize, head: usize) -> f32 {
        let seed = self.seed_of(Series::Slopes, [sequence % self.slope_rows(), 0, head]);
        (-1.0 - (seed % 29) as f32 / 4.0).exp2()
    }

    pub(super) fn sink(&self, head: usize) -> f32 {
        2.0 + 3.0 * random::bell(self.seed_of(Series::Sinks, [0, 0, head]), 0)
    }

    /// A sequence keeps its numbers when those of other lengths come and go.
    fn identity(&self, sequence: usize) -> usize {
        let own @ (queries, keys) = self.lengths[sequence];
        let earlier = self.lengths[..sequence].iter().filter(|other| **other == own).count();
        (earlier << 44) ^ (queries << 24) ^ keys
    }

    fn seed_of(&self, series: Series, index: [usize; 3]) -> u64 {
        let first = random::bits(self.seed, series as u64);
        index.into_iter().fold(first, |seed, index| random::bits(seed, index as u64))
    }
}

fn row(seed: u64, layout: &Layout, change: impl Fn(u64, f32) -> f32) -> Vec<f32> {
    let number = |column| layout.rounded(change(column, random::bell(seed, column)));
    (0..layout.shape[3] as u64).map(number).collect()
}
