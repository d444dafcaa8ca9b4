//! Writes the grammar of a whole answer: reasoning, and then text or calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::Demands;
use crate::Result;
use crate::text::Tokenizer;
use crate::text::markup::{Expected, Start};

pub const ANY_TEXT: &str = "/(?s:.*)/";

/// Lark's strings are JSON's, but may not hold a bare DEL.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Each method returns an expression, and adds the rules that this needs.
pub struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: Vec<String>,
    nested: Vec<GrammarWithLexer>,
    /// Of the schemas that were copied for arguments.
    pub copied_bytes: usize,
}

/// llguidance's message, without its listing of the grammar and its state.
pub fn gist(message: &str) -> String {
    let is_listing = |line: &str| {
        line.split_once('|')
            .is_some_and(|(number, _)| number.trim().bytes().all(|b| b.is_ascii_digit()))
    };
    let lines = message.lines().take_while(|line| !line.starts_with('<'));
    Vec::from_iter(lines.map(str::trim).filter(|line| !line.is_empty() && !is_listing(line)))
        .join(" ")
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: Vec::new(), nested: Vec::new(), copied_bytes: 0 }
    }

    pub fn answer(mut self, demands: &Demands) -> Result<TopLevelGrammar> {
        let text = demands.constraint.map(|constraint| constraint.to_grammar()).transpose()?;
        let text = text.map(|grammar| self.nest(grammar));
        let start = match demands.expected {
            Some(expected) => self.chat(expected, demands, text)?,
            None => text.unwrap_or_default(),
        };
        let mut grammar =
            TopLevelGrammar::from_lark(format!("start: {start}\n{}", self.rules.concat()));
        grammar.grammars.extend(self.nested);
        Ok(grammar)
    }

    fn chat(
        &mut self,
        expected: &Expected,
        demands: &Demands,
        text: Option<String>,
    ) -> Result<String> {
        let syntax = expected.markup.calls;
        let before_text =
            self.literal(if expected.start == Start::InAnswer { "" } else { syntax.before_text });
        let open = self.literal(syntax.open);
        let calls = (!expected.tools.is_empty())
            .then(|| self.calls(expected, demands.tool_choice))
            .transpose()?;
        let body = match (text, calls) {
            (_, Some(calls)) if demands.need_call() => format!("{open} {calls}"),
            (Some(text), Some(calls)) => format!("{before_text} {text} | {open} {calls}"),
            (Some(text), None) => format!("{before_text} {text}"),
            (None, Some(calls)) if syntax.open.is_empty() => format!(r"/[^{{](?s:.*)/ | {calls}"),
            (None, Some(calls)) if !syntax.before_text.is_empty() => {
                format!("{before_text} {ANY_TEXT} | {open} {calls}")
            }
            (None, calls) => {
                let words = self.through(ANY_TEXT, syntax.open);
                format!("{ANY_TEXT} | {words} {}", calls.unwrap_or_default())
            }
        };
        let body = self.rule(&body);
        let Some(marks) = expected.markup.thought.filter(|_| expected.may_reason()) else {
            return Ok(body);
        };
        let (rest, after) = (self.through(ANY_TEXT, marks.close), self.literal(marks.after));
        let gap = if after.is_empty() { r"/\n{1,2}/?" } else { &after };
        Ok(match expected.start {
            Start::InThought => format!("{rest} {gap} {body}"),
            _ => format!("({} {rest} {gap})? {body}", self.literal(marks.open)),
        })
    }

    pub fn rule(&mut self, body: &str) -> String {
        let rule = self.reserve();
        self.define(&rule, body);
        rule
    }

    /// The name of a rule that refers to itself.
    pub fn reserve(&mut self) -> String {
        self.rules.push(String::new());
        format!("r{}", self.rules.len())
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let body = if body.trim().is_empty() { "\"\"" } else { body };
        self.rules.push(format!("{name}: {body}\n"));
    }

    pub fn nest(&mut self, mut grammar: GrammarWithLexer) -> String {
        let name = format!("g{}", self.nested.len());
        grammar.name = Some(name.clone());
        self.nested.push(grammar);
        format!("@{name}")
    }

    /// A mark that the vocabulary has as one token has to be that token.
    pub fn literal(&self, text: &str) -> String {
        let piece = |(text, token): (&str, Option<u32>)| match token {
            Some(token) => format!("<[{token}]>"),
            None => quoted(text),
        };
        Vec::from_iter(self.tokenizer.split_at_marks(text).into_iter().map(piece)).join(" ")
    }

    /// What matches the terminal `text`, up to and with the first `end`.
    pub fn through(&mut self, text: &str, end: &str) -> String {
        let (first, token) = self.tokenizer.split_at_marks(end)[0];
        let (name, rest) = (self.reserve(), self.literal(&end[first.len()..]));
        let terminal = name.to_uppercase();
        self.define(&terminal, text);
        match token {
            Some(token) => self.define(&name, &format!("{terminal} <[{token}]>")),
            None => self.define(&format!("{name}[lazy]"), &format!("{terminal} {}", quoted(first))),
        }
        format!("{name} {rest}")
    }
}
