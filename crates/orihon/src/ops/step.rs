//! One batch of work for a stage, and its result.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::attention::Sequence;
use super::{Counts, Pick, Picked};

/// Runs of consecutive positions from several sequences, computed together.
///
/// In each layer all entries store their keys before any attends, so an entry may read blocks
/// that another entry of the same step fills. No two entries write the same block, and none
/// reads a recurrent state that another writes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub entries: Vec<Entry>,
}

/// One sequence's part of a step.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The position of the first input. The cache holds all earlier ones.
    pub position: usize,
    pub input: Input,
    /// For each cache group, the blocks that hold the sequence up to its last input. Those behind
    /// a window hold anything. A recurrent group has two, which may be the same: the state before
    /// the first input, which is not read at position 0, and the place for that after the last.
    pub blocks: Vec<Vec<u32>>,
    pub manner: Manner,
    pub output: Output,
}

/// What depends on a sequence's whole prompt, and so is the same in all its entries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manner {
    /// Whether rotary embeddings take their frequencies for long prompts, if they have any.
    pub long_rope: bool,
    /// Where the second text of a pair begins.
    pub second_text: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Tokens(Vec<u32>),
    /// The last token that this entry of the previous step picks. The host need not know it yet.
    Sampled {
        entry: usize,
    },
    /// One row for each position, for a program that has no embedding.
    Hidden(Vec<Vec<f32>>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Output {
    /// One pick for each of the last positions. None at all only fills the cache.
    Picks(Vec<Pick>),
    /// The residual stream at every position, from a program that has no head and no pool.
    Hidden,
    /// One vector, from a program that ends in a pool.
    Pooled,
}

/// The result of one [`Entry`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Picks(Vec<Picked>),
    Hidden(Vec<Vec<f32>>),
    Pooled(Vec<f32>),
    /// A logit or a pooled value was NaN or infinite.
    /// A later [`Input::Sampled`] still gets some valid token.
    NotFinite,
    /// Another machine could not compute the step, for this cause.
    Failed(String),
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
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Whether steps in flight run side by side in different layers. One then cannot take the
    /// tokens of another, and the streams are shared out among them.
    pub pipelined: bool,
    /// Positions in one cache block.
    pub block_tokens: usize,
    /// The most blocks in each cache group.
    pub blocks: Counts,
    /// The most for the blocks of all groups together.
    pub cache_bytes: usize,
    /// Positions in one sequence. The blocks can hold one such sequence.
    pub context: usize,
}

impl Limits {
    /// With one step in flight, and no cache yet.
    pub const fn unbounded(
        step_rows: usize,
        step_entries: usize,
        block_tokens: usize,
        context: usize,
    ) -> Self {
        let (blocks, cache_bytes) = (Counts::NONE, usize::MAX);
        Self {
            step_rows,
            step_entries,
            steps_in_flight: 1,
            pipelined: false,
            block_tokens,
            blocks,
            cache_bytes,
            context,
        }
    }
}

impl Manner {
    /// 0 in the first text, and 1 in the second.
    pub fn text_at(self, position: usize) -> usize {
        self.second_text.is_some_and(|start| position >= start).into()
    }
}

impl Entry {
    pub fn new(position: usize, input: Input, blocks: Vec<Vec<u32>>, output: Output) -> Self {
        Self { position, input, blocks, manner: Manner::default(), output }
    }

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
            Output::Hidden | Output::Pooled => &[],
        }
    }
}

impl Step {
    pub fn rows(&self) -> usize {
        self.entries.iter().map(Entry::rows).sum()
    }

    pub fn picks(&self) -> usize {
        self.entries.iter().map(|entry| entry.picks().len()).sum()
    }

    /// For a slice of the program, given what the slice before made of it, if there is one.
    pub fn for_slice(&self, before: Option<Vec<Outcome>>, is_last: bool) -> Self {
        let mut before = before.into_iter().flatten();
        let entry = |entry: &Entry| Entry {
            input: match before.next() {
                Some(Outcome::Hidden(rows)) => Input::Hidden(rows),
                _ => entry.input.clone(),
            },
            output: if is_last { entry.output.clone() } else { Output::Hidden },
            blocks: entry.blocks.clone(),
            ..*entry
        };
        Self { entries: self.entries.iter().map(entry).collect() }
    }

    /// Each entry, with the rows of the step that are its own.
    pub fn entries_with_rows(&self) -> impl Iterator<Item = (&Entry, Range<usize>)> {
        self.entries.iter().scan(0, |end, entry| {
            *end += entry.rows();
            Some((entry, *end - entry.rows()..*end))
        })
    }

    /// For the attention of one cache group. `place` stores a block table, and says where.
    pub fn sequences(&self, group: usize, mut place: impl FnMut(&[u32]) -> usize) -> Vec<Sequence> {
        let sequences = self.entries_with_rows().enumerate().map(|(index, (entry, rows))| {
            let (row, tokens, source) = (rows.start, rows.len(), place(&entry.blocks[group]));
            Sequence { index, batch: 0, row, tokens, keys: entry.end(), source }
        });
        sequences.collect()
    }
}

impl Outcome {
    pub fn of_pooled(values: Vec<f32>) -> Self {
        if values.iter().all(|value| value.is_finite()) {
            Self::Pooled(values)
        } else {
            Self::NotFinite
        }
    }

    /// Takes all of `picked`, in which `None` stands for logits that are not finite.
    pub fn of_picks(picked: impl Iterator<Item = Option<Picked>>) -> Self {
        let all: Vec<_> = picked.collect();
        all.into_iter().collect::<Option<_>>().map_or(Self::NotFinite, Self::Picks)
    }
}
