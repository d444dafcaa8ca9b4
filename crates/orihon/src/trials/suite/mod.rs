//! The trials that every device has to pass.

mod blocks;
mod faults;
mod fp8;
#[cfg(feature = "cuda")]
mod graphs;
mod latent;
mod merges;
mod plans;
mod slots;
#[cfg(test)]
mod tests;
mod training;
mod wide;

use std::sync::{Mutex, mpsc};
use std::{iter, thread};

use super::{Case, Rig};
use crate::device::host;
use crate::{Error, Result};

const RANDOM_CASES: u64 = 96;
const MAX_WORKERS: usize = 16;

/// Says how close a rig came, or how it failed.
type Check = Box<dyn Fn(&Rig) -> Result<String> + Send>;
type Wanted<'a> = &'a (dyn Fn(&str) -> bool + Sync);
type Report<'a> = &'a mut dyn FnMut(String, Result<String>);

#[derive(Default)]
struct Trials(Vec<(String, Check)>);

impl Trials {
    fn add(&mut self, name: &str, check: impl Fn(&Rig) -> Result<String> + Send + 'static) {
        self.0.push((format!("attention, {name}"), Box::new(check)));
    }

    fn case(&mut self, name: &str, case: Case) {
        let describe = move |case: &Case, error| Error::device(format!("{error}, in {case:?}"));
        self.add(name, move |rig| case.check(rig).map_err(|error| describe(&case, error)));
    }

    fn run(self, rig: &Rig, wanted: Wanted, workers: usize, report: Report) {
        let waiting = Mutex::new(self.0.into_iter().filter(|(name, _)| wanted(name)));
        let (next, (sender, verdicts)) = (|| waiting.lock().ok()?.next(), mpsc::channel());
        let run = |(name, check): (_, Check)| (name, leaving_the_thread_alone(rig, check));
        thread::scope(|scope| {
            for sender in vec![sender; workers] {
                scope.spawn(move || iter::from_fn(next).map(run).try_for_each(|v| sender.send(v)));
            }
            verdicts.iter().for_each(|(name, verdict)| report(name, verdict));
        });
    }
}

/// Runs the trials whose names are `wanted`, and reports each as it ends. They run on several
/// threads, since most of a GPU's time goes to compiling their kernels.
pub fn check_attention(rig: &Rig, wanted: Wanted, report: Report) {
    let mut trials = Trials::default();
    let of_attention = [plans::add, faults::add, wide::add, fp8::add, latent::add, merges::add];
    for add in of_attention.into_iter().chain([slots::add, blocks::add, training::add]) {
        add(&mut trials);
    }
    for seed in 0..RANDOM_CASES {
        trials.case(&format!("seed {seed:02}"), Case::random(seed));
    }
    // A shader reaches 2 GiB of a buffer at most, and WGSL has no products in FP8.
    let is_beyond_wgpu =
        |name: &str| ["beyond 2^32", "Far", "FP8 products"].iter().any(|part| name.contains(part));
    trials.0.retain(|(name, _)| !(rig.is_wgpu() && is_beyond_wgpu(name)));
    trials.run(rig, wanted, host::cores().min(MAX_WORKERS), report);

    // A capture needs the stream to itself.
    #[cfg(feature = "cuda")]
    if let Some(card) = &rig.card {
        let mut trials = Trials::default();
        graphs::add(&mut trials, card);
        trials.run(rig, wanted, 1, report);
    }
}

/// A worker starts without a CUDA context, and no call may leave it one.
fn leaving_the_thread_alone(rig: &Rig, check: Check) -> Result<String> {
    let verdict = check(rig);
    #[cfg(feature = "cuda")]
    if rig.is_cuda() && !super::rig::cuda::current_context()?.is_null() {
        return Err(Error::device("the thread's current CUDA context changed"));
    }
    verdict
}
