//! Launches `rope.cu`, which writes keys and values to the cache.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::buffers::Buffers;
use super::cache::{BLOCK_TOKENS, Cache, Shape};
use super::design::{Loading, address};
use super::kernel::{Kernel, Spec};
use super::preparation::Norm;
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer, CacheGroup, CacheLayer, Form, Step, fp8};

const THREADS: usize = 256;
pub const ROTATION: &str = include_str!("rotation.cuh");

pub struct RopeAndStore {
    pub cache: CacheLayer,
    /// Whether it only turns whole heads, in a row of queries, keys and values and nothing more.
    pub is_plain: bool,
    kernel: Arc<Kernel>,
    /// Of queries, keys and values.
    norms: [Option<Norm>; 3],
    /// The usual ones, and then those for long prompts.
    frequencies: Option<DeviceBuffer>,
    pairs: usize,
    magnitude: f32,
    heads: usize,
    stride: usize,
}

/// As in `rotation.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    position: i32,
    block: i32,
    is_long: i32,
}

/// Likewise.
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
    latents: Address,
    norms: [Address; 3],
    largest: Address,
    epsilons: [f32; 3],
    inverse_scales: [f32; 2],
    stride: u32,
    pairs: u32,
    heads: u32,
}

/// The slot of each row of `step` in one group, and then padding without end.
pub fn slots(step: &Step, group: usize) -> impl Iterator<Item = Slot> {
    let real = step.entries.iter().flat_map(move |entry| {
        let slot = move |at: usize| Slot {
            position: at as i32,
            block: entry.blocks[group][at / BLOCK_TOKENS] as i32,
            is_long: entry.manner.long_rope.into(),
        };
        (entry.position..entry.end()).map(slot)
    });
    real.chain(std::iter::repeat(Slot { block: -1, ..Slot::zeroed() }))
}

impl RopeAndStore {
    pub fn spec(shape: &Shape) -> Spec {
        let variant = shape.variant();
        Spec::new(&[ROTATION, include_str!("rope.cu")], "rope_and_store", THREADS)
            .format("FORMAT", variant.output_type)
            .format("QUERY", variant.query_type)
            .format("CACHE", variant.cache_type)
            .define("HEAD_SIZE", variant.key_size)
            .define("LATENT_SIZE", variant.key_size - variant.stored_key_size())
            .early()
    }

    /// Of op number `index`.
    pub fn new(loading: Loading, index: usize, op: &ops::RopeAndStore) -> Result<Self> {
        let (design, shape) = (loading.design, &loading.design.shapes[op.cache.group]);
        let CacheGroup { kv_heads, head_size, form, .. } = shape.group;
        let rope = op.rope.map(|rope| &design.program.ropes[rope]);
        let usual = rope.map_or(&[][..], |rope| &rope.frequencies);
        let long = rope.and_then(|rope| rope.long_frequencies.as_deref()).unwrap_or(usual);
        let [query, key, value] = [&op.query_norm, &op.key_norm, &op.value_norm]
            .map(|norm| norm.as_ref().map(|norm| Norm::new(loading, norm)).transpose());
        let (norms, stride) = ([query?, key?, value?], design.stride(index, Buffer::Qkv));
        Ok(Self {
            cache: op.cache,
            is_plain: form == Form::Keys
                && stride == (op.query_heads + 2 * kv_heads) * head_size
                && (2 * usual.len(), long) == (head_size, usual)
                && norms.iter().all(Option::is_none),
            kernel: loading.kernels.get(&Self::spec(shape)),
            norms,
            frequencies: loading.vector(&[usual, long].concat())?,
            pairs: usual.len(),
            magnitude: rope.map_or(1.0, |rope| rope.magnitude),
            heads: op.query_heads + if op.stores { kv_heads } else { 0 },
            stride,
        })
    }

    pub fn rotation(&self, cache: &Cache, slots: Address) -> Rotation {
        Rotation {
            slots,
            frequencies: address(&self.frequencies),
            layer: cache.layer(self.cache.layer),
            block_stride: cache.store.stride() as u64,
            magnitude: self.magnitude,
            query_heads: cache.shape.query_heads as u32,
            kv_heads: cache.shape.group.kv_heads as u32,
            head_size: cache.shape.group.head_size as u32,
            block_tokens: BLOCK_TOKENS as u32,
        }
    }

    /// # Safety
    /// The buffers and `slots` have `rows` rows, and the slots' blocks are committed.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        (buffers, cache): (&Buffers, &mut Cache),
        slots: Address,
        rows: usize,
    ) -> Result<()> {
        let norms = self.norms.each_ref().map(Option::as_ref);
        let mut arguments = Arguments {
            rotation: self.rotation(cache, slots),
            qkv: buffers.of(Buffer::Qkv),
            latents: buffers.of(Buffer::Branch),
            norms: norms.map(|norm| norm.map_or(0, |norm| norm.weight.address())),
            largest: 0,
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            inverse_scales: [1.0; 2],
            stride: self.stride as u32,
            pairs: self.pairs as u32,
            heads: self.heads as u32,
        };
        let grid = [rows, self.heads.div_ceil(THREADS / 32)];
        let scales = match &mut cache.scales[self.cache.layer] {
            Some(scales) => *scales,
            unknown => {
                let largest = stream.buffer_of(&[0f32; 2])?;
                let measure = Arguments { largest: largest.address(), ..arguments };
                // SAFETY: the caller's promise.
                unsafe { self.kernel.launch(stream, grid, &measure) }?;
                let largest = stream.read(&largest)?;
                *unknown.insert([largest[0], largest[1]].map(fp8::scale_for))
            }
        };
        arguments.inverse_scales = scales.map(f32::recip);
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(stream, grid, &arguments) }
    }
}
