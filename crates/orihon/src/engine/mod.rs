//! The public face of the engine: load a model, make requests, read their events.

mod answer;
mod builder;
mod calibration;
mod chat_options;
mod context;
mod driver;
mod event;
mod formats;
#[cfg(feature = "swarm")]
mod front;
mod handle;
mod info;
pub mod inspect;
mod model;
mod opening;
mod placing;
mod pooling;
mod prompt;
mod request;
mod speculation;
mod telling;
mod usage;
#[cfg(feature = "swarm")]
mod worker;

pub use answer::Answer;
pub use builder::{ModelBuilder, asleep, context_ceiling};
pub use event::{Event, FinishReason, Summary, Token};
pub use formats::{KvType, Quantization};
pub use handle::{Engine, EngineBuilder, simulate_fault};
pub use info::{ModelInfo, Task};
pub use model::{Model, default_temperature, wake_if_room};
pub use pooling::{MAX_TEXT_BYTES, Results, Texts};
pub use request::Request;
pub use speculation::Speculation;
pub use usage::{Activity, EngineMemory, ModelMemory, activity};
#[cfg(feature = "swarm")]
pub use worker::{Worker, fail_next_step};
