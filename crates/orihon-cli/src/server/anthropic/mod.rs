//! Anthropic's Messages API.

mod error;
mod reply;
mod request;

use axum::Json;
use axum::response::Response;
use orihon::Request;
use serde_json::{Value, json};

use super::addressed::Addressed;
use super::generation::Order;
use super::sampling::Sampling;
use super::unsupported;
use super::{Result, aside, streaming, tokens};
pub use error::restate_failures;
use reply::Reply;
use request::Asked;

pub async fn create(body: Addressed) -> Result<Response> {
    let (generation, shows_thinking, streams) = aside(move || {
        let mut fields = body.fields()?;
        fields.refuse(unsupported::PLAIN_ANSWER)?;
        let Asked { request, format, shows_thinking } = Asked::read(&mut fields)?;
        let request = Sampling::read(&mut fields, format)?.apply(request);
        let limit = fields.optional("max_tokens")?;
        let (request, streams) =
            (limit.into_iter().fold(request, Request::max_tokens), fields.flag("stream")?);
        fields.finish();
        Ok((Order::single(&body.served, request, "messages").start()?, shows_thinking, streams))
    })
    .await?;
    let reply = Reply::new(&generation, shows_thinking);
    streaming::deliver(generation, reply, streams, Reply::message).await
}

pub async fn count_tokens(body: Addressed) -> Result<Json<Value>> {
    aside(move || {
        tokens::ensure_countable("messages", body.len())?;
        let mut fields = body.fields()?;
        let tokens = body.served.model.prompt_ids(&Asked::read(&mut fields)?.request)?;
        fields.finish();
        Ok(Json(json!({"input_tokens": tokens.len()})))
    })
    .await
}
