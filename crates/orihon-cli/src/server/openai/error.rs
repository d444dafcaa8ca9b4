//! OpenAI's shape of an error.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::server::Failure;

pub fn to_json(failure: &Failure) -> Value {
    let Failure { status, message, field, code, .. } = failure;
    let kind = match *status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::UNAUTHORIZED => "authentication_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": field, "code": code}})
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        // It goes along, so that another API can put it in its own shape.
        let json = Json(to_json(&self));
        (self.status, advice, Extension(self), json).into_response()
    }
}
