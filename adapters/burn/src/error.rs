//! The one error type.

use std::fmt;

/// With this crate's error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An argument that does not fit, which the message names, or a failure of the device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(pub(crate) String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<orihon::Error> for Error {
    fn from(error: orihon::Error) -> Self {
        Self(error.to_string())
    }
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error(format!($($message)+)));
        }
    };
}
pub(crate) use require;
