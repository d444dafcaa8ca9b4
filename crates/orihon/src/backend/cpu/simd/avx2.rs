//! AVX2 with FMA and F16C. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{FP8_GAP, FP8_STEP, LANES, Simd};

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Evaluates `$body` for each half of the named vectors.
macro_rules! halves {
    ($($vector:ident),+ => $body:expr) => {
        // SAFETY: an `Avx2` exists only if the processor has the instructions, and the bodies read
        // only what their function borrows.
        unsafe {
            [{ $(let $vector = $vector[0];)+ $body }, { $(let $vector = $vector[1];)+ $body }]
        }
    };
}

/// Emits nothing, but keeps sums in the order in which they are written. Left to itself, the
/// compiler regroups them until they no longer fit the sixteen registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Combines the lanes of two halves, as [`super::reduce`] does.
macro_rules! reduce {
    ($halves:expr, $of_eight:ident, $of_four:ident) => {
        // SAFETY: both instruction sets that use it include AVX.
        unsafe {
            let [lower, upper]: [__m256; 2] = $halves;
            let eight = $of_eight(lower, upper);
            let four = $of_four(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = $of_four(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($of_four(two, _mm_movehdup_ps(two)))
        }
    };
}
pub(super) use reduce;

/// # Safety
/// The processor has AVX2.
#[inline(always)]
pub unsafe fn fp8_as_f16(codes: &[u8; LANES]) -> [f16; LANES] {
    // SAFETY: the caller's promise.
    unsafe {
        let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*codes)));
        let bits = _mm256_andnot_si256(_mm256_set1_epi16(FP8_GAP), moved);
        let carried = _mm256_add_epi16(bits, _mm256_set1_epi16(FP8_STEP));
        cast(_mm256_or_si256(bits, _mm256_and_si256(carried, _mm256_set1_epi16(FP8_GAP))))
    }
}

impl Simd for Avx2 {
    const NAME: &'static str = "AVX2";
    const ACCUMULATORS: usize = 6;
    type Floats = Floats;
    type Bytes = Ints;
    /// A short sum is kept as two halves of 16 bits, which saves a multiplication in each step.
    type Dots = Ints;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        let value = [value; 2];
        halves!(value => _mm256_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let values: [__m128i; 2] = cast(*values);
        halves!(values => _mm256_cvtph_ps(values))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        let values: [__m128i; 2] = cast(*values);
        // One shuffle of a broadcast load, where widening and shifting would be two operations.
        let to_high_halves: [u32; 8] =
            std::array::from_fn(|lane| 0x0100_8080 + 0x0202_0000 * lane as u32);
        halves!(values => {
            cast(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values), cast(to_high_halves)))
        })
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        let at = [0, LANES / 2].map(|first| values[first..].as_ptr());
        halves!(at => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at.cast()))))
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; LANES]) -> Floats {
        // SAFETY: as in `halves`.
        self.load_f16(&unsafe { fp8_as_f16(codes) })
    }

    #[inline(always)]
    fn to_array(self, a: Floats) -> [f32; LANES] {
        cast(a)
    }

    #[inline(always)]
    fn to_f16(self, a: Floats) -> [f16; LANES] {
        cast(halves!(a => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)))
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_mul_ps(a, b))
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_div_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        halves!(a, b, c => _mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        halves!(a, b => _mm256_min_ps(a, b))
    }

    #[inline(always)]
    fn sum(self, a: Floats) -> f32 {
        reduce!(a, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn highest(self, a: Floats) -> f32 {
        reduce!(a, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn swap_pairs(self, a: Floats) -> Floats {
        halves!(a => _mm256_permute_ps::<0xb1>(a))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, a: Floats) -> Floats {
        halves!(a => cast(_mm256_slli_epi32::<23>(cast(a))))
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> Floats, columns: &mut [[f32; LANES]; LANES]) {
        // Eight by eight at a time, which fits the registers. A pair here is two sets of four rows.
        for first in [0, 8] {
            for (half, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let mut pairs = [self.splat(0.0); 4];
                for (index, pair) in (first..).zip(&mut pairs) {
                    *pair = [row(index)[half], row(index + 4)[half]];
                }
                let [a, b, c, d] = pairs;
                let low = [
                    halves!(a, b => _mm256_unpacklo_ps(a, b)),
                    halves!(c, d => _mm256_unpacklo_ps(c, d)),
                ];
                let high = [
                    halves!(a, b => _mm256_unpackhi_ps(a, b)),
                    halves!(c, d => _mm256_unpackhi_ps(c, d)),
                ];
                for (at, [x, y]) in [(0, low), (2, high)] {
                    let even = halves!(x, y => _mm256_shuffle_ps::<0x44>(x, y));
                    let odd = halves!(x, y => _mm256_shuffle_ps::<0xee>(x, y));
                    for (at, pair) in [(at, even), (at + 1, odd)] {
                        let [[a, b], [c, d]]: [[__m128; 2]; 2] = cast(pair);
                        columns[at][first..][..8].copy_from_slice(&cast::<_, [f32; 8]>([a, c]));
                        columns[at + 4][first..][..8].copy_from_slice(&cast::<_, [f32; 8]>([b, d]));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn in_order(self, a: Floats) -> Floats {
        halves!(a => _mm256_castsi256_ps(in_order(_mm256_castps_si256(a))))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Ints {
        let starts = [0, 32].map(|at| bytes[at..].as_ptr());
        halves!(starts => _mm256_loadu_si256(starts.cast()))
    }

    #[inline(always)]
    fn bit_field(self, a: Ints, from: usize, count: usize, to: usize) -> Ints {
        let mask = (u8::MAX >> (8 - count) << to).cast_signed();
        halves!(a => {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = match from > to {
                true => _mm256_srl_epi16(a, distance),
                false => _mm256_sll_epi16(a, distance),
            };
            _mm256_and_si256(moved, _mm256_set1_epi8(mask))
        })
    }

    #[inline(always)]
    fn xor(self, a: Ints, b: Ints) -> Ints {
        halves!(a, b => _mm256_xor_si256(a, b))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Ints) -> Ints {
        halves!(indices => _mm256_shuffle_epi8(cast([table; 2]), indices))
    }

    #[inline(always)]
    fn no_dots(self) -> Ints {
        cast([0; LANES])
    }

    #[inline(always)]
    fn dot(self, dots: Ints, codes: Ints, four: [i8; 4], short: bool) -> Ints {
        halves!(dots, codes => {
            let pairs = _mm256_maddubs_epi16(codes, _mm256_set1_epi32(cast(four)));
            in_order(match short {
                true => _mm256_add_epi16(dots, pairs),
                false => _mm256_add_epi32(dots, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))),
            })
        })
    }

    #[inline(always)]
    fn dots_to_floats(self, dots: Ints, short: bool) -> Floats {
        halves!(dots => _mm256_cvtepi32_ps(match short {
            true => _mm256_madd_epi16(dots, _mm256_set1_epi16(1)),
            false => dots,
        }))
    }
}
