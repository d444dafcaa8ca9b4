//! What fronts and workers tell each other, in postcard's encoding.
//!
//! It carries the types of `ops` as they are. A change to any of them needs another `VERSION`.

use std::ops::Range;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ops::{Move, Outcome, Step};

pub const VERSION: u32 = 3;
pub const MAX_FRAME_BYTES: usize = 128 << 20;
/// In a front's block. Every backend's own divide it.
pub const BLOCK_TOKENS: usize = 64;

/// What a front and its workers have to agree on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub digest: [u8; 32],
    pub quantization: String,
    pub pooling: String,
    pub vocabulary: usize,
}

/// What a worker says of itself, each time that it is asked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub identity: Identity,
    /// `None` while it chooses them.
    pub layers: Option<Range<usize>>,
    /// `None` while it loads them.
    pub offer: Option<Offer>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub step_rows: usize,
    pub step_entries: usize,
    /// The longest sequence that it has room for, and the tokens of all together.
    pub context: usize,
    pub cache_tokens: usize,
    /// Of those, what no front holds now.
    pub free_tokens: usize,
    /// For one token of one sequence.
    pub step_time: Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// A front's for as long as it runs.
    pub session: u64,
    /// Counts the chains that it has had.
    pub epoch: u32,
    /// Counts the frames of this epoch. The first makes the state that the others need.
    pub position: u64,
    pub request: Request,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// As `Stage::resize_cache`, for all groups of the whole model.
    Resize {
        blocks: Vec<usize>,
        moves: Vec<Move>,
    },
    Step(Step),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Resized,
    Full,
    Done(Vec<Outcome>),
    /// It has no state at this session, epoch and position.
    Missing,
    /// The session is over.
    Failed(String),
}

impl Identity {
    /// How a worker's differs from this one, if it does.
    pub fn objection(&self, other: &Self) -> Option<String> {
        let Self { digest, quantization, pooling, vocabulary } = other;
        if *digest != self.digest {
            Some("has other weights, or another config".into())
        } else if *quantization != self.quantization {
            Some(format!("has the quantisation {quantization:?}, and not {:?}", self.quantization))
        } else if *pooling != self.pooling {
            Some(format!("has the pooling {pooling:?}, and not {:?}", self.pooling))
        } else {
            let problem = || format!("has {vocabulary} tokens, and not {}", self.vocabulary);
            (*vocabulary != self.vocabulary).then(problem)
        }
    }
}

/// A frame: its length in four bytes, and then the message.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(|error| error.to_string())?;
    let length = length((bytes.len() - 4).try_into().unwrap_or(u32::MAX))? as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

pub fn length(stated: u32) -> Result<usize, String> {
    let length = Some(stated as usize).filter(|&length| length <= MAX_FRAME_BYTES);
    length
        .ok_or_else(|| format!("a frame of {stated} bytes is over the limit of {MAX_FRAME_BYTES}"))
}

/// What follows a frame's length.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Ok(message),
        Ok(_) => Err("a frame is longer than its message".into()),
        Err(error) => Err(format!("a frame is malformed: {error}")),
    }
}
