//! Candle's storages as the library's tensors.

use std::cell::Cell;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};
use orihon::attention::{self, DataType, TensorMut};

use crate::device::unsupported;
use crate::require;

/// On CUDA, rows of a multiple of this many bytes have to start at such.
const PIECE_BYTES: usize = 16;

/// A result that is not a tensor yet.
pub struct Output {
    pub storage: Storage,
    pub layout: Layout,
}

/// Evaluates `$body` on the numbers of a storage that has one of the library's types.
macro_rules! with_numbers {
    ($kind:ident, $storage:expr, $numbers:ident => $body:expr) => {
        match $storage {
            $kind::F32($numbers) => $body,
            $kind::F16($numbers) => $body,
            $kind::BF16($numbers) => $body,
            $kind::F8E4M3($numbers) => $body,
            $kind::U8($numbers) => $body,
            _ => unreachable!("`data_type` has refused it"),
        }
    };
}

pub fn data_type(name: &str, dtype: DType) -> Result<DataType> {
    Ok(match dtype {
        DType::F32 => DataType::F32,
        DType::F16 => DataType::F16,
        DType::BF16 => DataType::Bf16,
        DType::F8E4M3 => DataType::Fp8,
        DType::U8 if name == "mask" => DataType::Bool,
        other => {
            let wanted = if name == "mask" { "u8, f32, f16 or bf16" } else { "f32, f16 or bf16" };
            bail!("{name}: the type {} is not supported; use {wanted}", other.as_str())
        }
    })
}

pub fn check(name: &str, tensor: &Tensor, rank: usize, device: &Device) -> Result<DataType> {
    require!(
        tensor.rank() == rank,
        "{name}: expected {rank} axes, not the shape {:?}",
        tensor.dims()
    );
    let own = tensor.device();
    require!(own.is_cpu() || own.is_cuda() && cfg!(feature = "cuda"), "{}", unsupported(name, own));
    let [here, there] = [own, device].map(Device::location);
    require!(
        own.same_device(device),
        "{name}: expected the device of the other tensors, {there:?}, not {here:?}"
    );
    data_type(name, tensor.dtype())
}

/// Itself without its history, or a copy if the kernels cannot read its rows as they lie.
pub fn readable(tensor: &Tensor) -> Result<Tensor> {
    let (layout, size, last) = (tensor.layout(), tensor.dtype().size_in_bytes(), tensor.rank() - 1);
    let starts = layout.stride()[..last].iter().fold(layout.start_offset(), |all, own| all | own);
    let is_whole = |count: usize| (count * size).is_multiple_of(PIECE_BYTES);
    let is_aligned = tensor.device().is_cpu() || is_whole(starts) || !is_whole(layout.dims()[last]);
    if is_aligned && layout.stride()[last] == 1 {
        Ok(tensor.detach())
    } else {
        tensor.detach().force_contiguous()
    }
}

/// Lends views of tensors that were [checked](check).
pub fn read<T>(
    tensors: &[&Tensor],
    work: impl FnOnce(&[attention::Tensor]) -> Result<T>,
) -> Result<T> {
    let storages = Vec::from_iter(tensors.iter().map(|tensor| tensor.storage_and_layout()));
    let views = storages.iter().map(|(storage, layout)| view(storage, layout));
    work(&views.collect::<Result<Vec<_>>>()?)
}

/// The same for writing in place. No tensor that is being [read] may share its storage.
pub fn write(tensor: &Tensor, work: impl FnOnce(TensorMut) -> Result<()>) -> Result<()> {
    tensor.inplace_op1(&Writer(Cell::new(Some(work))))
}

pub fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    let address = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    address(a) == address(b)
}

struct Writer<F>(Cell<Option<F>>);

impl<F: FnOnce(TensorMut) -> Result<()>> Writer<F> {
    fn run(&self, view: TensorMut) -> Result<()> {
        self.0.take().expect("Candle runs an op once")(view)
    }
}

impl<F: FnOnce(TensorMut) -> Result<()>> InplaceOp1 for Writer<F> {
    fn name(&self) -> &'static str {
        "orihon-cache"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.run(host_view_mut(storage, layout)?)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        self.run(cuda::view_mut(storage, layout)?)
    }
}

impl Output {
    pub fn new(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let layout = Layout::contiguous(shape);
        let storage = match device {
            Device::Cuda(device) => {
                // SAFETY: on a GPU any bits are a number, and the kernels write them all.
                Storage::Cuda(unsafe { device.alloc_uninit(layout.shape(), dtype) }?)
            }
            _ => Storage::Cpu(CpuDevice.zeros_impl(layout.shape(), dtype)?),
        };
        Ok(Self { storage, layout })
    }

    pub fn view(&mut self) -> Result<TensorMut<'_>> {
        match &mut self.storage {
            Storage::Cpu(storage) => host_view_mut(storage, &self.layout),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => cuda::view_mut(storage, &self.layout),
            _ => unreachable!("`check` has refused it"),
        }
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.layout.shape(), BackpropOp::none(), false)
    }
}

fn view<'a>(storage: &'a Storage, layout: &Layout) -> Result<attention::Tensor<'a>> {
    let data_type = data_type("mask", storage.dtype())?;
    let view = match storage {
        Storage::Cpu(storage) => {
            let bytes = with_numbers!(CpuStorage, storage, numbers => bytes(numbers, layout));
            attention::Tensor::from_bytes(data_type, bytes, layout.dims())
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::view(storage, (data_type, layout)),
        _ => unreachable!("`check` has refused it"),
    };
    Ok(view.strides(layout.stride()))
}

fn host_view_mut<'a>(storage: &'a mut CpuStorage, layout: &Layout) -> Result<TensorMut<'a>> {
    let data_type = data_type("an output", storage.dtype())?;
    let bytes = with_numbers!(CpuStorage, storage, numbers => bytes_mut(numbers, layout));
    Ok(TensorMut::from_bytes(data_type, bytes, layout.dims()).strides(layout.stride()))
}

fn bytes<'a, T: WithDType>(numbers: &'a [T], layout: &Layout) -> &'a [u8] {
    let numbers = numbers.get(layout.start_offset()..).unwrap_or_default();
    // SAFETY: Candle's numbers have no padding.
    unsafe { std::slice::from_raw_parts(numbers.as_ptr().cast(), size_of_val(numbers)) }
}

fn bytes_mut<'a, T: WithDType>(numbers: &'a mut [T], layout: &Layout) -> &'a mut [u8] {
    let numbers = numbers.get_mut(layout.start_offset()..).unwrap_or_default();
    // SAFETY: as above, and any bits are one of them.
    unsafe { std::slice::from_raw_parts_mut(numbers.as_mut_ptr().cast(), size_of_val(numbers)) }
}

#[cfg(feature = "cuda")]
mod cuda {
    use candle_core::CudaStorage;
    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};

    use super::*;

    /// The address and the bytes from a layout's start on.
    fn place<T>(numbers: &CudaSlice<T>, layout: &Layout) -> (u64, usize) {
        // The kernels are on the stream that Candle's own would be on, which needs no events.
        let (address, _) = numbers.device_ptr(numbers.stream());
        let start = layout.start_offset() * size_of::<T>();
        (address + start as u64, numbers.num_bytes().saturating_sub(start))
    }

    pub fn view<'a>(
        storage: &'a CudaStorage,
        (data_type, layout): (DataType, &Layout),
    ) -> attention::Tensor<'a> {
        let (address, bytes) =
            with_numbers!(CudaStorageSlice, &storage.slice, own => place(own, layout));
        // SAFETY: Candle frees and changes it only on the stream that the kernels are on.
        unsafe { attention::Tensor::on_cuda(data_type, address, bytes, layout.dims()) }
    }

    pub fn view_mut<'a>(storage: &'a mut CudaStorage, layout: &Layout) -> Result<TensorMut<'a>> {
        let data_type = data_type("an output", storage.dtype())?;
        let (address, bytes) =
            with_numbers!(CudaStorageSlice, &storage.slice, own => place(own, layout));
        // SAFETY: as above, and the borrow is unique.
        Ok(unsafe { TensorMut::on_cuda(data_type, address, bytes, layout.dims()) }
            .strides(layout.stride()))
    }
}
