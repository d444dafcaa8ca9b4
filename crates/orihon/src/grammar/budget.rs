//! Counts the tokens of reasoning, and closes it when they are spent.

use std::sync::Arc;

use crate::text::Tokenizer;
use crate::text::markup::Thought;

#[derive(Clone)]
pub struct Budget {
    tokenizer: Arc<Tokenizer>,
    marks: Thought,
    is_open: bool,
    left: usize,
    /// Enough of the latest text to find a mark in.
    tail: Vec<u8>,
    closing: Vec<u32>,
    /// How many of `closing` have been drawn.
    closed: usize,
}

impl Budget {
    pub fn new(tokenizer: &Arc<Tokenizer>, marks: Thought, is_open: bool, tokens: usize) -> Self {
        let closing = tokenizer.spell(marks.close);
        Self {
            tokenizer: tokenizer.clone(),
            marks,
            is_open,
            left: tokens,
            tail: Vec::new(),
            closing,
            closed: 0,
        }
    }

    /// The token that has to come next, if any.
    pub fn forced(&self) -> Option<u32> {
        self.closing.get(self.closed).copied().filter(|_| self.is_open && self.left == 0)
    }

    /// `None` once the reasoning is over, or if there is none.
    pub fn after(mut self, token: u32) -> Option<Self> {
        let (open, close) = (self.marks.open.as_bytes(), self.marks.close.as_bytes());
        self.closed = if self.forced() == Some(token) { self.closed + 1 } else { 0 };
        self.tail.extend(self.tokenizer.token_bytes(token));
        if !self.is_open {
            let start = self.tail.trim_ascii_start();
            self.is_open = start.starts_with(open);
            return (self.is_open || open.starts_with(start)).then_some(self);
        }
        if self.tail.windows(close.len()).any(|window| window == close) {
            return None;
        }
        self.tail.drain(..self.tail.len().saturating_sub(close.len()));
        self.left = self.left.saturating_sub(1);
        Some(self)
    }
}
