//! Decodes the bytes as each message of the swarm's protocol. Any may be refused, none may panic or
//! exhaust memory, and what is taken has to survive another trip.

#![no_main]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../crates/orihon/src/error.rs"]
mod error;
#[path = "../../crates/orihon/src/lock.rs"]
mod lock;
#[path = "../../crates/orihon/src/ops/mod.rs"]
mod ops;
#[path = "../../crates/orihon/src/swarm/wire.rs"]
mod wire;

use error::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(message) = wire::decode::<T>(bytes) {
        let once = wire::encode(&message).unwrap();
        assert_eq!(wire::encode(&wire::decode::<T>(&once[4..]).unwrap()).unwrap(), once);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip::<wire::Frame>(bytes);
    round_trip::<wire::Reply>(bytes);
    round_trip::<wire::Card>(bytes);
});
