//! How models mark their reasoning and their tool calls, and reading those out of an answer.

mod arguments;
mod calls;
mod harmony;
mod reader;
mod syntax;
mod tape;
#[cfg(test)]
mod tests;

pub use arguments::{is_bare_string, spaced};
pub use reader::{Expected, Reader};
pub use syntax::{Arguments, HARMONY, HERMES, Syntax, ToolFormat};
pub use tape::Part;

/// The marks around reasoning, which only ever opens an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Thought {
    pub open: &'static str,
    pub close: &'static str,
    /// What has to follow `close`.
    pub after: &'static str,
}

const THOUGHTS: [Thought; 3] = [
    Thought { open: "<think>", close: "</think>", after: "" },
    Thought { open: "[THINK]", close: "[/THINK]", after: "" },
    Thought { open: "<|channel>thought", close: "<channel|>", after: "" },
];
const ANALYSIS: Thought = Thought {
    open: "<|channel|>analysis<|message|>",
    close: "<|end|>",
    after: "<|start|>assistant",
};

/// The marks of one model.
#[derive(Debug, Clone, Copy)]
pub struct Markup {
    pub calls: &'static Syntax,
    pub thought: Option<Thought>,
}

/// Where the prompt leaves off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    BeforeThought,
    InThought,
    AfterThought,
    InAnswer,
}

impl Markup {
    /// A model reasons if its template has a word for it.
    pub fn new(calls: &'static Syntax, template: &str) -> Self {
        let is_named =
            |marks: &Thought| [marks.open, marks.close].iter().any(|m| template.contains(m));
        let thought =
            if *calls == HARMONY { Some(ANALYSIS) } else { THOUGHTS.into_iter().find(is_named) };
        Self { calls, thought }
    }

    /// `continued` is the message that the answer goes on with, if any.
    pub fn start(&self, prompt: &str, continued: Option<&str>) -> Start {
        let is_open = |text: &str, Thought { open, close, .. }| {
            text.trim_start().starts_with(open) && !text.contains(close)
        };
        match (self.thought, continued) {
            (Some(thought), Some(text)) if is_open(text, thought) => Start::InThought,
            (_, Some(_)) => Start::InAnswer,
            (Some(thought), _) if prompt.trim_end().ends_with(thought.open) => Start::InThought,
            (Some(thought), _) if !prompt.trim_end().ends_with(thought.close) => {
                Start::BeforeThought
            }
            _ => Start::AfterThought,
        }
    }

    /// Whether an added token is part of one of its marks.
    pub fn uses(&self, token: &str) -> bool {
        let thought = self.thought.iter().flat_map(|marks| [marks.open, marks.close, marks.after]);
        token.starts_with(['<', '['])
            && self.calls.marks().chain(thought).any(|mark| mark.contains(token))
    }

    /// Whether a token ends the turn, if that differs from what the checkpoint says.
    pub fn ends_turn(&self, token: &str) -> Option<bool> {
        let ends = self.calls.ends_turn.contains(&token);
        let closes = self.thought.is_some_and(|thought| thought.close == token);
        (ends || closes).then_some(ends)
    }
}
