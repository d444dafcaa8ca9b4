//! The grammar of tool calls.

use super::arguments;
use super::lark::Lark;
use crate::Result;
use crate::text::markup::Expected;
use crate::text::{Signature, ToolChoice};

impl Lark<'_> {
    /// All that follows the syntax's `open`.
    pub fn calls(&mut self, expected: &Expected, choice: &ToolChoice) -> Result<String> {
        let syntax = expected.markup.calls;
        let is_wanted =
            |tool: &&Signature| !matches!(choice, ToolChoice::Named(name) if *name != tool.name);
        let mut options = Vec::new();
        for tool in expected.tools.iter().filter(is_wanted) {
            let head = [syntax.before_name, &tool.name, syntax.after_name].concat();
            // The lexer never goes back, so JSON that may yet be an answer has to be cut as that is.
            let head = match syntax.open.is_empty() {
                true => {
                    Vec::from_iter(json_tokens(&head).map(|token| self.literal(token))).join(" ")
                }
                false => self.literal(&head),
            };
            options.push(format!("{head} {}", arguments::write(self, tool, syntax.arguments)?));
        }
        let [lead, after, close] =
            [syntax.lead, syntax.after, syntax.close].map(|text| self.literal(text));
        let call = self.rule(&format!("({}) {after}", options.join(" | ")));
        let between = syntax.between.filter(|_| !expected.one_call);
        let more = between.map(|between| format!("({} {call})*", self.literal(between)));
        Ok(format!("{lead} {call} {} {close}", more.unwrap_or_default()))
    }
}

/// Strings with their quotes, and what lies between them. No string has an escape.
fn json_tokens(mut json: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let next_quote = json.get(1..)?.find('"');
        let end = next_quote.map_or(json.len(), |at| at + 1 + usize::from(json.starts_with('"')));
        let (token, rest) = json.split_at(end);
        json = rest;
        Some(token)
    })
}
