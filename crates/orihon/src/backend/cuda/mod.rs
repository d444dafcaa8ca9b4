//! The CUDA backend. Its kernels are compiled by NVRTC on first use, and need sm_80 or later.

mod attention;
mod compile;
mod growing;
mod hopper;
mod kernel;
mod leg;
mod library;
mod probe;
#[cfg(feature = "engine")]
mod stage;
#[cfg(test)]
mod tests;
mod upload;

pub use library::library;
#[cfg(all(test, feature = "engine"))]
pub use stage::open_general;
#[cfg(feature = "engine")]
pub use stage::{first_usable, open, survey};

use crate::device::cuda::Card;

/// What kernels are compiled and sized for.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most that one block may have.
    pub shared_bytes: usize,
    /// Whether to use the kernels that only Hopper runs.
    pub on_hopper: bool,
}

impl Target {
    #[cfg(test)]
    const H100: Self =
        Self { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10, on_hopper: true };

    fn of(card: &Card, hoppers_kernels: bool) -> Self {
        let Card { capability, multiprocessors, shared_bytes, .. } = *card;
        let on_hopper = hoppers_kernels && capability == 90;
        Self { capability, multiprocessors, shared_bytes, on_hopper }
    }

    /// Hopper's own instructions need the target with the suffix.
    fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability, if self.on_hopper { "a" } else { "" })
    }
}
