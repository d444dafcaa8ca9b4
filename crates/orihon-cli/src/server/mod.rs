//! The HTTP server.
//!
//! An API translates a body's [`fields`] into an [`Order`](generation::Order), and the pieces of
//! its [`generation`] back into JSON.

mod access;
mod addressed;
mod anthropic;
mod body;
mod catalog;
mod constraints;
mod conversation;
mod failure;
mod fields;
mod generation;
mod loading;
mod management;
mod metrics;
mod offer;
mod openai;
mod page;
mod responses;
pub mod routes;
mod sampling;
mod stamps;
mod streaming;
mod threads;
mod tokens;
mod tools;
mod unsupported;

pub use access::Access;
pub use catalog::{Catalog, Rules};
use failure::{Failure, Result};
pub use offer::Offer;
use stamps::{fresh_id, unix_time};
use threads::{apart, aside, aside_if};
