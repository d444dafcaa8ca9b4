//! Gated DeltaNet: a convolution, the recurrence, and a gated norm.

use std::cmp::Reverse;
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
/// The same for `chunked.cu`, in which as many warps again prepare the chunks.
const CHUNKED_COLUMNS: usize = 16 * WARPS;
/// Larger keys would not fit in registers.
const MAX_CHUNKED_KEY_SIZE: usize = 128;
const CHUNKED_SHARED_BYTES: usize = 85 << 10;
/// Fewer are faster token by token.
const LEAST_CHUNKED_TOKENS: i32 = 32;

pub struct Recur {
    pub cache: CacheLayer,
    /// The convolution, the recurrence and the norm, each with its blocks for a row or a run.
    kernels: [(Arc<Kernel>, usize); 3],
    /// What takes long runs in place of the second.
    chunked: Option<(Arc<Kernel>, usize)>,
    /// The taps, the decay's rates and biases, and the norm's weights.
    vectors: [DeviceBuffer; 4],
    epsilon: f32,
}

/// Where one group's runs are in a step's upload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Plan {
    runs: Records,
    run_of_row: Records,
    long_runs: usize,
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
    chunked_runs: i32,
}

/// If the step `recurs`, the plan depends only on `rows`.
pub fn plan(step: &Step, group: usize, (rows, recurs): (usize, bool), upload: &mut Upload) -> Plan {
    let mut runs = Vec::from_iter(step.entries_with_rows().map(|(entry, own)| Run {
        row: own.start as i32,
        tokens: own.len() as i32,
        from: if entry.position == 0 { -1 } else { entry.blocks[group][0] as i32 },
        to: entry.blocks[group][1] as i32,
    }));
    runs.sort_by_key(|run| Reverse(run.tokens));
    let long_runs = runs.partition_point(|run| run.tokens >= LEAST_CHUNKED_TOKENS);
    let mut owners = vec![-1i32; rows];
    for (index, run) in (0..).zip(&runs) {
        owners[run.row as usize..][..run.tokens as usize].fill(index);
    }
    if recurs {
        runs.resize(rows, Run::zeroed());
    }
    Plan { run_of_row: upload.place_all(&owners), runs: upload.place_all(&runs), long_runs }
}

fn spec(design: Design, op: &ops::Recur, kernel: (&'static str, &'static str, usize)) -> Spec {
    let ((source, entry, warps), group) = (kernel, design.program.groups[op.cache.group]);
    Spec::new(&[include_str!("layout.cuh"), source], entry, 32 * warps)
        .format("FORMAT", design.format())
        .define("KEY_HEADS", op.key_heads)
        .define("KEY_SIZE", group.head_size)
        .define("HEADS", group.kv_heads)
        .define("VALUE_SIZE", group.value_size())
        .define("TAPS", op.taps.len())
        .define("TILED", op.tiled)
        .early()
}

fn usual_specs(design: Design, op: &ops::Recur) -> [Spec; 3] {
    let rows = include_str!("rows.cu");
    let entries = [(rows, "convolve"), (include_str!("recur.cu"), "recur"), (rows, "finish")];
    entries.map(|(source, entry)| spec(design, op, (source, entry, WARPS)))
}

fn chunked_spec(design: Design, op: &ops::Recur) -> Option<Spec> {
    let fits = design.program.groups[op.cache.group].head_size <= MAX_CHUNKED_KEY_SIZE;
    let kernel = (include_str!("chunked.cu"), "recur_in_chunks", 2 * WARPS);
    (fits && !design.setting.deterministic)
        .then(|| spec(design, op, kernel).shared(CHUNKED_SHARED_BYTES))
}

impl Recur {
    pub fn specs(design: Design, op: &ops::Recur) -> Vec<Spec> {
        usual_specs(design, op).into_iter().chain(chunked_spec(design, op)).collect()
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
            usual_specs(loading.design, op).map(|spec| loading.kernels.get(&spec));
        let chunked_blocks = group.kv_heads * group.value_size().div_ceil(CHUNKED_COLUMNS);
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
            chunked: chunked_spec(loading.design, op)
                .map(|spec| (loading.kernels.get(&spec), chunked_blocks)),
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
        Plan { runs, run_of_row, long_runs }: Plan,
    ) -> Result<()> {
        let chunked_runs = if self.chunked.is_some() { long_runs } else { 0 };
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
            chunked_runs: chunked_runs as i32,
        };
        let launch = |(kernel, blocks): &(Arc<Kernel>, usize), count| {
            // SAFETY: the caller's promise.
            unsafe { kernel.launch(stream, [count, *blocks], &arguments) }
        };
        let [convolve, recur, finish] = &self.kernels;
        launch(convolve, run_of_row.count)?;
        self.chunked.iter().try_for_each(|chunked| launch(chunked, chunked_runs))?;
        launch(recur, runs.count - chunked_runs)?;
        launch(finish, run_of_row.count)
    }
}
