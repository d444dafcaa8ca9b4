//! The input of a product, in the forms that the kernels read.

use std::ops::Range;

use bytemuck::Zeroable;

use super::pool::{PerThread, Pool};
use super::quantised::{CHUNK_VALUES, Chunk, quantise};
use super::rows::{Disjoint, Rows, SharedRows};
use super::simd::{LANES, Simd};

/// The most panels of one task. They stay in the core's cache while all rows pass by.
pub const STRIP: usize = 3;
/// Rows between two epilogues: a multiple of every tile's height.
pub const JOB_ROWS: usize = 48;

/// Some rows of the input times the panels of one strip.
pub struct Job<'a> {
    pub input: &'a Prepared,
    pub rows: Range<usize>,
    /// Of the weights.
    pub columns: usize,
    pub panels: &'a [&'a [u8]],
}

/// The result of a [`Job`], by row and panel.
pub type Sums = [[[f32; LANES]; STRIP]; JOB_ROWS];

/// The input of a product after its norm, and room for the sums.
pub struct Prepared {
    pub floats: Rows,
    /// Filled only for quantised weights: by job, then by chunk, then by row.
    chunks: Vec<Chunk>,
    /// The room for each row.
    row_chunks: usize,
    pub sums: PerThread<[Sums; 2]>,
}

/// A [`Prepared`] that several tasks fill at once.
pub struct Filling<'a> {
    floats: SharedRows<'a>,
    chunks: Disjoint<'a, Chunk>,
    row_chunks: usize,
}

impl Prepared {
    pub fn new(rows: usize, width: usize, pool: &Pool) -> Self {
        let (row_chunks, sums) = (width / CHUNK_VALUES, PerThread::new(pool, Zeroable::zeroed));
        let chunks = vec![Chunk::zeroed(); rows * row_chunks];
        Self { floats: Rows::new(rows, width), chunks, row_chunks, sums }
    }

    pub fn bytes(rows: usize, width: usize) -> usize {
        Rows::bytes(rows, width) + rows * width / CHUNK_VALUES * size_of::<Chunk>()
    }

    pub fn fill(&mut self) -> Filling<'_> {
        let (floats, chunks) = (self.floats.share(), Disjoint::new(&mut self.chunks));
        Filling { floats, chunks, row_chunks: self.row_chunks }
    }
}

impl Job<'_> {
    pub fn chunks(&self) -> &[Chunk] {
        let count = self.rows.len() * self.columns / CHUNK_VALUES;
        &self.input.chunks[self.rows.start * self.input.row_chunks..][..count]
    }
}

impl Filling<'_> {
    /// # Safety
    /// No other task has this row.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn row(&self, row: usize, width: usize) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.floats.part(row, 0..width) }
    }

    /// Rounds the `values` of `row`, which is one of the `rows` of its product.
    ///
    /// # Safety
    /// No other task has this row, and no other product's rows overlap these.
    #[inline(always)]
    pub unsafe fn quantise<S: Simd>(
        &self,
        simd: S,
        row: usize,
        rows: &Range<usize>,
        values: &[f32],
    ) {
        let job = job_of(row, rows);
        let places = (job.start * self.row_chunks + row - job.start..).step_by(job.len());
        for (at, values) in places.zip(values.as_chunks().0) {
            // SAFETY: the caller's promise makes this place this row's alone.
            let place = unsafe { self.chunks.part(at..at + 1) };
            place[0] = quantise(simd, values);
        }
    }
}

/// The job to which `row` belongs, among the `rows` of its product.
pub fn job_of(row: usize, rows: &Range<usize>) -> Range<usize> {
    let start = row - (row - rows.start) % JOB_ROWS;
    start..rows.end.min(start + JOB_ROWS)
}
