//! Sizes and launches `fp8_quantise.cu` and `fp8.cu`.

use bytemuck::{Pod, Zeroable};

use super::super::super::Target;
use super::super::super::kernel::{Spec, Strided};
use super::super::super::upload::Upload;
use super::super::scoring::{self, SCORES};
use super::super::{Launch, Path, Work};
use super::plan::Planner;
use super::{CONSUMER, ITEMS, PRODUCTS, SHARED_BYTES, SOFTMAX, TILES, Task, WGMMA};
use crate::Result;
use crate::backend::library::Inputs;
use crate::device::cuda::Address;
use crate::ops::attention::{DataType, Sequence, Variant};

const BLOCKS: &str = include_str!("fp8.cuh");
/// The queries of an item, the keys of a tile, and the bytes of a block's row.
const SIDE: usize = 128;
/// Of a block. Its scales take this much with their padding.
const ALIGNMENT: usize = 1024;
const QUERY_BLOCK_BYTES: usize = SIDE * SIDE + ALIGNMENT;

/// As in `fp8.cuh`.
#[repr(C)]
struct Blocks {
    queries: Address,
    keys: Address,
    kv_heads: u32,
}

/// As in `fp8_quantise.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KeyTile {
    batch: i32,
    source: i32,
    key: i32,
    first_key: i32,
    end_key: i32,
}

#[repr(C)]
struct Arguments {
    task: Task,
    blocks: Blocks,
}

#[repr(C)]
struct QuantiseArguments {
    shared: Arguments,
    queries: Strided,
    keys: Strided,
    values: Strided,
    tiles: Address,
    tables: Address,
    items: u32,
}

pub struct Fp8Prefill {
    planner: Planner,
}

impl Fp8Prefill {
    /// If the variant allows it, and the kernels cover it.
    pub fn new(variant: Variant, target: Target) -> Option<Self> {
        // A Hadamard matrix needs a power of two, and wider sums do not fit the registers twice.
        let covered = matches!((variant.key_size, variant.value_size), (64 | 128, 64 | 128))
            && matches!(variant.query_type, DataType::F16 | DataType::Bf16)
            && variant.query_type == variant.cache_type
            && !variant.latent;
        let blocks = target.multiprocessors;
        let planner = Planner { variant, queries: SIDE, tile_keys: SIDE, blocks };
        (variant.allow_fp8 && covered).then_some(Self { planner })
    }

    /// Eight rows that sum the weights follow the values.
    fn key_block_bytes(&self) -> usize {
        (SIDE + self.planner.variant.value_size + 8) * SIDE + ALIGNMENT
    }
}

impl Path for Fp8Prefill {
    fn name(&self) -> &'static str {
        "Hopper FP8 prefill"
    }

    fn specs(&self) -> Vec<Spec> {
        let quantise = [SCORES, TILES, ITEMS, BLOCKS, include_str!("fp8_quantise.cu")];
        let shared = [SCORES, TILES, WGMMA, PRODUCTS, SOFTMAX, ITEMS, CONSUMER, BLOCKS];
        let own = [
            include_str!("fp8_wgmma.cuh"),
            include_str!("fp8_weights.cuh"),
            include_str!("fp8.cu"),
        ];
        let attend = [&shared[..], &own].concat();
        let specs = [
            Spec::new(&quantise, "quantise_to_fp8", 256),
            // Two threads for each query, and a warpgroup that copies.
            Spec::new(&attend, "attend_in_fp8", 2 * SIDE + 128).shared(SHARED_BYTES),
        ];
        let specialise = |spec| {
            scoring::specialise(spec, &self.planner.variant)
                .define("TILE_KEYS", SIDE)
                .define("QUERY_BLOCK_BYTES", QUERY_BLOCK_BYTES)
                .define("KEY_BLOCK_BYTES", self.key_block_bytes())
        };
        specs.map(specialise).into()
    }

    fn plan(&self, sequences: &[Sequence], _: Option<usize>, upload: &mut Upload) -> Work {
        let variant = &self.planner.variant;
        let (mut tiles, mut quantised) = (Vec::new(), Vec::new());
        for sequence in sequences {
            let seen = variant.visible(sequence, 0..sequence.tokens);
            // An item that sees no key still takes a tile, which may be the one after the last key.
            let (first, last) = (seen.start / SIDE, seen.end / SIDE);
            quantised.push(Sequence { source: tiles.len().wrapping_sub(first), ..*sequence });
            tiles.extend((first..=last).map(|tile| KeyTile {
                batch: sequence.batch as i32,
                source: sequence.source as i32,
                key: (tile * SIDE) as i32,
                first_key: seen.start as i32,
                end_key: seen.end as i32,
            }));
        }
        let items = upload.place_all(&self.planner.plan(&quantised));
        let key_bytes = tiles.len() * variant.kv_heads * self.key_block_bytes();
        let scratch_bytes = ALIGNMENT + items.count * QUERY_BLOCK_BYTES + key_bytes;
        Work { items, others: upload.place_all(&tiles), scratch_bytes, counter_bytes: 0 }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let Launch { stream, kernels, variant, operands, work, upload, scratch, .. } = *launch;
        let (items, scratch) = (work.items.count, scratch.next_multiple_of(ALIGNMENT as Address));
        let arguments = QuantiseArguments {
            shared: Arguments {
                task: Task::new(launch, &self.planner, (variant.key_size as f32).recip()),
                blocks: Blocks {
                    queries: scratch,
                    keys: scratch + (items * QUERY_BLOCK_BYTES) as Address,
                    kv_heads: variant.kv_heads as u32,
                },
            },
            queries: Strided::rows(&operands.queries),
            keys: Strided::rows(&operands.keys),
            values: Strided::rows(&operands.values),
            tiles: upload.records(work.others.offset),
            tables: upload.lists(),
            items: items as u32,
        };
        // SAFETY: the caller's promise. The scratch memory has a block for each of the first grid,
        // and they are still filled if the inputs are unchanged.
        unsafe {
            if launch.inputs == Inputs::New {
                let blocks = items + work.others.count * variant.kv_heads;
                kernels[0].launch(stream, [blocks, 1], &arguments)?;
            }
            kernels[1].launch(stream, [items.min(self.planner.blocks), 1], &arguments.shared)
        }
    }
}
