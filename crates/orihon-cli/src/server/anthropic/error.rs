//! Anthropic's shape of an error.

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::server::Failure;

pub fn to_json(failure: &Failure) -> Value {
    let kind = match failure.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    // Agents shorten their history on these very words.
    let too_long = |[tokens, most]: [usize; 2]| {
        format!("prompt is too long: {tokens} tokens > {most} maximum")
    };
    let message = failure.overflow.map_or_else(|| failure.message.clone(), too_long);
    json!({"type": "error", "error": {"type": kind, "message": message}})
}

/// On this API's routes, whichever layer the failure came from.
pub async fn restate_failures(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let response = next.run(request).await;
    match response.extensions().get().filter(|_| is_ours).map(to_json) {
        Some(json) => {
            let mut head = response.into_parts().0;
            head.headers.remove(axum::http::header::CONTENT_LENGTH);
            (head, Json(json)).into_response()
        }
        None => response,
    }
}
