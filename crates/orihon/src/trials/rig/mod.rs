//! A context with buffers on its device.

#[cfg(feature = "cuda")]
pub mod cuda;
mod image;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::f32::consts::TAU;

pub use image::{Image, Layout};

use crate::attention::{Context, Tensor, TensorMut};
use crate::backend::{self, cpu};
use crate::ops::random;
use crate::{Device, Result};

/// A prime, so that rows repeat no sooner than after this many.
const NOISE_PERIOD: usize = 65537;

/// Threads may share it.
pub struct Rig {
    pub context: Context,
    /// After the context, which uses its handles.
    #[cfg(feature = "cuda")]
    pub(super) card: Option<cuda::Card>,
    #[cfg(feature = "wgpu")]
    pub(super) gpu: Option<crate::device::wgpu::Gpu>,
}

pub enum Buffer {
    Host(Image),
    #[cfg(feature = "cuda")]
    Cuda(cuda::Memory),
    #[cfg(feature = "wgpu")]
    Wgpu(wgpu::Memory),
}

impl Rig {
    /// Without `hoppers_kernels` a GPU takes the path of other cards.
    pub fn open(device: Device, threads: Option<usize>, hoppers_kernels: bool) -> Result<Self> {
        let threads = backend::threads(threads)?;
        let on_cpu = || Ok(Self::cpus(threads).remove(0));
        match device {
            Device::Cpu => on_cpu(),
            Device::Cuda(number) => Self::cuda(number, hoppers_kernels),
            Device::Wgpu(number) => Self::wgpu(Some(number)),
            Device::Auto => {
                Self::cuda(0, hoppers_kernels).or_else(|_| Self::wgpu(None)).or_else(|cause| {
                    tracing::info!("using the CPU: {cause}");
                    on_cpu()
                })
            }
        }
    }

    /// One for each instruction set of this processor, fastest first.
    pub fn cpus(threads: usize) -> Vec<Self> {
        cpu::libraries(threads).into_iter().map(Context::of).map(Self::around).collect()
    }

    fn around(context: Context) -> Self {
        Self {
            context,
            #[cfg(feature = "cuda")]
            card: None,
            #[cfg(feature = "wgpu")]
            gpu: None,
        }
    }

    #[cfg(not(feature = "wgpu"))]
    fn wgpu(_number: Option<usize>) -> Result<Self> {
        Err(crate::Error::device("this build has no wgpu support"))
    }

    #[cfg(feature = "cuda")]
    pub fn cuda(number: usize, hoppers_kernels: bool) -> Result<Self> {
        let card = cuda::Card::open(number)?;
        // SAFETY: the rig keeps the card for as long as the context.
        let rig = Self::around(unsafe { card.context(hoppers_kernels) }?);
        Ok(Self { card: Some(card), ..rig })
    }

    #[cfg(not(feature = "cuda"))]
    pub fn cuda(_number: usize, _hoppers_kernels: bool) -> Result<Self> {
        Err(crate::Error::device("this build has no CUDA support"))
    }

    pub(super) fn load(&self, image: Image) -> Result<Buffer> {
        #[cfg(feature = "cuda")]
        if let Some(card) = &self.card {
            return card.load(&image).map(Buffer::Cuda);
        }
        #[cfg(feature = "wgpu")]
        if let Some(gpu) = &self.gpu {
            return wgpu::Memory::load(gpu, &image).map(Buffer::Wgpu);
        }
        Ok(Buffer::Host(image))
    }

    /// A buffer of normal numbers in the layout's type and scale.
    pub(super) fn noise(&self, layout: &Layout, bytes: usize, seed: u64) -> Result<Buffer> {
        let uniform = |index| ((random::bits(seed, index) >> 40) + 1) as f32 / (1 << 24) as f32;
        let normal = |i| (-2.0 * uniform(2 * i).ln()).sqrt() * (TAU * uniform(2 * i + 1)).cos();
        let row = Layout::dense(layout.data_type, [1, 1, 1, NOISE_PERIOD]);
        let (row, mut period) = (Layout { scale: layout.scale, ..row }, Image::new(row.end())?);
        period.put(&row, [0; 3], &Vec::from_iter((0..NOISE_PERIOD as u64).map(normal)));
        #[cfg(feature = "cuda")]
        if let Some(card) = &self.card {
            return card.repeat(period.bytes(), bytes).map(Buffer::Cuda);
        }
        let mut image = Image::new(bytes)?;
        for chunk in image.bytes_mut().chunks_mut(row.end()) {
            chunk.copy_from_slice(&period.bytes()[..chunk.len()]);
        }
        self.load(image)
    }

    pub(super) fn is_cuda(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.card.is_some();
        #[cfg(not(feature = "cuda"))]
        false
    }

    pub(super) fn is_wgpu(&self) -> bool {
        #[cfg(feature = "wgpu")]
        return self.gpu.is_some();
        #[cfg(not(feature = "wgpu"))]
        false
    }

    /// Waits for wgpu. A CPU has finished, and CUDA is timed by its events.
    pub(super) fn finish(&self) -> Result<()> {
        #[cfg(feature = "wgpu")]
        self.gpu.iter().try_for_each(|gpu| gpu.finish())?;
        Ok(())
    }
}

impl Buffer {
    /// Its contents, once the device has done its work.
    pub fn into_image(self) -> Result<Image> {
        match self {
            Self::Host(image) => Ok(image),
            #[cfg(feature = "cuda")]
            Self::Cuda(memory) => memory.read(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(memory) => memory.read(),
        }
    }

    pub fn tensor(&self, layout: &Layout) -> Tensor<'_> {
        let (Layout { data_type, shape, .. }, start) = (layout, layout.at([0; 4]));
        let tensor = match self {
            Self::Host(image) => Tensor::from_bytes(*data_type, &image.bytes()[start..], shape),
            #[cfg(feature = "cuda")]
            Self::Cuda(memory) => {
                let (address, bytes) = memory.after(start);
                // SAFETY: the memory is the context's, and waits for the stream before it is freed.
                unsafe { Tensor::on_cuda(*data_type, address, bytes, shape) }
            }
            #[cfg(feature = "wgpu")]
            Self::Wgpu(memory) => {
                Tensor::on_wgpu_30(*data_type, &memory.buffer, start as u64, shape)
            }
        };
        tensor.strides(&layout.strides).scale(layout.scale)
    }

    pub fn tensor_mut(&mut self, layout: &Layout) -> TensorMut<'_> {
        let (Layout { data_type, shape, .. }, start) = (layout, layout.at([0; 4]));
        let tensor = match self {
            Self::Host(image) => {
                TensorMut::from_bytes(*data_type, &mut image.bytes_mut()[start..], shape)
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(memory) => {
                let (address, bytes) = memory.after(start);
                // SAFETY: as in `tensor`. The borrow is unique, and all uses are on one stream.
                unsafe { TensorMut::on_cuda(*data_type, address, bytes, shape) }
            }
            #[cfg(feature = "wgpu")]
            Self::Wgpu(memory) => {
                TensorMut::on_wgpu_30(*data_type, &memory.buffer, start as u64, shape)
            }
        };
        tensor.strides(&layout.strides).scale(layout.scale)
    }
}
