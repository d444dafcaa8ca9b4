//! From hidden states to one vector for each entry.

use std::sync::Arc;

use super::buffers::{Buffers, STEP_ENTRIES};
use super::design::{Design, Loading};
use super::kernel::{Kernel, Spec};
use super::normalise::Normalise;
use super::preparation::Treatment;
use super::upload::{Records, Upload, Uploaded};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer, Pooling, Step};

const THREADS: usize = 128;

pub struct Pool {
    norm: Option<Normalise>,
    kernel: Arc<Kernel>,
    pooling: Pooling,
    width: usize,
    pub vectors: DeviceBuffer,
}

#[repr(C)]
struct Arguments {
    ranges: Address,
    hidden: Address,
    vectors: Address,
    width: u32,
    takes_highest: u32,
}

fn spec() -> Spec {
    Spec::new(&[include_str!("pool.cu")], "pool", THREADS)
}

fn norm_in_place(op: &ops::Pool) -> Option<ops::Normalise> {
    let (norm, input, output) = (op.norm.clone()?, Buffer::Hidden, Buffer::Hidden);
    Some(ops::Normalise { input, width: norm.weight.len(), norm, output, scale: 1.0 })
}

impl Pool {
    pub fn specs(design: Design, op: &ops::Pool) -> Vec<Spec> {
        let norm = norm_in_place(op).and_then(|op| Treatment::of_norm(design, &op).spec());
        norm.into_iter().chain([spec()]).collect()
    }

    pub fn bytes(design: Design) -> usize {
        4 * STEP_ENTRIES * design.program.hidden_size
    }

    pub fn new(loading: Loading, op: &ops::Pool) -> Result<Self> {
        Ok(Self {
            norm: norm_in_place(op).map(|op| Normalise::new(loading, &op)).transpose()?,
            kernel: loading.kernels.get(&spec()),
            pooling: op.pooling,
            width: loading.design.program.hidden_size,
            vectors: DeviceBuffer::new(loading.gpu, Self::bytes(loading.design))?,
        })
    }

    pub fn plan(&self, step: &Step, upload: &mut Upload) -> Records {
        let ranges = step.entries_with_rows().map(|(_, rows)| match self.pooling {
            Pooling::First => [rows.start, rows.start + 1],
            Pooling::Last => [rows.end - 1, rows.end],
            Pooling::Mean | Pooling::Highest => [rows.start, rows.end],
        });
        upload.place_all(&Vec::from_iter(ranges.map(|range| range.map(|row| row as u32))))
    }

    /// # Safety
    /// `upload` holds what `plan` made of an admitted step of at most `rows`.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        (upload, ranges): (Uploaded, Records),
        rows: usize,
    ) -> Result<()> {
        let arguments = Arguments {
            ranges: upload.records(ranges.offset),
            hidden: buffers.of(Buffer::Hidden),
            vectors: self.vectors.address(),
            width: self.width as u32,
            takes_highest: (self.pooling == Pooling::Highest).into(),
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.norm.iter().try_for_each(|norm| norm.launch(stream, buffers, rows))?;
            self.kernel.launch(stream, [ranges.count, self.width.div_ceil(THREADS)], &arguments)
        }
    }
}
