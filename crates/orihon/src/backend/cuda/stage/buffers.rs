//! The activations of a step. They are allocated once, so captured graphs stay valid.

use super::design::{Design, Loading};
use super::linear::{Outline, Role};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer};
use crate::ops::{Buffer, Program};

pub const STEP_ROWS: usize = 4096;
pub const STEP_ENTRIES: usize = 1024;

pub struct Buffers {
    /// By [`Buffer`], in the formats of [`Design::format_of`].
    named: [DeviceBuffer; Buffer::ALL.len()],
    /// A product's input, and in FP8 the scale of each row.
    pub prepared: DeviceBuffer,
    pub scales: DeviceBuffer,
    /// The product that a gate reads, where cuBLASLt makes it.
    pub gates: DeviceBuffer,
    /// The token of each row, with sampled ones filled in.
    pub tokens: DeviceBuffer,
    /// The last token that each entry picked.
    pub sampled: DeviceBuffer,
}

/// An encoder's step holds a whole text. A product reads rows up to a multiple of 256.
pub fn step_rows(program: &Program, context: usize) -> usize {
    if program.is_encoder() { STEP_ROWS.max(context.next_multiple_of(256)) } else { STEP_ROWS }
}

impl Buffers {
    fn named_sizes(design: Design) -> [usize; Buffer::ALL.len()] {
        let row = |buffer| design.program.width(buffer) * design.format_of(buffer).bytes();
        Buffer::ALL.map(|buffer| row(buffer) * design.setting.rows)
    }

    fn other_sizes(design: Design) -> [usize; 5] {
        let (mut prepared, mut gates) = (0, 0);
        for outline in Outline::all(design).filter(|own| own.role != Role::Experts) {
            prepared = outline.treatment.width.max(prepared);
            if outline.gates() && !design.setting.target.on_hopper {
                gates = outline.height().max(gates);
            }
        }
        [2 * prepared, 4, 2 * gates, 4, 4].map(|row| row * design.setting.rows)
    }

    pub fn bytes(design: Design) -> usize {
        Self::named_sizes(design).into_iter().chain(Self::other_sizes(design)).sum()
    }

    pub fn new(loading: Loading) -> Result<Self> {
        let named = loading.buffers(Self::named_sizes(loading.design))?;
        let [prepared, scales, gates, tokens, sampled] =
            loading.buffers(Self::other_sizes(loading.design))?;
        Ok(Self { named, prepared, scales, gates, tokens, sampled })
    }

    pub fn of(&self, buffer: Buffer) -> Address {
        self.named[buffer as usize].address()
    }
}

/// Rounds a row count up to one of few sizes, each of which gets its own plans and graph.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0 => 0,
        1..=8 => rows.next_power_of_two(),
        _ => rows.next_multiple_of((rows.next_power_of_two() / 16).clamp(8, 64)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_waste_little_and_stay_within_the_buffers() {
        let mut buckets: Vec<_> = (1..=STEP_ROWS).map(bucket).collect();
        assert!(
            (1..).zip(&buckets).all(|(rows, size)| (rows..rows + 8.max(rows / 8)).contains(size))
        );
        buckets.dedup();
        assert_eq!(
            (buckets.len(), bucket(STEP_ENTRIES), bucket(STEP_ROWS)),
            (91, STEP_ENTRIES, STEP_ROWS)
        );
    }
}
