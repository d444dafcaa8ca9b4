//! OpenAI's API, with vLLM's additions.

pub mod chat;
pub mod completions;
mod error;
mod logprobs;
pub mod messages;
pub mod models;
pub mod pooling;
mod reply;
mod settings;

pub use logprobs::token_name;
