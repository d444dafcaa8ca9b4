//! The tokens that a draw may give, which need not be known when its step is submitted.

use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// It is worked out when it is first read. A stage reads it only once all earlier steps have been
/// waited for, since it depends on their tokens.
#[derive(Clone)]
pub struct Mask(Arc<LazyLock<Arc<Allowed>, Work>>);

type Work = Box<dyn FnOnce() -> Arc<Allowed> + Send>;

/// The default allows every token.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowed {
    /// A bit for each token, of which at least one is set; or none at all for every token.
    pub bits: Vec<u32>,
    /// Only the scheduler reads it.
    #[serde(skip)]
    pub ending: Option<Ending>,
}

/// Why a sequence ends with a draw, whatever that gives.
#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Complete,
    /// With the cause.
    Stuck(String),
}

impl Mask {
    pub fn new(work: impl FnOnce() -> Arc<Allowed> + Send + 'static) -> Self {
        Self(Arc::new(LazyLock::new(Box::new(work))))
    }

    pub fn read(&self) -> &Allowed {
        &self.0
    }
}

impl Allowed {
    /// The bits of the 32 tokens from `32 * index` on.
    pub fn word(&self, index: usize) -> u32 {
        self.bits.get(index).copied().unwrap_or(if self.bits.is_empty() { !0 } else { 0 })
    }

    pub fn has(&self, token: u32) -> bool {
        self.word(token as usize / 32) >> (token % 32) & 1 == 1
    }
}

impl Serialize for Mask {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.read().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Mask {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Allowed::deserialize(deserializer).map(|allowed| Self::new(|| allowed.into()))
    }
}

impl PartialEq for Mask {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mask")
    }
}
