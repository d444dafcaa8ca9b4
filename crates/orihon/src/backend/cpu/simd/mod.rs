//! Sixteen lanes of arithmetic on whatever the processor has.
//!
//! The lane count is the same for every instruction set, so one weight layout and one order of
//! summation serve them all. Kernels are generic over [`Simd`] and `#[inline(always)]`: they get
//! the instruction set's features only by being inlined into [`Simd::enable`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod stored;

use std::f32::consts::{LN_2, LOG2_E};

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use stored::{Fp8, Stored};

pub const LANES: usize = 16;

/// The bit of an f16's exponent that e4m3 lacks. Only a NaN needs it, and only a NaN's ones carry
/// that far when [`FP8_STEP`] is added.
const FP8_GAP: i16 = 1 << 14;
/// The lowest bit of a code of e4m3 in an f16.
const FP8_STEP: i16 = 1 << 7;

/// A list of `$body` for each instruction set that this processor has, fastest first.
macro_rules! each_set {
    ($simd:ident => $body:expr) => {{
        use $crate::backend::cpu::simd as sets;
        let all = [
            #[cfg(target_arch = "aarch64")]
            sets::Neon::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            sets::Avx512::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            sets::Avx2::detect().map(|$simd| $body),
            Some(sets::Portable).map(|$simd| $body),
        ];
        all.into_iter().flatten().collect::<Vec<_>>()
    }};
}
pub(super) use each_set;

/// Work that takes dot products of bytes.
pub trait WithDots {
    fn run<S: Simd>(self, simd: S);
}

/// Proof that the processor has an instruction set, and its operations.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// How many vectors of sums fit in registers beside the operands of a product.
    const ACCUMULATORS: usize;
    /// Whether sixteen lanes take several registers.
    const IS_NARROW: bool = true;
    /// How far ahead of a product its weights are fetched.
    const PREFETCH_BYTES: usize = 1024;
    /// Whether [`dot`](Self::dot) takes codes as signed bytes.
    const SIGNED_CODES: bool = false;
    type Floats: Copy;
    /// Four bytes in each lane.
    type Bytes: Copy;
    /// An integer sum in each lane.
    type Dots: Copy;

    /// Runs `work`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    /// Runs `work` on the best set that has [`dot`](Self::dot). All share one layout of codes.
    #[inline(always)]
    fn for_dots(self, work: impl WithDots) {
        work.run(self);
    }

    /// A hint that `address`, which need not be valid, is about to be read.
    fn prefetch(self, address: *const u8);
    /// The same, into the second-level cache, which can have more lines on their way.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        self.prefetch(address);
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    /// Codes of e4m3, as a 256th of their values: that is what their bits mean in an f16.
    fn load_fp8(self, codes: &[u8; LANES]) -> Self::Floats;
    fn to_array(self, a: Self::Floats) -> [f32; LANES];
    fn to_f16(self, a: Self::Floats) -> [f16; LANES];

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// NaN where `b` is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN where `b` is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Shifts each lane's bits left until the lowest ones are the exponent.
    fn low_bits_as_exponent(self, a: Self::Floats) -> Self::Floats;

    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Bytes;
    /// Of each byte, `count` bits from bit `from` on, moved to bit `to`.
    fn bit_field(self, a: Self::Bytes, from: usize, count: usize, to: usize) -> Self::Bytes;
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// Each index is below 16.
    fn look_up(self, table: [u8; 16], indices: Self::Bytes) -> Self::Bytes;

    fn no_dots(self) -> Self::Dots;
    /// Adds to each lane the products of its four codes with `four`. The first two products sum to
    /// a value within 16 bits, and so do the last two. If `short`, their running totals do too.
    fn dot(self, dots: Self::Dots, codes: Self::Bytes, four: [i8; 4], short: bool) -> Self::Dots;
    fn dots_to_floats(self, dots: Self::Dots, short: bool) -> Self::Floats;

    /// Returns `a`, and keeps the compiler from moving loads or other such calls past its making.
    #[inline(always)]
    fn in_order(self, a: Self::Floats) -> Self::Floats {
        a
    }

    #[inline(always)]
    fn sum(self, a: Self::Floats) -> f32 {
        reduce(self.to_array(a), |x, y| x + y)
    }

    #[inline(always)]
    fn highest(self, a: Self::Floats) -> f32 {
        reduce(self.to_array(a), |x, y| if x > y { x } else { y })
    }

    /// Each even lane changes places with the next.
    #[inline(always)]
    fn swap_pairs(self, a: Self::Floats) -> Self::Floats {
        let mut lanes = self.to_array(a);
        lanes.as_chunks_mut::<2>().0.iter_mut().for_each(|pair| pair.reverse());
        self.load(&lanes)
    }

    /// Lane `j` of `row(i)` becomes lane `i` of `columns[j]`. A row may be asked for twice.
    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> Self::Floats, columns: &mut [[f32; LANES]; LANES]) {
        for index in 0..LANES {
            for (column, value) in columns.iter_mut().zip(self.to_array(row(index))) {
                column[index] = value;
            }
        }
    }

    /// Two to the power of `x`: exactly 1 at 0, exactly 0 from -127 down, and finite.
    #[inline(always)]
    fn exp2(self, x: Self::Floats) -> Self::Floats {
        self.exp2_of_clamped(self.clamp_power(x))
    }

    /// The first step of [`exp2`](Self::exp2).
    #[inline(always)]
    fn clamp_power(self, x: Self::Floats) -> Self::Floats {
        self.min(self.splat(127.0), self.max(self.splat(-127.0), x))
    }

    /// The rest of it.
    #[inline(always)]
    fn exp2_of_clamped(self, x: Self::Floats) -> Self::Floats {
        // Fitted on -1/2 to 1/2.
        const SLOPE: [f32; 5] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2];
        let [whole, fraction, slope] = exp2_parts(self, x, SLOPE);
        self.mul(self.mul_add(slope, fraction, self.splat(1.0)), whole)
    }

    /// It keeps its relative precision near zero.
    #[inline(always)]
    fn tanh(self, x: Self::Floats) -> Self::Floats {
        // Taylor's series.
        const SLOPE: [f32; 7] = [
            1.525_273e-5,
            1.540_353e-4,
            1.333_356e-3,
            9.618_129e-3,
            0.055_504_11,
            0.240_226_5,
            LN_2,
        ];
        let [whole, fraction, slope] =
            exp2_parts(self, self.clamp_power(self.mul(x, self.splat(2.0 * LOG2_E))), SLOPE);
        let less_one =
            self.mul_add(self.mul(slope, fraction), whole, self.sub(whole, self.splat(1.0)));
        self.div(less_one, self.add(less_one, self.splat(2.0)))
    }

    /// `cap * tanh(x / cap)`.
    #[inline(always)]
    fn capped(self, x: Self::Floats, cap: f32) -> Self::Floats {
        self.mul(self.tanh(self.mul(x, self.splat(cap.recip()))), self.splat(cap))
    }
}

/// `[whole, fraction, slope]`, where two to the power of `x` is `whole * (1 + fraction * slope)`.
/// The slope is a polynomial of the fraction, with the highest degree first.
#[inline(always)]
fn exp2_parts<S: Simd, const N: usize>(
    simd: S,
    x: S::Floats,
    polynomial: [f32; N],
) -> [S::Floats; 3] {
    // Adding this rounds to a whole number, and leaves it plus the exponent's bias in the lowest
    // bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let rounded = simd.add(x, simd.splat(ROUNDER));
    let fraction = simd.sub(x, simd.sub(rounded, simd.splat(ROUNDER)));
    let mut slope = simd.splat(polynomial[0]);
    for coefficient in &polynomial[1..] {
        slope = simd.mul_add(slope, fraction, simd.splat(*coefficient));
    }
    [simd.low_bits_as_exponent(rounded), fraction, slope]
}

/// Combines lanes in the order that all instruction sets keep: the lower half with the upper, again
/// and again.
#[inline(always)]
fn reduce(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    // Written out, or the compiler keeps the loops and the lanes go through memory.
    macro_rules! halves {
        ($($half:literal)*) => {
            $(for lane in 0..$half {
                lanes[lane] = combine(lanes[lane], lanes[lane + $half]);
            })*
        };
    }
    halves!(8 4 2);
    combine(lanes[0], lanes[1])
}

/// Up to sixteen values, and `fill` in the remaining lanes.
#[inline(always)]
pub fn padded<T: Copy>(values: &[T], fill: T) -> [T; LANES] {
    values.first_chunk().copied().unwrap_or_else(|| {
        let mut lanes = [fill; LANES];
        lanes[..values.len()].copy_from_slice(values);
        lanes
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exp2(x: f32) -> f32 {
        Portable.to_array(Portable.exp2(Portable.splat(x)))[0]
    }

    #[test]
    fn lanes_are_combined_and_swapped_alike_on_every_instruction_set() {
        fn outcomes<S: Simd>(simd: S, lanes: &[f32; LANES]) -> ([f32; 2], [f32; LANES]) {
            let a = simd.load(lanes);
            ([simd.sum(a), simd.highest(a)], simd.to_array(simd.swap_pairs(a)))
        }
        for seed in 0..100 {
            let lanes = std::array::from_fn(|lane| crate::ops::random::bell(seed, lane as u64));
            let expected = outcomes(Portable, &lanes);
            assert_eq!(expected.0[1], lanes.into_iter().fold(f32::MIN, f32::max));
            assert_eq!(expected.1, std::array::from_fn(|lane| lanes[lane ^ 1]));
            assert!(each_set!(simd => outcomes(simd, &lanes)).iter().all(|own| *own == expected));
        }
    }

    #[test]
    fn exp2_is_within_a_few_roundings() {
        for x in (-12_000..12_000).map(|step| step as f32 * 0.010_03) {
            let error = f64::from(exp2(x)) / f64::from(x).exp2() - 1.0;
            assert!(error.abs() < 3e-7, "{x}: {error}");
        }
    }

    #[test]
    fn tanh_is_precise_near_zero_and_saturates() {
        let tanh = |x| Portable.to_array(Portable.tanh(Portable.splat(x)))[0];
        for x in (-2000..800).map(|step| (step as f32 * 0.01).exp2()).flat_map(|x| [x, -x]) {
            let error = f64::from(tanh(x)) / f64::from(x).tanh() - 1.0;
            assert!(error.abs() < 1e-6, "{x}: {error}");
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, f32::INFINITY].map(tanh), [-1.0, 0.0, 1.0]);
    }

    #[test]
    fn exp2_is_exact_where_masks_and_maxima_need_it() {
        assert_eq!([0.0, -127.0, f32::NEG_INFINITY].map(exp2), [1.0, 0.0, 0.0]);
        assert!(exp2(f32::INFINITY).is_finite() && exp2(f32::NAN).is_nan());
    }
}
