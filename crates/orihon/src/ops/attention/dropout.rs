//! Which weights dropout keeps: a hash of the seed and the weight's place, in 32-bit arithmetic that
//! every shading language has. `scores.cuh` and `scores.wgsl` compute the same.

use crate::ops::random;

/// A rate and a seed, as kernels take them.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Dropout {
    /// For queries, and for keys.
    pub seeds: [u32; 2],
    /// A weight is kept if its hash is at least this.
    pub threshold: u32,
    /// What those that are kept are multiplied by.
    pub gain: f32,
}

impl Dropout {
    /// The rate is below one.
    pub fn new(rate: f32, seed: u64) -> Self {
        let (bits, rate) = (random::bits(seed, 0), f64::from(rate));
        Self {
            seeds: [bits as u32, (bits >> 32) as u32],
            threshold: (rate * (1u64 << 32) as f64) as u32,
            gain: (1.0 - rate).recip() as f32,
        }
    }

    /// Clears the `numbers` of the keys that are dropped for `[sequence, head, token]`.
    #[inline(always)]
    pub fn apply(&self, query: [usize; 3], first_key: usize, numbers: &mut [f32]) {
        let add = |word: u32, index: usize| mixed(word.wrapping_add(index as u32));
        let of_query = query.into_iter().fold(self.seeds[0], add);
        for (index, number) in numbers.iter_mut().enumerate() {
            let hash = scrambled(of_query ^ add(self.seeds[1], first_key + index));
            *number = if hash >= self.threshold { *number } else { 0.0 };
        }
    }
}

/// Each of its upper bits depends on all of `word`'s.
#[inline(always)]
fn scrambled(word: u32) -> u32 {
    let word = word.wrapping_mul(0x9e37_79b1);
    (word ^ word >> 16).wrapping_mul(0x85eb_ca6b)
}

#[inline(always)]
fn mixed(word: u32) -> u32 {
    let word = scrambled(word);
    word ^ word >> 15
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 512;

    /// By token and key: 1 where a weight is kept at a rate of a half, and -1 where not.
    fn signs(seed: u64, sequence: usize, head: usize) -> Vec<f32> {
        let mut signs = vec![2.0; SIDE * SIDE];
        for (token, row) in signs.chunks_mut(SIDE).enumerate() {
            Dropout::new(0.5, seed).apply([sequence, head, token], 0, row);
        }
        signs.iter().map(|kept| kept - 1.0).collect()
    }

    #[track_caller]
    fn looks_like_coins(signs: impl Iterator<Item = f32>) {
        let (sum, count) =
            signs.fold((0.0, 0.0f32), |(sum, count), sign| (sum + sign, count + 1.0));
        assert!(sum.abs() < 4.5 * count.sqrt(), "{count} coins add up to {sum}");
    }

    #[test]
    fn neighbours_on_every_axis_are_independent() {
        for seed in 0..4 {
            let own = signs(seed, 0, 0);
            for other in [signs(seed + 1, 0, 0), signs(seed, 1, 0), signs(seed, 0, 1)] {
                looks_like_coins(own.iter().zip(other).map(|(a, b)| a * b));
            }
            looks_like_coins(signs(seed, 1, 0).iter().zip(signs(seed, 0, 1)).map(|(a, b)| a * b));
            for distance in [1, 2, 8, 64, SIDE, SIDE + 1, 16 * SIDE] {
                looks_like_coins(own.iter().zip(&own[distance..]).map(|(a, b)| a * b));
            }
            // A weak hash of two words would tie the corners of a rectangle together.
            let corners = |at: usize| own[at] * own[at + 1] * own[at + SIDE] * own[at + SIDE + 1];
            looks_like_coins((0..SIDE * (SIDE - 1) - 1).map(corners));
            own.chunks(SIDE).for_each(|row| looks_like_coins(row.iter().copied()));
            (0..SIDE).for_each(|key| looks_like_coins(own[key..].iter().step_by(SIDE).copied()));
        }
    }
}
