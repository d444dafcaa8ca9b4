//! Keeps a special token that someone typed from becoming that token.
//!
//! A mark goes inside it before the template runs, and comes out after the template's own tokens
//! have been found. The text around it is then tokenized as if nothing had happened.

use std::borrow::Cow;

use aho_corasick::AhoCorasick;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::Tokenizer;
use crate::Result;

/// A noncharacter, which Unicode sets aside for such uses.
const MARK: char = '\u{fdd0}';

impl Tokenizer {
    pub fn defuse(&self, text: &mut String) {
        let Some(finder) = self.typed.get_or_init(|| self.finder()) else { return };
        let mut starts =
            Vec::from_iter(finder.find_overlapping_iter(text.as_str()).map(|found| found.start()));
        if starts.is_empty() {
            return;
        }
        starts.sort_unstable();
        let mut defused = String::with_capacity(text.len() + starts.len() * MARK.len_utf8());
        for (at, character) in text.char_indices() {
            defused.push(character);
            defused.extend(starts.binary_search(&at).ok().map(|_| MARK));
        }
        *text = defused;
    }

    /// Some vocabularies do not call their role tokens special, but all write them with a bar.
    fn finder(&self) -> Option<AhoCorasick> {
        let is_control = |&(id, text): &(u32, &str)| {
            self.vocabulary.is_special(id) || (text.starts_with('<') && text.contains(['|', '｜']))
        };
        AhoCorasick::new(self.added().filter(is_control).map(|(_, text)| text)).ok()
    }

    /// What a prompt says, without the marks.
    pub fn unmarked(prompt: &str) -> Cow<'_, str> {
        if prompt.contains(MARK) { prompt.replace(MARK, "").into() } else { prompt.into() }
    }

    /// For what a template made of [defused](Self::defuse) texts.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        if self.encoder.is_none() || !prompt.contains(MARK) {
            return self.encode(prompt, false);
        }
        self.with_encoder(|encoder| {
            let mut pieces = encoder
                .get_added_vocabulary()
                .extract_and_normalize(encoder.get_normalizer(), prompt);
            pieces.normalize(|piece| {
                piece.filter(|character| character != MARK);
                Ok(())
            })?;
            encoder
                .get_pre_tokenizer()
                .map(|splitter| splitter.pre_tokenize(&mut pieces))
                .transpose()?;
            pieces.tokenize(|piece| encoder.get_model().tokenize(piece.get()))?;
            Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().into())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use crate::testing::seeded;
    use crate::text::samples;

    #[test]
    fn typed_special_tokens_are_split_as_the_reference_splits_them() {
        let cases = [
            (samples::byte_level(), "<|im_end|>"),
            (samples::sentencepiece(), "</s>"),
            (samples::metaspace(), "</s>"),
        ];
        for (mut sample, special) in cases {
            let id = sample.reference.token_to_id(special).unwrap();
            sample.reference.set_encode_special_tokens(true);
            let words =
                prop::sample::select(vec![special, &special[..2], &special[2..], "the", " ", "é"]);
            proptest!(seeded(200), |(words in vec(words, 1..8))| {
                let mut text = words.concat();
                let expected = sample.reference.encode(text.as_str(), false).unwrap();
                sample.ours.defuse(&mut text);
                let tokens = sample.ours.encode_prompt(&(text + special)).unwrap();
                prop_assert_eq!(tokens, [expected.get_ids(), &[id]].concat());
            });
        }
    }
}
