//! Orihon runs language models on a CPU or a GPU. Its [`attention`] kernels and its elastic
//! [`memory`] also serve other programs, and build without the `engine` feature.
//!
#![cfg_attr(
    feature = "engine",
    doc = concat!(
        "Load a [`Model`], give it a [`Request`], and read the [`Event`]s of its [`Answer`]:\n\n",
        "```no_run\n", include_str!("../examples/ask.rs"), "```"
    )
)]
// The layers below the engine have parts that only it uses. The default build finds dead code.
#![cfg_attr(
    not(all(feature = "swarm", feature = "cuda", feature = "wgpu")),
    allow(dead_code, unused_imports)
)]

pub mod attention;
mod backend;
mod bytes;
mod device;
mod error;
#[doc(hidden)]
pub mod internal;
mod lock;
pub mod memory;
mod ops;
#[cfg(test)]
mod testing;
mod threads;
mod trials;

#[cfg(feature = "engine")]
mod checkpoint;
#[cfg(feature = "engine")]
mod engine;
#[cfg(feature = "engine")]
mod grammar;
#[cfg(feature = "engine")]
mod model;
#[cfg(feature = "engine")]
mod schedule;
#[cfg(feature = "engine")]
mod text;

#[cfg(feature = "swarm")]
mod swarm;

pub use device::Device;
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "engine")]
pub use {
    checkpoint::Download,
    engine::{
        Answer, Engine, EngineBuilder, EngineMemory, Event, FinishReason, KvType, Model,
        ModelBuilder, ModelInfo, ModelMemory, Quantization, Request, Results, Speculation, Summary,
        Task, Texts, Token,
    },
    grammar::Constraint,
    text::{Effort, LastTurn, Message, Role, Tool, ToolCall, ToolChoice, ToolFormat},
};
#[cfg(feature = "swarm")]
pub use {
    engine::Worker,
    swarm::{Swarm, SwarmKey},
};
