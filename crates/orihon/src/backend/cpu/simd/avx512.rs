//! AVX-512. A vector is one register. Dot products of bytes use VNNI, where there is any.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::avx2::reduce;
use super::{Avx2, LANES, Simd, WithDots};

#[derive(Debug, Clone, Copy)]
pub struct Avx512<const VNNI: bool = false>(());

type Floats = __m512;
type Ints = __m512i;

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| present).map(|_| Self(()))
    }
}

macro_rules! whole {
    ($body:expr) => {
        // SAFETY: an `Avx512` exists only if the processor has the instructions, and the bodies
        // read only what their function borrows.
        unsafe { $body }
    };
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const NAME: &'static str = "AVX-512";
    const ACCUMULATORS: usize = 24;
    const IS_NARROW: bool = false;
    /// These are mostly servers, whose memory is further away.
    const PREFETCH_BYTES: usize = 4096;
    type Floats = Floats;
    type Bytes = Ints;
    type Dots = Ints;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features, and `for_dots` found VNNI.
        unsafe { if const { VNNI } { with_vnni(work) } else { enabled(work) } }
    }

    #[inline(always)]
    fn for_dots(self, work: impl WithDots) {
        match is_x86_feature_detected!("avx512vnni") {
            true => work.run(Avx512::<true>(())),
            false => work.run(self),
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        whole!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        whole!(_mm_prefetch::<_MM_HINT_T1>(address.cast()));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        whole!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        whole!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        whole!(cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values)))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        whole!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(values.as_ptr().cast()))))
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; LANES]) -> Floats {
        self.load_f16(&whole!(super::avx2::fp8_as_f16(codes)))
    }

    #[inline(always)]
    fn to_array(self, a: Floats) -> [f32; LANES] {
        cast(a)
    }

    #[inline(always)]
    fn to_f16(self, a: Floats) -> [f16; LANES] {
        whole!(cast(_mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a)))
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_sub_ps(a, b))
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_div_ps(a, b))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_max_ps(a, b))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        whole!(_mm512_min_ps(a, b))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        whole!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn sum(self, a: Floats) -> f32 {
        reduce!(cast(a), _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn highest(self, a: Floats) -> f32 {
        reduce!(cast(a), _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn swap_pairs(self, a: Floats) -> Floats {
        whole!(_mm512_permute_ps::<0xb1>(a))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, a: Floats) -> Floats {
        whole!(cast(_mm512_slli_epi32::<23>(cast(a))))
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> Floats, columns: &mut [[f32; LANES]; LANES]) {
        let mut rows = [self.splat(0.0); LANES];
        for at in [0, 4, 8, 12] {
            let [a, b, c, d] = [row(at), row(at + 1), row(at + 2), row(at + 3)];
            let low = whole!([_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)]);
            let high = whole!([_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)]);
            rows[at] = whole!(_mm512_shuffle_ps::<0x44>(low[0], low[1]));
            rows[at + 1] = whole!(_mm512_shuffle_ps::<0xee>(low[0], low[1]));
            rows[at + 2] = whole!(_mm512_shuffle_ps::<0x44>(high[0], high[1]));
            rows[at + 3] = whole!(_mm512_shuffle_ps::<0xee>(high[0], high[1]));
        }
        // Each square of four by four is done, and the squares change places.
        for at in 0..4 {
            let [a, b, c, d] = [rows[at], rows[at + 4], rows[at + 8], rows[at + 12]];
            let even =
                whole!([_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)]);
            let odd =
                whole!([_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d)]);
            rows[at] = whole!(_mm512_shuffle_f32x4::<0x88>(even[0], even[1]));
            rows[at + 4] = whole!(_mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]));
            rows[at + 8] = whole!(_mm512_shuffle_f32x4::<0xdd>(even[0], even[1]));
            rows[at + 12] = whole!(_mm512_shuffle_f32x4::<0xdd>(odd[0], odd[1]));
        }
        *columns = cast(rows);
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Ints {
        whole!(_mm512_loadu_si512(bytes.as_ptr().cast()))
    }

    #[inline(always)]
    fn bit_field(self, a: Ints, from: usize, count: usize, to: usize) -> Ints {
        let mask = (u8::MAX >> (8 - count) << to).cast_signed();
        let distance = whole!(_mm_cvtsi32_si128(from.abs_diff(to) as i32));
        let moved = whole!(if from > to {
            _mm512_srl_epi16(a, distance)
        } else {
            _mm512_sll_epi16(a, distance)
        });
        whole!(_mm512_and_si512(moved, _mm512_set1_epi8(mask)))
    }

    #[inline(always)]
    fn xor(self, a: Ints, b: Ints) -> Ints {
        whole!(_mm512_xor_si512(a, b))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: Ints) -> Ints {
        whole!(_mm512_shuffle_epi8(cast([table; 4]), indices))
    }

    #[inline(always)]
    fn no_dots(self) -> Ints {
        cast([0; LANES])
    }

    #[inline(always)]
    fn dot(self, dots: Ints, codes: Ints, four: [i8; 4], short: bool) -> Ints {
        let four = whole!(_mm512_set1_epi32(cast(four)));
        if const { VNNI } {
            return whole!(_mm512_dpbusd_epi32(dots, codes, four));
        }
        let pairs = whole!(_mm512_maddubs_epi16(codes, four));
        whole!(match short {
            true => _mm512_add_epi16(dots, pairs),
            false => _mm512_add_epi32(dots, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))),
        })
    }

    #[inline(always)]
    fn dots_to_floats(self, dots: Ints, short: bool) -> Floats {
        whole!(_mm512_cvtepi32_ps(match short && !VNNI {
            true => _mm512_madd_epi16(dots, _mm512_set1_epi16(1)),
            false => dots,
        }))
    }
}
