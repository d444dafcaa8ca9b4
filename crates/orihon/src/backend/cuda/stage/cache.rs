//! One cache group on the GPU.

use super::data_type;
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::memory::{BlockLayout, BlockStore, Client};
use crate::ops::attention::{Place, Variant, View};
use crate::ops::{Attend, CacheGroup, Element, Form, Op, Program};

/// The largest block that attention takes, which makes the fewest copies.
pub const BLOCK_TOKENS: usize = 64;
/// Each call to the driver costs the same at any size.
const SLAB_BYTES: usize = 32 << 20;

/// All that the kernels of one cache group are compiled for. Its layers agree on it.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub group: CacheGroup,
    pub query_heads: usize,
    softcap: Option<f32>,
    alibi: bool,
    sinks: bool,
    pub activations: Element,
    pub cache: Element,
}

pub struct Cache {
    pub shape: Shape,
    pub store: BlockStore,
    blocks: usize,
    /// Of each layer's keys and values. An FP8 cache takes them from the first step that it sees.
    pub scales: Vec<Option<[f32; 2]>>,
}

impl Shape {
    /// One for each cache group.
    pub fn all(program: &Program, activations: Element, cache: Element) -> Vec<Self> {
        let shape = |(index, &group): (usize, &CacheGroup)| {
            let attend = program.ops.iter().find_map(|op| match op {
                Op::Attend(attend) if attend.cache.group == index => Some(attend),
                _ => None,
            });
            let has = |feature: fn(&Attend) -> bool| attend.is_some_and(feature);
            Self {
                group,
                query_heads: program.query_heads(index),
                softcap: attend.and_then(|attend| attend.softcap),
                alibi: has(|attend| attend.slopes.is_some()),
                sinks: has(|attend| attend.sinks.is_some()),
                activations,
                cache,
            }
        };
        program.groups.iter().enumerate().map(shape).collect()
    }

    pub fn has_keys(&self) -> bool {
        !matches!(self.group.form, Form::State { .. })
    }

    fn layer_bytes(&self) -> usize {
        let CacheGroup { kv_heads, head_size, form, .. } = self.group;
        match form {
            Form::Keys | Form::Scratch => self.cache.bytes(kv_heads * 2 * BLOCK_TOKENS * head_size),
            Form::Latent { .. } => self.cache.bytes(BLOCK_TOKENS * head_size),
            Form::State { value_size, history } => {
                4 * (kv_heads * value_size * head_size + history)
            }
        }
    }

    pub fn layout(&self, page_bytes: usize) -> BlockLayout {
        BlockLayout::new(self.group.layers * self.layer_bytes(), page_bytes, SLAB_BYTES)
    }

    /// The scale is that of each op.
    pub fn variant(&self) -> Variant {
        // Queries are rotated into the cache's format, in which attention then multiplies.
        let queries = if self.cache == Element::Fp8 { self.activations } else { self.cache };
        Variant {
            cache_type: data_type(self.cache),
            output_type: data_type(self.activations),
            page_keys: BLOCK_TOKENS,
            softcap: self.softcap,
            alibi: self.alibi,
            sinks: self.sinks,
            ..self.group.variant(data_type(queries), self.query_heads)
        }
    }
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

    /// One layer's keys and values. Those of a latent share a row, which begins with the value.
    pub fn views(&self, layer: usize) -> [View; 2] {
        let variant @ Variant { kv_heads, key_size, value_size, .. } = self.shape.variant();
        let [number, slot, part] =
            [1, key_size, BLOCK_TOKENS * key_size].map(|count| self.shape.cache.bytes(count));
        let starts = if variant.latent { [value_size * number, 0] } else { [0, part] };
        let sizes = [variant.stored_key_size(), value_size];
        [0, 1].map(|index| View {
            place: Place::Cuda,
            address: self.layer(layer) + starts[index] as u64,
            data_type: variant.cache_type,
            shape: [self.blocks, BLOCK_TOKENS, kv_heads, sizes[index]],
            strides: [self.store.stride(), slot, 2 * part, number],
            scale: self.scales[layer].map_or(1.0, |scales| scales[index]),
        })
    }

    /// A layer's place in block 0.
    pub fn layer(&self, layer: usize) -> Address {
        self.store.region.start() + (layer * self.shape.layer_bytes()) as u64
    }
}
