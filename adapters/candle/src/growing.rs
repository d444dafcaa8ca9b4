//! A cache's blocks in a region of `orihon::memory`. A block has its keys, and then its values.

use candle_core::{DType, Device, DeviceLocation, Result};
use orihon::attention::{DataType, Tensor, TensorMut};
use orihon::memory::{Pool, Region};

use crate::device::wait_for_all_streams;
use crate::views::data_type;
use crate::{require, wrap};

/// The sizes of a cache that [grows](crate::Cache::growing).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct CacheShape {
    dtype: DType,
    block_size: usize,
    heads: usize,
    /// Of keys, and of values.
    sizes: [usize; 2],
}

impl CacheShape {
    /// A block has 8, 16, 32 or 64 slots. The type may also be `F8E4M3`.
    pub fn new(dtype: DType, block_size: usize, kv_heads: usize, head_size: usize) -> Self {
        Self { dtype, block_size, heads: kv_heads, sizes: [head_size; 2] }
    }

    /// The columns of values, if they differ from those of keys.
    pub fn value_size(self, value_size: usize) -> Self {
        Self { sizes: [self.sizes[0], value_size], ..self }
    }
}

pub struct Growing {
    region: Region,
    device: Device,
    shape: CacheShape,
    pub data_type: DataType,
    block_bytes: usize,
    /// Those that have memory.
    blocks: usize,
    most_blocks: usize,
}

pub fn check_block_size(name: &str, slots: usize) -> Result<()> {
    require!(
        [8, 16, 32, 64].contains(&slots),
        "{name}: a block has 8, 16, 32 or 64 slots, not {slots}"
    );
    Ok(())
}

impl Growing {
    pub fn new(
        pool: &Pool,
        device: &Device,
        shape: CacheShape,
        most_blocks: usize,
    ) -> Result<Self> {
        let (place, wanted) = (pool.device(), device.location());
        let is_there = match wanted {
            DeviceLocation::Cpu => place == orihon::Device::Cpu,
            DeviceLocation::Cuda { gpu_id } => place == orihon::Device::Cuda(gpu_id),
            DeviceLocation::Metal { .. } => false,
        };
        require!(is_there, "pool: its memory is on {place}, and the device is {wanted:?}");
        let CacheShape { dtype, block_size, heads, sizes: [keys, values] } = shape;
        let data_type = data_type("shape", dtype)?;
        check_block_size("shape", block_size)?;
        require!(![heads, keys, values].contains(&0), "shape: {shape:?} has a size of zero");
        let block_bytes = (block_size * data_type.bytes())
            .saturating_mul(heads)
            .saturating_mul(keys.saturating_add(values));
        let client = pool.client(0, usize::MAX).map_err(wrap)?;
        let region = client
            .reserve(block_bytes.saturating_mul(most_blocks), pool.smallest_page_bytes())
            .map_err(wrap)?;
        Ok(Self {
            region,
            device: device.clone(),
            shape,
            data_type,
            block_bytes,
            blocks: 0,
            most_blocks,
        })
    }

    pub fn resize(&mut self, blocks: usize) -> Result<()> {
        let most = self.most_blocks;
        require!(blocks <= most, "the cache can grow to {most} blocks, not to {blocks}");
        let end = (blocks * self.block_bytes).next_multiple_of(self.region.page_bytes());
        let old = self.region.committed_bytes();
        if end > old {
            self.region.commit(old..end).map_err(wrap)?;
        }
        self.blocks = blocks;
        if end < old {
            // Releasing does not wait for kernels.
            wait_for_all_streams(&self.device)?;
            self.region.release(end..old).map_err(wrap)?;
        }
        Ok(())
    }

    /// Of the keys if `side` is 0, and of the values if it is 1.
    pub fn dims(&self, side: usize) -> [usize; 4] {
        [self.blocks, self.shape.block_size, self.shape.heads, self.shape.sizes[side]]
    }

    pub fn view(&self, side: usize) -> Result<Tensor<'_>> {
        let (bytes, dims) = (self.bytes(side), self.dims(side));
        let view = if self.device.is_cpu() {
            Tensor::from_bytes(self.data_type, self.region.slice(bytes).map_err(wrap)?, &dims)
        } else {
            let address = self.region.address(bytes.start).map_err(wrap)?;
            // SAFETY: the pages are committed in Candle's context, and released only after a wait.
            unsafe { Tensor::on_cuda(self.data_type, address, bytes.len(), &dims) }
        };
        Ok(view.strides(&self.strides(side)))
    }

    pub fn view_mut(&mut self, side: usize) -> Result<TensorMut<'_>> {
        let (bytes, dims, strides) = (self.bytes(side), self.dims(side), self.strides(side));
        let view = if self.device.is_cpu() {
            TensorMut::from_bytes(
                self.data_type,
                self.region.slice_mut(bytes).map_err(wrap)?,
                &dims,
            )
        } else {
            let address = self.region.address(bytes.start).map_err(wrap)?;
            // SAFETY: as above, and the borrow is unique.
            unsafe { TensorMut::on_cuda(self.data_type, address, bytes.len(), &dims) }
        };
        Ok(view.strides(&strides))
    }

    fn bytes(&self, side: usize) -> std::ops::Range<usize> {
        let key_bytes = self.dims(0)[1..].iter().product::<usize>() * self.data_type.bytes();
        let end = self.blocks * self.block_bytes;
        end.min(side * key_bytes)..end
    }

    fn strides(&self, side: usize) -> [usize; 4] {
        let [.., heads, size] = self.dims(side);
        [self.block_bytes / self.data_type.bytes(), heads * size, size, 1]
    }
}

impl Drop for Growing {
    fn drop(&mut self) {
        // A device that has failed runs no more kernels.
        _ = wait_for_all_streams(&self.device);
    }
}
