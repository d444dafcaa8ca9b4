//! The HTTP server.
//!
//! An API translates a body's [`fields`] into an [`Order`](generation::Order), and the pieces of
//! its [`generation`] back into JSON.

mod access;
mod addressed;
mod anthropic;
mod body;
mod catalog;
mod constraints;
mod conversation;
mod failure;
mod fields;
mod generation;
mod loading;
mod management;
mod metrics;
mod offer;
mod openai;
mod page;
mod responses;
mod sampling;
mod streaming;
mod tokens;
mod unsupported;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::thread;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub use access::Access;
pub use catalog::{Catalog, Rules};
use failure::{Failure, Result};
pub use offer::Offer;

pub fn routes(catalog: Catalog, access: Access) -> Router {
    let (cors, access) = (access.cors(), Arc::new(access));
    let routes = Router::new()
        .route("/metrics", get(metrics::report))
        .route("/v1/models", get(openai::models::list))
        .route("/v1/models/{*name}", get(openai::models::retrieve))
        .route("/v1/completions", post(openai::completions::create))
        .route("/v1/chat/completions", post(openai::chat::create))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(openai::pooling::embeddings))
        .route("/v1/rerank", post(openai::pooling::rerank))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/memory", get(management::memory))
        .route("/models/load", post(management::load))
        .route("/models/unload", post(management::unload))
        .route("/models/sleep", post(management::sleep))
        .route("/models/wake", post(management::wake))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(access.clone(), access::check_key))
        .route("/health", get(health))
        .merge(page::routes())
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(access, access::check_host_and_origin))
        .layer(from_fn(anthropic::restate_failures))
        .layer(Extension(Arc::new(responses::Store::default())))
        .with_state(Arc::new(catalog));
    cors.into_iter().fold(routes, Router::layer)
}

async fn health(State(catalog): State<Arc<Catalog>>) -> Result<Json<Value>> {
    if let Some(fault) = catalog.engine.fault() {
        let message = format!("the device has failed: {fault}");
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    catalog
        .offers()
        .iter()
        .filter_map(|offer| offer.served())
        .try_for_each(|served| served.ensure_healthy())?;
    Ok(Json(json!({"status": "ok"})))
}

async fn unknown_route(uri: Uri) -> Failure {
    let path = uri.path();
    let is_meant = ["/api/", "/chat/", "/completions", "/embeddings", "/responses"];
    let hint = if is_meant.iter().any(|start| path.starts_with(start)) {
        "; OpenAI's API is served under /v1"
    } else {
        ""
    };
    Failure::new(StatusCode::NOT_FOUND, format!("there is no route {path}{hint}"))
}

async fn wrong_method(method: Method, uri: Uri) -> Failure {
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

/// Runs slow work, such as tokenizing, away from the thread that serves all connections.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| panicked())?
}

/// The same, unless the work is quicker than the change of threads.
async fn aside_if<T: Send + 'static>(
    slow: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if slow { aside(work).await } else { work() }
}

/// Runs work that may wait for minutes, such as a download, on a thread of its own. So it takes
/// no thread from the tokenizer, and does not keep the server from stopping.
async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    thread::Builder::new().spawn(move || _ = sender.send(work())).map_err(|error| {
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot start a thread: {error}"))
    })?;
    result.await.map_err(|_| panicked())?
}

/// Unique, and too long to guess.
fn fresh_id(prefix: &str) -> String {
    let half = || RandomState::new().hash_one(());
    format!("{prefix}{:016x}{:016x}", half(), half())
}

fn panicked() -> Failure {
    Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the request hit a bug")
}
