//! Feeds whole sequences of hidden states through a stage, in pieces and over shuffled blocks.

use tracing::subscriber::{NoSubscriber, with_default};

use super::Failure;
use crate::Result;
use crate::backend::{Backend, Stage, StageOptions};
use crate::ops::{
    Counts, Element, Entry, Input, Keeping, Move, Outcome, Output, Program, Step, random,
};

/// A row for each position.
pub type Sequence = Vec<Vec<f32>>;

pub struct Rig {
    pub stage: Box<dyn Stage>,
    groups: usize,
    /// Those of the weights that make a product round its input.
    quantised: Option<Element>,
    /// The lowest block that is used.
    pub first_block: usize,
    /// Whether all blocks move, and the stage sleeps, after each step.
    pub restless: bool,
}

impl Rig {
    pub fn new(backend: &dyn Backend, program: &Program, kv_type: Option<Element>) -> Result<Self> {
        Self::with(backend, program, kv_type, false)
    }

    pub fn deterministic(
        backend: &dyn Backend,
        program: &Program,
        kv_type: Element,
    ) -> Result<Self> {
        Self::with(backend, program, Some(kv_type), true)
    }

    fn with(
        backend: &dyn Backend,
        program: &Program,
        kv_type: Option<Element>,
        deterministic: bool,
    ) -> Result<Self> {
        // Addresses enough for offsets beyond 32 bits. Only the blocks that are used take memory.
        let options = StageOptions::alone(backend.device(), 12 << 30)?;
        let context = if program.is_encoder() { 512 } else { 8192 };
        let options = StageOptions { kv_type, context, deterministic, ..options };
        // Warnings that weights are converted would only puzzle the user of `doctor`.
        let mut stage = with_default(NoSubscriber::new(), || backend.prepare(program, &options))?;
        stage.claim(Counts::NONE).and_then(|()| stage.wake(false))?;
        let quantised =
            program.matrices().map(|m| m.element).find(|e| matches!(e, Element::Quant(_)));
        Ok(Self { stage, quantised, groups: program.groups.len(), first_block: 0, restless: false })
    }

    /// The relative error allowed: a few roundings of the coarsest format on the way.
    pub fn tolerance(&self) -> f64 {
        let rounding = |element| match element {
            // The roundings of an f32 sum add up, which the narrow formats' own errors dwarf.
            Element::F32 => 2f64.powi(-19),
            Element::F16 => 2f64.powi(-11),
            Element::Bf16 => 2f64.powi(-8),
            Element::Fp8 => 2f64.powi(-5),
            Element::Quant(_) => 2f64.powi(-7),
        };
        let footprint = self.stage.footprint();
        let cache = if self.groups > 0 { rounding(footprint.kv_type) } else { 0.0 };
        4.0 * rounding(footprint.activation_type)
            .max(cache)
            .max(self.quantised.map_or(0.0, rounding))
    }

    pub fn step(&mut self, entries: Vec<Entry>) -> Result<Vec<Outcome>> {
        self.stage.submit(&Step { entries })?;
        self.stage.wait()
    }

    /// In each step, every sequence advances by the next of `pieces`, which repeat.
    pub fn run(&mut self, inputs: &[Sequence], pieces: &[usize]) -> Result<Vec<Sequence>, Failure> {
        let (limits, mut tables) = (self.stage.limits(), self.tables(inputs));
        let mut outputs = vec![Sequence::new(); inputs.len()];
        for turn in 0.. {
            let (mut room, mut owners, mut entries) = (limits.step_rows, Vec::new(), Vec::new());
            for (index, input) in inputs.iter().enumerate() {
                let position = outputs[index].len();
                let rows =
                    pieces[(turn + index) % pieces.len()].min(input.len() - position).min(room);
                if rows > 0 && entries.len() < limits.step_entries {
                    let used = (position + rows).div_ceil(limits.block_tokens);
                    let groups = tables[index].iter().zip(&self.stage.needs().keepings);
                    let blocks = groups.map(|(table, &keeping)| match keeping {
                        // So a state is updated in place within a block, and moves between them.
                        Keeping::State => {
                            vec![
                                table[position.saturating_sub(1) / limits.block_tokens],
                                table[used - 1],
                            ]
                        }
                        _ => table[..used].to_vec(),
                    });
                    let blocks = blocks.collect();
                    let input = Input::Hidden(input[position..][..rows].to_vec());
                    entries.push(Entry::new(position, input, blocks, Output::Hidden));
                    owners.push(index);
                    room -= rows;
                }
            }
            if entries.is_empty() {
                break;
            }
            for (owner, outcome) in owners.into_iter().zip(self.step(entries)?) {
                match outcome {
                    Outcome::Hidden(rows) if !rows.is_empty() => outputs[owner].extend(rows),
                    other => return Err(Failure(format!("{other:?} in place of hidden states"))),
                }
            }
            if self.restless {
                self.disturb(&mut tables)?;
            }
        }
        Ok(outputs)
    }

    fn disturb(&mut self, tables: &mut [Vec<Vec<u32>>]) -> Result<()> {
        // Blocks trade between the lower and the upper half of this many.
        const BLOCKS: u32 = 128;
        let (mut moves, blocks) = (Vec::new(), Counts::same(self.groups, BLOCKS as usize));
        for (group, table) in tables.iter_mut().flat_map(|own| own.iter_mut().enumerate()) {
            for block in table {
                moves.push(Move { group, from: *block, to: *block ^ (BLOCKS / 2) });
                *block ^= BLOCKS / 2;
            }
        }
        self.stage.resize_cache(blocks, &[])?;
        self.stage.resize_cache(blocks, &moves)?;
        self.stage.sleep()?;
        self.stage.claim(blocks).and_then(|()| self.stage.wake(true))
    }

    /// By sequence and group. Together they use each block from `first_block` up once.
    fn tables(&self, inputs: &[Sequence]) -> Vec<Vec<Vec<u32>>> {
        let needed = |input: &Sequence| input.len().div_ceil(self.stage.limits().block_tokens);
        let total: usize = inputs.iter().map(needed).sum();
        let shuffled = |group| {
            let mut blocks: Vec<_> = (self.first_block as u32..).take(total).collect();
            blocks.sort_by_key(|&block| random::bits(group as u64, block.into()));
            blocks.into_iter()
        };
        let mut supplies: Vec<_> = (0..self.groups).map(shuffled).collect();
        let tables = |input| supplies.iter_mut().map(|s| s.take(needed(input)).collect()).collect();
        inputs.iter().map(tables).collect()
    }
}
