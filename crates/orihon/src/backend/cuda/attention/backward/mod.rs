//! The backward pass: which kernels run, and on what.

mod sizes;

use std::sync::Arc;

pub use sizes::Method;

use super::super::kernel::{Kernel, Strided};
use super::super::upload::{Records, Upload, Uploaded};
use super::hopper::tensor_map;
use super::scoring::Scoring;
use crate::Result;
use crate::backend::backward::Side;
use crate::device::cuda::{Address, Stream, TensorMap};
use crate::ops::attention::{Batch, Gradients, Operands};

/// What a kernel does, which decides its grid and its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// A block for each item that keeps this side.
    Of(Side),
    OnHopper,
    Sinks,
}

/// All that the launches depend on, apart from the tensors.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub method: Method,
    queries: Records,
    keys: Records,
    noted: usize,
}

/// As in `items.cuh`.
#[repr(C)]
struct Task {
    tensors: [Strided; 8],
    sink_gradient: Strided,
    scoring: Scoring,
    items: Address,
    notes: [Address; 2],
    query_sums: Address,
    noted: u32,
    sharing: u32,
    scale: f32,
}

/// As in `hopper.cu`.
#[repr(C)]
struct Arguments {
    maps: [TensorMap; 4],
    task: Task,
}

impl Work {
    pub fn new(method: Method, batch: &Batch, upload: &mut Upload) -> Self {
        let mut place = |side| upload.place_all(&method.tiling.items(&method.variant, batch, side));
        let (queries, keys) = (place(Side::Queries), place(Side::Keys));
        Self { method, queries, keys, noted: method.tiling.noted(batch) }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.note_bytes() * (2 + self.method.summed_depth)
    }

    /// Of one number for each query.
    fn note_bytes(&self) -> usize {
        4 * self.noted * self.method.variant.query_heads
    }

    /// # Safety
    /// The kernels are the method's, `upload` holds this work, and `scratch` has its bytes. The tensors
    /// fit its batch, and are aligned if [`is_aligned`](super::is_aligned) says so.
    pub unsafe fn launch(
        &self,
        (stream, kernels): (&Stream, &[(Pass, Arc<Kernel>)]),
        (upload, scratch): (Uploaded, Address),
        (operands, gradients): (&Operands, &Gradients),
    ) -> Result<()> {
        let (Method { variant, tiling, .. }, bytes) = (&self.method, self.note_bytes() as u64);
        let (Operands { queries, keys, values, output, .. }, of) = (operands, gradients);
        let task = |items: Records| Task {
            tensors: [queries, keys, values, output, &of.queries, &of.keys, &of.values, &of.output]
                .map(Strided::rows),
            sink_gradient: of.sinks.as_ref().map(Strided::numbers).unwrap_or_default(),
            scoring: Scoring::new(variant, operands, 1.0),
            items: upload.records(items.offset),
            notes: [scratch, scratch + bytes],
            query_sums: scratch + 2 * bytes,
            noted: self.noted as u32,
            sharing: variant.sharing() as u32,
            scale: variant.scale,
        };
        for (pass, kernel) in kernels {
            let items = if *pass == Pass::Of(Side::Queries) { self.queries } else { self.keys };
            let blocks = match pass {
                Pass::Sinks => of.sinks.map_or(0, |_| variant.query_heads),
                _ => items.count,
            };
            if *pass == Pass::OnHopper {
                let map = |view, rows| tensor_map(view, [1, 2, 0], [rows, 1]);
                let (passing, kept) = (tiling.queries, tiling.keys);
                let maps = [
                    map(queries, passing)?,
                    map(keys, kept)?,
                    map(values, kept)?,
                    map(&of.output, passing)?,
                ];
                // SAFETY: the caller's promise. Boxes are cut to their tensors.
                unsafe {
                    kernel.launch(stream, [blocks, 1], &Arguments { maps, task: task(items) })
                }?;
            } else {
                // SAFETY: the caller's promise.
                unsafe { kernel.launch(stream, [blocks, 1], &task(items)) }?;
            }
        }
        Ok(())
    }
}
