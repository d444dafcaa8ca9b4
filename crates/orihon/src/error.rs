//! The one error type.

use std::fmt;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong and, where there is one, the remedy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    overflow: Option<[usize; 2]>,
}

/// The class of an [`Error`], for programs that react to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a request is invalid.
    InvalidInput,
    /// The prompt, with the tokens asked for, does not fit the model's context.
    ContextLength,
    /// The checkpoint is missing, broken or of a kind that is not supported.
    Checkpoint,
    /// The model or its cache does not fit in memory.
    OutOfMemory,
    /// The device is absent, or it failed while computing.
    Device,
    /// No chain of workers can compute the model now.
    Unavailable,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), overflow: None }
    }

    pub(crate) fn too_long(message: String, tokens: usize, most: usize) -> Self {
        Self { overflow: Some([tokens, most]), ..Self::new(ErrorKind::ContextLength, message) }
    }

    pub(crate) fn reworded(self, message: impl FnOnce(&Self) -> String) -> Self {
        Self { message: message(&self), ..self }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn checkpoint(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Checkpoint, message)
    }

    pub(crate) fn out_of_memory(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn asleep() -> Self {
        Self::invalid("the stage is not awake")
    }

    pub(crate) fn device(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Device, message)
    }
}

/// The tokens of a prompt that is too long, and the most that it could have had.
pub fn overflow(error: &Error) -> Option<[usize; 2]> {
    error.overflow
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Refuses invalid input with a message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
