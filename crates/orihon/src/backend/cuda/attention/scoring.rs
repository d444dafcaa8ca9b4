//! The host's side of `scores.cuh`.

use std::f32::consts::LOG2_E;

use super::super::kernel::{Spec, Strided};
use crate::ops::attention::{DataType, Dropout, Operands, Variant};

pub const SCORES: &str = include_str!("scores.cuh");

#[repr(C)]
pub struct Scoring {
    mask: Strided,
    mask_step: u64,
    slopes: Strided,
    sinks: Strided,
    log_sums: Strided,
    scale: f32,
    cap: f32,
    value_scale: f32,
    reach: [i32; 2],
    dropout: Dropout,
}

impl Scoring {
    /// `unit` is the true dot product of a query and a key whose product in the kernel is one.
    pub fn new(variant: &Variant, operands: &Operands, unit: f32) -> Self {
        let scale = variant.scale * unit * LOG2_E;
        let dropout = Dropout::new(variant.dropout, operands.seed);
        Self {
            mask: operands.mask.as_ref().map(Strided::rows).unwrap_or_default(),
            mask_step: operands.mask.map_or(0, |mask| mask.strides[3] as u64),
            slopes: operands.slopes.as_ref().map(Strided::numbers).unwrap_or_default(),
            sinks: operands.sinks.as_ref().map(Strided::numbers).unwrap_or_default(),
            log_sums: operands.log_sums.as_ref().map(Strided::rows).unwrap_or_default(),
            scale: variant.softcap.map_or(scale, |cap| 2.0 * scale / cap),
            cap: variant.softcap.unwrap_or(0.0) * LOG2_E,
            value_scale: operands.values.scale * dropout.gain,
            reach: variant.reach.map(|keys| keys as i32),
            dropout,
        }
    }
}

/// Adds the constants that every attention kernel is compiled for.
pub fn specialise(spec: Spec, variant: &Variant) -> Spec {
    spec.format("QUERY", variant.query_type)
        .format("CACHE", variant.cache_type)
        .format("OUTPUT", variant.output_type)
        .define("KEY_SIZE", variant.key_size)
        .define("VALUE_SIZE", variant.value_size)
        .define("PAGE_KEYS", variant.page_keys)
        .define("SOFTCAP", variant.softcap.is_some())
        .define("ALIBI", variant.alibi)
        .define("SINKS", variant.sinks)
        .define("DROPS", variant.drops())
        .define("MASKED", variant.mask.is_some())
        .format("MASK", variant.mask.unwrap_or(DataType::Bool))
}
