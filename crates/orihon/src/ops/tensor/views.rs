//! Matrices that are another's values in a different order.

use std::ops::Range;
use std::sync::Arc;

use super::staged::Staging;
use super::{Source, Tensor};
use crate::Result;
use crate::ops::Element;
use crate::ops::quant::Quant;

impl Tensor {
    /// A matrix of these rows, in this order.
    pub fn select(self: &Arc<Self>, rows: impl IntoIterator<Item = usize>) -> Arc<Self> {
        let mut order = Vec::from_iter(rows);
        assert!(order.iter().all(|&row| row < self.rows));
        let stored = match &self.source {
            Source::Selected { stored, order: earlier } => {
                order.iter_mut().for_each(|row| *row = earlier[*row]);
                stored
            }
            _ => self,
        };
        let (rows, is_run) = (order.len(), order.windows(2).all(|pair| pair[0] + 1 == pair[1]));
        let source = match &stored.source {
            _ if is_run && rows == stored.rows => return stored.clone(),
            Source::File { file, path, offset, is_filling } if is_run => {
                let offset = offset + (order[0] * stored.row_bytes()) as u64;
                Source::File {
                    file: file.clone(),
                    path: path.clone(),
                    offset,
                    is_filling: *is_filling,
                }
            }
            _ => Source::Selected { stored: stored.clone(), order },
        };
        Arc::new(Self { name: self.name.clone(), rows, source, ..**self })
    }

    /// Into this many matrices of equal height.
    pub fn cut(self: &Arc<Self>, count: usize) -> Vec<Arc<Self>> {
        let rows = self.rows / count;
        (0..count).map(|index| self.select(index * rows..(index + 1) * rows)).collect()
    }

    /// Blocks run along rows, so a quantised matrix becomes f16.
    pub fn transposed(self: &Arc<Self>) -> Arc<Self> {
        if let Source::Transposed { stored, .. } = &self.source {
            return stored.clone();
        }
        let element =
            if let Element::Quant(_) = self.element { Element::F16 } else { self.element };
        let source = Source::Transposed { stored: self.clone(), staging: Staging::default() };
        let (name, rows, columns) = (self.name.clone(), self.columns, self.rows);
        Arc::new(Self { name, element, rows, columns, source })
    }

    /// Reads neighbouring rows together, whatever their order.
    pub(super) fn read_selected(&self, order: &[usize], bytes: &mut [u8]) -> Result<()> {
        if let Source::Transposed { stored, staging } = &self.source {
            return self.read_transposed((stored, staging), order, bytes);
        }
        // Only a file's rows are cheap enough to read in vain.
        let gap = if let Source::File { .. } = self.source { 2 } else { 1 };
        let (width, mut span) = (self.row_bytes(), Vec::new());
        let mut places = Vec::from_iter(order.iter().copied().zip(0..));
        places.sort_unstable();
        for run in places.chunk_by(|a, b| b.0 - a.0 <= gap) {
            let rows = run[0].0..run[run.len() - 1].0 + 1;
            span.resize(rows.len() * width, 0);
            self.read_rows(rows.clone(), &mut span)?;
            for (row, place) in run {
                bytes[place * width..][..width]
                    .copy_from_slice(&span[(row - rows.start) * width..][..width]);
            }
        }
        Ok(())
    }

    /// This tensor is the transpose of `stored`.
    pub(super) fn read_transposed(
        &self,
        (stored, staging): (&Arc<Self>, &Staging<Vec<u8>>),
        rows: &[usize],
        bytes: &mut [u8],
    ) -> Result<()> {
        let whole = staging.lend(rows.len(), self.rows, || {
            let stored = stored.converted(self.element);
            let mut whole = vec![0; stored.bytes()];
            stored.read_rows(0..stored.rows, &mut whole).map(|()| whole)
        })?;
        match self.element.bytes(1) {
            2 => transpose::<2>(&whole, rows, bytes, self.columns),
            _ => transpose::<4>(&whole, rows, bytes, self.columns),
        }
        Ok(())
    }

    /// A matrix in MXFP4 as safetensors has it: bytes of two neighbouring codes, low half first,
    /// and in another tensor an exponent for each 32.
    pub fn mxfp4(codes: Arc<Self>, exponents: Arc<Self>) -> Arc<Self> {
        let (name, rows, columns) = (codes.name.clone(), codes.rows, 2 * codes.columns);
        let (element, source) = (Element::Quant(Quant::Mxfp4), Source::Mxfp4 { codes, exponents });
        Arc::new(Self { name, element, rows, columns, source })
    }
}

/// Writes the `wanted` columns of `whole`, which has `height` rows, as rows.
fn transpose<const N: usize>(whole: &[u8], wanted: &[usize], bytes: &mut [u8], height: usize) {
    let (whole, targets) = (whole.as_chunks::<N>().0, bytes.as_chunks_mut::<N>().0);
    for (row, values) in whole.chunks_exact(whole.len() / height).enumerate() {
        for (place, &column) in wanted.iter().enumerate() {
            targets[place * height + row] = values[column];
        }
    }
}

/// Our blocks begin with their exponent, and a byte holds codes `i` and `i + 16`.
pub(super) fn read_mxfp4(parts: [&Tensor; 2], rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
    let [codes, exponents] = parts.map(|part| {
        let mut stored = vec![0; rows.len() * part.row_bytes()];
        part.read_rows(rows.clone(), &mut stored).map(|()| stored)
    });
    let (codes, blocks) = (codes?, bytes.as_chunks_mut::<17>().0);
    for ((block, codes), exponent) in
        blocks.iter_mut().zip(codes.as_chunks::<16>().0).zip(exponents?)
    {
        let code = |index: usize| (codes[index / 2] >> (4 * (index % 2))) & 15;
        *block = std::array::from_fn(|at| match at {
            0 => exponent,
            _ => code(at - 1) | code(at + 15) << 4,
        });
    }
    Ok(())
}

/// Where a row is kept if the two halves of each head alternate, as the values that RoPE turns
/// together do in some checkpoints.
pub fn paired_place(row: usize, head_size: usize) -> usize {
    let (within, half) = (row % head_size, head_size / 2);
    row - within + 2 * (within % half) + within / half
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn views_read_the_same_in_any_pieces_and_keep_nothing_afterwards(
            order in vec(0..11usize, 1..20),
            piece in 1..9usize,
            element in prop_oneof![Just(Element::F32), Just(Element::Bf16)],
        ) {
            let source = Source::Random { seed: 1, deviation: 1.0 };
            let name = String::new();
            let whole = Arc::new(Tensor { name, element, rows: 11, columns: 7, source });
            let (values, view) = (whole.to_f32()?, whole.select(order.clone()).transposed());
            let mut got = Vec::new();
            for start in (0..7).step_by(piece) {
                got.extend(view.select(start..7.min(start + piece)).to_f32()?);
            }
            let column = |column| Vec::from_iter(order.iter().map(|row| values[row * 7 + column]));
            prop_assert_eq!(got, Vec::from_iter((0..7).flat_map(column)));
            let Source::Transposed { staging, .. } = &view.source else { panic!() };
            prop_assert!(staging.is_empty());
        }
    }
}
