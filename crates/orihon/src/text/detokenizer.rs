//! Turns tokens into text as they come, although one may end in the middle of a character.

use std::sync::Arc;

use super::Tokenizer;

pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    /// Whether the next token that has text opens it.
    at_start: bool,
    keeps_marks: bool,
    /// The start of a character: three bytes at most.
    pending: Vec<u8>,
}

impl Detokenizer {
    /// With `starts_turn` the text stands alone, and may lose a leading space. Otherwise it
    /// continues a prompt.
    pub fn new(tokenizer: Arc<Tokenizer>, starts_turn: bool) -> Self {
        Self { tokenizer, at_start: starts_turn, keeps_marks: false, pending: Vec::new() }
    }

    /// Lets through the special tokens that mark reasoning and calls.
    pub fn keeping_marks(self, keeps_marks: bool) -> Self {
        Self { keeps_marks, ..self }
    }

    /// The text that this token completes. Special and unknown tokens have none.
    pub fn push(&mut self, token: u32) -> String {
        let is_kept = self.keeps_marks && self.tokenizer.marks().contains(&token);
        self.tokenizer.append(token, is_kept, &mut self.at_start, &mut self.pending);
        let complete = self.pending.len() - unfinished_bytes(&self.pending);
        let text = String::from_utf8_lossy(&self.pending[..complete]).into_owned();
        self.pending.drain(..complete);
        text
    }

    /// U+FFFD if the tokens ended in the middle of a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

/// How many of the last bytes could still become a character.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;
    use crate::text::samples::{self, Sample};

    fn stream(sample: &Sample, tokens: &[u32], starts_turn: bool) -> String {
        let mut detokenizer = Detokenizer::new(sample.ours.clone(), starts_turn);
        let text: String = tokens.iter().map(|&token| detokenizer.push(token)).collect();
        text + &detokenizer.finish()
    }

    #[test]
    fn a_split_character_waits_and_an_invalid_byte_does_not() {
        let mut detokenizer = Detokenizer::new(samples::bytes(), false);
        let pieces = [0xe2, 0x82, 0xac, 0xff, 0xe2, 0x41, 9999, 0xf0].map(|t| detokenizer.push(t));
        assert_eq!(pieces, ["", "", "€", "\u{fffd}", "", "\u{fffd}A", "", ""]);
        assert_eq!(detokenizer.finish(), "\u{fffd}");
    }

    #[test]
    fn only_an_answer_loses_its_leading_space() {
        for sample in [samples::sentencepiece(), samples::metaspace()] {
            let tokens = sample.ours.encode("the cat", true).unwrap();
            assert_eq!(stream(&sample, &tokens, false), " the cat");
            assert_eq!(stream(&sample, &tokens, true), "the cat");
        }
    }

    #[test]
    fn added_tokens_survive_unless_they_are_special() {
        let sample = samples::byte_level();
        let tokens = sample.ours.encode("<think>a<|im_end|>b", false).unwrap();
        assert_eq!(tokens.len(), 4);
        assert_eq!(stream(&sample, &tokens, true), "<think>ab");
    }

    #[test]
    fn any_byte_level_tokens_give_the_reference_text() {
        let sample = samples::byte_level();
        proptest!(seeded(1000), |(tokens in vec(0..sample.ours.len() as u32, 0..24))| {
            let expected = sample.reference.decode(&tokens, true).unwrap();
            prop_assert_eq!(&stream(&sample, &tokens, true), &expected);
            prop_assert_eq!(&stream(&sample, &tokens, false), &expected);
            let with_special = sample.reference.decode(&tokens, false).unwrap();
            prop_assert_eq!(sample.ours.decode(&tokens, true).unwrap(), with_special);
        });
    }

    /// Byte tokens come as whole characters here. In a run with an invalid byte the reference
    /// replaces even the valid characters, which a stream has released by then.
    #[test]
    fn any_sentencepiece_tokens_give_the_reference_text() {
        for sample in [samples::sentencepiece(), samples::metaspace()] {
            let bytes = samples::BYTE_TOKENS;
            let word = prop_oneof![0..bytes.start, bytes.end..sample.ours.len() as u32];
            let spelled = prop_oneof![Just(' '), any::<char>()].prop_map(move |c| {
                c.to_string().bytes().map(|b| bytes.start + u32::from(b)).collect()
            });
            let unit = prop_oneof![word.prop_map(|token| vec![token]), spelled];
            proptest!(seeded(1000), |(units in vec(unit, 0..12))| {
                let tokens = units.concat();
                let expected = sample.reference.decode(&tokens, true).unwrap();
                prop_assert_eq!(stream(&sample, &tokens, true), expected);
                let with_special = sample.reference.decode(&tokens, false).unwrap();
                prop_assert_eq!(sample.ours.decode(&tokens, true).unwrap(), with_special);
            });
        }
    }
}
