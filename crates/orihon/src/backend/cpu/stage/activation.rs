//! Functions of one number, sixteen at a time.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::{LANES, Simd, padded};
use crate::ops::Activation;

/// `x * sigmoid(steepness)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, x: S::Floats, steepness: S::Floats) -> S::Floats {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp2(simd.mul(steepness, simd.splat(-LOG2_E)))))
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Silu => times_sigmoid(simd, x, x),
        Activation::Gelu => gelu(simd, x),
        Activation::TanhGelu => {
            const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            let slope =
                simd.mul_add(simd.mul(x, x), simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE));
            times_sigmoid(simd, x, simd.mul(x, slope))
        }
        Activation::Clamped(limit) => {
            let x = simd.min(simd.splat(limit), x);
            times_sigmoid(simd, x, simd.mul(x, simd.splat(1.702)))
        }
    }
}

#[inline(always)]
pub fn gate<S: Simd>(
    simd: S,
    activation: Activation,
    x: S::Floats,
    mut up: S::Floats,
) -> S::Floats {
    if let Activation::Clamped(limit) = activation {
        up = simd
            .add(simd.min(simd.splat(limit), simd.max(simd.splat(-limit), up)), simd.splat(1.0));
    }
    simd.mul(activate(simd, activation, x), up)
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose error function is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const TERMS: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = simd.max(simd.sub(zero, x), x);
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut polynomial = simd.splat(-0.5 * TERMS[0]);
    for term in &TERMS[1..] {
        polynomial = simd.mul_add(polynomial, t, simd.splat(-0.5 * term));
    }
    let bell = simd.exp2(simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E)));
    simd.mul_add(simd.mul(polynomial, t), simd.mul(bell, size), simd.max(zero, x))
}

/// Replaces each of `values` with `change(value, other)`, which must be `#[inline(always)]`.
#[inline(always)]
pub fn update<S: Simd>(
    simd: S,
    (values, others): (&mut [f32], &[f32]),
    change: impl Fn(S::Floats, S::Floats) -> S::Floats,
) {
    for (values, others) in values.chunks_mut(LANES).zip(others.chunks(LANES)) {
        store(
            simd,
            change(simd.load(&padded(values, 0.0)), simd.load(&padded(others, 0.0))),
            values,
        );
    }
}

/// Stores as many lanes as `values` has room for.
#[inline(always)]
pub fn store<S: Simd>(simd: S, lanes: S::Floats, values: &mut [f32]) {
    match values.first_chunk_mut() {
        Some(whole) => *whole = simd.to_array(lanes),
        None => values.copy_from_slice(&simd.to_array(lanes)[..values.len()]),
    }
}
