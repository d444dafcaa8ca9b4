//! Panels of floating-point weights: for each column, the values of sixteen rows.

use std::marker::PhantomData;

use super::prepared::{Job, Sums};
use super::simd::{LANES, Portable, Simd, Stored};
use super::tile::{self, MAX_ROWS, Operand, Panel, Product, UNROLL, Upcoming};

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

/// A little ahead in one panel, and past its end in the one that has its place in the next strip.
#[derive(Clone, Copy)]
struct Near<'a, E> {
    panel: &'a Panel<E>,
    /// The steps of the panels between the two.
    skipped: usize,
}

impl<E: Copy> Upcoming for Near<'_, E> {
    #[inline(always)]
    fn fetch<S: Simd>(self, simd: S, step: usize) {
        let step = step + S::PREFETCH_BYTES / size_of::<[E; LANES]>();
        let skipped = if step < self.panel.len() { 0 } else { self.skipped };
        self.panel.as_ptr().fetch(simd, step + skipped);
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
        let panel = |p: usize| bytemuck::cast_slice::<_, [E; LANES]>(panels[first_panel + p]);
        let mut sums = [[simd.splat(0.0); P]; M];
        // So few rows wait for memory, which a core with narrow vectors reads best in several streams.
        if const { S::IS_NARROW && P > 1 } {
            let right = std::array::from_fn(|p| {
                let (panel, others) = (panel(p), panels.len() - 1);
                Operand { panel, upcoming: Near { panel, skipped: others * panel.len() } }
            });
            tile::accumulate(simd, &mut sums, left, right);
        } else {
            let right = std::array::from_fn(|p| {
                let (first, panel) = (panel(0).as_ptr(), panel(p));
                // A fixed distance would run from a short panel into its neighbour, which is read
                // too. The panels share out the next strip instead, as one stream.
                let upcoming = if size_of_val(panel) <= SHORT_BYTES {
                    let strip = first.wrapping_add(panels.len() * panel.len());
                    Strided { start: strip.wrapping_add(p * UNROLL), stride: P }
                } else {
                    Strided {
                        start: panel.as_ptr().wrapping_byte_add(S::PREFETCH_BYTES),
                        stride: 1,
                    }
                };
                Operand { panel, upcoming }
            });
            tile::accumulate(simd, &mut sums, left, right);
        }
        for (stored, sums) in self.sums[first_row..][..M].iter_mut().zip(sums) {
            for (stored, sum) in stored[first_panel..][..P].iter_mut().zip(sums) {
                *stored = simd.to_array(sum);
            }
        }
    }
}
