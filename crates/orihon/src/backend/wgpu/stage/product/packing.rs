//! How a matrix lies on the device: in panels of sixteen rows, so that neighbouring threads, which
//! have a row each, read neighbouring bytes. A row is cut into units of 32 values.
//!
//! A panel has up to four parts, each by unit and then by row:
//!
//! 1. A unit's words, as far as they make vectors of four.
//! 2. Its other words.
//! 3. The whole numbers of its groups: for each a scale, and an offset if the format has one.
//! 4. The 16-bit scale of each block, and its offset; or the f32 scale of each tile of FP8.
//!
//! The words of a block format are its low bits and then its high bits. In a plane of `n` bits,
//! quad `q` is bits `q * n` on of each byte, going on in the next word.

use std::ops::Range;

use crate::Result;
use crate::backend::wgpu::call::Call;
use crate::backend::wgpu::shader::type_number;
use crate::ops::attention::DataType;
use crate::ops::quant::{Block, Format, Levels, Quant, Specialise};
use crate::ops::{Element, Tensor};

pub const PANEL_ROWS: usize = 16;
const UNIT: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packing {
    pub element: Element,
    pub columns: usize,
    /// In FP8, the units that share a scale.
    tile_units: usize,
}

const fn factor_bytes(format: &Format) -> usize {
    if format.groups.is_some() { UNIT / format.group * scale_bytes(format) / 2 } else { 0 }
}

const fn scale_bytes(format: &Format) -> usize {
    if format.offset.is_some() { 4 } else { 2 }
}

impl Packing {
    /// FP8 is widened only if its tiles cut through units.
    pub fn of(tensor: &Tensor) -> Self {
        let Tensor { element, columns, .. } = *tensor;
        match tensor.fp8_tile() {
            Some([_, width]) if width >= columns || width.is_multiple_of(UNIT) => {
                Self { element: Element::Fp8, columns, tile_units: width.div_ceil(UNIT) }
            }
            _ => Self { element, columns, tile_units: 0 },
        }
    }

    /// In a row.
    fn tiles(&self) -> usize {
        if self.element == Element::Fp8 { self.units().div_ceil(self.tile_units) } else { 0 }
    }

    pub fn units(&self) -> usize {
        self.columns.div_ceil(UNIT)
    }

    /// Where each part of a panel ends, in words.
    fn ends(&self) -> [usize; 4] {
        let cells = self.units() * PANEL_ROWS;
        let Element::Quant(quant) = self.element else {
            let words = cells * self.element.bytes(UNIT) / 4;
            return [words, words, words, words + self.tiles() * PANEL_ROWS];
        };
        let (format, words) = (quant.format(), quant.format().code_bits());
        let factors = cells * words + cells * factor_bytes(format) / 4;
        let scales = self.columns / format.values * PANEL_ROWS * scale_bytes(format) / 4;
        [cells * (words - words % 4), cells * words, factors, factors + scales]
    }

    pub fn panel_bytes(&self) -> usize {
        4 * self.ends()[3]
    }

    /// A call of `files`, which get `widen` from here. It binds `buffer` as the matrix.
    pub fn call<B: Clone>(
        &self,
        (name, files, threads): (&'static str, &[&'static str], usize),
        buffer: B,
    ) -> Call<B> {
        let [words, factors, scales, panel] = self.ends();
        let start = |decoder| {
            Call::new(name, &[files, &[decoder]].concat(), threads)
                .numbers([("units", self.units()), ("panel_words", panel)])
                .bind([("vectors", buffer.clone()), ("words", buffer.clone())])
        };
        let dense = |kind| start(include_str!("dense.wgsl")).constant("ELEMENT", type_number(kind));
        let format = match self.element {
            Element::Quant(quant) => quant.format(),
            Element::F32 => return dense(DataType::F32),
            Element::F16 => return dense(DataType::F16),
            Element::Bf16 => return dense(DataType::Bf16),
            Element::Fp8 => {
                let places = [("scales_at", scales), ("tile_units", self.tile_units)];
                return start(include_str!("fp8.wgsl")).numbers(places);
            }
        };
        let table: [u32; 4] = match format.levels {
            Levels::Table(table) => bytemuck::cast(table),
            _ => [0; 4],
        };
        let levels = ["LEVELS_0", "LEVELS_1", "LEVELS_2", "LEVELS_3"].into_iter().zip(table);
        let call = start(include_str!("blocks.wgsl"));
        (levels.fold(call, |call, (name, word)| call.constant(name, word as usize)))
            .flag("HAS_TABLE", matches!(format.levels, Levels::Table(_)))
            .flag("SCALE_IS_BF16", format.scale_is_bf16())
            .constant("ZERO_CODE", format.level(0).unsigned_abs() as usize)
            .constant("LOW_BITS", format.codes.bits)
            .constant("HIGH_BITS", format.high_bit_count())
            .constant("UNIT_VECTORS", format.code_bits() / 4)
            .constant("UNIT_WORDS", format.code_bits() % 4)
            .constant("GROUP", format.group)
            .constant("BLOCK_UNITS", format.values / UNIT)
            .constant("FACTOR_BYTES", factor_bytes(format))
            .constant("SCALE_BYTES", scale_bytes(format))
            .numbers([("words_at", words), ("factors_at", factors), ("scales_at", scales)])
    }

    /// Makes whole panels of some rows. What they lack is zeros. `stored` is scratch.
    pub fn read(
        &self,
        (tensor, rows): (&Tensor, Range<usize>),
        stored: &mut Vec<u8>,
        packed: &mut Vec<u32>,
    ) -> Result<()> {
        let ([.., scales_at, panel_words], tiles) = (self.ends(), self.tiles());
        let mut scales = vec![0.0; rows.len() * tiles];
        stored.resize(rows.len() * self.element.bytes(self.columns), 0);
        match self.element {
            Element::Fp8 => tensor.read_fp8_rows(rows, stored, &mut scales)?,
            _ => tensor.read_rows(rows, stored)?,
        }
        self.pack(stored, packed);
        for (index, scale) in scales.into_iter().enumerate() {
            let (row, tile) = (index / tiles, index % tiles);
            let start = row / PANEL_ROWS * panel_words + scales_at;
            packed[start + tile * PANEL_ROWS + row % PANEL_ROWS] = scale.to_bits();
        }
        Ok(())
    }

    fn pack(&self, stored: &[u8], packed: &mut Vec<u32>) {
        let (row_bytes, panel_words) = (self.element.bytes(self.columns), self.ends()[3]);
        packed.clear();
        packed.resize((stored.len() / row_bytes).div_ceil(PANEL_ROWS) * panel_words, 0);
        for (rows, panel) in
            stored.chunks(PANEL_ROWS * row_bytes).zip(packed.chunks_mut(panel_words))
        {
            for (lane, row) in rows.chunks(row_bytes).enumerate() {
                match self.element {
                    Element::Quant(quant) => {
                        quant.specialise(Row { ends: self.ends(), lane, row, panel })
                    }
                    _ => pack_numbers(row, lane, bytemuck::cast_slice_mut(panel)),
                }
            }
        }
    }
}

fn pack_numbers(row: &[u8], lane: usize, panel: &mut [[u8; 16]]) {
    let (vectors, rest) = row.as_chunks();
    for (index, vector) in vectors.iter().enumerate() {
        panel[index * PANEL_ROWS + lane] = *vector;
    }
    if !rest.is_empty() {
        panel[vectors.len() * PANEL_ROWS + lane][..rest.len()].copy_from_slice(rest);
    }
}

struct Row<'a> {
    ends: [usize; 4],
    lane: usize,
    row: &'a [u8],
    panel: &'a mut [u32],
}

impl Specialise for Row<'_> {
    type Output = ();

    fn run<const Q: usize>(mut self) {
        let (format, mut block) = (const { Quant::ALL[Q].format() }, Block::EMPTY);
        let units = format.values / UNIT;
        for (index, bytes) in self.row.chunks(format.bytes).enumerate() {
            block.read(format, bytes);
            let scale = u32::from(block.scale) | u32::from(block.offset.to_bits()) << 16;
            self.put_bytes(self.ends[2], index, scale, scale_bytes(format));
            for unit in 0..units {
                self.put_unit(format, &block, unit, index * units + unit);
            }
        }
    }
}

impl Row<'_> {
    /// Unit `own` of a block is `unit` of the row.
    #[inline(always)]
    fn put_unit(&mut self, format: &Format, block: &Block, own: usize, unit: usize) {
        let (low, count, mut words) = (format.codes.bits, format.code_bits(), [0; 9]);
        for (quad, &codes) in block.codes[own * UNIT..][..UNIT].as_chunks().0.iter().enumerate() {
            for (first, bits) in [(0, low), (low, count - low)] {
                let plane =
                    (u32::from_le_bytes(codes) >> first) & (((1 << bits) - 1) * 0x0101_0101);
                words[first + quad * bits / 8] |= plane << (quad * bits % 8);
            }
        }
        let (vectors, rest) = words[..count].as_chunks::<4>();
        for (index, vector) in vectors.iter().enumerate() {
            let at = 4 * ((unit * vectors.len() + index) * PANEL_ROWS + self.lane);
            self.panel[at..at + 4].copy_from_slice(vector);
        }
        for (index, word) in rest.iter().enumerate() {
            self.panel[self.ends[0] + (unit * rest.len() + index) * PANEL_ROWS + self.lane] = *word;
        }
        let groups = own * UNIT / format.group..(own + 1) * UNIT / format.group;
        let factors = groups.rev().fold(0, |all, group| {
            let [scale, offset] =
                [block.scales, block.offsets].map(|own| u32::from(own[group] as u8));
            if format.offset.is_some() { all << 16 | offset << 8 | scale } else { all << 8 | scale }
        });
        self.put_bytes(self.ends[1], unit, factors, factor_bytes(format));
    }

    /// The lowest `count` bytes of `number`, as this row's entry `index` of the part at `start`.
    #[inline(always)]
    fn put_bytes(&mut self, start: usize, index: usize, number: u32, count: usize) {
        let (part, at) = (&mut self.panel[start..], (index * PANEL_ROWS + self.lane) * count);
        bytemuck::cast_slice_mut(part)[at..at + count]
            .copy_from_slice(&number.to_le_bytes()[..count]);
    }
}
