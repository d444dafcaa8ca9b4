//! What the engine needs beyond the attention library, and the survey of it all.

use super::blas;
use crate::backend::cuda::compile::Nvrtc;
use crate::backend::cuda::probe::{DRIVER_ADVICE, Installation, library_advice};
use crate::backend::survey::Finding;
use crate::bytes::Bytes;
use crate::device::cuda::libraries::{CUBLAS_LT, Library, NVRTC};
use crate::device::cuda::{self, Card};
use crate::{Error, Result};

/// Like [`Installation::approve`]. `cublas_lt` is its version.
pub fn approve(
    installation: &Installation,
    cublas_lt: Option<(u32, u32)>,
    number: usize,
) -> Result<(&Card, &Nvrtc)> {
    let (card, nvrtc) = installation.approve(number)?;
    if !card.has_virtual_memory {
        return Err(Error::device(format!("the driver offers no virtual memory on {}", card.name)));
    }
    installation.approve_library("cuBLAS (libcublasLt)", cublas_lt).map(|()| (card, nvrtc))
}

pub fn survey() -> Vec<Finding> {
    let finding = |subject: &str, found: Result<String, String>, advice: &str| Finding {
        subject: subject.into(),
        advice: found.is_err().then(|| advice.into()),
        found: found.unwrap_or_else(|cause| cause),
    };
    let driver = cuda::cards();
    let driver_found = driver.as_ref().map(|(v, _)| format!("CUDA {}.{}", v / 1000, v % 1000 / 10));
    let mut findings =
        vec![finding("NVIDIA driver", driver_found.map_err(Error::to_string), DRIVER_ADVICE)];
    // A driver that is yet to be installed will be a new one.
    let (driver, cards) = driver.unwrap_or((u32::MAX, Vec::new()));
    let (installation, cublas_lt) = (Installation::with(driver, cards), blas::version(driver));
    let library = |name, library: &Library, version: Option<(u32, u32)>| {
        let found = version.zip(library.chosen());
        let found = found.map(|((a, b), copy)| format!("{a}.{b}, from {}", copy.path.display()));
        finding(name, found.ok_or_else(|| "not found".into()), &library_advice(driver))
    };
    findings.push(library("NVRTC", &NVRTC, installation.nvrtc.as_ref().map(|own| own.version)));
    findings.push(library("cuBLASLt", &CUBLAS_LT, cublas_lt));
    findings.extend(installation.cards.iter().map(|card| Finding {
        subject: format!("cuda:{}", card.number),
        found: format!("{}, sm_{}, {}", card.name, card.capability, Bytes(card.memory_bytes)),
        advice: approve(&installation, cublas_lt, card.number).err().map(|error| error.to_string()),
    }));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(change: impl FnOnce(&mut Installation, &mut Option<(u32, u32)>)) -> String {
        let card = Card {
            number: 0,
            name: "Card".into(),
            capability: 90,
            memory_bytes: 1 << 30,
            multiprocessors: 10,
            shared_bytes: 1 << 16,
            has_virtual_memory: true,
        };
        let nvrtc = Some(Nvrtc { version: (13, 0), capabilities: vec![75, 80, 90] });
        let mut installation = Installation { driver: 13_000, cards: vec![card], nvrtc };
        let mut cublas_lt = Some((12, 8));
        assert!(approve(&installation, cublas_lt, 0).is_ok());
        change(&mut installation, &mut cublas_lt);
        approve(&installation, cublas_lt, 0).unwrap_err().to_string()
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let cases = [
            (refusal(|i, _| i.cards.clear()), "no cuda:0"),
            (refusal(|i, _| i.cards[0].capability = 75), "sm_75, and the kernels need sm_80"),
            (refusal(|i, _| i.cards[0].capability = 120), "NVRTC is too old for Card (sm_120)"),
            (refusal(|i, _| i.cards[0].has_virtual_memory = false), "no virtual memory"),
            (
                refusal(|i, _| i.driver = 11_080),
                "only CUDA 11. To use CUDA, install an NVIDIA driver",
            ),
            (refusal(|i, _| i.driver = 12_080), "NVRTC is 13.0, and the driver of CUDA 12"),
            (refusal(|i, _| i.driver = 12_080), "`nvidia-cuda-nvrtc-cu12`"),
            (refusal(|i, _| i.nvrtc.as_mut().unwrap().version = (12, 0)), "NVRTC is 12.0"),
            (
                refusal(|i, _| i.nvrtc = None),
                "NVRTC was not found. To use CUDA, install the CUDA toolkit",
            ),
            (refusal(|_, cublas_lt| *cublas_lt = None), "cuBLAS (libcublasLt) was not found"),
        ];
        for (message, cause) in cases {
            assert!(message.contains(cause), "{message}");
        }
    }
}
