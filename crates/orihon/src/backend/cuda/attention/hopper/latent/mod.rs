//! Multi-head latent attention of 512 + 64 columns, for few queries and for many.

mod plan;
mod splits;
#[cfg(test)]
mod tests;

use self::plan::{Item, Merge, Planner, QUERIES, Schedule, TILE_KEYS};
use super::super::super::Target;
use super::super::super::kernel::{Spec, Strided};
use super::super::super::upload::Upload;
use super::super::scoring::{self, SCORES, Scoring};
use super::super::{Launch, Path, Work};
use super::{PRODUCTS, SHARED_BYTES, SOFTMAX, TILES, WGMMA, tensor_map};
use crate::Result;
use crate::device::cuda::{Address, TensorMap};
use crate::ops::attention::{DataType, Sequence, Variant, View};

const LAYOUT: &str = include_str!("layout.cuh");
const LATENT_SIZE: usize = 512;
const KEY_SIZE: usize = 576;
/// As in `layout.cuh`.
const PARTIAL_BYTES: usize = 4 * LATENT_SIZE + 32;
/// For each multiprocessor.
const MERGING_BLOCKS: usize = 8;

#[repr(C)]
struct Results {
    output: Strided,
    scoring: Scoring,
    partials: Address,
    heads: u32,
}

#[repr(C)]
struct Arguments {
    queries: TensorMap,
    rotary: TensorMap,
    latents: TensorMap,
    results: Results,
    items: Address,
    tables: Address,
}

#[repr(C)]
struct MergeArguments {
    results: Results,
    merges: Address,
    count: u32,
}

#[derive(Clone, Copy)]
pub struct Latent {
    name: &'static str,
    planner: Planner,
}

impl Latent {
    /// If the kernel covers this variant.
    pub fn new(variant: Variant, target: Target) -> Option<Self> {
        let covered = variant.latent
            && (variant.key_size, variant.value_size) == (KEY_SIZE, LATENT_SIZE)
            && matches!(variant.query_type, DataType::F16 | DataType::Bf16)
            && variant.query_type == variant.cache_type;
        let cluster = if variant.query_heads.div_ceil(QUERIES).is_multiple_of(2) { 2 } else { 1 };
        let planner = Planner { variant, cluster, clusters: target.multiprocessors / cluster };
        covered.then_some(Self { name: "Hopper latent decode", planner })
    }

    /// The same kernel, as the path for many queries.
    pub fn prefill(self) -> Self {
        Self { name: "Hopper latent prefill", ..self }
    }
}

impl Path for Latent {
    fn name(&self) -> &'static str {
        self.name
    }

    fn specs(&self) -> Vec<Spec> {
        let roles = [include_str!("copy.cuh"), include_str!("score.cuh"), include_str!("add.cuh")];
        let shared = [SCORES, TILES, WGMMA, PRODUCTS, SOFTMAX, LAYOUT];
        let sources = [&shared[..], &roles, &[include_str!("attend.cu")]].concat();
        let attend = Spec::new(&sources, "attend_to_latents", 512).shared(SHARED_BYTES);
        let sources = [SCORES, LAYOUT, include_str!("merge.cu")];
        let merge = Spec::new(&sources, "merge_latents", LATENT_SIZE / 4);
        let merge = merge.define("MERGING_BLOCKS", MERGING_BLOCKS);
        let specialise = |spec| {
            scoring::specialise(spec, &self.planner.variant).define("HEADS", self.planner.heads())
        };
        vec![specialise(attend.define("CLUSTER", self.planner.cluster)), specialise(merge)]
    }

    fn plan(&self, sequences: &[Sequence], room: Option<usize>, upload: &mut Upload) -> Work {
        let planner @ Planner { cluster, clusters, .. } = self.planner;
        if sequences.is_empty() && room.is_none() {
            return Work::default();
        }
        let Schedule { mut items, mut merges, mut partials } = planner.plan(sequences);
        if let Some(room) = room {
            let whole = room * planner.first_heads().len();
            let (count, split_items, splits) = match planner.variant.invariant {
                true => {
                    let count = items.len().max(clusters + whole).next_power_of_two();
                    (count, whole, count)
                }
                // There are fewer cuts than clusters.
                false => (clusters + whole, whole.min(clusters), 2 * clusters),
            };
            items.resize(count, Item::default());
            merges.resize(split_items * cluster, Merge::default());
            // Enough for items of several tokens too, so that it bounds any step.
            partials = splits * cluster * QUERIES;
        }
        Work {
            items: upload.place_all(&items),
            others: upload.place_all(&merges),
            scratch_bytes: partials * PARTIAL_BYTES,
            ..Work::default()
        }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let Launch { stream, kernels, variant, operands, work, upload, .. } = *launch;
        let (blocks, heads) = (self.planner.clusters * self.planner.cluster, self.planner.heads());
        let results = || Results {
            output: Strided::rows(&operands.output),
            scoring: Scoring::new(variant, operands, 1.0),
            partials: launch.scratch,
            heads: variant.query_heads as u32,
        };
        let box_keys = if variant.page_keys > 0 { variant.page_keys } else { TILE_KEYS };
        // No map can describe an empty tensor, but nothing is copied from one either.
        let cache = |view: &View| {
            let view = if view.shape.contains(&0) { &operands.queries } else { view };
            tensor_map(view, [1, 2, 0], [box_keys, 1])
        };
        let arguments = Arguments {
            queries: tensor_map(&operands.queries, [2, 1, 0], [heads, QUERIES / heads])?,
            rotary: cache(&operands.keys)?,
            latents: cache(&operands.values)?,
            results: results(),
            items: upload.records(work.items.offset),
            tables: upload.lists(),
        };
        let merging = MergeArguments {
            results: results(),
            merges: upload.records(work.others.offset),
            count: work.others.count as u32,
        };
        let merging_blocks = (work.others.count * heads).min(MERGING_BLOCKS * blocks);
        // SAFETY: the caller's promise. Boxes stay within their tensors, or are cut to them.
        unsafe {
            kernels[0].launch(stream, [blocks, 1], &arguments)?;
            kernels[1].launch(stream, [merging_blocks, 1], &merging)
        }
    }
}
