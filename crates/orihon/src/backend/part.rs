//! A stage that runs a slice of a program, and is told of blocks in the whole program's terms.

use super::Stage;
use crate::ops::{Counts, Keeping, Move, Step};

pub struct Part {
    pub stage: Box<dyn Stage>,
    /// For each of its cache groups, the whole program's.
    pub groups: Vec<usize>,
    /// Of the whole. It is a multiple of the stage's own.
    pub block_tokens: usize,
}

impl Part {
    /// Each own group, with the whole program's, and how many own blocks make one of those.
    pub fn scales(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let scale = self.block_tokens / self.stage.limits().block_tokens;
        let groups = self.groups.iter().zip(&self.stage.needs().keepings).enumerate();
        groups.map(move |(own, (&whole, &keeping))| {
            (own, whole, if keeping == Keeping::State { 1 } else { scale })
        })
    }

    pub fn counts(&self, blocks: Counts) -> Counts {
        self.scales().map(|(_, whole, scale)| blocks[whole].saturating_mul(scale)).collect()
    }

    pub fn moves(&self, moves: &[Move]) -> Vec<Move> {
        let mut own = Vec::new();
        for (group, whole, scale) in self.scales() {
            for Move { from, to, .. } in moves.iter().filter(|m| m.group == whole) {
                let pairs = spread(*from, scale).zip(spread(*to, scale));
                own.extend(pairs.map(|(from, to)| Move { group, from, to }));
            }
        }
        own
    }

    pub fn step(&self, mut step: Step) -> Step {
        let own_tokens = self.stage.limits().block_tokens;
        for entry in &mut step.entries {
            let table = |(_, whole, scale): (usize, usize, usize)| {
                let blocks = entry.blocks[whole].iter().flat_map(|&block| spread(block, scale));
                blocks
                    .take(if scale == 1 { usize::MAX } else { entry.end().div_ceil(own_tokens) })
                    .collect()
            };
            entry.blocks = self.scales().map(table).collect();
        }
        step
    }
}

fn spread(block: u32, scale: usize) -> std::ops::Range<u32> {
    block * scale as u32..(block + 1) * scale as u32
}
