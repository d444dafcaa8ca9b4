#![doc = include_str!("../README.md")]

mod attend;
mod cache;
mod device;
mod graph;
mod growing;
mod options;
mod views;

pub use attend::{attention, ragged_attention};
pub use cache::Cache;
pub use growing::CacheShape;
pub use options::Options;
pub use orihon::attention::Batch;
pub use orihon::memory::Pool;

/// A scheduler has to tell a full pool from a mistake, and Candle's own kinds have none for it.
fn wrap(error: orihon::Error) -> candle_core::Error {
    if error.kind() == orihon::ErrorKind::OutOfMemory {
        return std::io::Error::new(std::io::ErrorKind::OutOfMemory, error).into();
    }
    candle_core::Error::wrap(error)
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            candle_core::bail!($($message)+)
        }
    };
}
use require;
