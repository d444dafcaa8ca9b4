//! The calls of a backward pass.

use super::super::call::{Bound, Call, Grid, flat_grid};
use super::super::shader::Role;
use super::{SCORES, THREADS, TILE, Tensors, scoring};
use crate::backend::backward::{Item, Side, Tiling};
use crate::ops::attention::{Batch, Variant};

const ITEMS: &str = include_str!("items.wgsl");
/// As in `gradients.wgsl`.
const CHUNK: usize = 16;

#[derive(Default)]
pub struct Work {
    /// Those that keep queries, and then those that keep keys.
    pub items: Vec<Item>,
    of_queries: usize,
    noted: usize,
}

/// As in [`Gradients`](crate::ops::attention::Gradients).
pub struct Gradients<B> {
    /// Of queries, keys, values and output.
    pub rows: [Bound<B>; 4],
    pub sinks: Option<Bound<B>>,
}

/// The rows that a workgroup keeps: as many as leave room in 32 KiB.
fn kept_rows(variant: &Variant) -> usize {
    match variant.key_size.div_ceil(4) + variant.value_size.div_ceil(4) {
        ..=32 => 32,
        33..=64 => 16,
        _ => 8,
    }
}

impl Work {
    pub fn new(variant: &Variant, batch: &Batch) -> Self {
        let tiling = Tiling { queries: kept_rows(variant), keys: kept_rows(variant) };
        let lists = [Side::Queries, Side::Keys].map(|side| tiling.items(variant, batch, side));
        Self { of_queries: lists[0].len(), items: lists.concat(), noted: tiling.noted(batch) }
    }

    pub fn note_bytes(&self, variant: &Variant) -> usize {
        8 * self.noted * variant.query_heads
    }

    /// The tensors' plan holds the items, and their partials the notes.
    pub fn calls<B: Clone>(
        &self,
        variant: &Variant,
        tensors: &Tensors<B>,
        gradients: &Gradients<B>,
    ) -> Vec<(Call<B>, Grid)> {
        let (rows, role, [queries, keys, values, output]) =
            (kept_rows(variant), tensors.role, &gradients.rows);
        let [key_quads, value_quads] =
            [variant.key_size, variant.value_size].map(|size| size.div_ceil(4));
        let start = |name, files: &[_], threads, side| {
            let (first, count) = match side {
                Side::Queries => (0, self.of_queries),
                Side::Keys => (self.of_queries, self.items.len() - self.of_queries),
            };
            let call = Call::new(name, &[&[ITEMS], files].concat(), threads)
                .constant("VALUE_SIZE", variant.value_size)
                .constant("VALUE_QUADS", value_quads)
                .numbers([("first_item", first), ("count", count), ("noted", self.noted)])
                .bind([("items", tensors.plan.clone()), ("notes", tensors.partials.clone())])
                .tensor("output_gradient", role, Some(output));
            (call, flat_grid(count, 1))
        };
        let sum = |side, gradient, values| {
            let (call, grid) =
                start("gradients", &[include_str!("gradients.wgsl"), SCORES], THREADS, side);
            let call = scoring(call, variant, tensors)
                .flag("BY_KEYS", side == Side::Keys)
                .constant("ROWS", rows)
                .constant("KEY_SIZE", variant.key_size)
                .constant("KEY_QUADS", key_quads)
                .constant("KEY_CHUNKS", key_quads.div_ceil(CHUNK))
                .constant("VALUE_CHUNKS", value_quads.div_ceil(CHUNK))
                .constant("SCORED_ROWS", rows / (THREADS / TILE))
                .constant("SUMMED_ROWS", rows.div_ceil(THREADS / CHUNK))
                .numbers([("sharing", variant.sharing())])
                .tensor("gradient", Role::Written, Some(gradient))
                .tensor("value_gradient", Role::Written, values);
            (call, grid)
        };
        let (notes, grid) = start("notes", &[include_str!("notes.wgsl")], 8 * rows, Side::Queries);
        let notes = (notes.tensor("output", role, Some(&tensors.output))).tensor(
            "log_sums",
            role,
            tensors.log_sums.as_ref(),
        );
        let sinks = gradients.sinks.as_ref().map(|gradient| {
            let (call, _) = start("sinks", &[include_str!("sinks.wgsl")], THREADS, Side::Queries);
            let call = call.tensor("sinks", role, tensors.sinks.as_ref());
            (
                call.tensor("sink_gradient", Role::Written, Some(gradient)),
                [variant.query_heads, 1, 1],
            )
        });
        let calls =
            [(notes, grid), sum(Side::Keys, keys, Some(values)), sum(Side::Queries, queries, None)];
        calls.into_iter().chain(sinks).collect()
    }
}
