//! One cache group on the GPU, and the launch that writes it.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::data_type;
use super::kernel::{Kernel, Kernels, Spec};
use super::preparation::Norm;
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::memory::{BlockLayout, BlockStore, Client};
use crate::ops::attention::{Place, UNLIMITED, Variant, View};
use crate::ops::{self, CacheGroup, CacheLayer, Element, Step, fp8};

/// The largest block that attention takes, which makes the fewest copies.
pub const BLOCK_TOKENS: usize = 64;
/// Each call to the driver costs the same at any size.
const SLAB_BYTES: usize = 32 << 20;
const THREADS: usize = 256;
pub const ROTATION: &str = include_str!("rotation.cuh");

/// All that the kernels of one cache group are compiled for.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub group: CacheGroup,
    pub query_heads: usize,
    pub activations: Element,
    pub cache: Element,
}

pub struct Cache {
    pub shape: Shape,
    pub store: BlockStore,
    blocks: usize,
    /// Of each layer's keys and values. An FP8 cache takes them from the first step that it sees.
    scales: Vec<Option<[f32; 2]>>,
}

pub struct RopeAndStore {
    pub cache: CacheLayer,
    kernel: Arc<Kernel>,
    norms: [Option<Norm>; 2],
    frequencies: DeviceBuffer,
    magnitude: f32,
}

/// Where a row's key and value go.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    position: i32,
    block: i32,
}

/// As in `rotation.cuh`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Rotation {
    slots: Address,
    frequencies: Address,
    layer: Address,
    block_stride: u64,
    magnitude: f32,
    query_heads: u32,
    kv_heads: u32,
    pub head_size: u32,
    block_tokens: u32,
}

#[repr(C)]
struct Arguments {
    rotation: Rotation,
    qkv: Address,
    norms: [Address; 2],
    largest: Address,
    epsilons: [f32; 2],
    inverse_scales: [f32; 2],
}

impl Shape {
    fn layer_bytes(&self) -> usize {
        self.cache.bytes(self.group.kv_heads * 2 * BLOCK_TOKENS * self.group.head_size)
    }

    pub fn layout(&self, page_bytes: usize) -> BlockLayout {
        BlockLayout::new(self.group.layers * self.layer_bytes(), page_bytes, SLAB_BYTES)
    }

    /// The scale is that of each op.
    pub fn variant(&self) -> Variant {
        let CacheGroup { kv_heads, head_size, window, .. } = self.group;
        // Queries are rotated into the cache's format, in which attention then multiplies.
        let queries = if self.cache == Element::Fp8 { self.activations } else { self.cache };
        Variant {
            cache_type: data_type(self.cache),
            output_type: data_type(self.activations),
            page_keys: BLOCK_TOKENS,
            reach: [window.map_or(UNLIMITED, |keys| UNLIMITED.min(keys - 1)), 0],
            ..Variant::new(data_type(queries), self.query_heads, kv_heads, head_size)
        }
    }

    pub fn store_spec(&self) -> Spec {
        let variant = self.variant();
        Spec::new(&[ROTATION, include_str!("rope.cu")], "rope_and_store", THREADS)
            .format("FORMAT", variant.output_type)
            .format("QUERY", variant.query_type)
            .format("CACHE", variant.cache_type)
            .define("HEAD_SIZE", variant.key_size)
            .early()
    }
}

impl RopeAndStore {
    pub fn new(
        (stream, kernels): (&Stream, &Kernels),
        shape: &Shape,
        op: &ops::RopeAndStore,
        rope: &ops::Rope,
    ) -> Result<Self> {
        let norm =
            |norm: &Option<ops::Norm>| norm.as_ref().map(|n| Norm::new(stream, n)).transpose();
        Ok(Self {
            cache: op.cache,
            kernel: kernels.get(&shape.store_spec()),
            norms: [norm(&op.query_norm)?, norm(&op.key_norm)?],
            frequencies: stream.buffer_of(&rope.frequencies)?,
            magnitude: rope.magnitude,
        })
    }

    pub fn has_norms(&self) -> bool {
        self.norms.iter().any(Option::is_some)
    }
}

/// The slot of each row of `step` in one group, and then padding without end.
pub fn slots(step: &Step, group: usize) -> impl Iterator<Item = Slot> {
    let real = step.entries.iter().flat_map(move |entry| {
        let slot = move |at: usize| Slot {
            position: at as i32,
            block: entry.blocks[group][at / BLOCK_TOKENS] as i32,
        };
        (entry.position..entry.end()).map(slot)
    });
    real.chain(std::iter::repeat(Slot { position: 0, block: -1 }))
}

impl Cache {
    pub fn new(client: &Client, shape: Shape, layout: BlockLayout, blocks: usize) -> Result<Self> {
        let store = BlockStore::new(client, layout, blocks)?;
        let scales = vec![(shape.cache != Element::Fp8).then_some([1.0; 2]); shape.group.layers];
        Ok(Self { shape, store, blocks, scales })
    }

    pub fn copy_block(&self, stream: &Stream, from: u32, to: u32) -> Result<()> {
        let (from, to, start) =
            (self.store.block(from)?, self.store.block(to)?, self.store.region.start());
        // SAFETY: both blocks are committed, and the stage waits before it releases any.
        unsafe { stream.copy(start + from.start as u64, start + to.start as u64, from.len()) }
    }

    /// One layer's keys and values.
    pub fn views(&self, layer: usize) -> [View; 2] {
        let CacheGroup { kv_heads, head_size, .. } = self.shape.group;
        let [number, slot, part] =
            [1, head_size, BLOCK_TOKENS * head_size].map(|count| self.shape.cache.bytes(count));
        [0, 1].map(|index| View {
            place: Place::Cuda,
            address: self.layer(layer) + (index * part) as u64,
            data_type: data_type(self.shape.cache),
            shape: [self.blocks, BLOCK_TOKENS, kv_heads, head_size],
            strides: [self.store.stride(), slot, 2 * part, number],
            scale: self.scales[layer].map_or(1.0, |scales| scales[index]),
        })
    }

    /// A layer's place in block 0.
    fn layer(&self, layer: usize) -> Address {
        self.store.region.start() + (layer * self.shape.layer_bytes()) as u64
    }

    pub fn rotation(&self, op: &RopeAndStore, slots: Address) -> Rotation {
        Rotation {
            slots,
            frequencies: op.frequencies.address(),
            layer: self.layer(op.cache.layer),
            block_stride: self.store.stride() as u64,
            magnitude: op.magnitude,
            query_heads: self.shape.query_heads as u32,
            kv_heads: self.shape.group.kv_heads as u32,
            head_size: self.shape.group.head_size as u32,
            block_tokens: BLOCK_TOKENS as u32,
        }
    }

    /// # Safety
    /// `qkv` and `slots` have `rows` rows, and the slots' blocks are committed.
    pub unsafe fn rope_and_store(
        &mut self,
        stream: &Stream,
        op: &RopeAndStore,
        qkv: Address,
        slots: Address,
        rows: usize,
    ) -> Result<()> {
        let norms = op.norms.each_ref().map(Option::as_ref);
        let mut arguments = Arguments {
            rotation: self.rotation(op, slots),
            qkv,
            norms: norms.map(|norm| norm.map_or(0, |norm| norm.weight.address())),
            largest: 0,
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            inverse_scales: [1.0; 2],
        };
        let heads = self.shape.query_heads + self.shape.group.kv_heads;
        let grid = [rows, heads.div_ceil(THREADS / 32)];
        let scales = match self.scales[op.cache.layer] {
            Some(scales) => scales,
            None => {
                let largest = stream.buffer_of(&[0f32; 2])?;
                let measure = Arguments { largest: largest.address(), ..arguments };
                // SAFETY: the caller's promise.
                unsafe { op.kernel.launch(stream, grid, &measure) }?;
                let largest = stream.read(&largest)?;
                *self.scales[op.cache.layer].insert([largest[0], largest[1]].map(fp8::scale_for))
            }
        };
        arguments.inverse_scales = scales.map(f32::recip);
        // SAFETY: the caller's promise.
        unsafe { op.kernel.launch(stream, grid, &arguments) }
    }
}
