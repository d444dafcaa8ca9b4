//! From messages to tokens, and from tokens back to text. It knows no model family.

mod detokenizer;
mod message;
mod stop_strings;
mod template;
mod tokenizer;

#[cfg(test)]
mod samples;

pub use detokenizer::Detokenizer;
pub use message::{Message, Role};
pub use stop_strings::StopStrings;
pub use template::ChatTemplate;
pub use tokenizer::{Opening, Tokenizer};

use crate::Result;
use crate::checkpoint::Checkpoint;

/// A checkpoint's tokenizer, and its chat template if it has one.
pub fn load(checkpoint: &Checkpoint) -> Result<(Tokenizer, Option<ChatTemplate>)> {
    let (mut tokenizer, template) = (Tokenizer::load(checkpoint)?, ChatTemplate::load(checkpoint)?);
    if let Some(template) = template.as_ref().filter(|_| checkpoint.template_may_add_a_stop()) {
        tokenizer.stop_at_end_of_turn(template);
    }
    Ok((tokenizer, template))
}
