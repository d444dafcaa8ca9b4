//! The wgpu backend: shaders in WGSL, for Vulkan, Metal and DX12.

mod attention;
mod call;
mod kernel;
mod library;
mod shader;
#[cfg(feature = "engine")]
mod stage;
#[cfg(all(test, feature = "engine"))]
mod tests;

pub use library::library;
#[cfg(feature = "engine")]
pub use stage::{first_usable, open, survey};

use crate::device::wgpu::{Adapter, adapters, may_have_hardware};
use crate::{Error, Result};

/// The adapters that `auto` may take, the best first.
pub fn hardware() -> Result<Vec<Adapter>> {
    let mut all = if may_have_hardware() { adapters() } else { Vec::new() };
    all.retain(|adapter| !adapter.is_software());
    if all.is_empty() { Err(Error::device("wgpu finds no GPU")) } else { Ok(all) }
}
