//! The attention of one cache group in a step.

use std::sync::Arc;

use super::Setting;
use super::buffers::{Buffers, STEP_ENTRIES, STEP_ROWS};
use super::cache::{Cache, Shape};
use crate::Result;
use crate::backend::cuda::attention::{Launch, Route, Work};
use crate::backend::cuda::kernel::{Kernel, Kernels};
use crate::backend::cuda::upload::{Upload, Uploaded};
use crate::backend::library::Inputs;
use crate::device::cuda::{DeviceBuffer, Gpu, Stream};
use crate::ops::attention::{Operands, Place, Sequence, Variant, View};
use crate::ops::{Attend, Buffer, Step};

pub struct Attention {
    route: Route,
    /// One for each of the route's paths.
    legs: Vec<Leg>,
}

struct Leg {
    kernels: Vec<Arc<Kernel>>,
    scratch: DeviceBuffer,
    counters: DeviceBuffer,
}

pub fn route(shape: &Shape, setting: Setting) -> Route {
    Route { one_path: setting.deterministic, ..Route::new(shape.variant(), setting.target) }
}

/// The work whose memory is enough for any step.
pub fn largest_work(route: &Route) -> [Work; 2] {
    route.plan(&[], Some(STEP_ENTRIES), &mut Upload::default())
}

impl Attention {
    pub fn new(gpu: &Gpu, stream: &Stream, kernels: &Kernels, route: Route) -> Result<Self> {
        let legs = route.paths.iter().zip(largest_work(&route)).map(|(path, work)| {
            Ok(Leg {
                kernels: kernels.load(&path.specs())?,
                scratch: DeviceBuffer::new(gpu, work.scratch_bytes)?,
                counters: stream.buffer_of(&vec![0u8; work.counter_bytes])?,
            })
        });
        Ok(Self { legs: legs.collect::<Result<_>>()?, route })
    }

    /// Adds the step's tables and items to `upload`. With `room`, the work depends on that alone.
    pub fn plan(
        &self,
        step: &Step,
        group: usize,
        room: Option<usize>,
        upload: &mut Upload,
    ) -> [Work; 2] {
        let sequences = step.entries_with_rows().enumerate().map(|(index, (entry, rows))| {
            let (row, tokens, source) =
                (rows.start, rows.len(), upload.append(&entry.blocks[group]));
            Sequence { index, batch: 0, row, tokens, keys: entry.end(), source }
        });
        let works = self.route.plan(&Vec::from_iter(sequences), room, upload);
        for (leg, work) in self.legs.iter().zip(works) {
            assert!(work.scratch_bytes <= leg.scratch.bytes());
            assert!(work.counter_bytes <= leg.counters.bytes());
        }
        works
    }

    /// # Safety
    /// `upload` holds what `plan` made of an admitted step, whose blocks are committed.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        op: &Attend,
        cache: &Cache,
        buffers: &Buffers,
        upload: Uploaded,
        works: [Work; 2],
    ) -> Result<()> {
        let variant = &Variant { scale: op.scale, ..self.route.variant };
        let rows = |buffer, data_type, heads| {
            let shape = [1, STEP_ROWS, heads, variant.key_size];
            let mut view = View::dense(Place::Cuda, buffers.of(buffer), data_type, shape);
            view.shape[2] = variant.query_heads;
            view
        };
        let [keys, values] = cache.views(op.cache.layer);
        let operands = &Operands {
            queries: rows(
                Buffer::Qkv,
                variant.query_type,
                variant.query_heads + 2 * variant.kv_heads,
            ),
            keys,
            values,
            output: rows(Buffer::Attended, variant.output_type, variant.query_heads),
            log_sums: None,
            mask: None,
            slopes: None,
            sinks: None,
        };
        let legs = self.route.paths.iter().zip(&self.legs).zip(works);
        for ((path, leg), work) in legs.filter(|(_, work)| work.items.count > 0) {
            let launch = Launch {
                stream,
                kernels: &leg.kernels,
                variant,
                operands,
                inputs: Inputs::New,
                work,
                upload,
                scratch: leg.scratch.address(),
                counters: leg.counters.address(),
            };
            // SAFETY: the caller's promise, and `plan` checked the scratch memory.
            unsafe { path.launch(&launch) }?;
        }
        Ok(())
    }
}
