//! Panels of quantised weights, which keep the width of their codes.
//!
//! A panel is a run of blocks, each for sixteen rows. A block starts with the rows' 16-bit scales
//! and offsets. Each of its chunks of 32 columns then has a byte for each row's group scales and
//! group offsets, and the codes as eight steps of sixteen rows by four columns. Several steps share
//! the bits of one vector. Parts that a format lacks take no room.

use half::f16;

use super::super::simd::LANES;
use super::CHUNK_VALUES;
use crate::ops::quant::{Block, Field, Format, Quant};

pub const STEPS: usize = CHUNK_VALUES / 4;
pub const VECTOR_BYTES: usize = 4 * LANES;

/// Sizes and places in bytes.
#[derive(Clone, Copy)]
pub struct Layout {
    pub format: &'static Format,
    pub header: usize,
    /// In one chunk.
    pub groups: usize,
    /// Within a chunk, whose group scales are at its start.
    pub offsets: usize,
    pub codes: Field,
    pub high_bits: Option<Field>,
    pub chunk: usize,
    pub block: usize,
}

impl Layout {
    pub const fn of(quant: Quant) -> Self {
        let format = quant.format();
        let (groups, kinds) = (CHUNK_VALUES / format.group, 1 + format.offset.is_some() as usize);
        let offsets = if format.groups.is_some() { groups * LANES } else { 0 };
        let codes = Field { offset: kinds * offsets, bits: format.codes.bits, run: VECTOR_BYTES };
        let high = Field {
            offset: codes.offset + codes.bits * VECTOR_BYTES,
            bits: format.high_bit_count(),
            ..codes
        };
        let (header, chunk) = (kinds * 2 * LANES, high.offset + high.bits * VECTOR_BYTES);
        let high_bits = if high.bits > 0 { Some(high) } else { None };
        let block = header + format.values / CHUNK_VALUES * chunk;
        Self { format, header, groups, offsets, codes, high_bits, chunk, block }
    }

    pub fn panel_bytes(&self, columns: usize) -> usize {
        columns / self.format.values * self.block
    }
}

/// Turns up to sixteen rows into one panel, which is all zeros beforehand.
///
/// It is not inlined into `Simd::enable`: a closure hides from the compiler that the slices are
/// apart, and the bytes would then go one by one.
pub fn pack<const Q: usize>(rows: &[u8], panel: &mut [u8]) {
    let layout = const { Layout::of(Quant::ALL[Q]) };
    let format = layout.format;
    let (row_bytes, mut blocks) =
        (panel.len() / layout.block * format.bytes, [Block::EMPTY; LANES]);
    for (index, packed) in panel.chunks_exact_mut(layout.block).enumerate() {
        for (block, row) in blocks.iter_mut().zip(rows.chunks_exact(row_bytes)) {
            block.read(format, &row[index * format.bytes..]);
        }
        let (header, chunks) = packed.split_at_mut(layout.header);
        let halves: [[u16; LANES]; 2] = [
            std::array::from_fn(|lane| blocks[lane].scale),
            std::array::from_fn(|lane| blocks[lane].offset.to_bits()),
        ];
        header.copy_from_slice(&bytemuck::bytes_of(&halves)[..layout.header]);
        for (chunk, packed) in chunks.chunks_exact_mut(layout.chunk).enumerate() {
            let mut steps = [[[0u8; 4]; LANES]; STEPS];
            for (lane, block) in blocks.iter().enumerate() {
                for (step, four) in
                    steps.iter_mut().zip(block.codes[chunk * CHUNK_VALUES..].as_chunks().0)
                {
                    step[lane] = *four;
                }
                for group in (0..layout.groups).filter(|_| format.groups.is_some()) {
                    let (at, own) = (group * LANES + lane, chunk * layout.groups + group);
                    packed[at] = block.scales[own].cast_unsigned();
                    if format.offset.is_some() {
                        packed[layout.offsets + at] = block.offsets[own].cast_unsigned();
                    }
                }
            }
            layout.codes.write(bytemuck::bytes_of(&steps), 0, packed);
            if let Some(field) = layout.high_bits {
                field.write(bytemuck::bytes_of(&steps), layout.codes.bits, packed);
            }
        }
    }
}

pub fn read_row<const Q: usize>(panel: &[u8], lane: usize, values: &mut [f32]) {
    let layout = const { Layout::of(Quant::ALL[Q]) };
    let (format, mut block) = (layout.format, Block::EMPTY);
    for (packed, values) in
        panel.chunks_exact(layout.block).zip(values.chunks_exact_mut(format.values))
    {
        let (header, chunks) = packed.split_at(layout.header);
        let halves: &[u16] = bytemuck::cast_slice(header);
        block.scale = halves[lane];
        block.offset = halves.get(LANES + lane).map_or(f16::ZERO, |&bits| f16::from_bits(bits));
        for (chunk, packed) in chunks.chunks_exact(layout.chunk).enumerate() {
            let mut steps = [[[0u8; 4]; LANES]; STEPS];
            layout.codes.read(packed, 0, bytemuck::bytes_of_mut(&mut steps));
            if let Some(field) = layout.high_bits {
                field.read(packed, layout.codes.bits, bytemuck::bytes_of_mut(&mut steps));
            }
            let codes = steps.map(|step| step[lane]);
            block.codes[chunk * CHUNK_VALUES..][..CHUNK_VALUES]
                .copy_from_slice(codes.as_flattened());
            for group in (0..layout.groups).filter(|_| format.groups.is_some()) {
                let (at, own) = (group * LANES + lane, chunk * layout.groups + group);
                block.scales[own] = packed[at].cast_signed();
                if format.offset.is_some() {
                    block.offsets[own] = packed[layout.offsets + at].cast_signed();
                }
            }
        }
        block.widen(format, values);
    }
}
