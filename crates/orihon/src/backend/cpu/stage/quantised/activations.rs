//! Rounds the input of a product to bytes.

use bytemuck::{Pod, Zeroable};

use super::super::simd::{LANES, Simd};
use super::CHUNK_VALUES;

/// The codes at places `2i` and `2i + 1` never sum to more than this in magnitude. Their products
/// with two weights of eight bits then fit in sixteen, which is all that AVX2 has for them.
pub const MAX_PAIR: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Chunk {
    pub codes: [[i8; 4]; CHUNK_VALUES / 4],
    pub scale: f32,
    /// The sums of the rounded values: of each half, and of all. A NaN shows in them.
    pub sums: [f32; 3],
}

#[inline(always)]
pub fn quantise<S: Simd>(simd: S, values: &[f32; CHUNK_VALUES]) -> Chunk {
    // Adding this rounds to a whole number, and leaves it in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    let mut chunk = Chunk::zeroed();
    let mut widest = simd.splat(1e-30);
    for half in values.as_chunks().0 {
        let single = simd.load(half);
        for x in [single, simd.add(single, simd.swap_pairs(single))] {
            widest = simd.max(simd.max(x, simd.sub(simd.splat(0.0), x)), widest);
        }
    }
    chunk.scale = simd.highest(widest) / (MAX_PAIR - 1) as f32;
    let inverse = simd.splat(1.0 / chunk.scale);
    let codes: &mut [[u8; LANES]] = bytemuck::cast_slice_mut(&mut chunk.codes);
    for (half, values) in values.as_chunks().0.iter().enumerate() {
        let rounded = simd.mul_add(simd.load(values), inverse, simd.splat(ROUNDER));
        codes[half] = simd.to_array(rounded).map(|value| value.to_bits() as u8);
        chunk.sums[half] = chunk.scale * simd.sum(simd.sub(rounded, simd.splat(ROUNDER)));
    }
    chunk.sums[2] = chunk.sums[0] + chunk.sums[1];
    chunk
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::super::simd::Portable;
    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn codes_are_close_and_no_pair_overflows(
            values in prop::array::uniform32(prop_oneof![Just(1.0), Just(-1.0), -1.0..1.0f32]),
            exponent in -40..30,
        ) {
            let values = values.map(|value| value * 10f32.powi(exponent));
            let Chunk { codes, scale, .. } = quantise(Portable, &values);
            for (&code, value) in codes.as_flattened().iter().zip(values) {
                prop_assert!((f32::from(code) - value / scale).abs() <= 0.501);
            }
            let pairs = codes.as_flattened().as_chunks().0;
            let sum = |&[a, b]: &[i8; 2]| isize::from(a) + isize::from(b);
            prop_assert!(pairs.iter().all(|pair| sum(pair).unsigned_abs() <= MAX_PAIR));
        }
    }
}
