//! `/v1/completions`.

use std::sync::Arc;
use std::{iter, mem};

use axum::response::Response;
use orihon::Request;
use serde::Serialize;

use super::logprobs::{Columns, Names};
use super::reply::{self, Format};
use super::settings::Settings;
use crate::server::addressed::Addressed;
use crate::server::fields::Sequence;
use crate::server::generation::{Generation, MAX_SEQUENCES, Order, Piece};
use crate::server::offer::Served;
use crate::server::unsupported;
use crate::server::{Result, aside_if};

const DEFAULT_MAX_TOKENS: usize = 16;

pub async fn create(body: Addressed) -> Result<Response> {
    let large = body.is_slow_to_parse();
    let asked = aside_if(large, move || Asked::read(&body)).await?;
    let delivery = asked.settings.delivery;
    let (generation, format) =
        aside_if(large || asked.is_slow_to_start(), || asked.start()).await?;
    reply::send(generation, format, delivery).await
}

struct Asked {
    served: Arc<Served>,
    prompts: Vec<Sequence>,
    settings: Settings,
    max_tokens: Option<usize>,
    logprobs: Option<usize>,
    echo: bool,
}

impl Asked {
    fn read(body: &Addressed) -> Result<Self> {
        let (served, mut fields) = (body.served.clone(), body.fields()?);
        fields.refuse(unsupported::COMPLETION)?;
        let asked = Self {
            served,
            prompts: fields.require("prompt")?.sequences(MAX_SEQUENCES)?,
            settings: Settings::read(&mut fields)?,
            max_tokens: fields.optional("max_tokens")?,
            logprobs: fields.optional("logprobs")?,
            echo: fields.flag("echo")?,
        };
        fields.finish();
        Ok(asked)
    }

    fn is_slow_to_start(&self) -> bool {
        self.echo
            || self.settings.sampling.is_constrained()
            || self.prompts.iter().any(|prompt| matches!(prompt, Sequence::Text(_)))
    }

    fn start(self) -> Result<(Generation, Completion)> {
        let requests = self.prompts.iter().map(|prompt| self.request(prompt));
        let (model, choices) = (self.served.model.clone(), self.settings.choices);
        let generation =
            Order { served: self.served.clone(), requests, choices, prompt_field: "prompt" }
                .start()?;
        let mut progress = Vec::with_capacity(generation.choices());
        for prompt in self.prompts {
            let echo = match prompt {
                _ if !self.echo => String::new(),
                Sequence::Text(text) => text,
                Sequence::Tokens(tokens) => model.detokenize(&tokens)?,
            };
            progress.extend(iter::repeat_n(Progress::new(echo), choices));
        }
        let names = Names { model, as_ids: self.settings.tokens_as_ids };
        Ok((generation, Completion { logprobs: self.logprobs.map(|_| names), progress }))
    }

    fn request(&self, prompt: &Sequence) -> Request {
        let request = match prompt {
            Sequence::Text(text) => Request::text(text),
            Sequence::Tokens(tokens) => Request::tokens(tokens.as_slice()),
        };
        let request = request
            .max_tokens(self.max_tokens.or(self.served.max_tokens).unwrap_or(DEFAULT_MAX_TOKENS))
            .require_room(self.max_tokens.unwrap_or(0));
        let request = match self.logprobs {
            Some(count) if self.echo => request.logprobs(count).prompt_logprobs(count),
            Some(count) => request.logprobs(count),
            None => request,
        };
        self.settings.sampling.apply(request)
    }
}

struct Completion {
    logprobs: Option<Names>,
    progress: Vec<Progress>,
}

/// How much of one choice has been written. Offsets count characters of its text.
#[derive(Clone, Default)]
struct Progress {
    echo: Arc<str>,
    echo_sent: bool,
    scored_echo_bytes: usize,
    prompt_offset: usize,
    answer_offset: usize,
}

impl Progress {
    fn new(echo: String) -> Self {
        Self { answer_offset: echo.chars().count(), echo: echo.into(), ..Self::default() }
    }

    fn text(&mut self, piece: &Piece) -> String {
        let echo = if mem::replace(&mut self.echo_sent, true) { "" } else { &self.echo };
        echo.to_owned() + &piece.text()
    }

    fn columns(&mut self, piece: &Piece, names: &Names) -> Columns {
        let mut columns = Columns::default();
        for token in &piece.prompt_tokens {
            columns.push(token, self.prompt_offset, names);
            // The echo has the special tokens that were typed, but not those that were added.
            let rest = self.echo.as_bytes().get(self.scored_echo_bytes..).unwrap_or_default();
            let bytes = names.model.token_bytes(token.id());
            let shown = if rest.starts_with(bytes) { bytes } else { token.text().as_bytes() };
            self.scored_echo_bytes += shown.len();
            self.prompt_offset += characters_begun(shown);
        }
        for token in &piece.tokens {
            columns.push(token, self.answer_offset, names);
            // Its `text` may lag, waiting for a stop string.
            self.answer_offset += characters_begun(names.model.token_bytes(token.id()));
        }
        columns
    }
}

fn characters_begun(utf8: &[u8]) -> usize {
    utf8.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Columns>,
    finish_reason: Option<&'static str>,
}

impl Format for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const WHOLE_OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Choice = Choice;

    fn choice(&mut self, piece: &Piece) -> (Choice, bool) {
        let progress = &mut self.progress[piece.choice];
        let text = progress.text(piece);
        let logprobs = self.logprobs.as_ref().map(|names| progress.columns(piece, names));
        let finish_reason = reply::finish_reason(piece);
        let has_news = !text.is_empty() || logprobs.is_some() || finish_reason.is_some();
        (Choice { index: piece.choice, text, logprobs, finish_reason }, has_news)
    }
}
