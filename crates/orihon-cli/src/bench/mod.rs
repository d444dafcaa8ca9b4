//! `orihon bench`: measurements of speed.

mod attention;
mod memory;
mod model;
mod spread;
mod workload;

use anyhow::{Result, ensure};
use clap::Subcommand;
use clap::builder::RangedU64ValueParser;

#[derive(Subcommand)]
pub enum Bench {
    /// Prefill, decode and batch rates through the engine
    Model(model::ModelBench),
    /// Attention kernels on random inputs
    Attention(attention::AttentionBench),
    /// What the shared pool of memory costs, and what it gains
    Memory(memory::MemoryBench),
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        match self {
            Self::Model(bench) => bench.execute(),
            Self::Attention(bench) => bench.execute(),
            Self::Memory(bench) => bench.execute(),
        }
    }
}

fn count_from(least: u64) -> RangedU64ValueParser<usize> {
    (least..=1 << 24).into()
}

/// Each option comes with whether it was given, and the rows that use it.
fn refuse_unused<Row: PartialEq>(rows: &[Row], options: &[(&str, bool, &[Row])]) -> Result<()> {
    for (flag, given, users) in options {
        let used = users.iter().any(|row| rows.contains(row));
        ensure!(used || !given, "{flag} has no effect on the chosen --rows");
    }
    Ok(())
}
