//! Attention with `mma.sync`, for every variant on sm_80 and later.

mod decode;
mod prefill;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
pub use decode::{DECODE_QUERIES, Decode};
pub use prefill::Prefill;

use super::super::kernel::{Spec, Strided};
use super::scoring::{self, SCORES, Scoring};
use super::{Launch, is_aligned};
use crate::Result;
use crate::device::cuda::Address;
use crate::ops::attention::{DataType, Sequence, Variant};

pub const ROWS: &str = include_str!("rows.cuh");
pub const PRODUCTS: &str = include_str!("products.cuh");

/// The most columns of values whose sums fit a warp's registers.
const PART_COLUMNS: usize = 256;

/// As in `tiles.cuh`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Item {
    sequence: i32,
    batch: i32,
    row: i32,
    position: i32,
    tokens: i32,
    first_query: u32,
    source: i32,
    first_key: u32,
    end_key: u32,
    first_split: u32,
    splits: u32,
    spares_cache: u32,
}

#[repr(C)]
struct Arguments {
    tensors: [Strided; 4],
    scoring: Scoring,
    items: Address,
    tables: Address,
    partials: Address,
    arrivals: Address,
    query_gain: f32,
    latent_gain: f32,
    sharing: i32,
    kv_heads: i32,
}

/// The formats and sizes in which a variant's rows lie in shared memory.
#[derive(Debug, Clone, Copy)]
struct Tiles {
    variant: Variant,
    /// Of the queries, and of both products.
    product_type: DataType,
    /// Of keys and values.
    tile_type: DataType,
    key_depth: usize,
    /// A block takes one part of the values' columns, of this many.
    value_depth: usize,
    value_parts: usize,
}

impl Item {
    fn keys(&self) -> Range<usize> {
        self.first_key as usize..self.end_key as usize
    }
}

impl Tiles {
    fn new(variant: Variant) -> Self {
        let (product_type, tile_type) = match (variant.query_type, variant.cache_type) {
            (DataType::F32, _) => (DataType::F32, DataType::F32),
            // A latent has a scale of its own, which f16 products can only take between two steps.
            (_, DataType::Fp8) if variant.latent && !variant.value_size.is_multiple_of(32) => {
                (DataType::F32, DataType::F32)
            }
            // One instruction widens FP8 to f16, and none to bf16.
            (_, DataType::Fp8) if is_aligned(&variant) => (DataType::F16, DataType::Fp8),
            (_, DataType::Fp8) => (DataType::F16, DataType::F16),
            (queries, cache) if queries == cache => (queries, cache),
            _ => (DataType::F32, DataType::F32),
        };
        let step = if tile_type == DataType::Fp8 { 32 } else { 16 };
        let value_parts = variant.value_size.div_ceil(PART_COLUMNS);
        let key_depth = variant.key_size.next_multiple_of(step);
        let value_depth = variant.value_size.div_ceil(value_parts).next_multiple_of(step);
        Self { variant, product_type, tile_type, key_depth, value_depth, value_parts }
    }

    fn query_bytes(&self) -> usize {
        (self.key_depth * self.product_type.bytes()).next_multiple_of(128)
    }

    /// Of one key with its value.
    fn key_bytes(&self) -> usize {
        let row = |depth: usize| (depth * self.tile_type.bytes()).next_multiple_of(128);
        row(self.key_depth) + row(self.value_depth)
    }

    /// The blocks that take one item.
    fn item_blocks(&self) -> usize {
        self.variant.kv_heads * self.value_parts
    }

    fn spec(&self, source: &'static str, entry: &'static str, warps: usize) -> Spec {
        let sources = [
            SCORES,
            ROWS,
            PRODUCTS,
            include_str!("tiles.cuh"),
            include_str!("softmax.cuh"),
            source,
        ];
        scoring::specialise(Spec::new(&sources, entry, 32 * warps), &self.variant)
            .format("PRODUCT", self.product_type)
            .format("TILE", self.tile_type)
            .define("KEY_DEPTH", self.key_depth)
            .define("VALUE_DEPTH", self.value_depth)
            .define("VALUE_PARTS", self.value_parts)
            .define("LATENT", self.variant.latent)
            .define("ALIGNED", is_aligned(&self.variant))
    }

    /// Cuts the sequences into items of `size` queries, each with all the keys that it sees.
    fn items(&self, sequences: &[Sequence], size: usize) -> Vec<Item> {
        let (variant, sharing) = (&self.variant, self.variant.sharing());
        let item = |sequence: &Sequence, first: usize| {
            let end = (first + size).div_ceil(sharing).min(sequence.tokens);
            let keys = variant.visible(sequence, first / sharing..end);
            Item {
                sequence: sequence.index as i32,
                batch: sequence.batch as i32,
                row: sequence.row as i32,
                position: variant.position(sequence) as i32,
                tokens: sequence.tokens as i32,
                first_query: first as u32,
                source: sequence.source as i32,
                first_key: keys.start as u32,
                end_key: keys.end as u32,
                splits: 1,
                ..Item::default()
            }
        };
        let firsts = |sequence: &Sequence| (0..sequence.tokens * sharing).step_by(size);
        sequences.iter().flat_map(|s| firsts(s).map(move |first| item(s, first))).collect()
    }

    /// # Safety
    /// As for [`Path::launch`](super::Path::launch).
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let Launch { variant, operands, work, upload, .. } = *launch;
        // Against FP8 keys, queries take on a power of two that brings them into the range of f16:
        // one that overflows there would give a score in the thousands.
        let scale = variant.scale * operands.keys.scale;
        let gain = match variant.cache_type {
            DataType::Fp8 => scale.log2().round().exp2() * 16.0,
            _ => 1.0,
        };
        let arguments = Arguments {
            tensors: [operands.queries, operands.keys, operands.values, operands.output]
                .map(|view| Strided::rows(&view)),
            scoring: Scoring::new(variant, operands, operands.keys.scale / gain),
            items: upload.records(work.items.offset),
            tables: upload.lists(),
            partials: launch.scratch,
            arrivals: launch.counters,
            query_gain: gain,
            latent_gain: operands.values.scale / operands.keys.scale,
            sharing: variant.sharing() as i32,
            kv_heads: variant.kv_heads as i32,
        };
        let grid = [work.items.count * self.item_blocks(), 1];
        // SAFETY: the caller's promise.
        unsafe { launch.kernels[0].launch(launch.stream, grid, &arguments) }
    }
}
