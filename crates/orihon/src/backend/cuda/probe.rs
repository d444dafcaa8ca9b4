//! Decides whether a GPU can be used, and says what to install if not.

use super::compile::Nvrtc;
use crate::device::cuda::{self, Card};
use crate::{Error, Result};

const OLDEST_CAPABILITY: u32 = 80;
const OLDEST_CUDA: u32 = 12;

pub const DRIVER_ADVICE: &str =
    "install an NVIDIA driver of version 525 or later, and check that `nvidia-smi` lists the GPU";
pub const LIBRARY_ADVICE: &str = "install the CUDA toolkit (12 or 13, no newer than the driver), \
     or NVIDIA's Python wheels `nvidia-cuda-nvrtc` and `nvidia-cublas`. Unless they are in this \
     program's own Python environment, set CUDA_HOME to their folder `nvidia/cu13`";

/// What is installed.
#[derive(Debug, Clone)]
pub struct Installation {
    /// The driver's CUDA version, as 13020 for 13.2.
    pub driver: u32,
    pub cards: Vec<Card>,
    pub nvrtc: Option<Nvrtc>,
}

impl Installation {
    pub fn find() -> Result<Self> {
        let (driver, cards) = cuda::cards().map_err(|cause| advise(cause, DRIVER_ADVICE))?;
        Ok(Self { driver, cards, nvrtc: Nvrtc::find() })
    }

    /// The card with this number and its compiler, or why it cannot be used.
    pub fn approve(&self, number: usize) -> Result<(&Card, &Nvrtc)> {
        let card = self.cards.get(number).ok_or_else(|| {
            Error::device(format!(
                "there is no cuda:{number}: the driver sees {} GPU(s)",
                self.cards.len()
            ))
        })?;
        let (name, capability, driver) = (&card.name, card.capability, self.driver / 1000);
        if capability < OLDEST_CAPABILITY {
            let cause = format!(
                "{name} is sm_{capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
            );
            return Err(Error::device(cause));
        }
        if driver < OLDEST_CUDA {
            return Err(advise(format!("the driver supports only CUDA {driver}"), DRIVER_ADVICE));
        }
        let nvrtc = self.nvrtc.as_ref();
        self.approve_library("NVRTC", nvrtc.map(|nvrtc| nvrtc.version.0))?;
        let able = nvrtc.filter(|nvrtc| nvrtc.capabilities.contains(&capability));
        let too_old = || {
            advise(format!("this NVRTC is too old for {name} (sm_{capability})"), LIBRARY_ADVICE)
        };
        Ok((card, able.ok_or_else(too_old)?))
    }

    /// `major` is the CUDA version of the library, if it was found.
    pub fn approve_library(&self, name: &str, major: Option<u32>) -> Result<()> {
        let driver = self.driver / 1000;
        let cause = match major {
            None => format!("{name} was not found"),
            Some(major) if (OLDEST_CUDA..=driver).contains(&major) => return Ok(()),
            Some(major) => format!("{name} is of CUDA {major}, and the driver of CUDA {driver}"),
        };
        Err(advise(cause, LIBRARY_ADVICE))
    }
}

fn advise(cause: impl std::fmt::Display, advice: &str) -> Error {
    Error::device(format!("{cause}. To use CUDA, {advice}"))
}
