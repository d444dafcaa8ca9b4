//! What Burn's GPU backends share: tensors leave its lazy stream of fused ops, and return to it.

use burn::backend::Cube;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::NoOp;
use burn_fusion::stream::StreamId;
use burn_ir::{BackendIr, InitOperationIr, OperationIr, OperationOutput};

use super::{Lender, Work};
use crate::{Error, Result};

/// On CUDA, rows of a multiple of this many bytes have to start at such.
const PIECE_BYTES: usize = 16;

pub fn is_fused(device: &CubeDevice) -> bool {
    match device {
        #[cfg(feature = "cuda")]
        CubeDevice::Cuda(_) => true,
        #[cfg(feature = "wgpu")]
        CubeDevice::Wgpu(_) => super::wgpu::is_known(device),
        _ => false,
    }
}

impl Lender for Cube {
    fn lend<const N: usize>(
        inputs: Vec<FloatTensor<Self>>,
        outputs: [(Shape, DType); N],
        work: impl Work<N>,
    ) -> Result<[FloatTensor<Self>; N]> {
        let fusion = inputs[0].client.clone();
        let resolve = |input| readable(fusion.resolve_tensor_float::<CubeBackend>(input));
        let inputs = Vec::from_iter(inputs.into_iter().map(resolve));
        let CubeTensor { client, device, .. } = &inputs[0];
        let outputs = outputs.map(|(shape, dtype)| {
            empty_device_contiguous_dtype(client.clone(), device.clone(), shape, dtype)
        });
        match device {
            #[cfg(feature = "cuda")]
            CubeDevice::Cuda(own) => super::cuda::run(own.index, &inputs, &outputs, work),
            #[cfg(feature = "wgpu")]
            CubeDevice::Wgpu(_) => super::wgpu::run(&inputs, &outputs, work),
            other => Err(Error(format!("there are no kernels for {other:?}"))),
        }?;
        Ok(outputs.map(|output| {
            let (shape, dtype) = (output.meta.shape().clone(), output.dtype);
            let handle = || fusion.register_tensor_handle(CubeBackend::float_tensor_handle(output));
            let operation = OperationIr::Init(InitOperationIr::create(shape, dtype, handle));
            fusion.register(StreamId::current(), operation, NoOp::<CubeBackend>::new()).output()
        }))
    }
}

/// A slice of a tensor may start anywhere, and a copy of it starts aligned.
fn readable(tensor: CubeTensor) -> CubeTensor {
    let (shape, strides, size) = (tensor.meta.shape(), tensor.meta.strides(), tensor.dtype.size());
    let (last, start) = (shape.len() - 1, tensor.handle.offset_start.unwrap_or(0) as usize);
    let starts = strides[..last].iter().fold(start, |all, stride| all | (stride * size));
    let is_aligned =
        starts.is_multiple_of(PIECE_BYTES) || !(shape[last] * size).is_multiple_of(PIECE_BYTES);
    if is_aligned && strides[last] == 1 && !tensor.meta.is_tiled() {
        return tensor;
    }
    if tensor.is_contiguous() && !tensor.meta.is_tiled() {
        tensor.copy()
    } else {
        into_contiguous(tensor)
    }
}

pub fn failure(cause: impl std::fmt::Display) -> Error {
    Error(format!("Burn's device failed: {cause}"))
}
