//! Matrices of e4m3 codes with scales. To a backend that has no use for the codes, they are bf16.

use std::ops::Range;
use std::sync::Arc;

use super::{Source, Tensor};
use crate::Result;
use crate::ops::{Element, fp8};

impl Tensor {
    /// This tensor, rounded to FP8 as it is read.
    pub fn rounded_to_fp8(self: &Arc<Self>) -> Arc<Self> {
        let (name, source) = (self.name.clone(), Source::RoundedToFp8(self.clone()));
        let (rows, columns) = (self.rows, self.columns);
        Arc::new(Self { name, element: Element::Bf16, rows, columns, source })
    }

    /// How many rows and columns share a scale, if it is FP8.
    pub fn fp8_tile(&self) -> Option<[usize; 2]> {
        match self.source {
            Source::Fp8 { tile, .. } => Some(tile),
            Source::RoundedToFp8(_) => Some([1, self.columns]),
            _ => None,
        }
    }

    /// The codes of `rows`, and for each the scales of its tiles. It is FP8.
    pub fn read_fp8_rows(
        &self,
        rows: Range<usize>,
        codes: &mut [u8],
        scales: &mut [f32],
    ) -> Result<()> {
        let per_row = self.columns.div_ceil(self.fp8_tile().expect("it is FP8")[1]);
        assert!(codes.len() == rows.len() * self.columns && scales.len() == rows.len() * per_row);
        match &self.source {
            Source::Fp8 { codes: stored, scales: grid, tile: [height, _] } => {
                let first = rows.start / height;
                let grid = grid.rows_to_f32(first..rows.end.div_ceil(*height))?;
                for (row, scales) in rows.clone().zip(scales.chunks_exact_mut(per_row)) {
                    scales.copy_from_slice(&grid[(row / height - first) * per_row..][..per_row]);
                }
                stored.read_rows(rows, codes)
            }
            Source::RoundedToFp8(original) => {
                let targets = codes.chunks_exact_mut(self.columns).zip(scales);
                for (row, (codes, scale)) in rows.zip(targets) {
                    *scale = round_row(&original.rows_to_f32(row..row + 1)?, codes);
                }
                Ok(())
            }
            _ => unreachable!("only these have tiles"),
        }
    }

    pub(super) fn read_widened(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let shared = self.fp8_tile().expect("it is FP8")[1];
        let per_row = self.columns.div_ceil(shared);
        let mut codes = vec![0; rows.len() * self.columns];
        let mut scales = vec![0.0; rows.len() * per_row];
        self.read_fp8_rows(rows, &mut codes, &mut scales)?;
        let levels: [f32; 256] = std::array::from_fn(|code| fp8::decode(code as u8));
        let mut values = vec![0.0; self.columns];
        let stored = codes.chunks_exact(self.columns).zip(scales.chunks_exact(per_row));
        for ((codes, scales), bytes) in stored.zip(bytes.chunks_exact_mut(self.row_bytes())) {
            let runs = values.chunks_mut(shared).zip(codes.chunks(shared));
            for ((values, codes), scale) in runs.zip(scales) {
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = levels[usize::from(code)] * scale;
                }
            }
            self.element.encode(&values, bytes);
        }
        Ok(())
    }
}

/// Returns the scale, which is never zero.
fn round_row(values: &[f32], codes: &mut [u8]) -> f32 {
    let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let scale = (largest / fp8::LARGEST).max(f32::MIN_POSITIVE);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = fp8::encode(value / scale);
    }
    scale
}
