//! OpenAI's API, with vLLM's additions.

pub mod chat;
pub mod completions;
mod error;
mod logprobs;
pub mod messages;
pub mod models;
pub mod pooling;
mod reply;
pub mod settings;
pub mod unsupported;

pub use logprobs::token_name;
