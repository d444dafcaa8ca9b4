//! Backends run whole steps of a program, and attention over other programs' buffers. They know no
//! model family.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod backward;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod library;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod staging;
#[cfg(feature = "wgpu")]
pub mod wgpu;

#[cfg(feature = "engine")]
mod bounds;
#[cfg(feature = "engine")]
mod choice;
#[cfg(feature = "engine")]
pub mod conformance;
#[cfg(feature = "engine")]
mod needs;
#[cfg(feature = "engine")]
mod part;
#[cfg(all(feature = "engine", any(feature = "cuda", feature = "wgpu")))]
mod readers;
#[cfg(feature = "engine")]
mod shared;
#[cfg(feature = "engine")]
mod split;
#[cfg(feature = "engine")]
mod stage;
#[cfg(all(feature = "engine", any(feature = "cuda", feature = "wgpu")))]
mod support;
#[cfg(feature = "engine")]
pub mod survey;

#[cfg(feature = "engine")]
pub use {
    choice::open,
    needs::Needs,
    part::Part,
    split::Split,
    stage::{Backend, Footprint, Kept, Stage, StageOptions},
};

use crate::device::host;
use crate::{Error, Result};

const MAX_THREADS: usize = 1024;

/// The number of threads that was asked for, or one for each core.
pub fn threads(wanted: Option<usize>) -> Result<usize> {
    match wanted.unwrap_or_else(|| host::cores().min(MAX_THREADS)) {
        threads @ 1..=MAX_THREADS => Ok(threads),
        other => {
            Err(Error::invalid(format!("threads must be from 1 to {MAX_THREADS}, not {other}")))
        }
    }
}
