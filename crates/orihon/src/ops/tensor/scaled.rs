//! Matrices of e4m3 codes with scales. To a backend that has no use for the codes, they are bf16.

use std::ops::Range;
use std::sync::Arc;

use super::{Source, Tensor};
use crate::Result;
use crate::ops::{Element, fp8};

/// The fewest rows for which it pays a kernel to share a scale.
const SHARING_ROWS: usize = 8;

impl Tensor {
    /// This tensor, rounded to FP8 as it is read.
    pub fn rounded_to_fp8(self: &Arc<Self>) -> Arc<Self> {
        let (name, source) = (self.name.clone(), Source::RoundedToFp8(self.clone()));
        let (rows, columns) = (self.rows, self.columns);
        Arc::new(Self { name, element: Element::Bf16, rows, columns, source })
    }

    /// How many rows and columns share a scale, if it is FP8.
    pub fn fp8_tile(&self) -> Option<[usize; 2]> {
        match &self.source {
            Source::Fp8 { tile, .. } => Some(*tile),
            Source::RoundedToFp8(_) => Some([1, self.columns]),
            Source::Selected { stored, order } => {
                let [height, width] = stored.fp8_tile()?;
                let shares = |run: &[usize]| run.iter().all(|row| row / height == run[0] / height);
                Some([if order.chunks(SHARING_ROWS).all(shares) { SHARING_ROWS } else { 1 }, width])
            }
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
            Source::Selected { stored, order } => {
                let mut done = 0;
                order[rows].chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
                    let codes = &mut codes[done * self.columns..][..run.len() * self.columns];
                    let scales = &mut scales[done * per_row..][..run.len() * per_row];
                    done += run.len();
                    stored.read_fp8_rows(run[0]..run[0] + run.len(), codes, scales)
                })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selected_rows_stay_fp8_and_keep_their_own_scales() {
        let random = |element, rows, columns| {
            let source = Source::Random { seed: rows as u64, deviation: 1.0 };
            Arc::new(Tensor { name: "random".into(), element, rows, columns, source })
        };
        let (codes, scales) = (random(Element::Fp8, 48, 32), random(Element::F32, 3, 2));
        let source = Source::Fp8 { codes, scales, tile: [16, 16] };
        let name = "whole".into();
        let whole =
            Arc::new(Tensor { name, element: Element::Bf16, rows: 48, columns: 32, source });
        let read = |tensor: &Tensor, rows: Range<usize>| {
            let (mut codes, mut scales) = (vec![0; 32 * rows.len()], vec![0.0; 2 * rows.len()]);
            tensor.read_fp8_rows(rows, &mut codes, &mut scales).map(|()| (codes, scales)).unwrap()
        };
        let alternating = Vec::from_iter((32..48).step_by(2).chain(8..24));
        for (order, sharing) in [(alternating, 8), (Vec::from_iter(4..28), 1)] {
            let view = whole.select(order.clone());
            assert_eq!(view.fp8_tile(), Some([sharing, 16]));
            let (codes, scales): (Vec<_>, Vec<_>) =
                order[3..].iter().map(|&row| read(&whole, row..row + 1)).unzip();
            assert_eq!(read(&view, 3..24), (codes.concat(), scales.concat()));
        }
    }
}
