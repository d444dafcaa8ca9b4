//! Sizes and launches `prefill.cu`.

use super::super::super::Target;
use super::super::super::kernel::Spec;
use super::super::super::upload::Upload;
use super::super::scoring::{self, SCORES};
use super::super::{Launch, Path, Work};
use super::plan::Planner;
use super::{CONSUMER, ITEMS, PRODUCTS, SHARED_BYTES, SOFTMAX, TILES, Task, WGMMA, tensor_map};
use crate::Result;
use crate::device::cuda::{Address, TensorMap};
use crate::ops::attention::{DataType, Sequence, Variant};

#[repr(C)]
struct Arguments {
    queries: TensorMap,
    keys: TensorMap,
    values: TensorMap,
    task: Task,
    tables: Address,
}

/// The most columns of values whose sums fit the registers.
const PART_COLUMNS: usize = 256;

pub struct Prefill {
    /// For one part of the values' columns.
    planner: Planner,
    stages: usize,
    /// Each is a launch, which takes the scores again.
    parts: usize,
}

impl Prefill {
    /// If the kernel covers this variant.
    pub fn new(whole: Variant, target: Target) -> Option<Self> {
        let parts = whole.value_size.div_ceil(PART_COLUMNS);
        let variant = Variant { value_size: whole.value_size / parts, ..whole };
        let Variant { key_size, value_size, query_type, cache_type, .. } = variant;
        let small = key_size.max(value_size) <= 64;
        // A box that passes the last column faults if the first block is not committed.
        let boxes_fit = variant.page_keys == 0 || (key_size | value_size).is_multiple_of(64);
        let covered = matches!(query_type, DataType::F16 | DataType::Bf16)
            && query_type == cache_type
            && !variant.latent
            && whole.value_size.is_multiple_of(8 * parts);
        let planner = Planner {
            variant,
            // With small heads the softmax outlasts the products, and a third warpgroup fills the
            // gap. Bent scores and dropout need its registers.
            queries: if small && !variant.bends() && !variant.drops() { 192 } else { 128 },
            tile_keys: match key_size {
                257.. => 32,
                ..=192 if value_size <= 128 && variant.mask.is_none() => 128,
                _ => 64,
            },
            blocks: target.multiprocessors,
        };
        (covered && boxes_fit).then_some(Self { planner, stages: if small { 4 } else { 2 }, parts })
    }

    /// # Safety
    /// As for [`Path::launch`], with the operands cut to one part.
    unsafe fn launch_part(&self, launch: &Launch) -> Result<()> {
        let (Launch { variant, operands, work, upload, .. }, planner) = (*launch, &self.planner);
        let packing = planner.packing();
        let slots = if variant.page_keys > 0 { variant.page_keys } else { usize::MAX };
        let key_box = [slots.min(planner.tile_keys), 1];
        let query_box = [1 << packing, planner.queries >> packing];
        let arguments = Arguments {
            queries: tensor_map(&operands.queries, [2, 1, 0], query_box)?,
            keys: tensor_map(&operands.keys, [1, 2, 0], key_box)?,
            values: tensor_map(&operands.values, [1, 2, 0], key_box)?,
            task: Task::new(launch, planner, 1.0),
            tables: upload.lists(),
        };
        let grid = [work.items.count.min(planner.blocks), 1];
        // SAFETY: the caller's promise. Boxes stay within their tensors, or are cut to them.
        unsafe { launch.kernels[0].launch(launch.stream, grid, &arguments) }
    }
}

impl Path for Prefill {
    fn name(&self) -> &'static str {
        "Hopper prefill"
    }

    fn specs(&self) -> Vec<Spec> {
        let sources =
            [SCORES, TILES, WGMMA, PRODUCTS, SOFTMAX, ITEMS, CONSUMER, include_str!("prefill.cu")];
        // Two threads for each query, and a warpgroup that copies.
        let spec = Spec::new(&sources, "attend_on_hopper", 2 * self.planner.queries + 128);
        let spec = spec.define("TILE_KEYS", self.planner.tile_keys).define("STAGES", self.stages);
        vec![scoring::specialise(spec.shared(SHARED_BYTES).early(), &self.planner.variant)]
    }

    fn plan(&self, sequences: &[Sequence], _: Option<usize>, upload: &mut Upload) -> Work {
        Work { items: upload.place_all(&self.planner.plan(sequences)), ..Work::default() }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let columns = self.planner.variant.value_size;
        (0..self.parts).try_for_each(|part| {
            let mut operands = *launch.operands;
            for view in [&mut operands.values, &mut operands.output] {
                view.address += (part * columns * view.strides[3]) as u64;
                view.shape[3] = columns;
            }
            // SAFETY: the caller's promise, and the part lies within the columns.
            unsafe { self.launch_part(&Launch { operands: &operands, ..*launch }) }
        })
    }
}
