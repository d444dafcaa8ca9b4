//! The attention of one cache group in a step.

use super::buffers::{Buffers, STEP_ENTRIES};
use super::cache::{Cache, Shape};
use super::design::{Loading, Setting};
use super::gates::Gates;
use crate::Result;
use crate::backend::cuda::Target;
use crate::backend::cuda::attention::{Route, Work};
use crate::backend::cuda::growing::Growing;
use crate::backend::cuda::leg::{self, Leg};
use crate::backend::cuda::upload::{Upload, Uploaded};
use crate::backend::library::Inputs;
use crate::device::cuda::{DeviceBuffer, Stream};
use crate::ops::attention::{DataType, Operands, Place, Variant, View};
use crate::ops::{self, Buffer, CacheLayer, Step};

pub struct Attention {
    route: Route,
    /// One for each of the route's paths. They never grow, since graphs keep their addresses.
    legs: Vec<Leg>,
    /// That the buffers have.
    rows: usize,
}

/// One layer's part in it.
pub struct Attend {
    pub cache: CacheLayer,
    scale: f32,
    slopes: Option<DeviceBuffer>,
    sinks: Option<DeviceBuffer>,
    gates: Option<Gates>,
    /// Of the rows that hold the queries.
    stride: usize,
}

pub fn route(shape: &Shape, Setting { target, deterministic, .. }: Setting) -> Route {
    let variant = shape.variant();
    // Hopper's kernel for latents splits keys in prefill too.
    let on_hopper = target.on_hopper && !(deterministic && variant.latent);
    Route { one_path: deterministic, ..Route::new(variant, Target { on_hopper, ..target }) }
}

/// For each path, the work whose memory is enough for any step.
fn largest_work(route: &Route) -> [Work; 2] {
    route.paths.each_ref().map(|path| path.plan(&[], Some(STEP_ENTRIES), &mut Upload::default()))
}

impl Attend {
    /// Of op number `index`.
    pub fn new(loading: Loading, index: usize, op: &ops::Attend) -> Result<Self> {
        let group = loading.design.program.groups[op.cache.group];
        let gates_start = (op.query_heads + 2 * group.kv_heads) * group.head_size;
        Ok(Self {
            cache: op.cache,
            scale: op.scale,
            slopes: loading.optional(&op.slopes)?,
            sinks: loading.optional(&op.sinks)?,
            gates: op.gated.then(|| Gates::new(loading, index, Buffer::Qkv, gates_start)),
            stride: loading.design.stride(index, Buffer::Qkv),
        })
    }
}

impl Attention {
    pub fn bytes(shape: &Shape, setting: Setting) -> usize {
        let works = largest_work(&route(shape, setting));
        works.iter().map(|work| work.scratch_bytes + work.counter_bytes).sum()
    }

    pub fn new(loading: Loading, shape: &Shape) -> Result<Self> {
        let (setting, route) = (loading.design.setting, route(shape, loading.design.setting));
        let legs = route.paths.iter().zip(largest_work(&route)).map(|(path, work)| {
            Ok(Leg {
                kernels: loading.kernels.load(&path.specs())?,
                scratch: Growing(Some(DeviceBuffer::new(loading.gpu, work.scratch_bytes)?)),
                counters: Growing(Some(loading.stream.buffer_of(&vec![0u8; work.counter_bytes])?)),
            })
        });
        Ok(Self { legs: legs.collect::<Result<_>>()?, route, rows: setting.rows })
    }

    /// Adds the step's tables and items to `upload`. With `room`, the work depends on that alone.
    pub fn plan(
        &self,
        step: &Step,
        group: usize,
        room: Option<usize>,
        upload: &mut Upload,
    ) -> [Work; 2] {
        let sequences = step.sequences(group, |table| upload.append(table));
        let works = self.route.plan(&sequences, room, upload);
        for (leg, work) in self.legs.iter().zip(works) {
            assert!(work.scratch_bytes <= leg.scratch.bytes());
            assert!(work.counter_bytes <= leg.counters.bytes());
        }
        works
    }

    /// # Safety
    /// `upload` holds what `plan` made of an admitted step of at most `rows`, whose blocks are
    /// committed.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        op: &Attend,
        (buffers, cache): (&Buffers, &Cache),
        planned: (Uploaded, [Work; 2]),
        rows: usize,
    ) -> Result<()> {
        let variant = &Variant { scale: op.scale, ..self.route.variant };
        let heads = |buffer, data_type, size| {
            let shape = [1, self.rows, variant.query_heads, size];
            View::dense(Place::Cuda, buffers.of(buffer), data_type, shape)
        };
        let by_head = |values: &DeviceBuffer| {
            View::dense(
                Place::Cuda,
                values.address(),
                DataType::F32,
                [1, 1, 1, variant.query_heads],
            )
        };
        let mut queries = heads(Buffer::Qkv, variant.query_type, variant.key_size);
        queries.strides[1] = op.stride * variant.query_type.bytes();
        let [keys, values] = cache.views(op.cache.layer);
        let operands = &Operands {
            queries,
            keys,
            values,
            output: heads(Buffer::Attended, variant.output_type, variant.value_size),
            log_sums: None,
            mask: None,
            slopes: op.slopes.as_ref().map(by_head),
            sinks: op.sinks.as_ref().map(by_head),
            seed: 0,
        };
        let call = (variant, operands, Inputs::New);
        // SAFETY: the caller's promise, and `plan` checked the scratch memory.
        unsafe { leg::launch_all(stream, (&self.route, &self.legs), planned, call) }?;
        let shape = [rows, variant.query_heads * variant.value_size];
        // SAFETY: the caller's promise.
        op.gates
            .iter()
            .try_for_each(|own| unsafe { own.launch(stream, buffers, Buffer::Attended, shape) })
    }
}
