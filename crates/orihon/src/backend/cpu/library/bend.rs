//! What a variant does to a score between the dot product and the softmax.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::numbers;
use super::simd::Simd;
use super::span::{Bend, SPAN_TOKENS};
use crate::ops::attention::{DataType, LOWEST_ADDEND, Operands, Sequence, Variant, View};

/// One row of scores.
pub struct Query<'a> {
    pub sequence: &'a Sequence,
    pub token: usize,
    pub head: usize,
    /// The key at which the span begins.
    pub start: usize,
    /// Counted from there.
    pub visible: Range<usize>,
}

/// Turns the visible dot products into whole scores, as powers of two.
///
/// # Safety
/// The operands are live, and fit the variant and the query.
pub unsafe fn apply<S: Simd>(
    simd: S,
    (variant, operands): (&Variant, &Operands),
    query: &Query,
    scores: &mut [f32],
) {
    let Query { sequence, token, head, start, .. } = *query;
    let position = variant.position(sequence) + token as isize - start as isize;
    // SAFETY: the caller's promise.
    let slope =
        operands.slopes.map(|all| unsafe { numbers::number(&all, [0, 0, sequence.index], head) });
    simd.enable(
        #[inline(always)]
        || {
            let bend = Bend { scale: variant.scale, softcap: variant.softcap, slope, position };
            bend.apply(simd, scores, &query.visible);
            let Some(mask) = &operands.mask else { return };
            let scores = &mut scores[query.visible.clone()];
            let addends = &mut [0.0; SPAN_TOKENS][..scores.len()];
            let (at, first) = ([sequence.index, head, token], start + query.visible.start);
            // SAFETY: the caller's promise.
            unsafe { read_mask(simd, mask, at, first, addends) };
            for (score, &addend) in scores.iter_mut().zip(&*addends) {
                let hidden = addend < LOWEST_ADDEND;
                *score = if hidden { f32::NEG_INFINITY } else { *score + addend * LOG2_E };
            }
        },
    );
}

/// # Safety
/// The mask is live, and has this row and these keys or broadcasts to them.
#[inline(always)]
unsafe fn read_mask<S: Simd>(
    simd: S,
    mask: &View,
    at: [usize; 3],
    first_key: usize,
    addends: &mut [f32],
) {
    let is_bool = mask.data_type == DataType::Bool;
    let of_bool = |shown| if shown { 0.0 } else { f32::NEG_INFINITY };
    if mask.strides[3] != mask.data_type.bytes() {
        for (key, addend) in (first_key..).zip(addends) {
            // SAFETY: the caller's promise.
            let number = unsafe { numbers::number(mask, at, key) };
            *addend = if is_bool { of_bool(number != 0.0) } else { number };
        }
    } else if is_bool {
        // SAFETY: the caller's promise, and the keys are adjacent.
        let bytes = &unsafe { mask.row(at) }[first_key..];
        addends.iter_mut().zip(bytes).for_each(|(addend, byte)| *addend = of_bool(*byte != 0));
    } else {
        // SAFETY: as above.
        unsafe { numbers::read(simd, mask, at, first_key, addends) };
    }
}
