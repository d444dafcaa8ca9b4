//! `orihon doctor`: what this machine offers, and whether its kernels compute correctly.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use orihon::internal::{Check, Finding, Rig, check_attention, check_device, survey};

use crate::options::DeviceOptions;
use crate::terminal::print;

#[derive(Args)]
#[command(group(
    ArgGroup::new("for_check").args(["device", "threads"]).multiple(true).requires("check")
))]
pub struct Doctor {
    /// Also hold every kernel of --device to a plain reference
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    hardware: DeviceOptions,
}

impl Doctor {
    pub fn execute(self) -> Result<()> {
        let findings = survey();
        let width = findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
        for Finding { subject, found, advice } in findings {
            print(format_args!("{subject:width$}  {found}\n"))?;
            if let Some(advice) = advice {
                print(format_args!("{:width$}  {advice}\n", ""))?;
            }
        }
        if self.check { self.check_kernels() } else { Ok(()) }
    }

    fn check_kernels(&self) -> Result<()> {
        let (mut checks, mut failures) = (0, 0);
        let mut printed = print("\n");
        let mut report = |Check { name, outcome }| {
            checks += 1;
            failures += usize::from(outcome.is_err());
            let verdict = if outcome.is_ok() { "ok  " } else { "FAIL" };
            let (Ok(detail) | Err(detail)) = outcome;
            if printed.is_ok() {
                printed = print(format_args!("{verdict} {name}: {detail}\n"));
            }
        };
        let threads = self.hardware.threads.map(NonZeroUsize::get);
        let device = check_device(self.hardware.device, threads, &mut report)?;
        let rig = Rig::open(self.hardware.device, threads, true)?;
        check_attention(&rig, &|_| true, &mut |name, outcome| {
            report(Check { name, outcome: outcome.map_err(|error| error.to_string()) });
        });
        printed?;
        ensure!(failures == 0, "{failures} of {checks} checks failed on {device}");
        print(format_args!("All {checks} checks passed on {device}.\n"))
    }
}
