//! Whether to guess a sequence's next tokens, how many, and which ones its own text suggests.

use std::collections::HashMap;

/// Shorter repeats are mostly chance.
const NGRAM: usize = 3;
const MOST_GUESSES: usize = 7;
const FIRST_GUESSES: usize = 2;
const LONGEST_PAUSE: usize = 63;

/// How a model's streams speculate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Guessing {
    /// Whether the stage is asked, and not the sequence's own text.
    pub has_draft: bool,
    /// Guesses fill a step up to this many rows, which cost little more than one.
    pub rows: usize,
}

pub struct Guesser {
    /// How many guesses are worth a try.
    depth: usize,
    /// The tokens to sit out after the next miss.
    pause: usize,
    /// The length at which it guesses again.
    resumes_at: usize,
    /// The position after the latest occurrence of each run, but for the run at the very end.
    followers: HashMap<[u32; NGRAM], usize>,
    indexed: usize,
}

impl Guesser {
    pub fn new() -> Self {
        Self {
            depth: FIRST_GUESSES,
            pause: 0,
            resumes_at: 0,
            followers: HashMap::new(),
            indexed: 0,
        }
    }

    /// How many tokens to guess at this length.
    pub fn depth(&self, length: usize) -> usize {
        if length < self.resumes_at { 0 } else { self.depth }
    }

    /// Grows bolder while all guesses hold, and pauses ever longer while none does.
    pub fn learn(&mut self, guessed: usize, accepted: usize, length: usize) {
        self.depth =
            (if accepted == guessed { 2 * self.depth } else { accepted + 1 }).min(MOST_GUESSES);
        if accepted == 0 {
            self.resumes_at = length + self.pause;
            self.pause = (2 * self.pause + 1).min(LONGEST_PAUSE);
        } else {
            self.pause /= 4;
        }
    }

    /// What followed the last few tokens when they came before. `tokens` only ever grow.
    pub fn look_up(&mut self, tokens: &[u32], count: usize) -> Vec<u32> {
        for end in self.indexed.max(NGRAM)..tokens.len() {
            self.followers.extend(tokens[..end].last_chunk().map(|&run| (run, end)));
        }
        self.indexed = tokens.len();
        let start = tokens.last_chunk().and_then(|run| self.followers.get(run));
        start
            .map_or(&[][..], |&start| &tokens[start..])
            .iter()
            .copied()
            .cycle()
            .take(count)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_repeat_is_continued_and_a_loop_goes_round() {
        let (mut guesser, tokens) = (Guesser::new(), [1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3]);
        assert_eq!(guesser.look_up(&tokens[..2], 2), [0; 0]);
        assert_eq!(guesser.look_up(&tokens[..6], 2), [0; 0]);
        assert_eq!(guesser.look_up(&tokens[..7], 2), [4, 1]);
        assert_eq!(guesser.look_up(&tokens, 6), [5, 1, 2, 3, 5, 1]);
    }
}
