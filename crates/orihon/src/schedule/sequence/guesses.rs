//! What a sequence does to have several tokens drawn in one step.

use super::Sequence;
use crate::ops::{Pick, Question};
use crate::schedule::Guessing;
use crate::schedule::blocks::Cache;

impl Sequence {
    /// Whether it is likely to guess once the token that is being drawn is known.
    pub fn hopes_to_guess(&mut self, guessing: Guessing) -> bool {
        self.draws_in_flight > 0
            && !self.exhausted
            && self.guesser.depth(self.tokens.len() + 1) > 0
            && (guessing.has_draft || !self.guesser.look_up(&self.tokens, 1).is_empty())
    }

    /// Makes room for up to `most` guesses, and says for how many. Without a draft it makes them
    /// too. No step is in flight.
    pub fn prepare_guesses(&mut self, guessing: Guessing, most: usize, cache: &mut Cache) -> usize {
        let length = self.tokens.len();
        // The last of the step's draws is never a guess.
        let left = (self.job.prompt.len() + self.job.max_tokens).saturating_sub(length + 1);
        let mut count = self.guesser.depth(length).min(most).min(left);
        if count == 0 || self.computed + 1 != length {
            return 0;
        }
        if !guessing.has_draft {
            self.guesses = self.guesser.look_up(&self.tokens, count);
            count = self.guesses.len();
        }
        if count > 0 {
            self.trim(cache);
            count =
                count.min(cache.stretch(&mut self.lease, length + count).saturating_sub(length));
        }
        self.guesses.truncate(count);
        count
    }

    /// The draft draws with the same random numbers, which makes it agree more often.
    pub fn question(&self, count: usize, block_tokens: usize) -> Question<'_> {
        let (tokens, end) = (&self.tokens[..], self.tokens.len() + count);
        let known = |at| (at == tokens.len()).then_some(&[][..]);
        let pick = |at| Pick { logprobs: None, ..self.draw(at, &self.adjustments, known(at)) };
        let picks = (tokens.len()..end).map(pick).collect();
        Question { tokens, blocks: self.lease.tables(end, block_tokens), picks }
    }

    /// The draw that plain decoding would make after each guess, had it been drawn.
    pub(super) fn draws_after(&self, guesses: &[u32]) -> Vec<Pick> {
        let mut supposed = None;
        let draw = |count: usize| {
            let adjustments = supposed.get_or_insert_with(|| self.adjustments.clone());
            adjustments.count_generated(guesses[count - 1]);
            self.draw(self.tokens.len() + count, adjustments, Some(&guesses[..count]))
        };
        (1..=guesses.len()).map(draw).collect()
    }
}
