//! The layout of one cache group on the host.
//!
//! A block holds sixteen positions: for each layer and head, the keys and then the values, as the
//! panels of [`span`](super::span). So both products of attention read the pages as they lie.
//! In q8_0 and fp8 the scales follow: for each 32 dimensions of the keys and then of the values, an
//! f16 for each position. A latent lies there twice, since the two products want it turned
//! differently. A recurrent group's block is described in [`recur`](super::recur).

use std::ops::Range;

use half::f16;

use super::rows::Disjoint;
use super::simd::{LANES, Simd, Stored, padded};
pub use super::span::BLOCK_TOKENS;
use super::span::{Page, SCALED_DIMENSIONS, SCALED_PANELS};
use super::tile::Panel;
use crate::Result;
use crate::device::host::PAGE_BYTES;
use crate::memory::{BlockLayout, BlockStore, Client};
use crate::ops::{CacheGroup, Element, Form};

/// The size of a huge page.
const SLAB_BYTES: usize = 2 << 20;

/// Evaluates `$body` with `$stored` naming the [`Stored`] type of a cache's element.
macro_rules! with_cached {
    ($element:expr, $stored:ident => $body:expr) => {
        match $element {
            $crate::ops::Element::F32 => {
                type $stored = f32;
                $body
            }
            $crate::ops::Element::F16 => {
                type $stored = half::f16;
                $body
            }
            $crate::ops::Element::Bf16 => {
                type $stored = half::bf16;
                $body
            }
            $crate::ops::Element::Fp8 => {
                type $stored = $crate::backend::cpu::simd::Fp8;
                $body
            }
            $crate::ops::Element::Quant(_) => {
                type $stored = i8;
                $body
            }
        }
    };
}
pub(super) use with_cached;

pub struct Cache {
    pub shape: Shape,
    pub store: BlockStore,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub group: CacheGroup,
    /// Of the quantised ones, only q8_0.
    pub element: Element,
}

/// One head of one layer.
#[derive(Clone, Copy)]
pub struct HeadIndex {
    pub layer: usize,
    pub head: usize,
}

impl Shape {
    /// The panels that a head's values take.
    pub fn value_panels(&self) -> usize {
        self.group.value_size().div_ceil(LANES)
    }

    /// The same for its keys.
    fn key_panels(&self) -> usize {
        self.group.head_size.div_ceil(LANES)
    }

    /// The size of a head's numbers in one block, and of their scales.
    #[inline(always)]
    fn page_bytes(&self) -> [usize; 2] {
        let (number, scaled) = with_cached!(self.element, E => (size_of::<E>(), E::SCALED));
        let [keys, values] = [self.key_panels(), self.value_panels()];
        let scales = keys.div_ceil(SCALED_PANELS) + values.div_ceil(SCALED_PANELS);
        [(keys + values) * LANES * number, if scaled { scales * size_of::<f16>() } else { 0 }]
            .map(|bytes| BLOCK_TOKENS * bytes)
    }

    /// Of one layer's recurrent state.
    fn state_numbers(&self) -> usize {
        let Form::State { history, .. } = self.group.form else { return 0 };
        let heads = self.group.kv_heads * self.group.head_size * self.value_panels() * LANES;
        (heads + history).next_multiple_of(LANES)
    }

    pub fn layout(&self) -> BlockLayout {
        let layer = match self.group.form {
            Form::State { .. } => self.state_numbers() * size_of::<f32>(),
            _ => self.group.kv_heads * self.page_bytes().iter().sum::<usize>(),
        };
        BlockLayout::new(self.group.layers * layer, PAGE_BYTES, SLAB_BYTES)
    }

    #[inline(always)]
    fn range(&self, stride: usize, block: u32, index: HeadIndex) -> Range<usize> {
        let (head, bytes) = (
            index.layer * self.group.kv_heads + index.head,
            self.page_bytes().iter().sum::<usize>(),
        );
        let start = block as usize * stride + head * bytes;
        start..start + bytes
    }
}

impl Cache {
    pub fn new(client: &Client, shape: Shape, blocks: usize) -> Result<Self> {
        Ok(Self { shape, store: BlockStore::new(client, shape.layout(), blocks)? })
    }

    pub fn copy_block(&mut self, from: u32, to: u32) -> Result<()> {
        let (from, to) = (self.store.block(from)?, self.store.block(to)?);
        // SAFETY: the region is on the host, and both blocks are committed.
        unsafe { self.store.region.host_mut() }.copy_within(from, to.start);
        Ok(())
    }

    #[inline(always)]
    pub fn read<E: Stored>(&self, block: u32, index: HeadIndex) -> Page<'_, E> {
        // SAFETY: the region is on the host, and a step's blocks are committed.
        let bytes = &unsafe { self.store.region.host() }
            [self.shape.range(self.store.stride(), block, index)];
        let (numbers, scales) = bytes.split_at(self.shape.page_bytes()[0]);
        let (numbers, scales): (&Panel<E>, &Panel<f16>) =
            (bytemuck::cast_slice(numbers), bytemuck::cast_slice(scales));
        let (keys, values) = numbers.split_at(self.shape.key_panels() * LANES);
        let (key_scales, value_scales) =
            scales.split_at(scales.len().min(self.shape.key_panels().div_ceil(SCALED_PANELS)));
        Page { keys: &keys[..self.shape.group.head_size], values, key_scales, value_scales }
    }

    pub fn writer(&mut self) -> Writer<'_> {
        let stride = self.store.stride();
        // SAFETY: as in `read`.
        let bytes = Disjoint::new(unsafe { self.store.region.host_mut() });
        Writer { shape: self.shape, stride, bytes }
    }
}

/// A cache that several tasks write at once.
pub struct Writer<'a> {
    shape: Shape,
    stride: usize,
    bytes: Disjoint<'a, u8>,
}

impl Writer<'_> {
    fn state_range(&self, block: u32, layer: usize, numbers: Range<usize>) -> Range<usize> {
        assert!(numbers.end <= self.shape.state_numbers());
        let first = layer * self.shape.state_numbers();
        let at = |number| block as usize * self.stride + (first + number) * size_of::<f32>();
        at(numbers.start)..at(numbers.end)
    }

    /// Some numbers of one layer's recurrent state.
    ///
    /// # Safety
    /// No thread may write them meanwhile.
    pub unsafe fn state(&self, block: u32, layer: usize, numbers: Range<usize>) -> &[f32] {
        // SAFETY: the caller's promise.
        bytemuck::cast_slice(unsafe { self.bytes.read(self.state_range(block, layer, numbers)) })
    }

    /// # Safety
    /// No other thread may read or write them meanwhile.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn state_mut(&self, block: u32, layer: usize, numbers: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        bytemuck::cast_slice_mut(unsafe {
            self.bytes.part(self.state_range(block, layer, numbers))
        })
    }

    /// Stores one head's key and value at `position`, which lies in `block`. Both are spoilt.
    ///
    /// # Safety
    /// No other thread may write this block meanwhile.
    #[inline(always)]
    pub unsafe fn write<S: Simd, E: Stored>(
        &self,
        simd: S,
        (block, position): (u32, usize),
        index: HeadIndex,
        key: &mut [f32],
        value: &mut [f32],
    ) {
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.bytes.part(self.shape.range(self.stride, block, index)) };
        let (numbers, scales) = bytes.split_at_mut(self.shape.page_bytes()[0]);
        let slot = position % BLOCK_TOKENS;
        if !value.iter().fold(true, |all, number| all & (number.abs() <= E::LARGEST)) {
            key.fill(f32::NAN);
            value.fill(0.0);
        }
        if E::SCALED {
            let groups =
                key.chunks_mut(SCALED_DIMENSIONS).chain(value.chunks_mut(SCALED_DIMENSIONS));
            for (group, scales) in groups.zip(bytemuck::cast_slice_mut::<_, [f16; LANES]>(scales)) {
                scales[slot] = scale_to_peak(group, E::PEAK);
            }
        }
        let numbers: &mut Panel<E> = bytemuck::cast_slice_mut(numbers);
        let (keys, values) = numbers.split_at_mut(self.shape.key_panels() * LANES);
        for (steps, dimensions) in keys.chunks_mut(LANES).zip(key.chunks(LANES)) {
            for (step, narrow) in steps.iter_mut().zip(E::narrow(simd, padded(dimensions, 0.0))) {
                step[slot] = narrow;
            }
        }
        for (panel, dimensions) in values.chunks_mut(BLOCK_TOKENS).zip(value.chunks(LANES)) {
            panel[slot] = E::narrow(simd, padded(dimensions, 0.0));
        }
    }
}

/// Divides `values` by the scale that brings the widest to `peak`, and returns it.
#[inline(always)]
fn scale_to_peak(values: &mut [f32], peak: f32) -> f16 {
    // Compared as bits, so that a NaN is the widest and shows in the scale.
    let widest = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
    let scale = f16::from_f32(f32::from_bits(widest) / peak);
    let inverse = 1.0 / scale.to_f32().max(f32::MIN_POSITIVE);
    values.iter_mut().for_each(|value| *value *= inverse);
    scale
}
