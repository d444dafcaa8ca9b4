//! Gated DeltaNet: a convolution, the recurrence, and a gated norm.

use std::iter;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::buffers::Buffers;
use super::cache::Cache;
use super::design::{Design, Loading};
use super::kernel::{Kernel, Spec};
use super::upload::{Records, Upload, Uploaded};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer, CacheLayer, Op, Step};

/// A lane has eight columns of a head.
pub const MAX_HEAD_SIZE: usize = 256;
const WARPS: usize = 4;
/// Of the state, for one block of `recur.cu`.
const BLOCK_COLUMNS: usize = 8 * WARPS;

pub struct Recur {
    pub cache: CacheLayer,
    /// In the order of their use, each with its blocks for a row or a run.
    kernels: [(Arc<Kernel>, usize); 3],
    /// The taps, the decay's rates and biases, and the norm's weights.
    vectors: [DeviceBuffer; 4],
    epsilon: f32,
}

/// Where one group's runs are in a step's upload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Plan {
    runs: Records,
    run_of_row: Records,
}

/// As in `layout.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Run {
    row: i32,
    tokens: i32,
    from: i32,
    to: i32,
}

#[repr(C)]
struct Arguments {
    runs: Address,
    run_of_row: Address,
    qkv: Address,
    mixed: Address,
    attended: Address,
    layer: Address,
    block_stride: u64,
    vectors: [Address; 4],
    epsilon: f32,
}

/// If the step `recurs`, the plan depends only on `rows`.
pub fn plan(step: &Step, group: usize, (rows, recurs): (usize, bool), upload: &mut Upload) -> Plan {
    let mut runs = Vec::from_iter(step.entries_with_rows().map(|(entry, own)| Run {
        row: own.start as i32,
        tokens: own.len() as i32,
        from: if entry.position == 0 { -1 } else { entry.blocks[group][0] as i32 },
        to: entry.blocks[group][1] as i32,
    }));
    let owners =
        (0..).zip(&runs).flat_map(|(index, run)| iter::repeat_n(index, run.tokens as usize));
    let run_of_row =
        upload.place_all(&Vec::from_iter(owners.chain(iter::repeat(-1i32)).take(rows)));
    if recurs {
        runs.resize(rows, Run::zeroed());
    }
    Plan { runs: upload.place_all(&runs), run_of_row }
}

impl Recur {
    pub fn specs(design: Design, op: &ops::Recur) -> [Spec; 3] {
        let (group, rows) = (design.program.groups[op.cache.group], include_str!("rows.cu"));
        let entries = [(rows, "convolve"), (include_str!("recur.cu"), "recur"), (rows, "finish")];
        entries.map(|(source, entry)| {
            Spec::new(&[include_str!("layout.cuh"), source], entry, 32 * WARPS)
                .format("FORMAT", design.format())
                .define("KEY_HEADS", op.key_heads)
                .define("KEY_SIZE", group.head_size)
                .define("HEADS", group.kv_heads)
                .define("VALUE_SIZE", group.value_size())
                .define("TAPS", op.taps.len())
                .define("TILED", op.tiled)
                .early()
        })
    }

    /// Of the rows that pass between its kernels, for any layer.
    pub fn bytes(design: Design) -> usize {
        let widths = design.program.ops.iter().map(|op| match op {
            Op::Recur(op) => op.taps[0].len() + 2 * op.decay_rates.len(),
            _ => 0,
        });
        4 * design.setting.rows * widths.max().unwrap_or(0)
    }

    pub fn new(loading: Loading, op: &ops::Recur) -> Result<Self> {
        let group = loading.design.program.groups[op.cache.group];
        let [convolve, recur, finish] =
            Self::specs(loading.design, op).map(|spec| loading.kernels.get(&spec));
        let [taps, rates, biases, norm] =
            [&op.taps.concat(), &op.decay_rates, &op.decay_biases, &op.norm.weight]
                .map(|values| loading.stream.buffer_of(values));
        Ok(Self {
            cache: op.cache,
            kernels: [
                (convolve, (2 * op.key_heads + group.kv_heads).div_ceil(WARPS)),
                (recur, group.kv_heads * group.value_size().div_ceil(BLOCK_COLUMNS)),
                (finish, group.kv_heads.div_ceil(WARPS)),
            ],
            vectors: [taps?, rates?, biases?, norm?],
            epsilon: op.norm.epsilon,
        })
    }

    /// # Safety
    /// `upload` holds this plan of an admitted step, whose blocks are committed. `mixed` has
    /// [`bytes`](Self::bytes).
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        (buffers, mixed, cache): (&Buffers, Address, &Cache),
        upload: Uploaded,
        Plan { runs, run_of_row }: Plan,
    ) -> Result<()> {
        let arguments = Arguments {
            runs: upload.records(runs.offset),
            run_of_row: upload.records(run_of_row.offset),
            qkv: buffers.of(Buffer::Qkv),
            mixed,
            attended: buffers.of(Buffer::Attended),
            layer: cache.layer(self.cache.layer),
            block_stride: cache.store.stride() as u64,
            vectors: self.vectors.each_ref().map(DeviceBuffer::address),
            epsilon: self.epsilon,
        };
        let counts = [run_of_row.count, runs.count, run_of_row.count];
        self.kernels.iter().zip(counts).try_for_each(|((kernel, blocks), count)| {
            // SAFETY: the caller's promise.
            unsafe { kernel.launch(stream, [count, *blocks], &arguments) }
        })
    }
}
