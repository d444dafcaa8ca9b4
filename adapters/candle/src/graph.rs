//! Puts results that are already computed into Candle's graph of gradients.

use std::sync::{Mutex, PoisonError};

use candle_core::{CpuStorage, CustomOp3, Layout, Result, Shape, Storage, Tensor, bail};

use crate::views::Output;

/// From the three inputs, the output and its gradient, to the inputs' gradients.
pub type Derive = Box<dyn Fn([&Tensor; 5]) -> Result<[Tensor; 3]> + Send + Sync>;

struct Node {
    output: Mutex<Option<Output>>,
    derive: Derive,
}

pub fn attach(
    output: Output,
    [first, second, third]: [&Tensor; 3],
    derive: Derive,
) -> Result<Tensor> {
    first.apply_op3(second, third, Node { output: Mutex::new(Some(output)), derive })
}

/// For results without a gradient. Asking for one is an error, and not zeros.
pub fn attach_barrier(
    output: Output,
    [first, second]: [&Tensor; 2],
    what: &'static str,
) -> Result<Tensor> {
    attach(output, [first, second, second], Box::new(move |_| bail!("{what} has no backward pass")))
}

impl Node {
    fn take(&self) -> (Storage, Shape) {
        let output = self.output.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Output { storage, layout } = output.expect("Candle runs an op once");
        (storage, layout.shape().clone())
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "orihon-attention"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (Storage::Cpu(storage), shape) = self.take() else {
            unreachable!("it is on the inputs' device")
        };
        Ok((storage, shape))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
        _: &candle_core::CudaStorage,
        _: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        let (Storage::Cuda(storage), shape) = self.take() else {
            unreachable!("it is on the inputs' device")
        };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        Ok((self.derive)([first, second, third, output, gradient])?.map(Some).into())
    }
}
