//! One batch of work for a stage, and its result.

use std::ops::Range;

use super::{Pick, Picked};

/// Runs of consecutive positions from several sequences, computed together.
///
/// In each layer all entries store their keys before any attends, so an entry may read blocks
/// that another entry of the same step fills. No two entries write the same block.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Step {
    pub entries: Vec<Entry>,
}

/// One sequence's part of a step.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// The position of the first input. The cache holds all earlier ones.
    pub position: usize,
    pub input: Input,
    /// For each cache group, the blocks that hold the sequence up to its last input.
    pub blocks: Vec<Vec<u32>>,
    pub output: Output,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    Tokens(Vec<u32>),
    /// The last token that this entry of the previous step picks. The host need not know it yet.
    Sampled {
        entry: usize,
    },
    /// One row for each position, for a program that has no embedding.
    Hidden(Vec<Vec<f32>>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    /// One pick for each of the last positions. None at all only fills the cache.
    Picks(Vec<Pick>),
    /// The residual stream at every position, from a program that has no head.
    Hidden,
}

/// The result of one [`Entry`].
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Picks(Vec<Picked>),
    Hidden(Vec<Vec<f32>>),
    /// A logit was NaN or infinite. A later [`Input::Sampled`] still gets some valid token.
    NotFinite,
}

/// A sequence whose next tokens a draft model is to guess.
#[derive(Debug, Clone, PartialEq)]
pub struct Question<'a> {
    pub tokens: &'a [u32],
    /// For each cache group. They have room for the guesses.
    pub blocks: Vec<Vec<u32>>,
    /// One for each guess that is wanted.
    pub picks: Vec<Pick>,
}

/// A block of the cache that gets another number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Move {
    pub group: usize,
    pub from: u32,
    pub to: u32,
}

/// What a stage can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Positions in one step.
    pub step_rows: usize,
    pub step_entries: usize,
    /// Steps that may be submitted before the first of them is waited for.
    pub steps_in_flight: usize,
    /// Positions in one cache block.
    pub block_tokens: usize,
    /// The most blocks in each cache group.
    pub blocks: usize,
    /// Positions in one sequence. The blocks can hold one such sequence.
    pub context: usize,
}

impl Entry {
    pub fn rows(&self) -> usize {
        match &self.input {
            Input::Tokens(tokens) => tokens.len(),
            Input::Sampled { .. } => 1,
            Input::Hidden(rows) => rows.len(),
        }
    }

    /// The length of the sequence after this entry.
    pub fn end(&self) -> usize {
        self.position + self.rows()
    }

    pub fn picks(&self) -> &[Pick] {
        match &self.output {
            Output::Picks(picks) => picks,
            Output::Hidden => &[],
        }
    }
}

impl Step {
    pub fn rows(&self) -> usize {
        self.entries.iter().map(Entry::rows).sum()
    }

    /// Each entry, with the rows of the step that are its own.
    pub fn entries_with_rows(&self) -> impl Iterator<Item = (&Entry, Range<usize>)> {
        self.entries.iter().scan(0, |end, entry| {
            *end += entry.rows();
            Some((entry, *end - entry.rows()..*end))
        })
    }
}

impl Outcome {
    /// Takes all of `picked`, in which `None` stands for logits that are not finite.
    pub fn of_picks(picked: impl Iterator<Item = Option<Picked>>) -> Self {
        let all: Vec<_> = picked.collect();
        all.into_iter().collect::<Option<_>>().map_or(Self::NotFinite, Self::Picks)
    }
}
