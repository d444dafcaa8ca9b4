//! From a request to the tokens that the model reads.

use super::chat_options::ChatOptions;
use super::request::Prompt;
use super::{Model, Request, Task};
use crate::error::require;
use crate::text::markup::Expected;
use crate::text::{Message, Tokenizer};
use crate::{Error, Result};

impl Model {
    /// The tokens that the model would read for a request, even if they exceed its context.
    pub fn prompt_ids(&self, request: &Request) -> Result<Vec<u32>> {
        self.prompt(request, usize::MAX).map(|(tokens, _)| tokens)
    }

    /// The tokens, and what the answer to a chat may hold. A text that cannot possibly have as few
    /// as `most` is refused before seconds are spent on it.
    pub(super) fn prompt(
        &self,
        request: &Request,
        most: usize,
    ) -> Result<(Vec<u32>, Option<Expected>)> {
        require!(
            request.is_chat() || request.chat == ChatOptions::default(),
            "tools, reasoning and the template's settings need a chat, and this is a raw prompt"
        );
        let tokenizer = self.tokenizer();
        let admit = |text: &str| match tokenizer.fewest_tokens(text) {
            fewest if fewest <= most => Ok(()),
            fewest => {
                Err(self.too_long(fewest, 0, format!("the prompt has at least {fewest} tokens")))
            }
        };
        match &request.prompt {
            Prompt::Chat(messages) => {
                let (text, expected) = self.render(messages, request)?;
                admit(&Tokenizer::unmarked(&text))?;
                Ok((tokenizer.encode_prompt(&text)?, Some(expected)))
            }
            Prompt::Text(text) => {
                admit(text).and_then(|()| Ok((tokenizer.encode(text, true)?, None)))
            }
            Prompt::Tokens(tokens) => Ok((tokens.clone(), None)),
        }
    }

    fn render(&self, messages: &[Message], request: &Request) -> Result<(String, Expected)> {
        self.require_task(Task::Generate)?;
        let template = self.loaded().template.as_ref().ok_or_else(|| {
            Error::invalid("this model has no chat template, so it can only continue a raw prompt")
        })?;
        require!(!messages.is_empty(), "messages is empty: a chat needs at least one");
        let system = self.loaded().defaults.system.as_ref().filter(|_| !messages[0].instructs());
        let messages = system.map(Message::system).into_iter().chain(messages.iter().cloned());
        let mut chat = request.chat.chat(messages.collect())?;
        let tools = chat.tools[..].into();
        chat.edit_texts(&|text| self.tokenizer().defuse(text));
        let (text, start) = template.render(chat)?;
        Ok((
            text,
            Expected {
                markup: template.markup,
                start,
                tools,
                one_call: request.chat.wants_one_call(),
                is_constrained: request.constraint.is_some(),
            },
        ))
    }
}
