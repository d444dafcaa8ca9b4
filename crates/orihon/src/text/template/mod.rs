//! Chat templates: a checkpoint's own recipe for turning messages into a prompt.

mod dialect;
mod habits;
mod jinja;
mod shaping;
mod to_json;

#[cfg(test)]
mod tests;

use super::markup::{HARMONY, HERMES, Markup, Start, Syntax};
use super::{Chat, Effort, LastTurn, Signature};
use crate::checkpoint::Checkpoint;
use crate::error::require;
use crate::{Error, Result};
use habits::Habits;
use jinja::{Jinja, Variables};

/// Marks the end of a message that is to be continued. It is a noncharacter.
const CUT: char = '\u{fdd1}';
const OUR_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

pub struct ChatTemplate {
    jinja: Jinja,
    habits: Habits,
    pub markup: Markup,
}

impl ChatTemplate {
    /// `None` if the checkpoint has no template: no format is guessed. `calls` overrides the syntax
    /// that the template shows.
    pub fn load(checkpoint: &Checkpoint, calls: Option<&'static Syntax>) -> Result<Option<Self>> {
        let Some(source) = checkpoint.chat_template()? else { return Ok(None) };
        if source.text.trim().is_empty() {
            tracing::warn!("{} is empty, so this model has no chat template", source.origin);
            return Ok(None);
        }
        let jinja = Jinja::compile(&source, checkpoint.special_tokens()?)?;
        let mut habits = Habits::of(&jinja, &source.text);
        let is_described = habits.calls.is_none() && source.text.contains(HERMES.open);
        let shown = habits.calls.and_then(|calls| calls.syntax).or(is_described.then_some(&HERMES));
        if calls.or(shown).is_none() {
            // It would teach the model a syntax that cannot be read.
            (habits.lists_tools, habits.calls) = (false, None);
        }
        let markup = Markup::new(calls.or(shown).unwrap_or(&HERMES), &source.text);
        Ok(Some(Self { jinja, habits, markup }))
    }

    /// The prompt, which holds its own special tokens: encode it with none added.
    pub fn render(&self, chat: Chat) -> Result<(String, Start)> {
        let Chat { mut messages, tools, effort, variables: given, last_turn } = chat;
        for name in OUR_VARIABLES {
            require!(!given.contains_key(name), "the template's variable {name} cannot be set");
        }
        let last = messages.last_mut().filter(|_| last_turn == LastTurn::Continued);
        let continued = last.map(|last| {
            let content = last.content.clone();
            last.content.push(CUT);
            content
        });
        let mut variables = Variables::new();
        variables.insert("add_generation_prompt".into(), (last_turn == LastTurn::New).into());
        for switch in ["enable_thinking", "thinking"] {
            variables.extend(effort.map(|effort| (switch.into(), (effort != Effort::None).into())));
        }
        let effort = effort.filter(|_| !given.contains_key("reasoning_effort"));
        variables.extend(given);
        let attempt = |habits: Habits| {
            let mut variables = variables.clone();
            variables.insert(
                "messages".into(),
                habits.shape(messages.clone(), &tools, self.markup.calls),
            );
            if habits.lists_tools && !tools.is_empty() {
                variables
                    .insert("tools".into(), tools.iter().map(Signature::declaration).collect());
            }
            self.run(variables, effort)
        };
        let mut prompt = match attempt(self.habits.within(&messages, !tools.is_empty())) {
            // Some templates take schemas apart, and fail on valid ones.
            Err(error) if self.habits.lists_tools && !tools.is_empty() => {
                attempt(Habits { lists_tools: false, ..self.habits.within(&messages, false) })
                    .map_err(|_| error)?
            }
            outcome => outcome?,
        };
        if continued.is_some() {
            let left_out =
                || Error::invalid("the chat template leaves out the message to continue");
            prompt.truncate(prompt.rfind(CUT).ok_or_else(left_out)?);
        }
        let start = self.markup.start(&prompt, continued.as_deref());
        Ok((prompt, start))
    }

    /// Templates refuse the words for an effort that their models were not taught.
    fn run(&self, mut variables: Variables, effort: Option<Effort>) -> Result<String> {
        let least = if *self.markup.calls == HARMONY { Effort::Low } else { Effort::None };
        let effort = effort.map(|effort| if effort == Effort::None { least } else { effort });
        for &word in effort.map_or(&[][..], Effort::words) {
            variables.insert("reasoning_effort".into(), word.into());
            if let Ok(prompt) = self.jinja.run(&variables) {
                return Ok(prompt);
            }
            variables.remove("reasoning_effort");
        }
        self.jinja.run(&variables).map_err(|error| self.jinja.explain(&error))
    }
}
