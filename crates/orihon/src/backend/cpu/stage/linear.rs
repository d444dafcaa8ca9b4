//! Products with weight matrices, between their norm and their epilogue.

use std::ops::Range;
use std::sync::Arc;

use super::activation::{activate, gate, store};
use super::floats;
use super::norm::{each_row, normalise};
use super::pool::Pool;
use super::prepared::{JOB_ROWS, Job, Prepared, STRIP, Sums, job_of};
use super::rows::{Rows, SharedRows};
use super::simd::{LANES, Simd, padded};
use super::weights::{Matrix, Placement, Weights};
use crate::ops::{self, Element, Epilogue, Norm, Tensor};

/// With fewer tasks for each thread, the wait for the last costs more than wide strips gain.
const FEWEST_WIDE_TASKS: usize = 6;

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

/// One product of a group, with the rows and tasks that are its own.
pub struct Part<'a, S> {
    linear: &'a Linear<S>,
    rows: Range<usize>,
    tasks: Range<usize>,
}

impl<S: Simd> Linear<S> {
    /// At least `together` such products make up each group that it is in.
    pub fn new(op: &ops::Linear, placement: &Placement<S>, pool: &Pool, together: usize) -> Self {
        let (mut norm, input_order) = (op.norm.clone(), op.input_order.clone());
        // The input is reordered as it is copied, which is before its norm.
        if let Some((norm, order)) = norm.as_mut().zip(input_order.as_ref()) {
            for values in [&mut norm.weight].into_iter().chain(&mut norm.bias) {
                *values = order.iter().map(|&column| values[column as usize]).collect();
            }
        }
        let bare = Self::bare(&op.weights, op.epilogue, placement, (pool, together));
        Self { norm, input_order, bias: op.bias.clone(), ..bare }
    }

    pub fn head(head: &ops::Head, placement: &Placement<S>, pool: &Pool) -> Self {
        let weights = std::slice::from_ref(&head.weight);
        let bare = Self::bare(weights, Epilogue::Store, placement, (pool, 1));
        Self { norm: Some(head.norm.clone()), ..bare }
    }

    pub fn bare(
        weights: &[Arc<Tensor>],
        epilogue: Epilogue,
        placement: &Placement<S>,
        (pool, together): (&Pool, usize),
    ) -> Self {
        let matrices = Vec::from_iter(weights.iter().map(|weight| placement.of(weight)));
        // A gate's task computes the same strip of the second matrix too.
        let with_own_columns = matrices.len() / epilogue.factors();
        let panels: usize = matrices[..with_own_columns].iter().map(Matrix::panels).sum();
        let has_many = panels * together >= STRIP * FEWEST_WIDE_TASKS * pool.threads();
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
        Self { norm: None, input_order: None, matrices, bias: None, epilogue, strips }
    }

    /// As a group of one.
    pub fn on(&self, rows: usize) -> [Part<'_, S>; 1] {
        [Part { linear: self, rows: 0..rows, tasks: 0..self.strips.len() }]
    }

    /// Lets threads that are left waiting by the next job fetch the first of these weights.
    pub fn announce(&self, pool: &mut Pool, weights: &Weights) {
        pool.expect(self.strips.len(), |task| {
            let Strip { matrix, panels, .. } = &self.strips[task];
            weights.panel(&self.matrices[*matrix], panels.start).as_ptr()
        });
    }

    /// Applies the bias and the epilogue to one tile.
    #[inline(always)]
    fn finish(
        &self,
        simd: S,
        (strip, rows): (&Strip, Range<usize>),
        [first, second]: &[Sums; 2],
        (output, per_layer): (&SharedRows, Option<&Rows>),
    ) {
        for (index, row) in rows.enumerate() {
            // SAFETY: each task has its own columns of these rows.
            let values = unsafe { output.part(row, strip.columns.clone()) };
            for (panel, values) in values.chunks_mut(LANES).enumerate() {
                let column = strip.columns.start + panel * LANES;
                let sum = self.biased(simd, &first[index][panel], column);
                let result = match self.epilogue {
                    Epilogue::Store => sum,
                    Epilogue::Add => simd.add(simd.load(&padded(values, 0.0)), sum),
                    Epilogue::Activate(activation) => activate(simd, activation, sum),
                    Epilogue::Gate(activation) => {
                        let up_column = column + self.matrices[0].rows;
                        gate(
                            simd,
                            activation,
                            sum,
                            self.biased(simd, &second[index][panel], up_column),
                        )
                    }
                    Epilogue::GateLayerInput(activation, start) => {
                        let up = per_layer.expect("a whole op has its buffers").row(row);
                        gate(simd, activation, sum, simd.load(&padded(&up[start + column..], 0.0)))
                    }
                };
                store(simd, result, values);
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

/// Products with so many rows each, which follow one another.
pub fn group<'a, S>(members: impl Iterator<Item = (&'a Linear<S>, usize)>) -> Vec<Part<'a, S>> {
    let (mut row, mut task) = (0, 0);
    let part = |(linear, count): (&'a Linear<S>, usize)| {
        let (rows, tasks) = (row..row + count, task..task + linear.strips.len());
        (row, task) = (rows.end, tasks.end);
        Part { linear, rows, tasks }
    };
    members.filter(|(_, count)| *count > 0).map(part).collect()
}

/// Makes the rows of `parts` ready for [`multiply`]. Row `r` is `input(r)`.
pub fn prepare<'a, S: Simd>(
    simd: S,
    pool: &mut Pool,
    parts: &[Part<S>],
    input: impl Fn(usize) -> &'a [f32] + Sync,
    prepared: &mut Prepared,
) {
    let filling = prepared.fill();
    each_row(pool, parts.last().map_or(0, |part| part.rows.end), |row, _| {
        let Part { linear, rows, .. } = &parts[parts.partition_point(|part| part.rows.end <= row)];
        let width = linear.matrices[0].columns;
        // SAFETY: each task has its own rows.
        let (values, input) = (unsafe { filling.row(row, width) }, &input(row)[..width]);
        match &linear.input_order {
            Some(order) => {
                values.iter_mut().zip(order).for_each(|(to, &at)| *to = input[at as usize])
            }
            None => values.copy_from_slice(input),
        }
        simd.enable(
            #[inline(always)]
            || {
                if let Some(norm) = &linear.norm {
                    normalise(simd, norm, values);
                }
                if linear.matrices.iter().any(|matrix| matches!(matrix.element, Element::Quant(_)))
                {
                    // SAFETY: as above, and parts do not overlap.
                    unsafe { filling.quantise(simd, row, rows, values) };
                }
            },
        );
    });
}

/// Runs all `parts` as one job of the pool.
pub fn multiply<S: Simd>(
    simd: S,
    (pool, weights): (&mut Pool, &Weights),
    parts: &[Part<S>],
    input: &Prepared,
    (output, per_layer): (&mut Rows, Option<&Rows>),
) {
    let output = output.share();
    pool.run(parts.last().map_or(0, |part| part.tasks.end), |task, thread| {
        let Part { linear, rows, tasks } = &parts[parts.partition_point(|p| p.tasks.end <= task)];
        let (strip, sums) = (&linear.strips[task - tasks.start], &mut *input.sums.get(thread));
        for rows in rows.clone().step_by(JOB_ROWS).map(|first| job_of(first, rows)) {
            let factors = &linear.matrices[strip.matrix..][..linear.epilogue.factors()];
            for (matrix, sums) in factors.iter().zip(&mut *sums) {
                let panel = |index: usize| {
                    weights.panel(matrix, (strip.panels.start + index).min(strip.panels.end - 1))
                };
                let panels: [_; STRIP] = std::array::from_fn(panel);
                let panels = &panels[..strip.panels.len()];
                let job = Job { input, rows: rows.clone(), columns: matrix.columns, panels };
                (matrix.routines.multiply)(simd, &job, sums);
            }
            simd.enable(
                #[inline(always)]
                || linear.finish(simd, (strip, rows), sums, (&output, per_layer)),
            );
        }
    });
}
