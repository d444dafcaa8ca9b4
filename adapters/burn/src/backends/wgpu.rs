//! Burn's wgpu backend. It lends its buffers, but gives out its device and queue only as it starts.

use std::sync::Mutex;

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use burn::tensor::wgpu::WgpuSetup;
use burn_cubecl::CubeDevice;
use burn_cubecl::cubecl::wgpu::{AutoCompiler, WgpuServer};
use burn_cubecl::tensor::CubeTensor;
use orihon::attention::{Context, Tensor, TensorMut};
use orihon::internal::Plans;

use super::cube::failure;
use super::{Work, all, lock};
use crate::problem::data_type;
use crate::{Error, Result};

static DEVICES: Mutex<Vec<(CubeDevice, Plans)>> = Mutex::new(Vec::new());

/// Lets attention on a wgpu device take the kernels, and returns the device. On any other wgpu device
/// it takes plain tensor ops.
///
/// ```no_run
/// let device = orihon_burn::wgpu_device(burn::tensor::Device::wgpu_options().init_with_setup()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn wgpu_device((device, setup): (Device, WgpuSetup)) -> Result<Device> {
    let plain = device.clone().without_autodiff();
    let DispatchDevice::Cube(own @ CubeDevice::Wgpu(_)) = plain.as_dispatch() else {
        return Err(Error(format!("device: expected one of wgpu, not {device:?}")));
    };
    let plans = Plans::new(Context::wgpu_30(&setup.device, &setup.queue)?);
    lock(&DEVICES).push((own.clone(), plans));
    Ok(device)
}

pub fn is_known(device: &CubeDevice) -> bool {
    lock(&DEVICES).iter().any(|(own, _)| own == device)
}

pub fn run<const N: usize>(
    inputs: &[CubeTensor],
    outputs: &[CubeTensor; N],
    work: impl Work<N>,
) -> Result<()> {
    let CubeTensor { client, device, .. } = &inputs[0];
    let pin = |tensor: &CubeTensor| {
        client.get_resource::<WgpuServer<AutoCompiler>>(tensor.handle.clone())
    };
    let pinned =
        inputs.iter().chain(outputs).map(pin).collect::<Result<Vec<_>, _>>().map_err(failure)?;
    // One queue runs both, so it is enough that Burn submits first.
    client.flush().map_err(failure)?;
    let views = inputs.iter().zip(&pinned).map(|(CubeTensor { meta, dtype, .. }, pinned)| {
        let (data_type, own) = (data_type("an input", *dtype)?, pinned.resource());
        Ok(Tensor::on_wgpu_30(data_type, &own.buffer, own.offset, meta.shape())
            .strides(meta.strides()))
    });
    let views = views.collect::<Result<Vec<_>>>()?;
    let written = all(std::array::from_fn(|index| {
        let (output, own) = (&outputs[index], pinned[inputs.len() + index].resource());
        let data_type = data_type("an output", output.dtype)?;
        Ok(TensorMut::on_wgpu_30(data_type, &own.buffer, own.offset, output.meta.shape()))
    }))?;
    let mut devices = lock(&DEVICES);
    let known = devices.iter_mut().find(|(own, _)| own == device);
    Ok(work(&mut known.expect("only known devices are fused").1, &views, written)?)
}
