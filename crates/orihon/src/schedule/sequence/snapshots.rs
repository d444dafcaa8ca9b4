//! Where a sequence's recurrent state is worth keeping. A state is as large as the keys of a
//! thousand tokens or so, and cannot be had from a later one.

use super::Sequence;
use crate::ops::Keeping;
use crate::schedule::blocks::Cache;

/// Templates open a turn with a few tokens that they leave out once the turn is history.
const OPENING_TOKENS: usize = 8;

impl Sequence {
    /// One is shortly before the prompt's end, for the next turn of a chat. The other is where it
    /// parts from the cached prompts, as after a system prompt, for the next one that does.
    pub(super) fn place_marks(&mut self, common: usize, cache: &Cache) {
        if cache.has(Keeping::State) {
            let history = self.job.prompt.len().saturating_sub(OPENING_TOKENS);
            let near_end = history - history % cache.block_tokens;
            self.marks = vec![common.min(near_end), near_end];
        }
    }

    /// Where its next entry has to end at the latest.
    pub(super) fn next_mark(&self) -> usize {
        self.marks.iter().copied().find(|&mark| mark > self.computed).unwrap_or(usize::MAX)
    }

    /// At a mark, and at the latest whole block of the answer.
    pub(super) fn offer_snapshot(&mut self, cache: &mut Cache) {
        let (position, size) = (self.computed, cache.block_tokens);
        let passing = !self.marks.is_empty() && position >= self.job.prompt.len();
        if (passing || self.marks.contains(&position))
            && position.is_multiple_of(size)
            && let Some(known) = self.tokens.get(..position)
            && let Some(&prefix) = self.prefixes.of(known, size).last()
        {
            cache.snapshot(&mut self.lease, position, prefix, passing);
        }
    }
}
