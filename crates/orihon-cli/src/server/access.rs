//! Who may use the server.
//!
//! Any page can make its visitor's browser send a request here, but the browser then adds `Origin`.
//! A page can also point its own name at this machine, and is then its own origin, but `Host` shows
//! that name.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use clap::Args;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::{Failure, Result};

/// Nobody can register a name under these.
const PRIVATE_SUFFIXES: [&str; 3] = [".localhost", ".local", ".internal"];

#[derive(Args, Default)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// Ask for this key on all routes but /health and the web page's files
    #[arg(long, value_name = "KEY", env = "ORIHON_API_KEY", hide_env_values = true)]
    #[arg(value_parser = parse_key)]
    api_key: Option<String>,
    /// Let web pages of this origin use the server, such as https://example.com, or * for all
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin)]
    allow_origin: Vec<HeaderValue>,
    /// Without a key, also answer to this public name, or to any with *
    #[arg(long, value_name = "NAME", value_parser = parse_host)]
    allow_host: Vec<String>,
}

fn parse_key(text: &str) -> std::result::Result<String, &'static str> {
    let is_sendable = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_sendable.then(|| text.into()).ok_or("expected printable ASCII without spaces")
}

fn parse_origin(text: &str) -> std::result::Result<HeaderValue, &'static str> {
    let text = text.trim_end_matches('/').to_ascii_lowercase();
    let is_origin =
        text.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/");
    let value = text.parse().ok().filter(|_| is_origin || text == "*");
    value.ok_or("expected a scheme and a host, such as https://example.com, or *")
}

fn parse_host(text: &str) -> std::result::Result<String, &'static str> {
    let is_name = text == "*" || text.parse::<Authority>().is_ok_and(|name| name.host() == text);
    is_name.then(|| text.into()).ok_or("expected a name without a scheme or a port, or *")
}

impl Access {
    pub fn has_key(&self) -> bool {
        self.api_key.is_some()
    }

    pub fn known_as(mut self, name: String) -> Self {
        self.allow_host.push(name);
        self
    }

    pub(super) fn cors(&self) -> Option<CorsLayer> {
        let origins = match &self.allow_origin[..] {
            [] => return None,
            listed if listed.iter().any(|origin| origin == "*") => AllowOrigin::any(),
            listed => AllowOrigin::list(listed.to_vec()),
        };
        let layer = CorsLayer::new().allow_origin(origins).allow_private_network(true);
        let layer = layer
            .allow_methods(AllowMethods::mirror_request())
            .expose_headers([header::RETRY_AFTER]);
        Some(layer.allow_headers(AllowHeaders::mirror_request()))
    }

    fn knows(&self, host: &str) -> bool {
        let Ok(host) = host.parse::<Authority>() else { return false };
        let name = host.host().trim_matches(['[', ']']).to_ascii_lowercase();
        name.parse::<IpAddr>().is_ok()
            || !name.contains('.')
            || PRIVATE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
            || self.allow_host.iter().any(|known| known == "*" || known.eq_ignore_ascii_case(&name))
    }
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into())
}

pub async fn check_host_and_origin(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let refusal = |message| Err(Failure::new(StatusCode::FORBIDDEN, message));
    let [host, origin] = [header::HOST, header::ORIGIN].map(|name| text(request.headers(), name));
    // A page that borrows the server's address still lacks the key.
    if let Some(host) = host.as_ref().filter(|host| !access.has_key() && !access.knows(host)) {
        return refusal(format!(
            "this server does not answer to {host:?}: it needs --allow-host or --api-key"
        ));
    }
    if let Some(origin) = origin {
        let is_own = origin.split_once("://").is_some_and(|(_, own)| Some(own) == host.as_deref());
        if !is_own && !access.allow_origin.iter().any(|known| known == "*" || *known == origin) {
            return refusal(format!(
                "a web page of {origin:?} may not use this server: it needs --allow-origin"
            ));
        }
    }
    Ok(next.run(request).await)
}

pub async fn check_key(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let headers = request.headers();
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key.trim_ascii())
    });
    let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
    if access.api_key.as_ref().is_some_and(|key| !given.any(|given| is_key(given, key.as_bytes())))
    {
        let message =
            "the key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key`";
        return Err(Failure::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"));
    }
    Ok(next.run(request).await)
}

/// Its time depends on the length of `given` alone.
fn is_key(given: &[u8], key: &[u8]) -> bool {
    let repeated = Vec::from_iter((0..given.len()).map(|at| key[at % key.len()]));
    (given.ct_eq(&repeated) & given.len().ct_eq(&key.len())).into()
}
