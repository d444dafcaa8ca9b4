//! Sorts an answer into reasoning, text and calls, as it is written.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use super::tape::{Part, Space, Tape};
use super::{HARMONY, Markup, Start, calls, harmony};
use crate::lock::lock;
use crate::text::Signature;

/// What an answer may hold.
#[derive(Debug, Clone)]
pub struct Expected {
    pub markup: Markup,
    pub start: Start,
    pub tools: Arc<[Signature]>,
    pub one_call: bool,
    /// Its text then keeps the spaces that it begins with.
    pub is_constrained: bool,
}

pub struct Reader {
    tape: Tape,
    /// `None` once it is done. Behind a lock only so that an answer is `Sync`.
    parser: Option<Mutex<Pin<Box<dyn Future<Output = ()> + Send>>>>,
}

impl Expected {
    pub fn may_reason(&self) -> bool {
        matches!(self.start, Start::BeforeThought | Start::InThought)
    }

    pub(super) fn tool(&self, name: &str) -> Option<&Signature> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

impl Reader {
    /// `None` if all of the answer is text.
    pub fn new(expected: &Expected) -> Option<Self> {
        if expected.tools.is_empty() && !expected.may_reason() && *expected.markup.calls != HARMONY
        {
            return None;
        }
        let tape = Tape::default();
        let (own, expected) = (tape.clone(), expected.clone());
        let parser = Box::pin(async move { answer(&own, &expected).await });
        Some(Self { tape, parser: Some(Mutex::new(parser)) })
    }

    /// Says that the next text is the last because of a limit.
    pub fn cut_short(&self) {
        self.tape.cut_short();
    }

    /// What is known now that was not before. With the last text, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        self.tape.write(text, is_last);
        let mut context = Context::from_waker(Waker::noop());
        self.parser.take_if(|parser| lock(parser).as_mut().poll(&mut context).is_ready());
        self.tape.take_parts()
    }
}

async fn answer(tape: &Tape, expected: &Expected) {
    let Markup { calls: syntax, thought } = expected.markup;
    if *syntax == HARMONY {
        return harmony::read(tape, expected).await;
    }
    if let Some(thought) = thought.filter(|_| expected.may_reason())
        && (tape.eat_loosely(thought.open).await || expected.start == Start::InThought)
    {
        tape.skip_space().await;
        tape.pass_until(&[thought.close], Space::Left, |text| Some(Part::Reasoning(text.into())))
            .await;
        tape.eat_loosely(thought.close).await;
        tape.take_while(|c| c == '\n' || (c.is_whitespace() && !expected.is_constrained)).await;
    }
    let text = |text: &str| Some(Part::Text(text.into()));
    if expected.tools.is_empty() {
        tape.pass_until(&[], Space::Passed, text).await;
        return;
    }
    let openings = [syntax.open].into_iter().chain(syntax.other_open);
    let openings = Vec::from_iter(openings.filter(|mark| !mark.is_empty()));
    let mut opening = Some("").filter(|_| syntax.open.is_empty());
    let mut has_called = false;
    loop {
        if opening.is_none() {
            opening = tape.pass_until(&openings, Space::Left, text).await;
        }
        let Some(mark) = opening.take() else { return };
        let is_call = calls::read(tape, expected).await;
        has_called |= is_call;
        if is_call && expected.one_call {
            return tape.tell(Part::Enough);
        }
        if is_call {
            tape.skip_space().await;
            let next = tape.position();
            for mark in &openings {
                tape.eat(mark).await;
                tape.rewind(next);
            }
        }
        // Markup that a limit has cut short after a call is no text.
        if tape.take_run_out() && has_called {
            return;
        }
        if !is_call && !mark.is_empty() {
            let space = tape.take_while(char::is_whitespace).await;
            tape.eat(mark).await;
            tape.tell(Part::Text(space + mark));
        }
    }
}
