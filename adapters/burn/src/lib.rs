#![doc = include_str!("../README.md")]

mod autodiff;
mod backends;
mod error;
mod module;
mod options;
mod plain;
mod problem;

pub use backends::is_fused;
#[cfg(feature = "wgpu")]
pub use backends::wgpu::wgpu_device;
use burn::Tensor;
pub use error::{Error, Result};
pub use module::{Attention, AttentionConfig};
pub use options::{Options, seed};

/// Attention over tensors of `[batch, heads, length, head size]`, with gradients.
///
/// Keys and values may have fewer heads than the queries, and values another head size. The types
/// are f32, f16 and bf16. A query that sees no key gives zeros.
///
/// # Panics
/// Burn's backward pass cannot return an error, so it panics if the device fails then.
pub fn attention(
    queries: Tensor<4>,
    keys: Tensor<4>,
    values: Tensor<4>,
    options: Options,
) -> Result<Tensor<4>> {
    let problem = problem::Problem::new([queries, keys, values], options)?;
    let device = problem.device();
    if is_fused(&device) {
        return backends::attend(problem);
    }
    static WARNING: std::sync::Once = std::sync::Once::new();
    WARNING.call_once(|| {
        log::warn!(
            "attention is not fused on {device:?}, only on `Device::flex()`, on CUDA, and on \
             wgpu after `orihon_burn::wgpu_device`"
        )
    });
    Ok(plain::attend(problem))
}
