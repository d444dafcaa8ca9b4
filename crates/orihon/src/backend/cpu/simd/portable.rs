//! Plain arrays, for processors that have none of the other instruction sets.
//!
//! Operations on bytes stay calls: unrolled into every format's kernel, they take minutes to compile.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{FP8_GAP, FP8_STEP, LANES, Simd};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

type Floats = [f32; LANES];
type Bytes = [u8; 4 * LANES];

#[inline(always)]
fn each(a: Floats, b: Floats, operation: impl Fn(f32, f32) -> f32) -> Floats {
    std::array::from_fn(|lane| operation(a[lane], b[lane]))
}

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const ACCUMULATORS: usize = 2;
    type Floats = Floats;
    type Bytes = Bytes;
    type Dots = [i32; LANES];

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has it, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &Floats) -> Floats {
        *values
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        let mut wide = [0.0; LANES];
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Floats {
        values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    #[inline(always)]
    fn load_fp8(self, codes: &[u8; LANES]) -> Floats {
        self.load_f16(&codes.map(|code| {
            let bits = (i16::from(code.cast_signed()) * FP8_STEP) & !FP8_GAP;
            f16::from_bits((bits | (bits + FP8_STEP) & FP8_GAP).cast_unsigned())
        }))
    }

    #[inline(always)]
    fn to_array(self, a: Floats) -> Floats {
        a
    }

    #[inline(always)]
    fn to_f16(self, a: Floats) -> [f16; LANES] {
        a.map(f16::from_f32)
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| a - b)
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| a * b)
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| a / b)
    }

    /// Rounds twice: without the instruction, a fused product is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        each(a, b, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, a: Floats) -> Floats {
        a.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Floats {
        values.map(f32::from)
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &Bytes) -> Bytes {
        *bytes
    }

    #[inline(never)]
    fn bit_field(self, a: Bytes, from: usize, count: usize, to: usize) -> Bytes {
        a.map(|byte| (byte >> from & u8::MAX >> (8 - count)) << to)
    }

    #[inline(never)]
    fn xor(self, a: Bytes, b: Bytes) -> Bytes {
        std::array::from_fn(|index| a[index] ^ b[index])
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], indices: Bytes) -> Bytes {
        indices.map(|index| table[usize::from(index % 16)])
    }

    #[inline(always)]
    fn no_dots(self) -> Self::Dots {
        [0; LANES]
    }

    #[inline(never)]
    fn dot(self, dots: Self::Dots, codes: Bytes, four: [i8; 4], _: bool) -> Self::Dots {
        let product = |lane: usize, k: usize| i32::from(codes[4 * lane + k]) * i32::from(four[k]);
        std::array::from_fn(|lane| (0..4).fold(dots[lane], |sum, k| sum + product(lane, k)))
    }

    #[inline(always)]
    fn dots_to_floats(self, dots: Self::Dots, _: bool) -> Floats {
        dots.map(|dot| dot as f32)
    }
}
