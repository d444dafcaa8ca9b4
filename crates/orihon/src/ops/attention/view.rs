//! Where a tensor's numbers lie.

use super::DataType;

/// The memory that an address belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host,
    Cuda,
    /// An address counts from the start of the `wgpu::Buffer` that this points to.
    Wgpu {
        buffer: usize,
    },
}

/// Four axes of somebody else's memory. The last is contiguous, except in masks and slopes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct View {
    pub place: Place,
    /// Aligned to a number. On the host it is a pointer whose provenance is exposed.
    pub address: u64,
    pub data_type: DataType,
    pub shape: [usize; 4],
    /// In bytes. Zero on an axis of length one.
    pub strides: [usize; 4],
    /// What a stored number is multiplied by. It is one unless the type is FP8.
    pub scale: f32,
}

impl View {
    /// Numbers that follow each other without a gap.
    pub fn dense(place: Place, address: u64, data_type: DataType, shape: [usize; 4]) -> Self {
        let after = |axis: usize| shape[axis + 1..].iter().product::<usize>() * data_type.bytes();
        let strides = std::array::from_fn(|axis| if shape[axis] == 1 { 0 } else { after(axis) });
        Self { place, address, data_type, shape, strides, scale: 1.0 }
    }

    /// The size of the columns of one head.
    pub fn row_bytes(&self) -> usize {
        self.shape[3] * self.data_type.bytes()
    }

    /// The address of the first column at `index` on the other axes.
    #[inline(always)]
    pub fn row_address(&self, index: [usize; 3]) -> u64 {
        let [a, b, c, _] = self.strides;
        self.address + (index[0] * a + index[1] * b + index[2] * c) as u64
    }

    /// # Safety
    /// The view is of live host memory, its last axis is contiguous, `index` is within its shape,
    /// and nothing writes the row meanwhile.
    #[inline(always)]
    pub unsafe fn row<'a>(&self, index: [usize; 3]) -> &'a [u8] {
        let start = std::ptr::with_exposed_provenance(self.row_address(index) as usize);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(start, self.row_bytes()) }
    }

    /// # Safety
    /// As for [`row`](Self::row). The memory is writable, and nothing else reads the row either.
    #[inline(always)]
    pub unsafe fn row_mut<'a>(&self, index: [usize; 3]) -> &'a mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.row_address(index) as usize);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(start, self.row_bytes()) }
    }

    /// Copies the bits of block `blocks[0]`, on the first axis, to block `blocks[1]` of `target`.
    ///
    /// # Safety
    /// As for [`row`](Self::row) and [`row_mut`](Self::row_mut). The blocks are alike.
    pub unsafe fn copy_block(&self, target: &Self, blocks: [u32; 2]) {
        let [from, to] = blocks.map(|block| block as usize);
        for slot in 0..self.shape[1] {
            for head in 0..self.shape[2] {
                // SAFETY: the caller's promise.
                unsafe {
                    target.row_mut([to, slot, head]).copy_from_slice(self.row([from, slot, head]))
                };
            }
        }
    }
}
