//! `/v1/chat/completions`.

use std::num::NonZeroUsize;

use axum::response::Response;
use orihon::Request;
use serde::Serialize;

use super::logprobs::{Names, Rows};
use super::messages;
use super::reply::{self, Delivery, Format};
use super::settings::Settings;
use crate::server::addressed::Addressed;
use crate::server::fields::Fields;
use crate::server::generation::{Generation, Order, Piece, Said};
use crate::server::unsupported;
use crate::server::{Failure, Result, aside, fresh_id};

const ROLE: &str = "assistant";

pub async fn create(body: Addressed) -> Result<Response> {
    let (generation, format) = aside(move || start(&body)).await?;
    let delivery = format.delivery;
    reply::send(generation, format, delivery).await
}

fn start(body: &Addressed) -> Result<(Generation, Chat)> {
    let (served, mut fields) = (body.served.clone(), body.fields()?);
    fields.refuse(unsupported::CHAT)?;
    let request = messages::read(&fields.require("messages")?, &mut fields)?;
    let settings = Settings::read(&mut fields)?;
    let older_limit = fields.optional("max_tokens")?;
    let limit = fields.optional("max_completion_tokens")?.or(older_limit).map(NonZeroUsize::get);
    let alternatives = alternatives(&mut fields)?;
    fields.finish();

    let request = settings.sampling.apply(request);
    let request = limit.into_iter().fold(request, Request::max_tokens);
    let request = alternatives.into_iter().fold(request, Request::logprobs);
    let names = Names { model: served.model.clone(), as_ids: settings.tokens_as_ids };
    let choices = settings.choices;
    let generation = Order { choices, ..Order::single(&served, request, "messages") }.start()?;
    let (delivery, logprobs) = (settings.delivery, alternatives.map(|_| names));
    Ok((generation, Chat { delivery, logprobs, calls_made: vec![0; choices] }))
}

/// How many alternatives to report with each logprob, if logprobs are wanted.
fn alternatives(fields: &mut Fields) -> Result<Option<usize>> {
    match (fields.flag("logprobs")?, fields.optional("top_logprobs")?.unwrap_or(0)) {
        (true, count) => Ok(Some(count)),
        (false, 0) => Ok(None),
        (false, _) => Err(Failure::invalid("top_logprobs", "needs logprobs to be true")),
    }
}

struct Chat {
    delivery: Delivery,
    logprobs: Option<Names>,
    /// By each choice.
    calls_made: Vec<usize>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    turn: Turn,
    logprobs: Option<Rows>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Turn {
    Message {
        role: &'static str,
        content: Option<String>,
        refusal: (),
        #[serde(flatten)]
        extras: Extras,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<String>,
        #[serde(flatten)]
        extras: Extras,
    },
}

#[derive(Default, Serialize)]
struct Extras {
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// In a stream, only a call's first piece has more than its index and arguments.
#[derive(Default, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl Chat {
    fn sort(&mut self, piece: &Piece) -> (String, Extras) {
        let (mut content, mut extras) = (String::new(), Extras::default());
        let made = &mut self.calls_made[piece.choice];
        let index = |made: usize| (self.delivery != Delivery::Whole).then(|| made - 1);
        for said in &piece.said {
            match (said, extras.tool_calls.last_mut()) {
                (Said::Text(text), _) => content += text,
                (Said::Reasoning(text), _) => extras.reasoning_content += text,
                (Said::Call(name), _) => {
                    *made += 1;
                    let function = Function { name: Some(name.clone()), arguments: String::new() };
                    let (id, kind) = (Some(fresh_id("call_")), Some("function"));
                    extras.tool_calls.push(Call { index: index(*made), id, kind, function });
                }
                (Said::Arguments(json), Some(call)) => call.function.arguments += json,
                (Said::Arguments(json), None) => {
                    let function = Function { name: None, arguments: json.clone() };
                    extras.tool_calls.push(Call {
                        index: index(*made),
                        function,
                        ..Call::default()
                    });
                }
            }
        }
        (content, extras)
    }
}

impl Format for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const WHOLE_OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Choice = Choice;

    /// The role goes alone: OpenAI's Python client counts the logprobs of a first chunk twice.
    fn opening(&self, index: usize) -> Option<Choice> {
        let turn = Turn::Delta {
            role: Some(ROLE),
            content: Some(String::new()),
            extras: Extras::default(),
        };
        Some(Choice { index, turn, logprobs: None, finish_reason: None })
    }

    fn choice(&mut self, piece: &Piece) -> (Choice, bool) {
        let ((content, extras), finish_reason) = (self.sort(piece), reply::finish_reason(piece));
        let names = self.logprobs.as_ref().filter(|_| !piece.tokens.is_empty());
        let logprobs = names.map(|names| Rows::new(&piece.tokens, names));
        let has_news = !piece.said.is_empty() || logprobs.is_some() || finish_reason.is_some();
        let is_whole = self.delivery == Delivery::Whole;
        let has_content = !content.is_empty() || (is_whole && extras.tool_calls.is_empty());
        let content = has_content.then_some(content);
        let turn = match is_whole {
            true => Turn::Message { role: ROLE, content, refusal: (), extras },
            false => Turn::Delta { role: None, content, extras },
        };
        (Choice { index: piece.choice, turn, logprobs, finish_reason }, has_news)
    }
}
