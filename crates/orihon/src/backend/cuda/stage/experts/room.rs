//! The memory in which any layer's experts work.
//!
//! Rows are gathered by expert, and each expert's are padded to whole segments. A block of a
//! product takes one segment, and so one expert's weights.

use super::super::design::{Design, Loading};
use super::super::linear::Outline;
use super::super::multiplier::most_segment_rows;
use crate::Result;
use crate::device::cuda::DeviceBuffer;
use crate::ops::{self, Op};

const LEAST_SEGMENT_ROWS: usize = 8;
/// Of a `Choice` in `choices.cuh`.
const CHOICE_BYTES: usize = 12;

pub struct Room {
    pub choices: DeviceBuffer,
    pub counts: DeviceBuffer,
    pub starts: DeviceBuffer,
    pub segments: DeviceBuffer,
    /// The inputs of the experts, and later their results.
    pub gathered: DeviceBuffer,
    pub inner: DeviceBuffer,
    /// `inner` in FP8 or in another order, and a scale for each gathered row.
    pub prepared: DeviceBuffer,
    pub scales: DeviceBuffer,
    pub shared_inner: DeviceBuffer,
    pub shared_results: DeviceBuffer,
}

/// What decides the segments of a step.
#[derive(Debug, Clone, Copy)]
pub struct Spread {
    pub experts: usize,
    pub chosen: usize,
    /// In a segment.
    most_rows: usize,
}

impl Spread {
    pub fn of(design: Design, op: &ops::Experts) -> Self {
        let [gate, down] =
            Outline::of_routed(design, op).map(|own| most_segment_rows(design, &own));
        Self { experts: op.routed.len(), chosen: op.routing.chosen, most_rows: gate.min(down) }
    }

    /// Twice an even share, so that most experts need one and their weights are read once.
    pub fn segment_rows(self, rows: usize) -> usize {
        let wanted = (2 * rows * self.chosen / self.experts).max(16).min(rows);
        wanted.next_power_of_two().clamp(LEAST_SEGMENT_ROWS, self.most_rows)
    }

    /// The most that a step of this many rows can have, with their padding.
    pub fn gathered_rows(self, rows: usize) -> usize {
        let copies = rows * self.chosen;
        copies + copies.min(self.experts) * (self.segment_rows(rows) - 1)
    }
}

impl Room {
    /// In the order of the fields.
    pub fn sizes(design: Design) -> [usize; 10] {
        let (rows, hidden) = (design.setting.rows, design.program.hidden_size);
        let of_op = |op: &ops::Experts| {
            let spread @ Spread { experts, chosen, .. } = Spread::of(design, op);
            let (gathered, [_, down]) =
                (spread.gathered_rows(rows), Outline::of_routed(design, op));
            let inner = down.treatment.width;
            let prepared = down.treatment.spec().map_or(0, |_| down.treatment.output.bytes());
            let shared = op.shared.as_ref().map_or(0, |[gate, _]| gate.output_width());
            [
                CHOICE_BYTES * rows * chosen,
                4 * (experts + 1),
                4 * experts,
                8 * (1 + gathered / LEAST_SEGMENT_ROWS),
                2 * gathered * hidden,
                2 * gathered * inner,
                prepared * gathered * inner,
                4 * gathered,
                2 * rows * shared,
                if shared > 0 { 2 * rows * hidden } else { 0 },
            ]
        };
        design.program.ops.iter().fold([0; 10], |most, op| {
            let Op::Experts(op) = op else { return most };
            let own = of_op(op);
            std::array::from_fn(|index| most[index].max(own[index]))
        })
    }

    pub fn new(loading: Loading) -> Result<Self> {
        let mut buffers = loading.buffers(Self::sizes(loading.design))?.into_iter();
        let mut next = || buffers.next().expect("each field has a size");
        let room = Self {
            choices: next(),
            counts: next(),
            starts: next(),
            segments: next(),
            gathered: next(),
            inner: next(),
            prepared: next(),
            scales: next(),
            shared_inner: next(),
            shared_results: next(),
        };
        loading.stream.clear(&room.counts).map(|()| room)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn the_segments_of_any_step_fit_the_room_of_the_largest(
            (experts, chosen) in (1..600usize).prop_flat_map(|all| (Just(all), 1..=all.min(32))),
            rows in prop_oneof![1..40usize, 1..=4096usize],
            most_rows in prop_oneof![Just(64usize), Just(128)],
            seed: u64,
        ) {
            let spread = Spread { experts, chosen, most_rows };
            let (mut counts, size) = (vec![0usize; experts], spread.segment_rows(rows));
            for row in 0..rows {
                let first = crate::ops::random::bits(seed, row as u64) as usize % experts;
                (first..first + chosen).for_each(|expert| counts[expert % experts] += 1);
            }
            let segments: usize = counts.iter().map(|count| count.div_ceil(size)).sum();
            prop_assert!(segments <= spread.gathered_rows(rows) / size);
            prop_assert!(spread.gathered_rows(rows) <= spread.gathered_rows(4096));
        }
    }
}
