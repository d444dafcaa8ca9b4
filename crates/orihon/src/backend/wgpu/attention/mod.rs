//! Attention, for the engine and the library alike.

pub mod backward;
mod plan;

pub use plan::{Plan, partial_bytes};

use super::call::{Bound, Call};
use super::shader::Role;
use crate::ops::attention::{Dropout, Variant};

const ITEMS: &str = include_str!("items.wgsl");
const SCORES: &str = include_str!("scores.wgsl");
const THREADS: usize = 256;
/// The keys that a workgroup takes at a time.
const TILE: usize = 32;
/// The queries of an item in decode.
const NARROW_ROWS: usize = 8;

/// As in [`Operands`](crate::ops::attention::Operands), with the buffers of a [`Plan`].
pub struct Tensors<B> {
    pub queries: Bound<B>,
    pub keys: Bound<B>,
    pub values: Bound<B>,
    pub output: Bound<B>,
    pub log_sums: Option<Bound<B>>,
    pub mask: Option<Bound<B>>,
    pub slopes: Option<Bound<B>>,
    pub sinks: Option<Bound<B>>,
    pub seed: u64,
    pub plan: B,
    pub partials: B,
    /// Of all that are read.
    pub role: Role,
}

/// The queries of an item in prefill: as many as leave room in 32 KiB.
fn wide_rows(variant: &Variant) -> usize {
    match key_quads(variant).max(variant.value_size.div_ceil(4)) {
        ..=32 => 32,
        33..=64 => 16,
        _ => NARROW_ROWS,
    }
}

fn latent_size(variant: &Variant) -> usize {
    variant.key_size - variant.stored_key_size()
}

fn key_quads(variant: &Variant) -> usize {
    latent_size(variant).div_ceil(4) + variant.stored_key_size().div_ceil(4)
}

/// Adds the inputs, and all that `scores.wgsl` needs.
fn scoring<B: Clone>(call: Call<B>, variant: &Variant, tensors: &Tensors<B>) -> Call<B> {
    let Dropout { seeds, threshold, gain } = Dropout::new(variant.dropout, tensors.seed);
    call.flag("DROPS", variant.drops())
        .numbers([
            ("before", variant.reach[0]),
            ("after", variant.reach[1]),
            ("query_seed", seeds[0] as usize),
            ("key_seed", seeds[1] as usize),
            ("threshold", threshold as usize),
        ])
        .float("gain", gain)
        .float("scale", variant.scale)
        .float("softcap", variant.softcap.unwrap_or(0.0))
        .tensor("queries", tensors.role, Some(&tensors.queries))
        .tensor("keys", tensors.role, Some(&tensors.keys))
        .tensor("values", tensors.role, Some(&tensors.values))
        .tensor("mask", tensors.role, tensors.mask.as_ref())
        .tensor("slopes", tensors.role, tensors.slopes.as_ref())
}

/// For each list of a [`Plan`]: the wide items, the narrow ones, and the merges.
pub fn calls<B: Clone>(variant: &Variant, tensors: &Tensors<B>) -> [Call<B>; 3] {
    let call = |name, files: &[_], threads, list, rows| {
        Call::new(name, &[&[ITEMS], files].concat(), threads)
            .constant("ROWS", rows)
            .constant("VALUE_SIZE", variant.value_size)
            .constant("VALUE_QUADS", variant.value_size.div_ceil(4))
            .numbers([
                ("list", list),
                ("sharing", variant.sharing()),
                ("kv_heads", variant.kv_heads),
            ])
            .bind([("plan", tensors.plan.clone()), ("partials", tensors.partials.clone())])
            .tensor("output", Role::Written, Some(&tensors.output))
            .tensor("log_sums", Role::Written, tensors.log_sums.as_ref())
            .tensor("sinks", tensors.role, tensors.sinks.as_ref())
    };
    let attend = |list, rows: usize| {
        let has_room = rows == NARROW_ROWS && (17..=64).contains(&key_quads(variant));
        let chunk = if has_room { 32 } else { 16 };
        let (chunks, summed) =
            (variant.value_size.div_ceil(4 * chunk), rows.div_ceil(THREADS / chunk));
        scoring(
            call("attend", &[include_str!("attend.wgsl"), SCORES], THREADS, list, rows),
            variant,
            tensors,
        )
        .constant("KEY_SIZE", variant.key_size)
        .constant("KEY_QUADS", key_quads(variant))
        .constant("LATENT_SIZE", latent_size(variant))
        .constant("LATENT_QUADS", latent_size(variant).div_ceil(4))
        .constant("CHUNK", chunk)
        .constant("VALUE_CHUNKS", chunks)
        .constant("SCORED_ROWS", rows / (THREADS / TILE))
        .constant("SUMMED_ROWS", summed)
        .constant("SUMS", chunks * summed)
        .numbers([("page_shift", variant.page_keys.max(1).ilog2() as usize)])
    };
    let gather = call("gather", &[include_str!("gather.wgsl")], 64, 2, NARROW_ROWS);
    [attend(0, wide_rows(variant)), attend(1, NARROW_ROWS), gather]
}
