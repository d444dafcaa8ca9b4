//! OpenAI's Responses API.

mod input;
mod output;
mod reply;
mod roster;
mod store;

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use orihon::Request;
use serde_json::{Value, json};

use super::addressed::Addressed;
use super::constraints::Strictness;
use super::fields::Fields;
use super::generation::Order;
use super::sampling::Sampling;
use super::streaming::{self, Events, Narrator};
use super::unsupported::{self, OPENAI_BOOKKEEPING};
use super::{Failure, Result, aside, constraints, conversation, tools};
use reply::Reply;
pub use store::Store;

type Id = std::result::Result<Path<String>, PathRejection>;

pub async fn create(Extension(store): Extension<Arc<Store>>, body: Addressed) -> Result<Response> {
    let (started, mut reply, streams) = aside(move || {
        let mut fields = body.fields()?;
        let echo = reply::echo(body.fields()?)?;
        let (transcript, items) = input::read(&mut fields, &store)?;
        let (functions, roster) = roster::read(&fields.list("tools")?)?;
        let request = tools::offer(&mut fields, transcript.into_request(), functions)?;
        let request = settings(&mut fields, request)?;
        let keeping = fields.optional("store")?.unwrap_or(true).then_some((store, items));
        let streams = fields.flag("stream")?;
        fields.skip(
            &[OPENAI_BOOKKEEPING, &["client_metadata", "max_tool_calls", "stream_options"]]
                .concat(),
        );
        fields.finish();
        let reply = Reply::new(&body.served.name, echo, roster, keeping);
        Ok((Order::single(&body.served, request, "input").start(), reply, streams))
    })
    .await?;
    match started {
        Ok(generation) => streaming::deliver(generation, reply, streams, Reply::response).await,
        // Agents look for this code in the stream, where OpenAI puts it.
        Err(failure) if streams && failure.overflow.is_some() => {
            let mut events = Events::heard();
            reply.begin(&mut events);
            reply.end(Err(failure), &mut events);
            Ok(events.into_response())
        }
        Err(failure) => Err(failure),
    }
}

fn settings(fields: &mut Fields, mut request: Request) -> Result<Request> {
    fields.refuse(&[unsupported::RESPONSES, unsupported::PLAIN_ANSWER].concat())?;
    for item in fields.list("include")? {
        if item.parse::<String>()?.ends_with("logprobs") {
            return Err(item.invalid("asks for logprobs, which only chat completions have"));
        }
    }
    if let Some(reasoning) = fields.take("reasoning") {
        let mut reasoning = reasoning.object()?;
        request = conversation::effort(reasoning.take("effort"))?
            .into_iter()
            .fold(request, Request::reasoning_effort);
        // The reasoning is given in full.
        reasoning.skip(&["summary", "generate_summary"]);
        reasoning.finish();
    }
    let mut format = None;
    if let Some(text) = fields.take("text") {
        let mut text = text.object()?;
        format = constraints::format(text.take("format"), Strictness::Lenient)?;
        text.finish();
    }
    let limit = fields.optional("max_output_tokens")?.map(NonZeroUsize::get);
    let request =
        Sampling::read(fields, format)?.apply(limit.into_iter().fold(request, Request::max_tokens));
    conversation::tune(fields, request)
}

pub async fn retrieve(
    Extension(store): Extension<Arc<Store>>,
    id: Id,
    uri: Uri,
) -> Result<Response> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(Failure::invalid("stream", "is not supported for a stored response"));
    }
    let Path(id) = id?;
    Ok(Json(&*store.get(&id).ok_or_else(|| not_found(&id))?.response).into_response())
}

pub async fn delete(Extension(store): Extension<Arc<Store>>, id: Id) -> Result<Json<Value>> {
    let Path(id) = id?;
    store.remove(&id).ok_or_else(|| not_found(&id))?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found(id: &str) -> Failure {
    Failure::new(
        StatusCode::NOT_FOUND,
        format!("there is no response {id:?}: {}", store::WHY_ABSENT),
    )
}
