//! Memory that is reserved as addresses and committed as it is used, on the host or an NVIDIA GPU.
//!
//! A [`Pool`] shares one limit among [`Client`]s, which reserve [`Region`]s and commit their pages.
//! Addresses never move, and dropping anything returns its memory:
//!
#![doc = concat!("```\n", include_str!("../../examples/memory.rs"), "```")]
//!
//! On CUDA it needs only the driver. Any thread may make any call, and its current context stays
//! as it was.

mod blocks;
mod client;
mod ledger;
mod pool;
mod region;
mod runs;
mod statistics;
#[cfg(test)]
mod tests;
pub(crate) mod timing;

pub(crate) use blocks::{BlockLayout, BlockStore};
pub(crate) use client::Charge;
pub use client::Client;
pub use pool::Pool;
pub use region::Region;
pub use statistics::Statistics;

pub use crate::device::Access;
