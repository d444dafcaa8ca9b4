//! The words that tell the shaders of a step: counts, a record for each entry, and one for each row.

use super::cache::BLOCK_TOKENS;
use super::head::{RESULT_WORDS, picks_in_round};
use crate::ops::{Input, Keeping, Lookup, Program, Rope, Step};

pub const STEP_ENTRIES: usize = 128;
/// The count of rows, and then of the picks in each round of the head.
pub const ROWS_AT: usize = 0;
pub const ROUNDS_AT: usize = 1;
pub const MAX_ROUNDS: usize = 8;
/// The step's number, which comes back with its results.
pub const SERIAL_AT: usize = ROUNDS_AT + MAX_ROUNDS;
pub const ENTRIES_AT: usize = SERIAL_AT + 1;
/// A token with this bit is the word of the last step's results that the other bits name.
pub const SAMPLED: u32 = 1 << 31;

/// An entry's record is its first row, its rows and its position, and then for each cache group the
/// two blocks of a recurrent state.
///
/// A row's record is its token, position and text; its slot in each cache group; and the cosines
/// and sines of each rotary embedding.
pub struct Layout {
    keepings: Vec<Keeping>,
    ropes: Vec<Rope>,
}

impl Layout {
    pub fn new(program: &Program) -> Self {
        let keepings = program.keepings();
        Self { keepings, ropes: program.ropes.clone() }
    }

    pub fn entry_words(&self) -> usize {
        Self::state_in_entry(self.keepings.len())
    }

    pub fn state_in_entry(group: usize) -> usize {
        3 + 2 * group
    }

    pub fn row_words(&self) -> usize {
        self.angles_at(self.ropes.len()) - self.rows_at()
    }

    fn rows_at(&self) -> usize {
        ENTRIES_AT + STEP_ENTRIES * self.entry_words()
    }

    pub fn words(&self, rows: usize) -> usize {
        self.rows_at() + rows * self.row_words()
    }

    /// These three are in the first row's record.
    pub fn lookup_at(&self, by: Lookup) -> usize {
        self.rows_at() + by as usize
    }

    pub fn slot_at(&self, group: usize) -> usize {
        self.rows_at() + 3 + group
    }

    pub fn angles_at(&self, rope: usize) -> usize {
        let before = self.ropes[..rope].iter().map(|rope| 2 * rope.frequencies.len());
        self.slot_at(self.keepings.len()) + before.sum::<usize>()
    }

    /// `last_picks` has the index of each entry's last pick in the step before.
    pub fn fill(&self, step: &Step, serial: u32, last_picks: &[usize], words: &mut Vec<u32>) {
        let picks = step.picks();
        let round = |round| picks_in_round(picks, round);
        words.clear();
        words.extend([step.rows()].into_iter().chain((0..MAX_ROUNDS).map(round)).map(|n| n as u32));
        words.push(serial);
        for (entry, rows) in step.entries_with_rows() {
            words.extend([rows.start, rows.len(), entry.position].map(|number| number as u32));
            for (table, &keeping) in entry.blocks.iter().zip(&self.keepings) {
                words.extend(if keeping == Keeping::State { &table[..] } else { &[0; 2] });
            }
        }
        words.resize(self.rows_at(), 0);
        for entry in &step.entries {
            for position in entry.position..entry.end() {
                let token = match &entry.input {
                    Input::Tokens(tokens) => tokens[position - entry.position],
                    Input::Sampled { entry } => {
                        SAMPLED | (last_picks[*entry] * RESULT_WORDS) as u32
                    }
                    Input::Hidden(_) => 0,
                };
                words.extend([token, position as u32, entry.manner.text_at(position) as u32]);
                words.extend(entry.blocks.iter().map(|table| {
                    let block = table.get(position / BLOCK_TOKENS).unwrap_or(&0);
                    block * BLOCK_TOKENS as u32 + (position % BLOCK_TOKENS) as u32
                }));
                // A GPU's sine is too coarse for the angles of late positions.
                for rope in &self.ropes {
                    words.extend(rope.turns(position, entry.manner).flatten().map(f32::to_bits));
                }
            }
        }
    }
}
