//! Holds a backend's ops to a plain f64 reference, through the same interface that the engine uses.

mod families;
mod layers;
mod picks;
mod programs;
mod reference;
mod rig;

use super::Backend;
use crate::{Device, Result};

/// The result of one case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// How close it came, or how it failed.
    pub outcome: Result<String, String>,
}

/// Why a case failed.
struct Failure(String);

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self(error.to_string())
    }
}

type Verdict = Result<String, Failure>;

/// Runs one case under a name.
type Run<'a> = &'a mut dyn FnMut(String, &dyn Fn() -> Verdict);

/// Reports each case as it ends, and returns the description of the device.
pub fn check_device(
    device: Device,
    threads: Option<usize>,
    report: &mut dyn FnMut(Check),
) -> Result<String> {
    let backend = super::open(device, threads)?;
    check_backend(&*backend, &|_| true, report);
    Ok(backend.describe())
}

/// Runs the cases whose names are `wanted`.
pub(super) fn check_backend(
    backend: &dyn Backend,
    wanted: &dyn Fn(&str) -> bool,
    report: &mut dyn FnMut(Check),
) {
    let run: Run = &mut |name, case| {
        if wanted(&name) {
            report(Check { name, outcome: case().map_err(|f| f.0) });
        }
    };
    layers::check(backend, run);
    families::check(backend, run);
    picks::check(backend, run);
}

/// Passes an error of at most `limit`, and so never a NaN.
fn within(error: f64, limit: f64) -> Verdict {
    let text = format!("error {error:.1e}, limit {limit:.1e}");
    if error <= limit { Ok(text) } else { Err(Failure(text)) }
}

/// The highest of some errors, or NaN if any is.
fn worst(errors: impl IntoIterator<Item = f64>) -> f64 {
    errors.into_iter().fold(0.0, |worst, e| if e > worst || e.is_nan() { e } else { worst })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Stage, StageOptions, cpu};
    use crate::ops::{Element, Op, Program};

    fn failures(backend: &dyn Backend) -> Vec<Check> {
        failures_among(backend, &|_| true)
    }

    fn failures_among(backend: &dyn Backend, wanted: &dyn Fn(&str) -> bool) -> Vec<Check> {
        let mut checks = Vec::new();
        check_backend(backend, wanted, &mut |check| checks.push(check));
        checks.into_iter().filter(|check| check.outcome.is_err()).collect()
    }

    #[test]
    fn every_instruction_set_of_this_processor_conforms() {
        for backend in cpu::backends(3) {
            assert_eq!(failures(&*backend), [], "{}", backend.describe());
        }
    }

    /// For an emulator: every op, format and type of cache, but few shapes. A real processor gets
    /// all cases, above.
    #[test]
    #[cfg(target_arch = "aarch64")]
    #[ignore = "needs NEON with dot products"]
    fn neon_conforms() {
        let backend = cpu::backends(2).remove(0);
        assert!(backend.describe().contains("NEON"));
        let larger = [
            "576 by 160",
            "whole layers",
            "heads of 64",
            "20 on 1",
            "4 on 1",
            "12 on 2",
            "heads of 256",
            "512",
            "2,100 keys",
            "multiprocessors",
            "keys of 128",
            "72 experts",
            "50021 tokens",
        ];
        let wanted = |name: &str| !larger.iter().any(|part| name.contains(part));
        assert_eq!(failures_among(&*backend, &wanted), []);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn cuda_conforms() {
        assert_eq!(failures(&*crate::backend::open(Device::Cuda(0), None).unwrap()), []);
    }

    #[test]
    #[cfg(feature = "cuda")]
    #[ignore = "needs an NVIDIA GPU"]
    fn cuda_conforms_without_hoppers_kernels() {
        assert_eq!(failures(&*crate::backend::cuda::open_general().unwrap()), []);
    }

    /// A backend whose windows are one key too wide, and that picks from the head's padding.
    struct Sloppy(Box<dyn Backend>);

    impl Backend for Sloppy {
        fn describe(&self) -> String {
            self.0.describe()
        }

        fn is_invariant(&self) -> bool {
            true
        }

        fn cache_types(&self) -> &'static [Element] {
            self.0.cache_types()
        }

        fn device(&self) -> Device {
            self.0.device()
        }

        fn free_bytes(&self) -> Result<usize> {
            self.0.free_bytes()
        }

        fn prefix_cost(&self) -> f64 {
            self.0.prefix_cost()
        }

        fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
            let mut program = program.clone();
            program.groups.iter_mut().flat_map(|group| &mut group.window).for_each(|w| *w += 1);
            if let Some(Op::Head(head)) = program.ops.last_mut() {
                head.vocabulary = head.weight.rows;
            }
            self.0.prepare(&program, options)
        }
    }

    #[test]
    fn the_suite_notices_small_mistakes() {
        let (sloppy, mut failed) = (Sloppy(cpu::backends(2).remove(0)), Vec::<&&str>::new());
        let affected = ["window 19", "window 300", "draws, 403"];
        let run: Run = &mut |name, case| {
            failed.extend(affected.iter().filter(|&part| name.contains(part) && case().is_err()));
        };
        layers::check(&sloppy, run);
        picks::check(&sloppy, run);
        assert_eq!(failed, affected.each_ref());
    }
}
