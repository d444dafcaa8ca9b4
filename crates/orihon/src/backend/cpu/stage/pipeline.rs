//! A program compiled for the CPU, with the buffers of one step.

use super::attention::Attention;
use super::cache::Cache;
use super::head::{Head, Wanted};
use super::linear::{Linear, Prepared};
use super::pool::Pool;
use super::rope::{self, Angles, Run};
use super::rows::Rows;
use super::simd::Simd;
use super::weights::{Matrix, Placement, Weights};
use crate::ops::{Attend, Buffer, Input, Op, Outcome, Output, Program, RopeAndStore, Step};

/// Enough for the products to reach their full rate. More would only make streams wait longer.
pub const STEP_ROWS: usize = 192;
pub const STEP_ENTRIES: usize = 96;

pub struct Pipeline<S> {
    simd: S,
    embedding: Option<Matrix<S>>,
    body: Vec<Compiled<S>>,
    head: Option<Head<S>>,
    hidden_size: usize,
    /// By [`Buffer`].
    buffers: [Rows; Buffer::ALL.len()],
    prepared: Prepared,
    angles: Vec<Angles>,
    runs: Vec<Run>,
    /// By cache group.
    attention: Vec<Attention>,
    /// The last token that each entry of the previous step picked.
    sampled: Vec<u32>,
}

enum Compiled<S> {
    Linear { input: Buffer, linear: Linear<S>, output: Buffer },
    RopeAndStore(RopeAndStore),
    Attend(Attend),
}

impl<S: Simd> Pipeline<S> {
    /// Of its buffers.
    pub fn bytes(program: &Program) -> usize {
        let widths = Buffer::ALL.map(|buffer| program.width(buffer));
        widths.iter().map(|&width| Rows::bytes(STEP_ROWS, width)).sum::<usize>()
            + Prepared::bytes(STEP_ROWS, widths.into_iter().fold(0, usize::max))
            + program.head().map_or(0, Head::<S>::bytes)
    }

    /// It then runs on any pool with as many threads as this one.
    pub fn new(
        simd: S,
        program: &Program,
        placement: &Placement<S>,
        caches: &[Cache],
        pool: &Pool,
    ) -> Self {
        let widths = Buffer::ALL.map(|buffer| program.width(buffer));
        let attention = |(group, cache): (usize, &Cache)| {
            Attention::new(cache.shape, program.query_heads(group), pool)
        };
        Self {
            simd,
            embedding: program.embedding().map(|table| placement.of(table)),
            body: program.ops.iter().filter_map(|op| compile(op, placement, pool)).collect(),
            head: program.head().map(|head| Head::new(head, placement, pool)),
            hidden_size: program.hidden_size,
            buffers: widths.map(|width| Rows::new(STEP_ROWS, width)),
            prepared: Prepared::new(STEP_ROWS, widths.into_iter().fold(0, usize::max), pool),
            angles: program.ropes.iter().map(|rope| Angles::new(rope, STEP_ROWS)).collect(),
            runs: Vec::new(),
            attention: caches.iter().enumerate().map(attention).collect(),
            sampled: Vec::new(),
        }
    }

    /// The step is admitted, and its blocks are committed.
    pub fn run(
        &mut self,
        step: &Step,
        pool: &mut Pool,
        weights: &Weights,
        caches: &mut [Cache],
    ) -> Vec<Outcome> {
        self.attention.iter_mut().for_each(|attention| attention.plan(step));
        self.angles.iter_mut().for_each(|angles| angles.fill(step));
        rope::plan_runs(step, &mut self.runs);
        self.take_inputs(step, weights);
        self.run_body(step, pool, weights, caches);
        self.give_outputs(step, pool, weights)
    }

    fn take_inputs(&mut self, step: &Step, weights: &Weights) {
        let hidden = &mut self.buffers[Buffer::Hidden as usize];
        let inputs = step.entries.iter().flat_map(|e| (0..e.rows()).map(move |i| (&e.input, i)));
        for (row, (input, index)) in inputs.enumerate() {
            let values = &mut hidden.row_mut(row)[..self.hidden_size];
            let token = match input {
                Input::Tokens(tokens) => tokens[index],
                Input::Sampled { entry } => self.sampled[*entry],
                Input::Hidden(rows) => {
                    values.copy_from_slice(&rows[index]);
                    continue;
                }
            };
            let table = self.embedding.as_ref().expect("tokens are admitted only with a table");
            weights.read_row(table, token as usize, values);
        }
    }

    fn run_body(&mut self, step: &Step, pool: &mut Pool, weights: &Weights, caches: &mut [Cache]) {
        let Self { simd, buffers, prepared, attention, .. } = self;
        let (simd, rows) = (*simd, step.rows());
        let linears = self.body.iter().filter_map(|op| match op {
            Compiled::Linear { linear, .. } => Some(linear),
            _ => None,
        });
        let mut upcoming = linears.skip(1);
        for op in &self.body {
            match op {
                Compiled::Linear { input, linear, output } => {
                    let input = &buffers[*input as usize];
                    linear.prepare(simd, pool, rows, |row| input.row(row), prepared);
                    if let Some(next) = upcoming.next() {
                        next.announce(pool, weights);
                    }
                    linear.multiply(
                        simd,
                        pool,
                        weights,
                        rows,
                        prepared,
                        &mut buffers[*output as usize],
                    );
                }
                Compiled::RopeAndStore(op) => {
                    let (qkv, cache) =
                        (&mut buffers[Buffer::Qkv as usize], &mut caches[op.cache.group]);
                    rope::rope_and_store(
                        simd,
                        pool,
                        op,
                        (step, &self.runs),
                        &self.angles[op.rope],
                        qkv,
                        cache,
                    );
                }
                Compiled::Attend(op) => {
                    let [_, qkv, attended, _] = buffers;
                    let (cache, attention) =
                        (&caches[op.cache.group], &mut attention[op.cache.group]);
                    attention.run(simd, pool, (op, step), cache, qkv, attended);
                }
            }
        }
    }

    fn give_outputs(&mut self, step: &Step, pool: &mut Pool, weights: &Weights) -> Vec<Outcome> {
        let hidden = &self.buffers[Buffer::Hidden as usize];
        let mut wanted = Vec::new();
        for (entry, rows) in step.entries_with_rows() {
            let just_sampled = match entry.input {
                Input::Sampled { entry } => Some(self.sampled[entry]),
                _ => None,
            };
            let picks = (rows.end - entry.picks().len()..).zip(entry.picks());
            wanted.extend(picks.map(|(row, pick)| Wanted { row, pick, just_sampled }));
        }
        let picked = self
            .head
            .as_mut()
            .map(|head| head.run(self.simd, pool, weights, (hidden, &mut self.prepared), &wanted));
        let mut picked = picked.into_iter().flatten();
        let outcomes: Vec<_> = (step.entries_with_rows())
            .map(|(entry, rows)| match &entry.output {
                Output::Picks(picks) => Outcome::of_picks(picked.by_ref().take(picks.len())),
                Output::Hidden => Outcome::Hidden(
                    rows.map(|row| hidden.row(row)[..self.hidden_size].to_vec()).collect(),
                ),
            })
            .collect();
        self.sampled.clear();
        self.sampled.extend(outcomes.iter().map(|outcome| match outcome {
            Outcome::Picks(picks) => picks.last().map_or(0, |picked| picked.token),
            _ => 0,
        }));
        outcomes
    }
}

fn compile<S: Simd>(op: &Op, placement: &Placement<S>, pool: &Pool) -> Option<Compiled<S>> {
    match op {
        Op::Linear(op) => Some(Compiled::Linear {
            input: op.input,
            linear: Linear::new(op, placement, pool),
            output: op.output,
        }),
        Op::RopeAndStore(op) => Some(Compiled::RopeAndStore(op.clone())),
        Op::Attend(op) => Some(Compiled::Attend(*op)),
        Op::Embed(_) | Op::Head(_) => None,
    }
}
