//! Why a request failed, in the words of no particular API.

use std::fmt;

use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use orihon::{ErrorKind, internal};

/// Messages quote parts of the request, which may be of any size.
const MAX_MESSAGE_BYTES: usize = 1000;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, Clone)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    pub field: Option<String>,
    pub code: Option<&'static str>,
    /// The tokens of a prompt that is too long, and the most that would fit.
    pub overflow: Option<[usize; 2]>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.replace_range(message.floor_char_boundary(MAX_MESSAGE_BYTES).., "...");
        }
        Self { status, message, field: None, code: None, overflow: None }
    }

    /// A bad field. `problem` goes on from its name, as in "is required".
    pub fn invalid(field: &str, problem: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{field} {}", problem.as_ref())).in_field(field)
    }

    pub fn bug() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request hit a bug")
    }

    pub fn in_field(self, field: &str) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<PathRejection> for Failure {
    fn from(error: PathRejection) -> Self {
        Self::new(error.status(), error.body_text())
    }
}

impl From<orihon::Error> for Failure {
    fn from(error: orihon::Error) -> Self {
        let with_status = |status| Self::new(status, error.to_string());
        match error.kind() {
            ErrorKind::InvalidInput => with_status(StatusCode::BAD_REQUEST),
            ErrorKind::ContextLength => {
                let failure =
                    with_status(StatusCode::BAD_REQUEST).with_code("context_length_exceeded");
                Self { overflow: internal::overflow(&error), ..failure }
            }
            ErrorKind::OutOfMemory | ErrorKind::Unavailable => {
                with_status(StatusCode::SERVICE_UNAVAILABLE)
            }
            _ => with_status(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}
