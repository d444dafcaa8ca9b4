//! Matrix products whose factors have any strides, so that a transposed one needs no copy.

use std::ops::Range;

use super::super::rows::Rows;
use super::super::simd::{LANES, Simd};
use super::super::tile::{self, Product};

/// Counted in numbers, an entry is at `index * steps[0] + term * steps[1]`. For a left factor the
/// index is a row. For a right one it is a panel, and the entry is a vector.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    numbers: &'a [f32],
    steps: [usize; 2],
}

impl<'a> Factor<'a> {
    /// Left: the rows, from a column on.
    pub fn rows(rows: &'a Rows, column: usize) -> Self {
        let (numbers, stride) = rows.onward(0);
        Self { numbers: &numbers[column..], steps: [stride, 1] }
    }

    /// Left: the columns, from one on.
    pub fn columns(rows: &'a Rows, column: usize) -> Self {
        let Self { numbers, steps: [stride, _] } = Self::rows(rows, column);
        Self { numbers, steps: [1, stride] }
    }

    /// Right: each row is a term, from one on.
    pub fn terms(rows: &'a Rows, row: usize) -> Self {
        let (numbers, stride) = rows.onward(row);
        Self { numbers, steps: [LANES, stride] }
    }

    /// Right: panels of `depth` terms that follow each other.
    pub fn panels(packed: &'a Rows, depth: usize) -> Self {
        Self { numbers: packed.onward(0).0, steps: [depth * LANES, LANES] }
    }

    fn holds(&self, end: usize, depth: usize, width: usize) -> bool {
        (end - 1) * self.steps[0] + (depth - 1) * self.steps[1] + width <= self.numbers.len()
    }
}

/// The part of a matrix that gets a product.
pub struct Target<'a> {
    pub sums: &'a mut Rows,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    /// Whether the sums go on from what they hold.
    pub resume: bool,
}

struct Multiplication<'a> {
    factors: [Factor<'a>; 2],
    depth: usize,
    target: Target<'a>,
}

/// No size is zero.
pub fn multiply<S: Simd>(simd: S, factors: [Factor; 2], depth: usize, target: Target) {
    let (rows, panels) = (target.rows.len(), target.panels.clone());
    assert!(factors[0].holds(rows, depth, 1) && factors[1].holds(panels.end, depth, LANES));
    tile::compute(simd, rows, panels, &mut Multiplication { factors, depth, target });
}

impl<S: Simd> Product<S> for Multiplication<'_> {
    #[inline(always)]
    fn tile<const M: usize, const P: usize>(&mut self, simd: S, row: usize, first_panel: usize) {
        let ([left, right], Target { sums: all, rows, resume, .. }) =
            (self.factors, &mut self.target);
        let mut sums = [[simd.splat(0.0); P]; M];
        if *resume {
            sums = tile::load(simd, all, rows.start + row, first_panel);
        }
        let start = |factor: Factor, index| factor.numbers[index * factor.steps[0]..].as_ptr();
        let lefts: [_; M] = std::array::from_fn(|m| start(left, row + m));
        let rights: [_; P] = std::array::from_fn(|p| start(right, first_panel + p));
        for term in 0..self.depth {
            let mut columns = [simd.splat(0.0); P];
            for (column, panel) in columns.iter_mut().zip(rights) {
                // SAFETY: `multiply` checked that the factors hold these entries.
                *column = simd.load(unsafe { &*panel.add(term * right.steps[1]).cast() });
            }
            for (sums, row) in sums.iter_mut().zip(lefts) {
                // SAFETY: as above.
                let value = simd.splat(unsafe { *row.add(term * left.steps[1]) });
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = simd.in_order(simd.mul_add(value, column, *sum));
                }
            }
        }
        tile::store(simd, sums, all, rows.start + row, first_panel);
    }
}
