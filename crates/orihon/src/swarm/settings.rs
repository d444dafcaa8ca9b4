//! How to reach a swarm.

use std::fmt;
use std::str::FromStr;

use libp2p::pnet::PreSharedKey;
use ring::rand::{SystemRandom, generate};

use crate::{Error, Result};

/// The secret that all members of a swarm share. Nobody else can connect to one.
///
/// It parses from what [`to_file_text`](Self::to_file_text) gives, which is also libp2p's format.
#[derive(Clone)]
pub struct SwarmKey(pub(super) PreSharedKey);

/// A key, and some members through which the others are found.
#[derive(Debug, Clone)]
#[must_use]
pub struct Swarm {
    pub(super) key: SwarmKey,
    pub(super) peers: Vec<String>,
    /// Only tests have another.
    pub(super) version: u32,
}

impl SwarmKey {
    /// A new one, from the system's random numbers.
    pub fn generate() -> Result<Self> {
        let random = generate(&SystemRandom::new());
        let random = random.map_err(|_| Error::device("the system gives no random numbers"))?;
        Ok(Self(PreSharedKey::new(random.expose())))
    }

    /// The secret itself.
    pub fn to_file_text(&self) -> String {
        self.0.to_key_file()
    }
}

impl FromStr for SwarmKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let key =
            Some(text).filter(|text| text.is_ascii()).and_then(|text| text.trim().parse().ok());
        key.map(Self)
            .ok_or_else(|| Error::invalid("this is no swarm key: `orihon keygen` makes one"))
    }
}

impl fmt::Debug for SwarmKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SwarmKey({})", self.0.fingerprint())
    }
}

impl Swarm {
    /// With no peers yet, as for its first worker.
    pub fn new(key: SwarmKey) -> Self {
        Self { key, peers: Vec::new(), version: super::wire::VERSION }
    }

    /// Adds a worker's `HOST:PORT`. One that is alive is enough, and the others are tried again.
    pub fn peer(mut self, address: impl Into<String>) -> Self {
        self.peers.push(address.into());
        self
    }

    pub(crate) fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }
}
