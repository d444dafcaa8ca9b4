//! Which handler answers which path, and the guards before it.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};

use super::{
    Access, Catalog, Failure, access, anthropic, management, metrics, openai, page, responses,
    tokens,
};

pub type Route = (&'static str, MethodRouter<Arc<Catalog>>);

/// Those that need the key, if there is one.
pub fn guarded() -> Vec<Route> {
    vec![
        ("/metrics", get(metrics::report)),
        ("/v1/models", get(openai::models::list)),
        ("/v1/models/{*name}", get(openai::models::retrieve)),
        ("/v1/completions", post(openai::completions::create)),
        ("/v1/chat/completions", post(openai::chat::create)),
        ("/v1/responses", post(responses::create)),
        ("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete)),
        ("/v1/messages", post(anthropic::create)),
        ("/v1/messages/count_tokens", post(anthropic::count_tokens)),
        ("/v1/embeddings", post(openai::pooling::embeddings)),
        ("/v1/rerank", post(openai::pooling::rerank)),
        ("/tokenize", post(tokens::tokenize)),
        ("/detokenize", post(tokens::detokenize)),
        ("/memory", get(management::memory)),
        ("/models/load", post(management::load)),
        ("/models/unload", post(management::unload)),
        ("/models/sleep", post(management::sleep)),
        ("/models/wake", post(management::wake)),
    ]
}

pub fn open() -> Vec<Route> {
    page::routes().chain([("/health", get(management::health))]).collect()
}

pub fn router(catalog: Catalog, access: Access) -> Router {
    let (cors, access) = (access.cors(), Arc::new(access));
    let routes = joined(guarded())
        .fallback(unknown_route)
        .layer(from_fn_with_state(access.clone(), access::check_key))
        .merge(joined(open()))
        .layer(from_fn_with_state(access, access::check_host_and_origin))
        .layer(from_fn(anthropic::restate_failures))
        .layer(Extension(Arc::new(responses::Store::default())))
        .with_state(Arc::new(catalog));
    cors.into_iter().fold(routes, Router::layer)
}

fn joined(routes: Vec<Route>) -> Router<Arc<Catalog>> {
    let add = |router: Router<_>, (path, handlers): Route| router.route(path, handlers);
    routes.into_iter().fold(Router::new(), add).method_not_allowed_fallback(wrong_method)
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
