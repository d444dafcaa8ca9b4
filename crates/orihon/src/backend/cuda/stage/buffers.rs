//! The activations of a step. They are allocated once, so captured graphs stay valid.

use crate::Result;
use crate::backend::cuda::Target;
use crate::device::cuda::{Address, DeviceBuffer, Gpu};
use crate::ops::{Buffer, Op, Program};

pub const STEP_ROWS: usize = 4096;
pub const STEP_ENTRIES: usize = 1024;

pub struct Buffers {
    /// By [`Buffer`]. `Hidden` is f32, and the others have the weights' format.
    named: [DeviceBuffer; 4],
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

impl Buffers {
    pub fn sizes(program: &Program, target: Target) -> [usize; 9] {
        let [hidden, qkv, attended, inner, ..] = Buffer::ALL.map(|buffer| program.width(buffer));
        let gates = program.ops.iter().fold(0, |widest, op| match op {
            Op::Linear(linear) if linear.epilogue.factors() > 1 && !target.on_hopper => {
                linear.rows().max(widest)
            }
            _ => widest,
        });
        let widest = hidden.max(attended).max(inner);
        [4 * hidden, 2 * qkv, 2 * attended, 2 * inner, 2 * widest, 4, 2 * gates, 4, 4]
            .map(|row| row * STEP_ROWS)
    }

    pub fn new(gpu: &Gpu, program: &Program, target: Target) -> Result<Self> {
        let [hidden, qkv, attended, inner, prepared, scales, gates, tokens, sampled] =
            Self::sizes(program, target).map(|bytes| DeviceBuffer::new(gpu, bytes));
        let named = [hidden?, qkv?, attended?, inner?];
        let (prepared, scales, gates) = (prepared?, scales?, gates?);
        Ok(Self { named, prepared, scales, gates, tokens: tokens?, sampled: sampled? })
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
