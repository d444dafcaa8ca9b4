//! Text to tokens with the `tokenizers` crate, and tokens to bytes with a table of our own.

mod bounded;
mod density;
mod listed;
mod listed_encoders;
mod load;
mod marks;
mod spelling;
mod splitting;
mod typed;
mod vocabulary;

#[cfg(test)]
mod listed_tests;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;

use super::{Chat, ChatTemplate, LastTurn, Message};
use crate::checkpoint::{Checkpoint, Document, Json, SpecialTokens, TokenList, TokenizerSource};
use crate::{Error, Result};
pub use bounded::Opening;
use density::Density;
use spelling::Spelling;
use vocabulary::Vocabulary;

pub struct Tokenizer {
    /// Without one, each byte is a token.
    encoder: Option<tokenizers::Tokenizer>,
    vocabulary: Vocabulary,
    /// Absent if this tokenizer can make any amount of text vanish.
    density: Option<Density>,
    stops: Vec<u32>,
    /// The added tokens with which the model marks reasoning and calls.
    marks: Vec<u32>,
    /// Finds the tokens that must not come from a message.
    typed: OnceLock<Option<AhoCorasick>>,
}

impl Tokenizer {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let mut tokenizer = match checkpoint.tokenizer()? {
            TokenizerSource::Trained { definition, config } => {
                Self::trained(&definition, config.as_ref(), &checkpoint.special_tokens()?)?
            }
            TokenizerSource::Listed(list) => Self::listed(&list)?,
            TokenizerSource::Bytes { size } => Self::new(None, Vocabulary::of_bytes(size), None),
        };
        for stop in
            checkpoint.stop_tokens().iter().filter(|&&id| !tokenizer.vocabulary.contains(id))
        {
            tracing::warn!("eos_token_id {stop} is not in the vocabulary, and will stop nothing");
        }
        tokenizer.stops.extend(checkpoint.stop_tokens());
        // An answer's text leaves special tokens out, so no stop string would match one.
        for text in &checkpoint.generation().stop {
            let token = tokenizer.encoder.as_ref().and_then(|encoder| encoder.token_to_id(text));
            tokenizer.stops.extend(token.filter(|&token| tokenizer.vocabulary.is_special(token)));
        }
        Ok(tokenizer)
    }

    fn trained(
        definition: &Document,
        config: Option<&Json>,
        roles: &SpecialTokens,
    ) -> Result<Self> {
        let encoder = load::encoder(definition, config, roles)?;
        let mut stops = Vec::new();
        if let Some(eos) = roles.get("eos_token").filter(|eos| !eos.text.is_empty()) {
            let unknown = || eos.fault(format!("{} is not in the vocabulary", eos.text));
            stops.push(encoder.token_to_id(&eos.text).ok_or_else(unknown)?);
        }
        let spelling = Spelling::of(&encoder).map_err(|problem| definition.fault(problem))?;
        let vocabulary = Vocabulary::of(&encoder, &spelling, roles)
            .map_err(|problem| definition.fault(problem))?;
        let density = Density::of(&encoder, &spelling, &vocabulary);
        Ok(Self { stops, ..Self::new(Some(encoder), vocabulary, density) })
    }

    fn listed(list: &TokenList) -> Result<Self> {
        let encoder = listed::encoder(list)?;
        let spelling = Spelling::of(&encoder).map_err(|problem| list.fault("model", problem))?;
        let vocabulary = match spelling {
            Spelling::Words => Vocabulary::of(&encoder, &spelling, &SpecialTokens::new())
                .map_err(|problem| list.fault("tokens", problem))?,
            _ => Vocabulary::of_list(list, &spelling),
        };
        let density = Density::of(&encoder, &spelling, &vocabulary);
        Ok(Self::new(Some(encoder), vocabulary, density))
    }

    fn new(
        encoder: Option<tokenizers::Tokenizer>,
        vocabulary: Vocabulary,
        density: Option<Density>,
    ) -> Self {
        let (stops, marks, typed) = Default::default();
        Self { encoder, vocabulary, density, stops, marks, typed }
    }

    fn with_encoder<T>(
        &self,
        call: impl FnOnce(&tokenizers::Tokenizer) -> tokenizers::Result<T>,
    ) -> Result<T> {
        let encoder =
            self.encoder.as_ref().ok_or_else(|| Error::invalid("this model has no tokenizer"))?;
        contained(|| call(encoder))
            .map_err(|problem| Error::invalid(format!("the text cannot be tokenized: {problem}")))
    }

    fn added(&self) -> impl Iterator<Item = (u32, &str)> {
        let added =
            self.encoder.iter().flat_map(|e| e.get_added_vocabulary().get_added_tokens_decoder());
        added.map(|(&id, token)| (id, token.content.as_str()))
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.vocabulary.is_special(token)
    }

    /// Also stops at the special token that `template` puts after an assistant's words, if any.
    pub fn stop_at_end_of_turn(&mut self, template: &ChatTemplate) {
        const ANSWER: &str = "ORIHON";
        let chat = [Message::user("a"), Message::assistant(ANSWER), Message::user("b")];
        let Ok((text, _)) = template.render(Chat::of(chat, LastTurn::Closed)) else { return };
        let after = text.split_once(ANSWER).map_or("", |(_, after)| after.trim_start());
        let after = &after[..after.floor_char_boundary(256)];
        let first = self.encode(after, false).ok().and_then(|tokens| tokens.first().copied());
        self.stops.extend(first.filter(|&token| self.vocabulary.is_special(token)));
    }

    /// The highest id, plus one.
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// With `add_special`, adds what the tokenizer puts around a text, but never a second BOS.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        if self.encoder.is_none() {
            return Ok(text.bytes().map(u32::from).collect());
        }
        let encoding = self.with_encoder(|encoder| encoder.encode_fast(text, add_special))?;
        // The mask marks what was added, and not a special token that the text spells out.
        Ok(match (encoding.get_ids(), encoding.get_special_tokens_mask()) {
            ([added, own, ..], [1, 0, ..]) if added == own => encoding.get_ids()[1..].to_vec(),
            (tokens, _) => tokens.to_vec(),
        })
    }

    /// The text of tokens that stand alone. Invalid bytes become U+FFFD.
    pub fn decode(&self, tokens: &[u32], keep_special: bool) -> Result<String> {
        let (mut bytes, mut at_start) = (Vec::new(), true);
        for &token in tokens {
            if !self.vocabulary.contains(token) {
                let problem = format!("token {token} is not in the vocabulary of {}", self.len());
                return Err(Error::invalid(problem));
            }
            self.append(token, keep_special, &mut at_start, &mut bytes);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// What a token stands for in the middle of a text. Empty if the token is unknown.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// A lower bound on the length of `encode`'s result, from one quick pass over the text.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        match &self.encoder {
            Some(_) => self.density.as_ref().map_or(0, |density| density.fewest_tokens(text)),
            None => text.len(),
        }
    }

    /// Adds a token's bytes to a text, and clears `at_start` if the token counts as part of it.
    pub(super) fn append(
        &self,
        token: u32,
        keep_special: bool,
        at_start: &mut bool,
        to: &mut Vec<u8>,
    ) {
        let vocabulary = &self.vocabulary;
        if vocabulary.contains(token) && (keep_special || !vocabulary.is_special(token)) {
            let opens = std::mem::take(at_start);
            to.extend(if opens {
                vocabulary.opening_bytes(token)
            } else {
                vocabulary.bytes(token)
            });
        }
    }
}

/// `tokenizers` panics on some broken merge lists, and when its regex engine gives up.
fn contained<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => Err(panic.downcast().map_or_else(|_| "it is malformed".into(), |text| *text)),
    }
}

/// The steps of a normalizer, pre-tokenizer or decoder, as tokenizer.json writes them. The crate
/// keeps many of their fields private.
fn steps(component: Option<&impl serde::Serialize>) -> Vec<serde_json::Value> {
    fn flatten(step: serde_json::Value) -> Vec<serde_json::Value> {
        let keys = ["normalizers", "pretokenizers", "decoders"];
        match keys.iter().find_map(|key| step.get(key)?.as_array()) {
            Some(sequence) => sequence.iter().cloned().flat_map(flatten).collect(),
            None => vec![step],
        }
    }
    component.map_or_else(Vec::new, |c| flatten(serde_json::to_value(c).unwrap_or_default()))
}
