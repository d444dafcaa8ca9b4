//! Times attention on random inputs.

#[cfg(feature = "cuda")]
mod events;
mod workloads;

use std::thread;
use std::time::{Duration, Instant};

pub use workloads::attention_workloads;

use super::case::{Staged, Training};
use super::{Case, Rig};
use crate::Result;
use crate::attention::Plan;
use crate::memory::timing::median;

const CPU_TIME: Duration = Duration::from_secs(1);
const LEAST_CPU_RUNS: usize = 5;

/// A row of the table.
#[derive(Debug, Clone)]
pub struct Workload {
    pub name: String,
    /// Only its shapes, types and options count. The numbers are normal ones.
    pub case: Case,
    pub call: Call,
}

/// What is timed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Run,
    RunAgain,
    /// On a GPU, the replay of a graph that captured a run.
    Replay,
    Backward,
}

#[derive(Debug, Clone)]
pub struct Measurement {
    /// The median of the runs.
    pub seconds: f64,
    /// Causal attention of equally many queries and keys counts half, and a backward pass two and a
    /// half forward ones, as in the papers.
    pub flops_per_second: f64,
    /// Of keys and values, each read once.
    pub bytes_per_second: f64,
    pub kernels: String,
}

/// Compiles the kernels of all `workloads` at once, which is quicker than each in its turn.
pub fn prepare_workloads(rig: &Rig, workloads: &[Workload]) {
    let kernels = |Workload { case, call, .. }: &Workload| {
        (case.attention(), case.form, case.longest().0 == 1, *call == Call::Backward)
    };
    thread::scope(|scope| {
        for (index, own @ Workload { case, call, .. }) in workloads.iter().enumerate() {
            if workloads[..index].iter().all(|earlier| kernels(earlier) != kernels(own)) {
                // Measuring it meets any error again.
                scope.spawn(|| drop(case.plan(rig)));
                scope.spawn(|| drop((*call == Call::Backward).then(|| case.backward(rig))));
            }
        }
    });
}

impl Workload {
    pub fn measure(&self, rig: &Rig) -> Result<Measurement> {
        let case = &self.case;
        let (mut plan, mut staged) = (case.plan(rig)?, Staged::with_noise(case, rig)?);
        let (times, kernels, passes) = if self.call == Call::Backward {
            let (mut backward, mut training) =
                (case.backward(rig)?, Training::new(case, rig, true)?);
            plan.run(staged.operands())?;
            let times =
                self.times(rig, &mut || backward.run(staged.saved(), training.gradients()))?;
            (times, backward.kernels(), 2.5)
        } else {
            let call = if self.call == Call::RunAgain { Plan::run_again } else { Plan::run };
            (self.times(rig, &mut || call(&mut plan, staged.operands()))?, plan.kernels(), 1.0)
        };
        let seconds = median(times);

        let halved = case.window == Case::CAUSAL && case.lengths.iter().all(|own| own.0 == own.1);
        let keys = case.lengths.iter().map(|(_, keys)| keys).sum();
        let bytes: usize =
            case.cache_layouts([1, keys, case.kv_heads]).iter().map(|l| l.end()).sum();
        Ok(Measurement {
            seconds,
            flops_per_second: case.products() as f64 * if halved { passes } else { 2.0 * passes }
                / seconds,
            bytes_per_second: bytes as f64 / seconds,
            kernels,
        })
    }

    fn times(&self, rig: &Rig, run: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        run()?;
        #[cfg(feature = "cuda")]
        if let Some(card) = &rig.card {
            return events::times(card, self.call, run);
        }
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < LEAST_CPU_RUNS || began.elapsed() < CPU_TIME {
            let start = Instant::now();
            run().and_then(|()| rig.finish())?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok(times)
    }
}
