//! A text that is still being written. Reading it waits until there is enough to decide, so a
//! parser is an ordinary `async fn`, and cannot tell where the text was cut.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use crate::lock::lock;

/// What a stretch of an answer turned out to be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Part {
    Text(String),
    Reasoning(String),
    /// With the tool's name.
    Call(String),
    /// More of the last call's JSON object.
    Arguments(String),
    /// The one call that was wanted is complete.
    Enough,
}

#[derive(Clone, Default)]
pub struct Tape(Arc<Mutex<Reel>>);

#[derive(Default)]
struct Reel {
    text: String,
    at: usize,
    has_ended: bool,
    is_cut: bool,
    has_run_out: bool,
    parts: Vec<Part>,
}

/// What becomes of white space before a mark.
#[derive(Clone, Copy, PartialEq)]
pub enum Space {
    Passed,
    Left,
}

/// Joins a part to the last one, if they are of a kind.
pub fn push_part(parts: &mut Vec<Part>, part: Part) {
    use Part::{Arguments, Reasoning, Text};
    match (parts.last_mut(), part) {
        (_, Text(more) | Reasoning(more) | Arguments(more)) if more.is_empty() => {}
        (Some(Text(text)), Text(more))
        | (Some(Reasoning(text)), Reasoning(more))
        | (Some(Arguments(text)), Arguments(more)) => *text += &more,
        (_, part) => parts.push(part),
    }
}

impl Tape {
    pub fn write(&self, text: &str, is_last: bool) {
        let mut reel = lock(&self.0);
        reel.text += text;
        reel.has_ended = is_last;
    }

    pub fn take_parts(&self) -> Vec<Part> {
        std::mem::take(&mut lock(&self.0).parts)
    }

    pub fn tell(&self, part: Part) {
        push_part(&mut lock(&self.0).parts, part);
    }

    pub fn position(&self) -> usize {
        lock(&self.0).at
    }

    pub fn rewind(&self, position: usize) {
        lock(&self.0).at = position;
    }

    pub fn cut_short(&self) {
        lock(&self.0).is_cut = true;
    }

    /// Whether a limit cut the text where more was looked for, since this was last asked.
    pub fn take_run_out(&self) -> bool {
        let mut reel = lock(&self.0);
        std::mem::take(&mut reel.has_run_out) && reel.is_cut
    }

    /// The reader polls after each write, so nothing has to be woken.
    async fn decide<T>(&self, mut decide: impl FnMut(&mut Reel) -> Option<T>) -> T {
        poll_fn(|_| decide(&mut lock(&self.0)).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// `None` at the end.
    pub async fn peek(&self) -> Option<char> {
        self.decide(|reel| {
            let next = reel.text[reel.at..].chars().next();
            reel.has_run_out |= next.is_none() && reel.has_ended;
            (next.is_some() || reel.has_ended).then_some(next)
        })
        .await
    }

    pub async fn next_if(&self, is_wanted: impl Fn(char) -> bool) -> Option<char> {
        let next = self.peek().await.filter(|&next| is_wanted(next))?;
        lock(&self.0).at += next.len_utf8();
        Some(next)
    }

    pub async fn take_while(&self, is_wanted: impl Fn(char) -> bool) -> String {
        let mut taken = String::new();
        while let Some(next) = self.next_if(&is_wanted).await {
            taken.push(next);
        }
        taken
    }

    pub async fn skip_space(&self) {
        self.take_while(char::is_whitespace).await;
    }

    pub async fn eat(&self, mark: &str) -> bool {
        self.decide(|reel| {
            let rest = &reel.text[reel.at..];
            let (is_there, may_come) = (rest.starts_with(mark), mark.starts_with(rest));
            reel.at += if is_there { mark.len() } else { 0 };
            reel.has_run_out |= !is_there && may_come && reel.has_ended;
            (is_there || !may_come || reel.has_ended).then_some(is_there)
        })
        .await
    }

    /// With any white space before each of its words. It eats all of them or nothing.
    pub async fn eat_loosely(&self, mark: &str) -> bool {
        let start = self.position();
        for word in mark.split_whitespace() {
            self.skip_space().await;
            if !self.eat(word).await {
                self.rewind(start);
                return false;
            }
        }
        true
    }

    /// Hands on the text before the first of `marks` as it comes, and says which that is. The mark
    /// is not eaten.
    pub async fn pass_until<'a>(
        &self,
        marks: &[&'a str],
        space: Space,
        mut take: impl FnMut(&str) -> Option<Part>,
    ) -> Option<&'a str> {
        let mut scanned = self.position();
        self.decide(|reel| {
            let mut sure = reel.at;
            let verdict = loop {
                let rest = &reel.text[scanned..];
                if let Some(&mark) = marks.iter().find(|mark| rest.starts_with(**mark)) {
                    break Some(Some(mark));
                }
                if !reel.has_ended && (rest.is_empty() || marks.iter().any(|m| m.starts_with(rest)))
                {
                    break None;
                }
                let Some(next) = rest.chars().next() else {
                    sure = scanned;
                    break Some(None);
                };
                scanned += next.len_utf8();
                if space == Space::Passed || !next.is_whitespace() {
                    sure = scanned;
                }
            };
            if let Some(part) = take(&reel.text[reel.at..sure]) {
                push_part(&mut reel.parts, part);
            }
            reel.at = sure;
            verdict
        })
        .await
    }

    /// The text before the first of `marks`, and whether there was one. It eats the mark too.
    pub async fn take_until(&self, marks: &[&str]) -> (String, bool) {
        let mut taken = String::new();
        let keep = |text: &str| {
            taken += text;
            None
        };
        let mark = self.pass_until(marks, Space::Passed, keep).await;
        self.eat(mark.unwrap_or("")).await;
        (taken, mark.is_some())
    }
}
