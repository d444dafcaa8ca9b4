//! Mixtures of experts. The host never learns which are chosen, so a step stays one graph.

mod room;
mod router;

use std::sync::Arc;

pub use room::Room;
use room::Spread;
pub use router::Router;

use super::buffers::Buffers;
use super::design::{Design, Loading, address};
use super::kernel::{Kernel, Spec};
use super::linear::{Outline, Product};
use super::multiplier::Multiplier;
use super::preparation::{CHOICES, Choices, Rows};
use super::product::{Inputs, Segments};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer};

/// A lane holds each.
pub const MAX_CHOSEN: usize = 32;
const ROUTING_WARPS: usize = 16;
const COMBINING_THREADS: usize = 128;

pub struct Experts {
    spread: Spread,
    route: Arc<Kernel>,
    combine: Arc<Kernel>,
    corrections: Option<DeviceBuffer>,
    scales: DeviceBuffer,
    /// Each is a gate, and the product that follows it.
    routed: [Product; 2],
    shared: Option<[Product; 2]>,
    gates_shared: bool,
    score_stride: usize,
    width: usize,
    output: Buffer,
}

#[repr(C)]
struct RouteArguments {
    choices: Choices,
    scores: Address,
    corrections: Address,
    scales: Address,
    counts: Address,
    segments: Address,
    stride: u32,
    segment_rows: u32,
}

#[repr(C)]
struct CombineArguments {
    choices: Choices,
    results: Address,
    shared: Address,
    gates: Address,
    output: Address,
    gate_stride: u32,
    width: u32,
}

impl Experts {
    /// Those of its products are among the multiplier's.
    pub fn specs(design: Design, op: &ops::Experts) -> [Spec; 2] {
        let routing = &op.routing;
        let route = Spec::new(&[CHOICES, include_str!("route.cu")], "route", 32 * ROUTING_WARPS)
            .define("EXPERTS", op.routed.len())
            .define("GROUPS", routing.groups[0])
            .define("KEPT_GROUPS", routing.groups[1])
            .define("SIGMOID", routing.sigmoid)
            .define("RENORMALISES", routing.renormalises);
        let combine =
            Spec::new(&[CHOICES, include_str!("combine.cu")], "combine", COMBINING_THREADS)
                .format("FORMAT", design.format())
                .format("OUTPUT", design.format_of(op.output))
                .define("ADDS", op.output == Buffer::Hidden)
                .define("CHOSEN", routing.chosen);
        [route, combine].map(Spec::early)
    }

    /// Of op number `index`.
    pub fn new(loading: Loading, index: usize, op: &ops::Experts) -> Result<Self> {
        let design = loading.design;
        let products = |[gate, down]: [Outline; 2]| -> Result<_> {
            Ok([Product::new(loading, gate)?, Product::new(loading, down)?])
        };
        let [route, combine] = Self::specs(design, op).map(|spec| loading.kernels.get(&spec));
        Ok(Self {
            spread: Spread::of(design, op),
            route,
            combine,
            corrections: loading.optional(&op.routing.corrections)?,
            scales: loading.stream.buffer_of(&op.routing.scales)?,
            routed: products(Outline::of_routed(design, op))?,
            shared: Outline::of_shared(design, op).map(products).transpose()?,
            gates_shared: op.gates_shared,
            score_stride: design.stride(index, Buffer::Scores),
            width: design.program.hidden_size,
            output: op.output,
        })
    }

    /// The address after its weights.
    pub fn end(&self) -> Address {
        self.shared.as_ref().unwrap_or(&self.routed)[1].weights.end
    }

    /// # Safety
    /// The buffers and the room were sized for this program and this many rows. `live` holds the
    /// number of those that are no padding, and the weights have arrived.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        (multiplier, buffers, room): (&mut Multiplier, &Buffers, &Room),
        live: Address,
        rows: usize,
    ) -> Result<()> {
        let Spread { experts, chosen, .. } = self.spread;
        let (of_rows, starts) = (room.choices.address(), room.starts.address());
        let choices = Choices { of_rows, starts, live, chosen: chosen as u32 };
        let (scores, hidden) = (buffers.of(Buffer::Scores), buffers.of(Buffer::Hidden));
        let routing = RouteArguments {
            choices,
            scores,
            corrections: address(&self.corrections),
            scales: self.scales.address(),
            counts: room.counts.address(),
            segments: room.segments.address(),
            stride: self.score_stride as u32,
            segment_rows: self.spread.segment_rows(rows) as u32,
        };
        let combining = CombineArguments {
            choices,
            results: room.gathered.address(),
            shared: self.shared.as_ref().map_or(0, |_| room.shared_results.address()),
            gates: if self.gates_shared { scores + 4 * experts as u64 } else { 0 },
            output: buffers.of(self.output),
            gate_stride: self.score_stride as u32,
            width: self.width as u32,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.route.launch(stream, [rows.div_ceil(ROUTING_WARPS), 1], &routing)?;
            let inputs = Rows { choices, ..Rows::first(hidden, rows) };
            self.multiply_routed(stream, (multiplier, buffers, room), inputs)?;
            let places = [hidden, room.shared_inner.address(), room.shared_results.address()];
            for (product, places) in self.shared.iter().flatten().zip(places.windows(2)) {
                let (inputs, results) =
                    (Rows::first(places[0], rows), product.results(places[1], rows));
                multiplier.multiply(stream, buffers, product, inputs, results)?;
            }
            let grid = [rows, self.width.div_ceil(8 * COMBINING_THREADS)];
            self.combine.launch(stream, grid, &combining)
        }
    }

    /// The gate's preparation gathers the rows. It also holds back all later kernels until the
    /// choices are complete, so those may read them before they wait.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), and the rows have chosen.
    unsafe fn multiply_routed(
        &self,
        stream: &Stream,
        (multiplier, buffers, room): (&mut Multiplier, &Buffers, &Room),
        mut rows: Rows,
    ) -> Result<()> {
        let size = self.spread.segment_rows(rows.count);
        let count = self.spread.gathered_rows(rows.count) / size * size;
        let (table, filled) = (room.segments.address(), size.min(rows.count) as u32);
        let places = [[&room.gathered, &room.inner], [&room.prepared, &room.gathered]];
        for (product, [prepared, output]) in self.routed.iter().zip(places) {
            let prepared = Inputs { start: prepared.address(), scales: room.scales.address() };
            let mut results = product.results(output.address(), count);
            results.segments = Segments { table, rows: size as u32, filled };
            // SAFETY: the caller's promise.
            unsafe {
                let inputs = product.prepare(stream, rows, prepared)?;
                multiplier.multiply_prepared(stream, buffers, product, inputs, results)?;
            }
            rows = Rows { segments: (table, size as u32), ..Rows::first(output.address(), count) };
        }
        Ok(())
    }
}
