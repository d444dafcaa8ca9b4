//! The inner loop of every floating-point product: weights, keys and values alike.
//!
//! The right operand is a *panel*: for each step of the sum, one value for each of sixteen
//! outputs. Every output is one chain of multiply-adds in the order of its terms, so its bits do
//! not depend on how many rows or panels are computed beside it.

use std::ops::Range;

use super::rows::Rows;
use super::simd::{LANES, Simd, Stored};

/// The most rows in a tile, on any instruction set.
pub const MAX_ROWS: usize = 8;

pub const UNROLL: usize = 4;

pub type Panel<E> = [[E; LANES]];

/// A panel, and memory to fetch while it is read.
#[derive(Clone, Copy)]
pub struct Operand<'a, E, U> {
    pub panel: &'a Panel<E>,
    pub upcoming: U,
}

/// Memory that is fetched in pace with a product.
pub trait Upcoming: Copy {
    /// Fetches the share of [`UNROLL`] steps from `step` on. Must be `#[inline(always)]`.
    fn fetch<S: Simd>(self, simd: S, step: usize);
}

impl Upcoming for () {
    #[inline(always)]
    fn fetch<S: Simd>(self, _: S, _: usize) {}
}

/// Another panel, which need not be valid.
impl<E> Upcoming for *const [E; LANES] {
    #[inline(always)]
    fn fetch<S: Simd>(self, simd: S, step: usize) {
        for line in (0..UNROLL * size_of::<[E; LANES]>()).step_by(64) {
            simd.prefetch_far(self.wrapping_add(step).cast::<u8>().wrapping_add(line));
        }
    }
}

/// `sums[m][p] += left[m] · right[p]`, over the length of the panels.
#[inline(always)]
pub fn accumulate<S: Simd, E: Stored, const M: usize, const P: usize>(
    simd: S,
    sums: &mut [[S::Floats; P]; M],
    left: [&[f32]; M],
    right: [Operand<E, impl Upcoming>; P],
) {
    let depth = right[0].panel.len();
    assert!(left.iter().all(|row| row.len() >= depth));
    assert!(right.iter().all(|operand| operand.panel.len() == depth));
    let mut k = 0;
    while k + UNROLL <= depth {
        for operand in &right {
            operand.upcoming.fetch(simd, k);
        }
        // SAFETY: these steps are below `depth`, which all operands have.
        unsafe {
            step(simd, sums, left, right, k);
            step(simd, sums, left, right, k + 1);
            step(simd, sums, left, right, k + 2);
            step(simd, sums, left, right, k + 3);
        }
        k += UNROLL;
    }
    for k in k..depth {
        // SAFETY: as above.
        unsafe { step(simd, sums, left, right, k) };
    }
}

/// # Safety
/// Every row and every panel is longer than `k`.
#[inline(always)]
unsafe fn step<S: Simd, E: Stored, const M: usize, const P: usize>(
    simd: S,
    sums: &mut [[S::Floats; P]; M],
    left: [&[f32]; M],
    right: [Operand<E, impl Upcoming>; P],
    k: usize,
) {
    let mut columns = [simd.splat(0.0); P];
    for (column, operand) in columns.iter_mut().zip(&right) {
        // SAFETY: the caller's promise.
        *column = E::widen(simd, unsafe { operand.panel.get_unchecked(k) });
    }
    for (sums, row) in sums.iter_mut().zip(left) {
        // SAFETY: the caller's promise.
        let value = simd.splat(unsafe { *row.get_unchecked(k) });
        for (sum, column) in sums.iter_mut().zip(columns) {
            *sum = simd.in_order(simd.mul_add(value, column, *sum));
        }
    }
}

/// A product that can compute any `M` rows by `P` panels of its result.
pub trait Product<S: Simd> {
    /// The most panels of a tile. Tiles of two start at even panels, unless three are allowed.
    const WIDEST: usize = 2;

    /// Must be `#[inline(always)]`.
    fn tile<const M: usize, const P: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_panel: usize,
    );
}

/// Cuts rows into pieces of nearly equal height, since a low tile leaves the processor idle.
#[inline]
pub fn cut(rows: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = rows.div_ceil(most);
    let (height, taller) = (rows / pieces.max(1), rows % pieces.max(1));
    let start = move |piece: usize| piece * height + piece.min(taller);
    (0..pieces).map(move |piece| start(piece)..start(piece + 1))
}

/// Computes `rows` by `panels`, in the largest tiles that fit the registers.
pub fn compute<S: Simd, T: Product<S>>(
    simd: S,
    rows: usize,
    panels: Range<usize>,
    product: &mut T,
) {
    for tile in cut(rows, S::ACCUMULATORS.min(MAX_ROWS)) {
        let (row, panels) = (tile.start, panels.clone());
        // The conditions are constants, so that heights which cannot occur are not compiled.
        macro_rules! heights {
            ($($height:literal)*) => {
                $(if const { S::ACCUMULATORS >= $height } {
                    if tile.len() == $height {
                        across::<S, T, $height>(simd, row, panels, product);
                        continue;
                    }
                })*
            };
        }
        heights!(1 2 3 4 5 6 7 8);
    }
}

fn across<S: Simd, T: Product<S>, const M: usize>(
    simd: S,
    row: usize,
    mut panels: Range<usize>,
    product: &mut T,
) {
    simd.enable(
        #[inline(always)]
        || {
            if const { T::WIDEST >= 3 } {
                while panels.len() >= 3 {
                    product.tile::<M, 3>(simd, row, panels.start);
                    panels.start += 3;
                }
            }
            if const { S::ACCUMULATORS >= 2 * M } {
                while panels.len() >= 2 {
                    product.tile::<M, 2>(simd, row, panels.start);
                    panels.start += 2;
                }
            }
            for panel in panels {
                product.tile::<M, 1>(simd, row, panel);
            }
        },
    );
}

#[inline(always)]
pub fn load<S: Simd, const M: usize, const P: usize>(
    simd: S,
    rows: &Rows,
    first_row: usize,
    first_panel: usize,
) -> [[S::Floats; P]; M] {
    let mut sums = [[simd.splat(0.0); P]; M];
    for (row, sums) in (first_row..).zip(&mut sums) {
        let vectors = &rows.row(row).as_chunks().0[first_panel..][..P];
        sums.iter_mut().zip(vectors).for_each(|(sum, vector)| *sum = simd.load(vector));
    }
    sums
}

#[inline(always)]
pub fn store<S: Simd, const M: usize, const P: usize>(
    simd: S,
    sums: [[S::Floats; P]; M],
    rows: &mut Rows,
    first_row: usize,
    first_panel: usize,
) {
    for (row, sums) in (first_row..).zip(sums) {
        let vectors = &mut rows.row_mut(row).as_chunks_mut().0[first_panel..][..P];
        for (vector, sum) in vectors.iter_mut().zip(sums) {
            *vector = simd.to_array(sum);
        }
    }
}
