//! The backends whose buffers the kernels can reach.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod cube;
#[cfg(feature = "cuda")]
mod cuda;
mod flex;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::Tensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchDevice, Flex};
use burn::tensor::{DType, Device, Shape};
use orihon::attention::{self, TensorMut};
use orihon::internal::Plans;

use crate::problem::Problem;
use crate::{Result, autodiff};

/// What runs on a backend's buffers: it gets the device's plans, the inputs and the outputs.
pub trait Work<const N: usize>:
    for<'a> FnOnce(&mut Plans, &[attention::Tensor<'a>], [TensorMut<'a>; N]) -> orihon::Result<()>
{
}

impl<const N: usize, F> Work<N> for F where
    F: for<'a> FnOnce(
        &mut Plans,
        &[attention::Tensor<'a>],
        [TensorMut<'a>; N],
    ) -> orihon::Result<()>
{
}

pub trait Lender: Backend {
    /// Makes the outputs, and runs `work` after all that the backend was given so far. An input is
    /// copied on its device if the kernels cannot read it as it lies.
    fn lend<const N: usize>(
        inputs: Vec<FloatTensor<Self>>,
        outputs: [(Shape, DType); N],
        work: impl Work<N>,
    ) -> Result<[FloatTensor<Self>; N]>;
}

/// Whether attention on this device takes Orihon's kernels, and not plain tensor ops.
pub fn is_fused(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => true,
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        DispatchDevice::Cube(device) => cube::is_fused(device),
        _ => false,
    }
}

/// The device [is fused](is_fused).
pub fn attend(problem: Problem) -> Result<Tensor<4>> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let DispatchDevice::Cube(_) = problem.device().without_autodiff().as_dispatch() {
        return autodiff::attend::<burn::backend::Cube>(problem);
    }
    autodiff::attend::<Flex>(problem)
}

/// A plan that a panic interrupted is no longer among those that are kept.
fn lock<T>(plans: &Mutex<T>) -> MutexGuard<'_, T> {
    plans.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Without `array::try_map`, which is not stable.
fn all<T, const N: usize>(results: [Result<T>; N]) -> Result<[T; N]> {
    match results.iter().find_map(|own| own.as_ref().err()) {
        Some(error) => Err(error.clone()),
        None => Ok(results.map(|own| own.unwrap_or_else(|_| unreachable!()))),
    }
}
