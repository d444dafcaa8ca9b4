//! One cache group. wgpu cannot map pages, so each layer has a buffer that is replaced when the
//! cache grows or shrinks.
//!
//! A block has its keys by head and slot, and then its values. A latent is there once.

use crate::Result;
use crate::device::wgpu::{Gpu, failure};
use crate::memory::{BlockLayout, Charge, Client};
use crate::ops::attention::{DataType, Place, View};
use crate::ops::{CacheGroup, Element, Form};

pub const BLOCK_TOKENS: usize = 64;
/// Growing copies the cache, so it takes a good share of the memory limit, or this many blocks.
const SLAB_BLOCKS: usize = 32;
const SLABS_IN_LIMIT: usize = 128;
/// Replaced buffers are waited for and freed once they hold this much.
const LINGERING_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub group: CacheGroup,
    pub element: Element,
}

pub struct Cache {
    shape: Shape,
    layout: BlockLayout,
    pub layers: Vec<wgpu::Buffer>,
    pub blocks: usize,
    pub charge: Charge,
}

impl Shape {
    pub fn data_type(&self) -> DataType {
        match self.element {
            Element::F32 => DataType::F32,
            Element::Bf16 => DataType::Bf16,
            _ => DataType::F16,
        }
    }

    /// Of a block, in one layer.
    pub fn layer_bytes(&self) -> usize {
        let CacheGroup { kv_heads, head_size, form, .. } = self.group;
        match form {
            Form::Keys | Form::Scratch => {
                self.element.bytes(2 * kv_heads * BLOCK_TOKENS * head_size)
            }
            Form::Latent { .. } => self.element.bytes(BLOCK_TOKENS * head_size),
            Form::State { value_size, history } => {
                4 * (kv_heads * value_size * head_size + history.next_multiple_of(4))
            }
        }
    }

    /// The most that one buffer holds, in whole slabs.
    pub fn most_blocks(&self, layout: BlockLayout, binding_bytes: usize) -> usize {
        binding_bytes / self.layer_bytes() / layout.slab_blocks * layout.slab_blocks
    }

    pub fn layout(&self, memory_limit: usize, binding_bytes: usize) -> BlockLayout {
        let stride = self.group.layers * self.layer_bytes();
        let is_state = matches!(self.group.form, Form::State { .. });
        let most = if is_state { 1 } else { SLAB_BLOCKS.min(binding_bytes / self.layer_bytes()) };
        BlockLayout {
            stride,
            slab_blocks: (memory_limit / SLABS_IN_LIMIT / stride).min(most).max(1),
        }
    }

    /// The keys and the values in a layer's buffer. A latent's row begins with the value.
    pub fn views(&self) -> [View; 2] {
        let CacheGroup { kv_heads, head_size, form, .. } = self.group;
        let [number, slot, head] =
            [1, head_size, BLOCK_TOKENS * head_size].map(|count| self.element.bytes(count));
        let starts = match form {
            Form::Latent { value_size } => [value_size * number, 0],
            _ => [0, kv_heads * head],
        };
        starts.map(|start| View {
            strides: [self.layer_bytes(), slot, head, number],
            ..View::dense(Place::Wgpu { buffer: 0 }, start as u64, self.data_type(), [0; 4])
        })
    }
}

impl Cache {
    pub fn new(gpu: &Gpu, client: &Client, shape: Shape, layout: BlockLayout) -> Result<Self> {
        let layers = (0..shape.group.layers).map(|_| gpu.storage(0)).collect::<Result<_>>()?;
        Ok(Self { shape, layout, layers, blocks: 0, charge: client.charge(0)? })
    }

    /// Gives it room for `blocks`, after `moves`. If it cannot grow, it keeps what it had.
    pub fn resize(&mut self, gpu: &Gpu, blocks: usize, moves: &[[u32; 2]]) -> Result<()> {
        let blocks = blocks.next_multiple_of(self.layout.slab_blocks);
        if blocks == self.blocks && moves.is_empty() {
            return Ok(());
        }
        self.charge.resize(self.layout.bytes(blocks.max(self.blocks)))?;
        let replaced = self.replace(gpu, blocks, moves);
        match replaced {
            Ok(()) => self.blocks = blocks,
            // Layers that stay larger do no harm.
            Err(_) if blocks > self.blocks && moves.is_empty() => {
                _ = self.replace(gpu, self.blocks, &[])
            }
            // Some layers have already lost their last blocks.
            Err(cause) => return Err(failure(format!("it cannot shrink a cache: {cause}"))),
        }
        self.charge.resize(self.layout.bytes(self.blocks)).and(replaced)
    }

    fn replace(&mut self, gpu: &Gpu, blocks: usize, moves: &[[u32; 2]]) -> Result<()> {
        let (size, mut lingering) = (self.shape.layer_bytes() as u64, 0);
        let (kept, bytes) = (blocks.min(self.blocks) as u64 * size, blocks as u64 * size);
        for layer in self.layers.iter_mut().filter(|own| own.size() != bytes || !moves.is_empty()) {
            let new = gpu.storage(bytes as usize)?;
            gpu.submit(|encoder| {
                encoder.copy_buffer_to_buffer(layer, 0, &new, 0, kept);
                for [from, to] in moves.iter().map(|pair| pair.map(|own| u64::from(own) * size)) {
                    encoder.copy_buffer_to_buffer(layer, from, &new, to, size);
                }
                Ok(())
            })?;
            lingering += layer.size() as usize;
            // Bind groups would keep it alive.
            std::mem::replace(layer, new).destroy();
            if lingering >= LINGERING_BYTES {
                lingering = gpu.finish().map(|()| 0)?;
            }
        }
        if blocks < self.blocks { gpu.finish() } else { Ok(()) }
    }
}
