//! Keeps slow work off the one thread that serves all connections.

use std::thread;

use axum::http::StatusCode;
use tokio::sync::oneshot;

use super::{Failure, Result};

/// Runs work such as tokenizing on one of a few threads.
pub async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Failure::bug())?
}

/// The same, unless the work is quicker than the change of threads.
pub async fn aside_if<T: Send + 'static>(
    slow: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if slow { aside(work).await } else { work() }
}

/// Runs work that may wait for minutes, such as a download, on a thread of its own. So it takes
/// no thread from the tokenizer, and does not keep the server from stopping.
pub async fn apart<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = oneshot::channel();
    thread::Builder::new().spawn(move || _ = sender.send(work())).map_err(|error| {
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot start a thread: {error}"))
    })?;
    result.await.map_err(|_| Failure::bug())?
}
