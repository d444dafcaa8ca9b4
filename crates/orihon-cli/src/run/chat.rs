//! The chat at a terminal.

use anyhow::{Context, Result};
use orihon::{Answer, ErrorKind, Message, Model, Request};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::interrupt::Interrupt;
use super::{Sampling, show};
use crate::terminal::note;

/// The room for an answer that is worth forgetting old turns for.
const ANSWER_ROOM: usize = 512;
const HELP: &str = "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.";

pub fn converse(model: &Model, sampling: &Sampling, system: Option<Message>) -> Result<()> {
    let mut chat = Chat { model, sampling, system, exchanges: Vec::new() };
    // Finds a missing template or a bad setting before anyone has typed a message.
    model.generate(&chat.request(&[], "").max_tokens(0))?;

    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    let interrupt = Interrupt::catch()?;
    note(HELP);
    loop {
        let question = match editor.readline(">>> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        interrupt.forget_earlier_presses();
        match question.trim() {
            "" => {}
            "/bye" | "/exit" | "/quit" => return Ok(()),
            "/help" | "/?" => note(HELP),
            "/clear" => {
                chat.exchanges.clear();
                note("[the conversation is forgotten]");
            }
            line if is_command(line) => note(format_args!("[there is no such command. {HELP}]")),
            _ => chat.reply(question, &interrupt)?,
        }
    }
}

/// `/set temperature 0` is one, and `/etc/hosts is empty` is not.
fn is_command(line: &str) -> bool {
    let word = line.strip_prefix('/').and_then(|rest| rest.split(' ').next());
    word.is_some_and(|word| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase()))
}

struct Chat<'a> {
    model: &'a Model,
    sampling: &'a Sampling,
    system: Option<Message>,
    /// Each question with its answer, oldest first.
    exchanges: Vec<[Message; 2]>,
}

impl Chat<'_> {
    fn reply(&mut self, question: String, interrupt: &Interrupt) -> Result<()> {
        let answer = match self.ask(&question) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::Device => return Err(error.into()),
            Err(error) => {
                note(format_args!("[this message was not sent: {error}]"));
                return Ok(());
            }
        };
        let text = show::answer(self.model, interrupt.until_pressed(answer), false)?;
        if !text.is_empty() {
            self.exchanges.push([Message::user(question), Message::assistant(text)]);
        }
        Ok(())
    }

    /// Forgets as few of the oldest exchanges as will make room, and none if that does not help.
    fn ask(&mut self, question: &str) -> orihon::Result<Answer> {
        let context = self.model.info().context();
        let wanted = self.sampling.max_tokens.unwrap_or(usize::MAX).min(ANSWER_ROOM);
        let mut forgotten = 0;
        let answer = loop {
            let kept = &self.exchanges[forgotten..];
            let room = if kept.is_empty() { 0 } else { wanted.min(context / 4) };
            match self.model.generate(&self.request(kept, question).require_room(room)) {
                Err(error) if error.kind() == ErrorKind::ContextLength && !kept.is_empty() => {
                    forgotten += 1;
                }
                outcome => break outcome?,
            }
        };
        if forgotten > 0 {
            note(format_args!(
                "[the context of {context} tokens is full: forgetting the oldest {forgotten} of {} \
                 exchanges]",
                self.exchanges.len()
            ));
            self.exchanges.drain(..forgotten);
        }
        Ok(answer)
    }

    fn request(&self, exchanges: &[[Message; 2]], question: &str) -> Request {
        let earlier = self.system.iter().chain(exchanges.as_flattened()).cloned();
        self.sampling.apply(Request::chat(earlier.chain([Message::user(question)])), self.model)
    }
}

#[test]
fn a_path_or_a_comment_is_no_command() {
    let lines = ["/set a 0", "/load", "/etc/hosts is empty", "/* a */", "/ 2", "a /b"];
    assert_eq!(lines.map(is_command), [true, true, false, false, false, false]);
}
