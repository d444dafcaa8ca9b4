//! Decides whether a GPU can be used, and says what to install if not.

use super::compile::Nvrtc;
use crate::device::cuda::{self, Card};
use crate::{Error, Result};

const OLDEST_CAPABILITY: u32 = 80;
const OLDEST_DRIVER: u32 = 12;
/// NVRTC 12.0 lacks vector atomics, and FP8 on sm_89.
const OLDEST_LIBRARIES: (u32, u32) = (12, 1);

pub const DRIVER_ADVICE: &str =
    "install an NVIDIA driver of version 525 or later, and check that `nvidia-smi` lists the GPU";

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
        Ok(Self::with(driver, cards))
    }

    pub fn with(driver: u32, cards: Vec<Card>) -> Self {
        let nvrtc = Nvrtc::find(|nvrtc| {
            let knows = |card: &Card| {
                card.capability < OLDEST_CAPABILITY || nvrtc.capabilities.contains(&card.capability)
            };
            suits(nvrtc.version, driver) && cards.iter().all(knows)
        });
        Self { driver, cards, nvrtc }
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
        if driver < OLDEST_DRIVER {
            return Err(advise(format!("the driver supports only CUDA {driver}"), DRIVER_ADVICE));
        }
        let nvrtc = self.nvrtc.as_ref();
        self.approve_library("NVRTC", nvrtc.map(|nvrtc| nvrtc.version))?;
        let able = nvrtc.filter(|nvrtc| nvrtc.capabilities.contains(&capability));
        let too_old = || {
            let cause = format!("this NVRTC is too old for {name} (sm_{capability})");
            advise(cause, &library_advice(self.driver))
        };
        Ok((card, able.ok_or_else(too_old)?))
    }

    /// `version` is `None` if the library was not found.
    pub fn approve_library(&self, name: &str, version: Option<(u32, u32)>) -> Result<()> {
        let cause = match version {
            None => format!("{name} was not found"),
            Some(version) if suits(version, self.driver) => return Ok(()),
            Some((major, minor)) => {
                format!("{name} is {major}.{minor}, and the driver of CUDA {}", self.driver / 1000)
            }
        };
        Err(advise(cause, &library_advice(self.driver)))
    }
}

/// Whether a library of this version can be used.
pub fn suits(version: (u32, u32), driver: u32) -> bool {
    version >= OLDEST_LIBRARIES && version.0 <= driver / 1000
}

pub fn library_advice(driver: u32) -> String {
    let (toolkit, suffix) = if driver < 13_000 { ("12.1 to 12.9", "-cu12") } else { ("13", "") };
    format!(
        "install the CUDA toolkit {toolkit}, or NVIDIA's Python wheels `nvidia-cuda-nvrtc{suffix}` \
         and `nvidia-cublas{suffix}`. Unless those are in this program's own Python environment, \
         add their `lib` folders to LD_LIBRARY_PATH"
    )
}

fn advise(cause: impl std::fmt::Display, advice: &str) -> Error {
    Error::device(format!("{cause}. To use CUDA, {advice}"))
}
