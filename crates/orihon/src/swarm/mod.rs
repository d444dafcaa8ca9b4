//! Workers that each hold some layers, and a chain of them as one stage.
//!
//! A front sends a step to each worker of its chain in turn, so workers never wait for each other,
//! and the front knows which one has failed. On each worker it has a session with blocks of its own,
//! which its scheduler numbers as it would a local cache's.

mod chain;
mod choice;
mod directory;
mod frames;
mod host;
mod link;
mod network;
mod node;
mod relay;
mod routes;
mod serving;
mod sessions;
mod settings;
#[cfg(test)]
mod tests;
mod turns;
mod wire;

pub use chain::Chain;
pub use host::{Host, Running, orders};
pub use node::Node;
pub use routes::least_covered;
pub use settings::{Swarm, SwarmKey};
pub use wire::{BLOCK_TOKENS, Card, Identity};
