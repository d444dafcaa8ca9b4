//! A lower bound on the number of tokens in a text.
//!
//! If the longest token with some byte in it has n bytes, that byte costs at least 1/n of a token.
//! This holds for bytes that are sure to reach a token as they are. All others count for nothing.

use serde_json::Value;
use tokenizers::{Model, ModelWrapper, Tokenizer};

use super::spelling::SPACE_MARK;
use super::{Spelling, Vocabulary, steps};

/// NFC leaves at least a quarter of the bytes. Its best is seven to two, for a Greek letter with
/// two accents.
const NFC_SHRINKAGE: f64 = 4.0;

pub struct Density {
    /// For each byte, the length of the longest token that has it.
    longest: [usize; 256],
    /// The bytes that are tokens. Others may be dropped, or fused into one unknown token.
    covered: [bool; 256],
    /// Whether NFC applies.
    composes: bool,
    /// Whether an added token swallows the whitespace beside it.
    strips: bool,
}

impl Density {
    /// `None` unless every step of the tokenizer is one that is known to keep its text.
    pub fn of(tokenizer: &Tokenizer, spelling: &Spelling, vocabulary: &Vocabulary) -> Option<Self> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let normalizers = steps(tokenizer.get_normalizer());
        let splitters = steps(tokenizer.get_pre_tokenizer());
        let byte_levels = splitters.iter().filter(|step| step["type"] == "ByteLevel").count();
        let (is_marked, is_consistent) = match *spelling {
            Spelling::Words => return None,
            Spelling::ByteLevel => (false, byte_levels == 1),
            Spelling::Marked { byte_tokens, .. } => {
                (true, byte_levels == 0 && byte_tokens && model.byte_fallback)
            }
        };
        if !is_consistent
            || affixes.into_iter().flatten().any(|affix| !affix.is_empty())
            || !normalizers.iter().chain(&splitters).all(|step| keeps_text(step, is_marked))
        {
            return None;
        }

        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let mut density = Self {
            // Merges could, in principle, make a byte token out of its own name.
            longest: [if is_marked { "<0x00>".len() } else { 1 }; 256],
            covered: [false; 256],
            composes: normalizers.iter().any(|step| step["type"] == "NFC"),
            strips: added.values().any(|token| token.lstrip || token.rstrip),
        };
        for id in 0..vocabulary.len() as u32 {
            density.note_length(vocabulary.bytes(id));
            if let [byte] = vocabulary.bytes(id) {
                density.covered[usize::from(*byte)] |= model.id_to_token(id).is_some();
            }
        }
        // A normalised token is matched in a form that its content does not show.
        for (&id, token) in added {
            density.note_length(token.content.as_bytes());
            density.note_length(tokenizer.id_to_token(id)?.replace(SPACE_MARK, " ").as_bytes());
        }
        Some(density)
    }

    fn note_length(&mut self, token: &[u8]) {
        for &byte in token {
            let longest = &mut self.longest[usize::from(byte)];
            *longest = token.len().max(*longest);
        }
    }

    pub fn fewest_tokens(&self, text: &str) -> usize {
        let is_covered = |byte: &u8| self.covered[usize::from(*byte)];
        let (mut counts, mut composable) = ([0usize; 256], 0);
        for (at, character) in text.char_indices() {
            if character == SPACE_MARK || (self.strips && character.is_whitespace()) {
                continue;
            }
            let (bytes, rest) = text.as_bytes()[at..].split_at(character.len_utf8());
            // NFC changes an ASCII character only if a mark follows it.
            if self.composes && !(character.is_ascii() && rest.first().is_none_or(u8::is_ascii)) {
                composable += bytes.len();
            } else if bytes.iter().all(is_covered) {
                bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
            }
        }
        let mut tokens: f64 =
            counts.iter().zip(self.longest).map(|(&count, n)| count as f64 / n as f64).sum();
        // These may turn into any bytes of UTF-8.
        if composable > 0 && (0..=0xbf).chain(0xc2..=0xf4).all(|byte| is_covered(&byte)) {
            let longest = self.longest.into_iter().fold(1, usize::max);
            tokens += composable as f64 / NFC_SHRINKAGE / longest as f64;
        }
        tokens as usize
    }
}

fn keeps_text(step: &Value, is_marked: bool) -> bool {
    let mark = SPACE_MARK.to_string();
    match step["type"].as_str().unwrap_or_default() {
        "NFC" | "Digits" => true,
        // The normalizer of the same name has no such field, and would spell the bytes twice.
        "ByteLevel" => step.get("use_regex").is_some(),
        "Split" | "Punctuation" => step["behavior"] != "Removed",
        "Prepend" => is_marked && step["prepend"] == mark,
        "Metaspace" => is_marked && step["replacement"] == mark,
        "Replace" => is_marked && step["pattern"]["String"] == " " && step["content"] == mark,
        _ => false,
    }
}
