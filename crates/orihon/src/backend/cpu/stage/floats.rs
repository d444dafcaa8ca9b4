//! Panels of floating-point weights: for each column, the values of sixteen rows.

use std::marker::PhantomData;

use super::prepared::{Job, Sums};
use super::simd::{LANES, Portable, Simd, Stored};
use super::tile::{self, MAX_ROWS, Operand, Product, UNROLL, Upcoming};

/// Up to this size, a strip of panels is fetched while the one before it is read.
const SHORT_BYTES: usize = 64 << 10;

/// Turns up to sixteen rows, which need no alignment, into one panel.
pub fn pack<E: Stored>(rows: &[u8], panel: &mut [u8]) {
    let steps: &mut [[E; LANES]] = bytemuck::cast_slice_mut(panel);
    let row_bytes = steps.len() * size_of::<E>();
    // In pieces, so that the part of the panel being written stays in the nearest cache.
    for (piece, steps) in steps.chunks_mut(256).enumerate() {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate().take(LANES) {
            let values = row[piece * 256 * size_of::<E>()..].chunks_exact(size_of::<E>());
            for (step, value) in steps.iter_mut().zip(values) {
                step[lane] = bytemuck::pod_read_unaligned(value);
            }
        }
    }
}

pub fn read_row<E: Stored>(panel: &[u8], lane: usize, values: &mut [f32]) {
    let steps: &[[E; LANES]] = bytemuck::cast_slice(panel);
    for (values, steps) in values.chunks_mut(LANES).zip(steps.chunks(LANES)) {
        let gathered = std::array::from_fn(|k| steps[k.min(steps.len() - 1)][lane]);
        values.copy_from_slice(&E::widen(Portable, &gathered)[..values.len()]);
    }
}

/// The most panels of a tile. A third one spares broadcasts, which slow AMD's multipliers.
pub const fn widest<S: Simd>() -> usize {
    if S::ACCUMULATORS >= 3 * MAX_ROWS { 3 } else { 2 }
}

pub fn multiply<S: Simd, E: Stored>(simd: S, job: &Job, sums: &mut Sums) {
    let mut product = Floats { job, sums, element: PhantomData::<E> };
    tile::compute(simd, job.rows.len(), 0..job.panels.len(), &mut product);
}

struct Floats<'a, E> {
    job: &'a Job<'a>,
    sums: &'a mut Sums,
    element: PhantomData<E>,
}

/// Memory that need not be valid, and how many of its steps pass with each of a product's.
#[derive(Clone, Copy)]
struct Strided<E> {
    start: *const [E; LANES],
    stride: usize,
}

impl<E: Copy> Upcoming for Strided<E> {
    #[inline(always)]
    fn fetch<S: Simd>(self, simd: S, step: usize) {
        self.start.fetch(simd, step * self.stride);
    }
}

impl<S: Simd, E: Stored> Product<S> for Floats<'_, E> {
    const WIDEST: usize = widest::<S>();

    #[inline(always)]
    fn tile<const M: usize, const P: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        first_panel: usize,
    ) {
        let Job { input, rows, panels, .. } = self.job;
        let left = std::array::from_fn(|m| input.floats.row(rows.start + first_row + m));
        // Seen as multiples of one stride, the rows' addresses would be computed anew in each step.
        let left = std::hint::black_box(left);
        let right = std::array::from_fn(|p| {
            let bytes = panels[first_panel + p];
            let panel = bytemuck::cast_slice::<_, [E; LANES]>(bytes);
            // A fixed distance would run from a short panel into its neighbour, which is read too.
            // The panels share out the next strip instead, since memory is fastest in one stream.
            let upcoming = if bytes.len() <= SHORT_BYTES {
                let strip = panels[first_panel].as_ptr().wrapping_add(panels.len() * bytes.len());
                Strided { start: strip.cast::<[E; LANES]>().wrapping_add(p * UNROLL), stride: P }
            } else {
                Strided { start: panel.as_ptr().wrapping_byte_add(S::PREFETCH_BYTES), stride: 1 }
            };
            Operand { panel, upcoming }
        });
        let mut sums = [[simd.splat(0.0); P]; M];
        tile::accumulate(simd, &mut sums, left, right);
        for (stored, sums) in self.sums[first_row..][..M].iter_mut().zip(sums) {
            for (stored, sum) in stored[first_panel..][..P].iter_mut().zip(sums) {
                *stored = simd.to_array(sum);
            }
        }
    }
}
