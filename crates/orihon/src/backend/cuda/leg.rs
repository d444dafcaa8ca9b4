//! The kernels and the memory that each path of attention needs, and their launches.

use std::sync::Arc;

use super::attention::{Launch, Route, Work};
use super::growing::Growing;
use super::kernel::Kernel;
use super::upload::Uploaded;
use crate::Result;
use crate::backend::library::Inputs;
use crate::device::cuda::Stream;
use crate::ops::attention::{Operands, Variant};

#[derive(Default)]
pub struct Leg {
    pub kernels: Vec<Arc<Kernel>>,
    pub scratch: Growing,
    pub counters: Growing,
}

/// Launches the paths that have work.
///
/// # Safety
/// `upload` holds the route's plan for these works, and each leg has its path's kernels and the
/// memory for its work. The operands fit the plan.
pub unsafe fn launch_all(
    stream: &Stream,
    (route, legs): (&Route, &[Leg]),
    (upload, works): (Uploaded, [Work; 2]),
    (variant, operands, inputs): (&Variant, &Operands, Inputs),
) -> Result<()> {
    let legs = route.paths.iter().zip(legs).zip(works);
    for ((path, leg), work) in legs.filter(|(_, work)| work.items.count > 0) {
        let (kernels, scratch, counters) =
            (&leg.kernels, leg.scratch.address(), leg.counters.address());
        let launch =
            Launch { stream, kernels, variant, operands, inputs, work, upload, scratch, counters };
        // SAFETY: the caller's promise.
        unsafe { path.launch(&launch) }?;
    }
    Ok(())
}
