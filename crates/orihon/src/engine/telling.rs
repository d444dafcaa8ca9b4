//! What each generated token adds to an answer's text, reasoning and calls.

use super::{Event, FinishReason, Model, Request};
use crate::text::markup::{Expected, Part, Reader, Start};
use crate::text::{Detokenizer, StopStrings};

pub struct Telling {
    detokenizer: Detokenizer,
    reader: Option<Reader>,
    /// They look at the text alone.
    stop_strings: StopStrings,
    has_called: bool,
    has_enough: bool,
}

/// A token's text, and the events that come before and after it.
#[derive(Default)]
pub struct News {
    pub before: Vec<Event>,
    pub text: String,
    pub after: Vec<Event>,
}

impl Telling {
    pub fn new(model: &Model, request: &Request, expected: Option<&Expected>) -> Self {
        let reader = expected.and_then(Reader::new);
        let starts_turn = expected.is_some_and(|expected| expected.start != Start::InAnswer);
        // A constraint has the last word on a leading space.
        let detokenizer = Detokenizer::new(
            model.tokenizer().clone(),
            starts_turn && request.constraint.is_none(),
        );
        Self {
            detokenizer: detokenizer.keeping_marks(reader.is_some()),
            reader,
            stop_strings: StopStrings::new(model.stop_strings(request)),
            has_called: false,
            has_enough: false,
        }
    }

    /// The token that ends the turn is given as `None`.
    pub fn push(&mut self, token: Option<u32>, is_last: bool) -> News {
        let mut decoded = token.map(|token| self.detokenizer.push(token)).unwrap_or_default();
        if is_last {
            decoded += &self.detokenizer.finish();
        }
        if let Some(reader) = self.reader.as_ref().filter(|_| is_last && token.is_some()) {
            reader.cut_short();
        }
        let parts = match &mut self.reader {
            Some(reader) => reader.push(&decoded, is_last),
            None => vec![Part::Text(decoded)],
        };
        let mut news = News::default();
        for part in parts {
            let event = match part {
                _ if self.stop_strings.matched().is_some() => break,
                Part::Text(text) => {
                    news.text += &self.stop_strings.push(&text);
                    continue;
                }
                Part::Enough => {
                    self.has_enough = true;
                    break;
                }
                Part::Reasoning(text) => Event::Reasoning(text),
                Part::Arguments(json) => Event::ToolArguments(json),
                Part::Call(name) => {
                    news.text += &self.stop_strings.finish();
                    self.has_called = true;
                    Event::ToolCall(name)
                }
            };
            if news.text.is_empty() { news.before.push(event) } else { news.after.push(event) }
        }
        if is_last {
            news.text += &self.stop_strings.finish();
        }
        news
    }

    /// Why the answer ends here, given why the engine ends it.
    pub fn finish_reason(&self, given: Option<FinishReason>) -> Option<FinishReason> {
        match (self.stop_strings.matched(), given) {
            (Some(stop), _) => Some(FinishReason::StopString(stop.into())),
            _ if self.has_enough => Some(FinishReason::ToolCalls),
            (_, Some(FinishReason::StopToken)) if self.has_called => Some(FinishReason::ToolCalls),
            (_, given) => given,
        }
    }
}
