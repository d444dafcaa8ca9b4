//! Encoding a text, or a pair, within a number of tokens. The special tokens around it stay.

use tokenizers::{
    Encoding, PostProcessor, TruncationDirection, TruncationParams, truncate_encodings,
};

use super::Tokenizer;
use crate::Result;
use crate::error::require;

/// The first text of many pairs.
pub struct Opening {
    encoding: Encoding,
    /// Of the whole text.
    pub tokens: usize,
}

impl Tokenizer {
    /// It keeps just enough tokens to be too long for `context`, if it is.
    pub fn opening(&self, text: &str, context: usize) -> Result<Opening> {
        let mut encoding = self.with_encoder(|encoder| encoder.encode_fast(text, false))?;
        let tokens = encoding.len();
        encoding.truncate(context + 1, 0, TruncationDirection::Right);
        encoding.take_overflowing();
        Ok(Opening { encoding, tokens })
    }

    /// The tokens, and where the second text begins if the tokenizer marks that.
    pub fn encode_within(
        &self,
        opening: Option<&Opening>,
        text: &str,
        most: Option<usize>,
    ) -> Result<(Vec<u32>, Option<usize>)> {
        let processor = self.encoder.as_ref().and_then(|encoder| encoder.get_post_processor());
        let added = processor.map_or(0, |processor| processor.added_tokens(opening.is_some()));
        let most = most.unwrap_or(usize::MAX);
        require!(most > added, "truncation must leave more than {added} tokens");
        let encoding = self.with_encoder(|encoder| {
            let own = encoder.encode_fast(text, false)?;
            let (first, second) = match opening {
                Some(first) => (first.encoding.clone(), Some(own)),
                None => (own, None),
            };
            let limit =
                TruncationParams { max_length: most - added, ..TruncationParams::default() };
            let (mut first, mut second) = truncate_encodings(first, second, &limit)?;
            // What was cut off would be made into pairs too.
            [&mut first]
                .into_iter()
                .chain(&mut second)
                .for_each(|part| _ = part.take_overflowing());
            encoder.post_process(first, second, true)
        })?;
        let second_text = encoding.get_type_ids().iter().position(|&kind| kind == 1);
        Ok((encoding.get_ids().into(), second_text))
    }
}
