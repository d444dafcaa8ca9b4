//! From messages to tokens, and from tokens back to text. It knows no model family.

mod chat;
mod detokenizer;
pub mod kinds;
pub mod markup;
mod message;
mod stop_strings;
mod template;
mod tokenizer;
mod tool;

#[cfg(test)]
pub mod samples;

pub use chat::{Chat, Effort, LastTurn};
pub use detokenizer::Detokenizer;
pub use markup::ToolFormat;
pub use message::{Message, Role};
pub use stop_strings::StopStrings;
pub use template::ChatTemplate;
pub use tokenizer::{Opening, Tokenizer};
pub use tool::{MAX_SCHEMA_BYTES, Signature, Tool, ToolCall, ToolChoice, read_schema};

use crate::Result;
use crate::checkpoint::Checkpoint;

/// A checkpoint's tokenizer, and its chat template if it has one.
pub fn load(
    checkpoint: &Checkpoint,
    format: Option<ToolFormat>,
) -> Result<(Tokenizer, Option<ChatTemplate>)> {
    let mut tokenizer = Tokenizer::load(checkpoint)?;
    let template = ChatTemplate::load(checkpoint, format.map(|format| format.0))?;
    if let Some(template) = &template {
        if checkpoint.template_may_add_a_stop() {
            tokenizer.stop_at_end_of_turn(template);
        }
        tokenizer.learn(&template.markup);
    }
    Ok((tokenizer, template))
}
