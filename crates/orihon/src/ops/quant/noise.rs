//! Random blocks, made without fitting: evenly spread codes under one scale.

use std::ops::Range;

use half::{bf16, f16};

use super::{Block, Format, Quant};
use crate::ops::random;

impl Quant {
    /// Fills `bytes` with `rows` of a matrix whose values have mean 0 and about this `deviation`.
    pub fn fill_random(self, seed: u64, deviation: f32, rows: Range<usize>, bytes: &mut [u8]) {
        let Some(row_bytes @ 1..) = bytes.len().checked_div(rows.len()) else { return };
        let words = row_bytes.div_ceil(8);
        let [one, other] = opposites(self.format(), deviation).map(|block| {
            let row = block.repeat((8 * words).div_ceil(block.len()));
            Vec::from_iter(row.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)))
        });
        let mut mixed = vec![[0; 8]; words];
        for (row, bytes) in rows.zip(bytes.chunks_exact_mut(row_bytes)) {
            let choices = ((row * words) as u64..).map(|index| random::bits(seed, index));
            for ((mixed, choice), (one, other)) in
                mixed.iter_mut().zip(choices).zip(one.iter().zip(&other))
            {
                *mixed = (one & choice | other & !choice).to_le_bytes();
            }
            bytes.copy_from_slice(&mixed.as_flattened()[..row_bytes]);
        }
    }
}

/// Two blocks that differ in just the bits that are to be random.
fn opposites(format: &Format, deviation: f32) -> [Vec<u8>; 2] {
    let last = u8::MAX >> (8 - format.code_bits());
    let levels = (0..=last).map(|code| format.level(code) as f32);
    let [mean, square] = [1, 2].map(|power| {
        levels.clone().map(|level| level.powi(power)).sum::<f32>() / (f32::from(last) + 1.0)
    });
    let scale = deviation / (square - format.offset.map_or(0.0, |_| mean * mean)).sqrt();
    // Without an offset to cancel the levels' mean, the scale's sign is random too.
    let flipped = if format.offset.is_some() { scale } else { -scale };
    [(0, scale), (last, flipped)].map(|(code, scale)| {
        let mut block = Block { offset: f16::from_f32(-scale * mean), ..Block::EMPTY };
        block.scale = match format.scale_is_bf16() {
            true => bf16::from_f32(scale.abs().log2().round().exp2()).to_bits(),
            false => f16::from_f32(scale).to_bits(),
        };
        block.codes.fill(code);
        let mut bytes = vec![0; format.bytes];
        block.write(format, &mut bytes);
        bytes
    })
}
