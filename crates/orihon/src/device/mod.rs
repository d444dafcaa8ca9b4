//! Handles on the hardware, and its virtual-memory calls.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod host;
mod pages;
mod tally;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::fmt;
use std::str::FromStr;

pub use pages::{Access, AddressSpace, Addresses};
pub use tally::Tally;

use crate::{Error, Result};

/// Where a model runs. Parses from `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `wgpu:N`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first usable CUDA GPU, or else a real GPU through wgpu, or else the CPU.
    #[default]
    Auto,
    /// The host's processors.
    Cpu,
    /// The CUDA GPU with this number.
    Cuda(usize),
    /// The adapter with this number, through Vulkan, Metal or DX12. Discrete GPUs come first, and
    /// software last.
    Wgpu(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, number) = text.split_once(':').unwrap_or((text, "0"));
        match (text, kind, number.parse()) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            (_, "cuda", Ok(number)) => Ok(Self::Cuda(number)),
            (_, "wgpu", Ok(number)) => Ok(Self::Wgpu(number)),
            _ => Err(Error::invalid(format!(
                "unknown device {text:?}: use auto, cpu, cuda, cuda:N, wgpu or wgpu:N"
            ))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
            Self::Wgpu(number) => write!(f, "wgpu:{number}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_parse_as_they_print() {
        for device in [Device::Auto, Device::Cpu, Device::Cuda(3)] {
            assert_eq!(device.to_string().parse(), Ok(device));
        }
        assert_eq!("cuda".parse(), Ok(Device::Cuda(0)));
        for text in ["", "gpu", "cuda:", "cuda:-1"] {
            assert!(text.parse::<Device>().unwrap_err().to_string().contains("cuda:N"));
        }
    }
}
