//! Attention and paged-cache operations over your own buffers, on the CPU or a GPU.
//!
//! Describe the [`Attention`] and the [`Batch`], make a [`Plan`], and run it for each layer:
//!
#![doc = concat!("```\n", include_str!("../../examples/attention.rs"), "```")]
//!
//! [`Backward`] gives its gradients. A shape, type or block number that does not fit is an error
//! before anything is written.

mod backward;
mod batch;
mod blocks;
mod context;
mod description;
mod merge;
mod operands;
mod plan;
pub(crate) mod plans;
mod slots;
mod tensor;

pub use backward::{Backward, Gradients};
pub use batch::Batch;
pub use context::Context;
pub use description::Attention;
pub use operands::Operands;
pub use plan::Plan;
pub use slots::Slots;
pub use tensor::{Tensor, TensorMut};

use crate::error::require;
pub use crate::ops::attention::DataType;
