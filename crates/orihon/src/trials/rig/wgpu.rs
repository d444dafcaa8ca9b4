//! The rig's side of wgpu: what a program that uses the library would own.

use super::{Image, Rig};
use crate::attention::Context;
use crate::device::wgpu::{Adapter, Gpu};
use crate::{Result, backend};

/// The device's copy of an [`Image`].
pub struct Memory {
    gpu: Gpu,
    pub buffer: wgpu::Buffer,
    bytes: usize,
}

impl Rig {
    /// Without a number, the best real GPU.
    pub(super) fn wgpu(number: Option<usize>) -> Result<Self> {
        let best = || backend::wgpu::hardware().map(|mut all| all.remove(0));
        let adapter = number.map_or_else(best, Adapter::numbered)?;
        let gpu = adapter.open(adapter.abilities()?)?;
        let rig = Self::around(Context::wgpu_30(&gpu.device, &gpu.queue)?);
        Ok(Self { gpu: Some(gpu), ..rig })
    }
}

impl Memory {
    pub fn load(gpu: &Gpu, image: &Image) -> Result<Self> {
        let bytes = image.bytes().len();
        gpu.check_binding("a trial's tensor", bytes)?;
        let buffer = gpu.filled(&bytemuck::pod_collect_to_vec(image.bytes()))?;
        Ok(Self { gpu: gpu.clone(), buffer, bytes })
    }

    pub fn read(&self) -> Result<Image> {
        let mut image = Image::new(self.bytes)?;
        image.bytes_mut().copy_from_slice(&self.gpu.download(&self.buffer, self.bytes)?);
        Ok(image)
    }
}
