//! The ops in which rows go to different matrices: experts, and a matrix for each head.
//!
//! Rows are gathered by matrix, all products run as one job, and the results are scattered back.

use super::linear::{self, Linear};
use super::norm::{each_row, normalise};
use super::pool::Pool;
use super::prepared::Prepared;
use super::routing::Router;
use super::rows::Rows;
use super::simd::Simd;
use super::weights::{Placement, Weights};
use crate::ops::{self, Buffer, Epilogue, Norm, Op, Program};

/// Room for the gathered rows of any such op.
pub struct Gathered {
    prepared: Prepared,
    results: Rows,
    normed: Rows,
    router: Router,
}

pub struct Experts<S> {
    norm: Norm,
    routing: ops::Routing,
    /// With any shared one last.
    experts: Vec<[Linear<S>; 2]>,
    /// If there is a shared one, whether it has a gate.
    shared: Option<bool>,
    pub output: Buffer,
}

pub struct PerHead<S> {
    heads: Vec<Linear<S>>,
    /// Of a head's input and output.
    sizes: [usize; 2],
    carried: usize,
    pub buffers: [Buffer; 2],
}

impl Gathered {
    /// For each row of a step, the gathered rows and the normed ones; and their width.
    fn shape(program: &Program) -> [usize; 3] {
        let shapes = program.ops.iter().map(|op| match op {
            Op::Experts(experts) => {
                let widths = op.linears().into_iter().map(|linear| linear.output_width());
                let copies = experts.routing.chosen + experts.shared.iter().len();
                [copies, 1, widths.fold(0, usize::max)]
            }
            Op::PerHead(op) => [op.weights.len(), 0, op.input_size().max(op.output_size())],
            _ => [0; 3],
        });
        shapes.fold([0; 3], |most, own| std::array::from_fn(|axis| most[axis].max(own[axis])))
    }

    pub fn bytes(program: &Program, rows: usize) -> usize {
        let [copies, normed, width] = Self::shape(program);
        Prepared::bytes(copies * rows, width) + Rows::bytes((copies + normed) * rows, width)
    }

    pub fn new(program: &Program, rows: usize, pool: &Pool) -> Self {
        let [copies, normed, width] = Self::shape(program);
        Self {
            prepared: Prepared::new(copies * rows, width, pool),
            results: Rows::new(copies * rows, width),
            normed: Rows::new(normed * rows, width),
            router: Router::default(),
        }
    }
}

impl<S: Simd> Experts<S> {
    pub fn new(op: &ops::Experts, placement: &Placement<S>, pool: &Pool) -> Self {
        let compile = |expert: &ops::Expert| {
            expert.each_ref().map(|linear| Linear::new(linear, placement, pool, op.routing.chosen))
        };
        Self {
            norm: op.norm.clone(),
            routing: op.routing.clone(),
            experts: op.routed.iter().chain(&op.shared).map(compile).collect(),
            shared: op.shared.as_ref().map(|_| op.gates_shared),
            output: op.output,
        }
    }

    pub fn run(
        &self,
        simd: S,
        (pool, weights): (&mut Pool, &Weights),
        (buffers, rows): (&mut [Rows], usize),
        Gathered { prepared, results, normed, router }: &mut Gathered,
    ) {
        let (width, hidden) = (self.norm.weight.len(), &buffers[Buffer::Hidden as usize]);
        let norming = normed.share();
        each_row(pool, rows, |row, _| {
            // SAFETY: each task has its own rows.
            let values = unsafe { norming.part(row, 0..width) };
            values.copy_from_slice(&hidden.row(row)[..width]);
            simd.enable(
                #[inline(always)]
                || normalise(simd, &self.norm, values),
            );
        });
        let scores = (0..rows).map(|row| buffers[Buffer::Scores as usize].row(row));
        router.route(&self.routing, self.shared, scores);
        let [gates, ends] = [0, 1].map(|half| {
            let linears = self.experts.iter().map(|expert| &expert[half]);
            linear::group(linears.zip(router.counts.iter().copied()))
        });
        linear::prepare(simd, pool, &gates, |place| normed.row(router.sources[place]), prepared);
        linear::multiply(simd, (pool, weights), &gates, prepared, (results, None));
        linear::prepare(simd, pool, &ends, |place| results.row(place), prepared);
        linear::multiply(simd, (pool, weights), &ends, prepared, (results, None));

        let (output, adds) = (buffers[self.output as usize].share(), self.output == Buffer::Hidden);
        each_row(pool, rows, |row, _| {
            // SAFETY: each task has its own rows.
            let sums = unsafe { output.part(row, 0..width) };
            if !adds {
                sums.fill(0.0);
            }
            for choice in router.of(row) {
                let pairs = sums.iter_mut().zip(results.row(choice.place));
                pairs.for_each(|(sum, value)| *sum += choice.weight * value);
            }
        });
    }
}

impl<S: Simd> PerHead<S> {
    pub fn new(op: &ops::PerHead, placement: &Placement<S>, pool: &Pool) -> Self {
        let compile =
            |weight| Linear::bare(weight, Epilogue::Store, placement, (pool, op.weights.len()));
        Self {
            heads: op.weights.chunks(1).map(compile).collect(),
            sizes: [op.input_size(), op.output_size()],
            carried: op.carried,
            buffers: [op.input, op.output],
        }
    }

    pub fn run(
        &self,
        simd: S,
        (pool, weights): (&mut Pool, &Weights),
        ([input, output], rows): ([&mut Rows; 2], usize),
        Gathered { prepared, results, .. }: &mut Gathered,
    ) {
        let [from, to] = self.sizes;
        let head = |row: usize, head: usize| &input.row(row)[head * from..][..from];
        let parts = linear::group(self.heads.iter().map(|linear| (linear, rows)));
        linear::prepare(simd, pool, &parts, |place| head(place % rows, place / rows), prepared);
        linear::multiply(simd, (pool, weights), &parts, prepared, (results, None));
        let output = output.share();
        each_row(pool, rows, |row, _| {
            // SAFETY: each task has its own rows.
            let heads = unsafe { output.part(row, 0..self.heads.len() * to) }.chunks_mut(to);
            for (index, values) in heads.enumerate() {
                let (product, carried) = values.split_at_mut(to - self.carried);
                product.copy_from_slice(&results.row(index * rows + row)[..product.len()]);
                carried.copy_from_slice(&head(row, index)[from - self.carried..]);
            }
        });
    }
}
