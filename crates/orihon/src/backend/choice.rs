//! Which backend a device's name stands for.

#[cfg(feature = "cuda")]
pub(super) use super::cuda;
#[cfg(feature = "wgpu")]
pub(super) use super::wgpu;
use super::{Backend, cpu};
use crate::{Device, Result};

/// Opens `device`. `Auto` says why it passes over a GPU.
pub fn open(device: Device, threads: Option<usize>) -> Result<Box<dyn Backend>> {
    let threads = super::threads(threads)?;
    let cpu = || cpu::backends(threads).remove(0);
    match device {
        Device::Cpu => Ok(cpu()),
        Device::Cuda(number) => cuda::open(number, threads),
        Device::Wgpu(number) => wgpu::open(number, threads),
        Device::Auto => cuda::first_usable(threads).or_else(|no_cuda| {
            let other = wgpu::first_usable(threads);
            match &other {
                Ok(_) => tracing::info!("using wgpu: {no_cuda}"),
                Err(no_other) => tracing::info!("using the CPU: {no_other}, and {no_cuda}"),
            }
            other.or_else(|_| Ok(cpu()))
        }),
    }
}

/// Stands in for a backend in a build without it.
#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
macro_rules! absent {
    ($feature:ident, $name:literal) => {
        pub(super) mod $feature {
            use crate::backend::Backend;
            use crate::backend::survey::Finding;
            use crate::{Error, Result};

            const ABSENT: &str = concat!("this build of Orihon has no ", $name, " support");
            const ADVICE: &str = concat!("build it with the `", stringify!($feature), "` feature");

            pub fn open(_: usize, _: usize) -> Result<Box<dyn Backend>> {
                Err(Error::device(format!("{ABSENT}: {ADVICE}")))
            }

            pub fn first_usable(_: usize) -> Result<Box<dyn Backend>> {
                Err(Error::device(ABSENT))
            }

            pub fn survey() -> Vec<Finding> {
                let advice = Some(ADVICE.into());
                vec![Finding { subject: $name.into(), found: ABSENT.into(), advice }]
            }
        }
    };
}

#[cfg(not(feature = "cuda"))]
absent!(cuda, "CUDA");
#[cfg(not(feature = "wgpu"))]
absent!(wgpu, "wgpu");
