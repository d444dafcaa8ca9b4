//! The ids and times on replies.

use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

/// Unique, and too long to guess.
pub fn fresh_id(prefix: &str) -> String {
    let half = || RandomState::new().hash_one(());
    format!("{prefix}{:016x}{:016x}", half(), half())
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}
