//! The plans of each device.

use std::sync::{Mutex, PoisonError};

use candle_core::{Device, Result, bail};
use orihon::attention::Context;
use orihon::internal::Plans;

use crate::wrap;

static ON_CPU: Mutex<Option<Plans>> = Mutex::new(None);

/// Runs `work`, which on CUDA goes to the device's own stream.
pub fn with_plans<T>(
    device: &Device,
    work: impl FnOnce(&mut Plans) -> orihon::Result<T>,
) -> Result<T> {
    match device {
        Device::Cpu => match &mut *ON_CPU.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(plans) => work(plans),
            none => Context::cpu(Some(candle_core::utils::get_num_threads()))
                .and_then(|context| work(none.insert(Plans::new(context)))),
        },
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::with_plans(device, work),
        other => bail!("{}", unsupported("the device", other)),
    }
    .map_err(wrap)
}

/// `Device::synchronize` waits only for the calling thread's stream.
pub fn wait_for_all_streams(device: &Device) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = device {
        return device.cuda_stream().context().synchronize().map_err(candle_core::Error::wrap);
    }
    device.synchronize()
}

pub fn unsupported(name: &str, device: &Device) -> String {
    let place = device.location();
    format!("{name}: expected the CPU, or CUDA with orihon-candle's feature `cuda`, not {place:?}")
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::cell::RefCell;
    use std::sync::Arc;

    use candle_core::CudaDevice;
    use candle_core::cuda::cudarc::driver::CudaStream;

    use super::{Context, Plans};

    thread_local! {
        /// Candle's usual stream is another on each thread, so plans stay on theirs. They are dropped
        /// before their stream.
        static ON_CUDA: RefCell<Vec<(Plans, Arc<CudaStream>)>> = const { RefCell::new(Vec::new()) };
    }

    pub fn with_plans<T>(
        device: &CudaDevice,
        work: impl FnOnce(&mut Plans) -> orihon::Result<T>,
    ) -> orihon::Result<T> {
        let handles = |stream: &CudaStream| (stream.context().cu_ctx(), stream.cu_stream());
        let stream = device.cuda_stream();
        let (context, raw) = handles(&stream);
        ON_CUDA.with_borrow_mut(|all| {
            let known = all.iter().position(|(_, own)| handles(own) == (context, raw));
            if known.is_none() {
                // SAFETY: the stream, and so its context, is kept with the plans on this thread.
                all.push((
                    Plans::new(unsafe { Context::cuda(context.cast(), raw.cast()) }?),
                    stream,
                ));
            }
            let index = known.unwrap_or(all.len() - 1);
            work(&mut all[index].0)
        })
    }
}
