//! Reads a request's body, up to a limit.

use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use orihon::internal::Bytes;

use super::fields::Fields;
use super::{Failure, Result};

pub const MAX_BYTES: usize = 16 << 20;
/// Most clients see a refusal only after sending everything, so this much is read and dropped.
const MAX_DISCARDED_BYTES: usize = 256 << 20;
/// Up to here, parsing takes under a millisecond.
const QUICK_BYTES: usize = 64 << 10;

/// Taken as JSON whatever its content type, since `curl -d` sends another.
pub struct Body(Vec<u8>);

impl Body {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_slow_to_parse(&self) -> bool {
        self.len() > QUICK_BYTES
    }

    pub fn fields(&self) -> Result<Fields<'_>> {
        Fields::of_body(&self.0)
    }
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let mut chunks = request.into_body().into_data_stream();
        let (mut bytes, mut received) = (Vec::new(), 0);
        while received <= MAX_DISCARDED_BYTES
            && let Some(chunk) = chunks.next().await
        {
            let chunk = chunk.map_err(|error| {
                Failure::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}"))
            })?;
            received += chunk.len();
            if received <= MAX_BYTES {
                bytes.extend_from_slice(&chunk);
            }
        }
        if received > MAX_BYTES {
            let message = format!("the body is larger than the limit of {}", Bytes(MAX_BYTES));
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(Self(bytes))
    }
}
