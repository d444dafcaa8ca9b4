//! Products with weight matrices, between their norm and their epilogue.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::Zeroable;

use super::floats;
use super::norm::normalise;
use super::pool::{PerThread, Pool};
use super::quantised::{CHUNK_VALUES, Chunk, quantise};
use super::rows::{Disjoint, Rows, SharedRows};
use super::simd::{LANES, Simd, padded};
use super::weights::{Matrix, Placement, Weights};
use crate::ops::{self, Element, Epilogue, Norm};

/// The most panels of one task. They stay in the core's cache while all rows pass by.
pub const STRIP: usize = 3;
/// With fewer tasks for each thread, the wait for the last costs more than wide strips gain.
const FEWEST_WIDE_TASKS: usize = 6;
/// Rows between two epilogues: a multiple of every tile's height.
const JOB_ROWS: usize = 48;
/// Fewer rows than this are not worth another thread in work that is linear in their width.
const ROWS_PER_TASK: usize = 8;

pub struct Linear<S> {
    norm: Option<Norm>,
    input_order: Option<Vec<u32>>,
    matrices: Vec<Matrix<S>>,
    bias: Option<Vec<f32>>,
    epilogue: Epilogue,
    strips: Vec<Strip>,
}

/// One task's share of the output columns.
struct Strip {
    matrix: usize,
    panels: Range<usize>,
    columns: Range<usize>,
}

/// Some rows of the input times the panels of one strip.
pub struct Job<'a> {
    pub input: &'a Prepared,
    pub rows: Range<usize>,
    pub panels: &'a [&'a [u8]],
}

/// The result of a [`Job`], by row and panel.
pub type Sums = [[[f32; LANES]; STRIP]; JOB_ROWS];

/// The input of a product after its norm, and room for the sums.
pub struct Prepared {
    pub floats: Rows,
    /// Filled only for quantised weights: by job, then by chunk, then by row.
    chunks: Vec<Chunk>,
    row_chunks: usize,
    sums: PerThread<[Sums; 2]>,
}

impl Prepared {
    pub fn new(rows: usize, width: usize, pool: &Pool) -> Self {
        let (chunks, sums) = (
            vec![Chunk::zeroed(); rows * width / CHUNK_VALUES],
            PerThread::new(pool, Zeroable::zeroed),
        );
        Self { floats: Rows::new(rows, width), chunks, row_chunks: 0, sums }
    }

    pub fn bytes(rows: usize, width: usize) -> usize {
        Rows::bytes(rows, width) + rows * width / CHUNK_VALUES * size_of::<Chunk>()
    }

    pub fn chunks(&self, job: &Range<usize>) -> &[Chunk] {
        &self.chunks[job.start * self.row_chunks..job.end * self.row_chunks]
    }
}

/// The job to which `row` belongs.
fn job_of(row: usize, rows: usize) -> Range<usize> {
    let start = row - row % JOB_ROWS;
    start..rows.min(start + JOB_ROWS)
}

impl<S: Simd> Linear<S> {
    pub fn new(op: &ops::Linear, placement: &Placement<S>, pool: &Pool) -> Self {
        let matrices = op.weights.iter().map(|weight| placement.of(weight)).collect();
        let (mut norm, input_order) = (op.norm.clone(), op.input_order.clone());
        // The input is reordered as it is copied, which is before its norm.
        if let Some((norm, order)) = norm.as_mut().zip(input_order.as_ref()) {
            norm.weight = order.iter().map(|&column| norm.weight[column as usize]).collect();
        }
        Self { input_order, ..Self::from_parts(norm, matrices, op.bias.clone(), op.epilogue, pool) }
    }

    pub fn head(head: &ops::Head, placement: &Placement<S>, pool: &Pool) -> Self {
        let matrices = vec![placement.of(&head.weight)];
        Self::from_parts(Some(head.norm.clone()), matrices, None, Epilogue::Store, pool)
    }

    fn from_parts(
        norm: Option<Norm>,
        matrices: Vec<Matrix<S>>,
        bias: Option<Vec<f32>>,
        epilogue: Epilogue,
        pool: &Pool,
    ) -> Self {
        // A gate's task computes the same strip of the second matrix too.
        let with_own_columns = if epilogue == Epilogue::SiluGate { 1 } else { matrices.len() };
        let panels: usize = matrices[..with_own_columns].iter().map(Matrix::panels).sum();
        let has_many = panels >= STRIP * FEWEST_WIDE_TASKS * pool.threads();
        let (mut strips, mut first) = (Vec::new(), 0);
        for (index, matrix) in matrices.iter().enumerate().take(with_own_columns) {
            let is_wide = has_many && !matches!(matrix.element, Element::Quant(_));
            let width = if is_wide { floats::widest::<S>() } else { 2 };
            for start in (0..matrix.panels()).step_by(width) {
                let panels = start..matrix.panels().min(start + width);
                let columns = first + start * LANES..first + matrix.rows.min(panels.end * LANES);
                strips.push(Strip { matrix: index, panels, columns });
            }
            first += matrix.rows;
        }
        Self { norm, input_order: None, matrices, bias, epilogue, strips }
    }

    /// Makes `rows` rows ready for [`multiply`](Self::multiply). Row `r` is `input(r)`.
    pub fn prepare<'a>(
        &self,
        simd: S,
        pool: &mut Pool,
        rows: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        prepared: &mut Prepared,
    ) {
        let width = self.matrices[0].columns;
        let is_quantised =
            self.matrices.iter().any(|matrix| matches!(matrix.element, Element::Quant(_)));
        let row_chunks = if is_quantised { width / CHUNK_VALUES } else { 0 };
        prepared.row_chunks = row_chunks;
        let (floats, chunks) = (prepared.floats.share(), Disjoint::new(&mut prepared.chunks));
        pool.run(rows.div_ceil(ROWS_PER_TASK), |task, _| {
            for row in (task * ROWS_PER_TASK..rows).take(ROWS_PER_TASK) {
                // SAFETY: each task has its own rows.
                let (values, job) = (unsafe { floats.part(row, 0..width) }, job_of(row, rows));
                let input = &input(row)[..width];
                match &self.input_order {
                    Some(order) => {
                        values.iter_mut().zip(order).for_each(|(to, &at)| *to = input[at as usize]);
                    }
                    None => values.copy_from_slice(input),
                }
                simd.enable(
                    #[inline(always)]
                    || {
                        if let Some(norm) = &self.norm {
                            normalise(simd, norm, values);
                        }
                        let places =
                            (job.start * row_chunks + row - job.start..).step_by(job.len());
                        for (at, values) in places.zip(&values.as_chunks().0[..row_chunks]) {
                            // SAFETY: this place is this row's alone.
                            let place = unsafe { chunks.part(at..at + 1) };
                            place[0] = quantise(simd, values);
                        }
                    },
                );
            }
        });
    }

    /// Lets threads that are left waiting by the next job fetch the first of these weights.
    pub fn announce(&self, pool: &mut Pool, weights: &Weights) {
        pool.expect(self.strips.len(), |task| {
            let Strip { matrix, panels, .. } = &self.strips[task];
            weights.panel(&self.matrices[*matrix], panels.start).as_ptr()
        });
    }

    pub fn multiply(
        &self,
        simd: S,
        pool: &mut Pool,
        weights: &Weights,
        rows: usize,
        input: &Prepared,
        output: &mut Rows,
    ) {
        let (output, factors) =
            (output.share(), if self.epilogue == Epilogue::SiluGate { 2 } else { 1 });
        pool.run(self.strips.len(), |task, thread| {
            let (strip, sums) = (&self.strips[task], &mut *input.sums.get(thread));
            for rows in (0..rows).step_by(JOB_ROWS).map(|first| job_of(first, rows)) {
                for (matrix, sums) in
                    self.matrices[strip.matrix..][..factors].iter().zip(&mut *sums)
                {
                    let panel = |index: usize| {
                        weights
                            .panel(matrix, (strip.panels.start + index).min(strip.panels.end - 1))
                    };
                    let panels: [_; STRIP] = std::array::from_fn(panel);
                    let job =
                        Job { input, rows: rows.clone(), panels: &panels[..strip.panels.len()] };
                    (matrix.routines.multiply)(simd, &job, sums);
                }
                simd.enable(
                    #[inline(always)]
                    || self.finish(simd, strip, rows, sums, &output),
                );
            }
        });
    }

    /// Applies the bias and the epilogue to one tile.
    #[inline(always)]
    fn finish(
        &self,
        simd: S,
        strip: &Strip,
        rows: Range<usize>,
        [first, second]: &[Sums; 2],
        output: &SharedRows,
    ) {
        for (index, row) in rows.enumerate() {
            // SAFETY: each task has its own columns.
            let values = unsafe { output.part(row, strip.columns.clone()) };
            for (panel, values) in values.chunks_mut(LANES).enumerate() {
                let column = strip.columns.start + panel * LANES;
                let sum = self.biased(simd, &first[index][panel], column);
                let result = match self.epilogue {
                    Epilogue::Store => sum,
                    Epilogue::Add => simd.add(simd.load(&padded(values, 0.0)), sum),
                    Epilogue::SiluGate => {
                        let up_column = column + self.matrices[0].rows;
                        simd.mul(
                            silu(simd, sum),
                            self.biased(simd, &second[index][panel], up_column),
                        )
                    }
                };
                match values.first_chunk_mut() {
                    Some(whole) => *whole = simd.to_array(result),
                    None => values.copy_from_slice(&simd.to_array(result)[..values.len()]),
                }
            }
        }
    }

    #[inline(always)]
    fn biased(&self, simd: S, sums: &[f32; LANES], column: usize) -> S::Floats {
        match &self.bias {
            Some(bias) => simd.add(simd.load(sums), simd.load(&padded(&bias[column..], 0.0))),
            None => simd.load(sums),
        }
    }
}

#[inline(always)]
fn silu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.div(x, simd.add(simd.splat(1.0), simd.exp2(simd.mul(x, simd.splat(-LOG2_E)))))
}
