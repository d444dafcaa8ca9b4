//! Matrices of small integers in 32-bit words, as GPTQ, AWQ and compressed-tensors store them.
//!
//! A value is `scale * (code - zero)`, with a scale and a zero for each group of a row's columns.
//! Rows are rewritten in a [`Quant`] format as they are read, with the same codes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use half::f16;

use super::staged::{Staged, Staging};
use super::{Source, Tensor};
use crate::ops::quant::{Block, Quant};
use crate::{Error, Result};

/// The row, among eight, of each nibble of one of AWQ's words.
const AWQ_ROWS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

/// Words are filled from their lowest bits up. Zeros always share a word with those of other rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    /// All is transposed, and a word of codes holds neighbouring columns. Version 1 of the format
    /// has its zeros `lowered` by one.
    Gptq { lowered: bool },
    /// All is transposed, and a word holds eight rows in the order of [`AWQ_ROWS`].
    Awq,
    /// Nothing is transposed, and a word of codes holds neighbouring columns.
    Rows,
}

/// Its tensors have the shapes that `packing` implies, and a row is a multiple of 32 columns.
#[derive(Debug)]
pub struct Packed {
    pub packing: Packing,
    /// 4 or 8.
    pub bits: usize,
    /// Columns that share a scale: a multiple of 32.
    pub group: usize,
    /// Whether every zero is the middle code.
    pub symmetric: bool,
    /// Words, which are never decoded.
    pub codes: Tensor,
    /// Words too. A symmetric matrix may lack them.
    pub zeros: Option<Tensor>,
    pub scales: Tensor,
    /// The stored column of each column that is read, if those of a group are not neighbours.
    pub order: Option<Vec<u32>>,
    pub staging: Staging<Staged>,
}

impl Packed {
    /// The format for rows of `columns`. Only `Q4_1` and `U8` round: each group's `scale * zero`.
    pub fn quant(&self, columns: usize) -> Quant {
        let whole = |length: usize| length.is_multiple_of(Quant::U4.format().values);
        match (self.bits, self.symmetric) {
            (4, true) => Quant::Q4_0,
            (4, false) if whole(self.group) && whole(columns) => Quant::U4,
            (4, false) => Quant::Q4_1,
            (_, true) => Quant::Q8_0,
            (_, false) => Quant::U8,
        }
    }

    pub(super) fn identity(&self) -> String {
        let Self { packing, bits, group, order, .. } = self;
        let order = BuildHasherDefault::<DefaultHasher>::new().hash_one(order);
        let parts = [Some(&self.codes), Some(&self.scales), self.zeros.as_ref()];
        let parts = parts.map(|part| part.map(Tensor::identity));
        format!("{packing:?} {bits} {group} {order} {parts:?}")
    }

    /// Reads rows of `whole`, whose source this is.
    pub(super) fn read(&self, whole: &Tensor, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let staged = self.staging.lend(rows.len(), whole.rows, || Staged::new(self))?;
        let width = whole.columns * self.bits / 32;
        let words = self.words(&staged, rows.clone(), width)?;
        let (mut codes, mut sorted) = (vec![0; whole.columns], vec![0; whole.columns]);
        let mut lines = vec![(f16::ZERO, 0); whole.columns.div_ceil(self.group)];
        let targets = words.chunks_exact(width).zip(bytes.chunks_exact_mut(whole.row_bytes()));
        for (row, (words, bytes)) in rows.zip(targets) {
            for (group, line) in lines.iter_mut().enumerate() {
                *line = self.line(&staged, row, group)?;
            }
            let mut codes = self.unpack(words, &mut codes);
            if let Some(order) = &self.order {
                sorted.iter_mut().zip(order).for_each(|(to, &from)| *to = codes[from as usize]);
                codes = &sorted;
            }
            let write = match self.quant(whole.columns) {
                Quant::Q4_0 => write_row::<{ Quant::Q4_0 as usize }>,
                Quant::Q4_1 => write_row::<{ Quant::Q4_1 as usize }>,
                Quant::Q8_0 => write_row::<{ Quant::Q8_0 as usize }>,
                Quant::U4 => write_row::<{ Quant::U4 as usize }>,
                _ => write_row::<{ Quant::U8 as usize }>,
            };
            write(codes, &lines, self.group, bytes);
        }
        Ok(())
    }

    /// The codes of `rows` as [`Packing::Rows`] has them, `width` words for each.
    fn words(&self, staged: &Staged, rows: Range<usize>, width: usize) -> Result<Vec<[u8; 4]>> {
        let mut words = vec![[0; 4]; rows.len() * width];
        if self.packing == Packing::Rows {
            return self.codes.read_rows(rows, words.as_flattened_mut()).map(|()| words);
        }
        let lines = staged.lines(&self.codes)?;
        if self.packing == Packing::Awq {
            for (index, lines) in lines.as_chunks::<8>().0.iter().enumerate() {
                for word in rows.start / 8..rows.end.div_ceil(8) {
                    let turned = transpose(lines.map(|line| u32::from_le_bytes(line[word])));
                    for (turned, row) in turned.into_iter().zip(AWQ_ROWS) {
                        if rows.contains(&(8 * word + row)) {
                            let row = 8 * word + row - rows.start;
                            words[row * width + index] = turned.to_le_bytes();
                        }
                    }
                }
            }
            return Ok(words);
        }
        // Sixteen by sixteen, so that each cache line on either side is visited once.
        for (tile, lines) in lines.chunks(16).enumerate() {
            for (row, words) in rows.clone().zip(words.chunks_exact_mut(width)) {
                words[16 * tile..].iter_mut().zip(lines).for_each(|(to, line)| *to = line[row]);
            }
        }
        Ok(words)
    }

    /// One code in each byte.
    fn unpack<'a>(&self, words: &'a [[u8; 4]], room: &'a mut [u8]) -> &'a [u8] {
        if self.bits == 8 {
            return words.as_flattened();
        }
        for (pair, byte) in room.as_chunks_mut().0.iter_mut().zip(words.as_flattened()) {
            *pair = [byte & 15, byte >> 4];
        }
        room
    }

    /// The scale and the zero of one group.
    #[inline]
    fn line(&self, staged: &Staged, row: usize, group: usize) -> Result<(f16, u8)> {
        let at = |tensor: &Tensor, row: usize| match self.packing {
            Packing::Rows => row * tensor.columns + group,
            Packing::Gptq { .. } | Packing::Awq => group * tensor.columns + row,
        };
        let fault = |tensor: &Tensor, problem: String| {
            let (name, place) = (&tensor.name, format!("for group {group} of row {row}"));
            let file = match &tensor.source {
                Source::File { path, .. } => format!("{}: ", path.display()),
                _ => String::new(),
            };
            Error::checkpoint(format!("{file}tensor {name}, {place}, {problem}"))
        };
        let scale = staged.scales[at(&self.scales, row)];
        let (middle, mask) = (1 << (self.bits - 1), u8::MAX >> (8 - self.bits));
        if scale.is_nan() || scale.abs() * f32::from(mask) > f16::MAX.to_f32() {
            return Err(fault(&self.scales, format!("has the impossible scale {scale}")));
        }
        let Some(zeros) = &self.zeros else { return Ok((f16::from_f32(scale), middle)) };
        let (index, place) = (row * self.bits / 32, row * self.bits % 32);
        let word = u32::from_le_bytes(staged.zeros[at(zeros, index)]);
        let zero = match self.packing {
            Packing::Awq => word >> (row % 2 * 16 + row % 8 / 2 * 4),
            // They were lowered a word at a time, so a zero of 0 has borrowed from its neighbour.
            Packing::Gptq { lowered: true } => {
                word.wrapping_add(if self.bits == 4 { 0x1111_1111 } else { 0x0101_0101 }) >> place
            }
            Packing::Gptq { lowered: false } | Packing::Rows => word >> place,
        } as u8
            & mask;
        if self.symmetric && zero != middle {
            let problem = format!("has the zero point {zero}, but a symmetric one is {middle}");
            return Err(fault(zeros, format!("{problem}: check sym and checkpoint_format")));
        }
        Ok((f16::from_f32(scale), zero))
    }
}

/// Nibble `i` of word `j` becomes nibble `j` of word `i`.
#[inline(always)]
fn transpose(mut words: [u32; 8]) -> [u32; 8] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for pair in 0..4 {
            let low = pair + pair / distance * distance;
            let differing = (words[low] >> (4 * distance) ^ words[low + distance]) & mask;
            words[low] ^= differing << (4 * distance);
            words[low + distance] ^= differing;
        }
    }
    words
}

/// `lines` has the scale and the zero of each `group` codes.
fn write_row<const Q: usize>(codes: &[u8], lines: &[(f16, u8)], group: usize, bytes: &mut [u8]) {
    let format = const { Quant::ALL[Q].format() };
    let mut targets = bytes.chunks_exact_mut(format.bytes);
    for (codes, &(scale, zero)) in codes.chunks(group).zip(lines) {
        let offset = match (format.offset, format.groups) {
            (Some(_), None) => f16::from_f32(-scale.to_f32() * f32::from(zero)),
            _ => -scale,
        };
        for (codes, bytes) in codes.chunks_exact(format.values).zip(&mut targets) {
            let mut block = Block { scale: scale.to_bits(), offset, ..Block::EMPTY };
            block.offsets.fill(zero.cast_signed());
            block.codes[..format.values].copy_from_slice(codes);
            block.write(format, bytes);
        }
    }
}
