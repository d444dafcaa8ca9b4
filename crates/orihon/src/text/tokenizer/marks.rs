//! The added tokens with which a model marks its reasoning and its calls.

use super::Tokenizer;
use crate::text::markup::Markup;

impl Tokenizer {
    /// Notes which tokens are marks, and which of those end a turn.
    pub fn learn(&mut self, markup: &Markup) {
        self.marks = self.added().filter(|(_, text)| markup.uses(text)).map(|(id, _)| id).collect();
        self.marks.sort_unstable();
        let verdicts = self.added().filter_map(|(id, text)| Some((id, markup.ends_turn(text)?)));
        for (id, ends) in Vec::from_iter(verdicts) {
            self.stops.retain(|&stop| stop != id);
            self.stops.extend(ends.then_some(id));
        }
    }

    pub fn marks(&self) -> &[u32] {
        &self.marks
    }

    /// Stretches of plain text, and marks with their tokens.
    pub fn split_at_marks<'a>(&self, mut text: &'a str) -> Vec<(&'a str, Option<u32>)> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let found = self.marks.iter().filter_map(|&token| {
                let mark = str::from_utf8(self.token_bytes(token)).ok()?;
                Some((text.find(mark)?, mark.len(), token))
            });
            let (length, token) = match found.min() {
                Some((0, length, token)) => (length, Some(token)),
                later => (later.map_or(text.len(), |(start, ..)| start), None),
            };
            pieces.push((&text[..length], token));
            text = &text[length..];
        }
        pieces
    }

    /// The tokens of a mark in the middle of an answer, without the space that may open a text.
    pub fn spell(&self, mark: &str) -> Vec<u32> {
        let tokens = self.encode(&format!("\n{mark}"), false).unwrap_or_default();
        let bytes =
            |from: &usize| tokens[*from..].iter().flat_map(|&token| self.token_bytes(token));
        let start = (0..tokens.len()).find(|from| bytes(from).eq(mark.as_bytes()));
        tokens[start.unwrap_or(0)..].to_vec()
    }
}
