//! What this machine has for Orihon to run on.

use super::choice::{cuda, wgpu};
use super::cpu;
use crate::bytes::Bytes;
use crate::device::host;

/// One thing that was looked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    /// What was looked for.
    pub subject: String,
    /// What is there.
    pub found: String,
    /// How to get what is missing.
    pub advice: Option<String>,
}

/// Looks for processors, memory, GPUs and their libraries.
pub fn survey() -> Vec<Finding> {
    let host = [
        ("Processor", cpu::backends(host::cores())[0].describe()),
        ("Memory", format!("{} available", Bytes(host::available_bytes()))),
    ];
    let host =
        host.map(|(subject, found)| Finding { subject: subject.into(), found, advice: None });
    host.into_iter().chain(cuda::survey()).chain(wgpu::survey()).collect()
}
