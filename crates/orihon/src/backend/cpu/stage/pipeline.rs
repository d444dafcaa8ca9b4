//! A program compiled for the CPU, with the buffers of one step.

use std::ops::Range;

use super::attention::Attention;
use super::cache::Cache;
use super::grouped::{Experts, Gathered, PerHead};
use super::head::{Head, Wanted};
use super::linear::{self, Linear};
use super::pool::{PerThread, Pool};
use super::prepared::Prepared;
use super::rope::{self, Angles, Run};
use super::rows::Rows;
use super::simd::Simd;
use super::weights::{Matrix, Placement, Weights};
use super::{norm, pooling, recur};
use crate::ops::{self, Buffer, Input, Keeping, Lookup, Op, Outcome, Output, Program, Step};

/// Enough for the products to reach their full rate. More would only make streams wait longer.
pub const STEP_ROWS: usize = 192;
pub const STEP_ENTRIES: usize = 96;

type Buffers = [Rows; Buffer::ALL.len()];

pub struct Pipeline<S> {
    simd: S,
    body: Vec<Compiled<S>>,
    /// From this op on, only the rows that are picked from are computed.
    tail: usize,
    head: Option<Head<S>>,
    pooling: Option<ops::Pool>,
    hidden_size: usize,
    buffers: Buffers,
    prepared: Prepared,
    gathered: Gathered,
    /// One row as wide as any.
    scratch: PerThread<Rows>,
    angles: Vec<Angles>,
    runs: Vec<Run>,
    /// By cache group. A recurrent one has none.
    attention: Vec<Option<Attention>>,
    /// The last token that each entry of the previous step picked.
    sampled: Vec<u32>,
}

enum Compiled<S> {
    Embed(ops::Embed, Matrix<S>),
    Linear([Buffer; 2], Linear<S>),
    Normalise(ops::Normalise),
    PerHead(PerHead<S>),
    Experts(Experts<S>),
    RopeAndStore(ops::RopeAndStore),
    Attend(ops::Attend),
    Recur(ops::Recur),
}

impl<S> Compiled<S> {
    fn needs_all_rows(&self) -> bool {
        match self {
            Self::Embed(..) | Self::RopeAndStore(_) | Self::Attend(_) | Self::Recur(_) => true,
            Self::Linear(..) | Self::Normalise(_) | Self::PerHead(_) | Self::Experts(_) => false,
        }
    }
}

impl<S: Simd> Pipeline<S> {
    /// Of its buffers, for steps of this many rows.
    pub fn bytes(program: &Program, rows: usize) -> usize {
        let widths = Buffer::ALL.map(|buffer| program.width(buffer));
        widths.iter().map(|&width| Rows::bytes(rows, width)).sum::<usize>()
            + Prepared::bytes(rows, widths.into_iter().fold(0, usize::max))
            + Gathered::bytes(program, rows)
            + program.head().map_or(0, Head::<S>::bytes)
    }

    /// It then runs on any pool with as many threads as this one.
    pub fn new(
        simd: S,
        (program, rows): (&Program, usize),
        placement: &Placement<S>,
        caches: &[Cache],
        pool: &Pool,
    ) -> Self {
        let widths = Buffer::ALL.map(|buffer| program.width(buffer));
        let widest = widths.into_iter().fold(0, usize::max);
        let attention = |(group, cache): (usize, &Cache)| {
            (cache.shape.group.keeping() != Keeping::State)
                .then(|| Attention::new(cache.shape, program.query_heads(group), pool))
        };
        let body = Vec::from_iter(program.ops.iter().filter_map(|op| compile(op, placement, pool)));
        Self {
            simd,
            tail: body.iter().rposition(Compiled::needs_all_rows).map_or(0, |last| last + 1),
            body,
            head: program.head().map(|head| Head::new(head, placement, pool)),
            pooling: program.pool().cloned(),
            hidden_size: program.hidden_size,
            buffers: widths.map(|width| Rows::new(rows, width)),
            prepared: Prepared::new(rows, widest, pool),
            gathered: Gathered::new(program, rows, pool),
            scratch: PerThread::new(pool, || Rows::new(1, widest)),
            angles: program.ropes.iter().map(|rope| Angles::new(rope, rows)).collect(),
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
        self.attention.iter_mut().flatten().for_each(|attention| attention.plan(step));
        self.angles.iter_mut().for_each(|angles| angles.fill(step));
        rope::plan_runs(step, &mut self.runs);
        self.take_hidden_states(step);
        self.run_ops((0..self.tail, step.rows()), step, pool, weights, caches);
        let mut wanted = self.wanted(step);
        let mut rows = step.rows();
        if step.entries.iter().all(|entry| matches!(entry.output, Output::Picks(_))) {
            rows = wanted.len();
            for (place, own) in wanted.iter_mut().enumerate().filter(|(at, own)| *at != own.row) {
                self.buffers.iter_mut().for_each(|buffer| buffer.copy_row(own.row, place));
                own.row = place;
            }
        }
        if rows > 0 {
            self.run_ops((self.tail..self.body.len(), rows), step, pool, weights, caches);
        }
        self.give_outputs(step, &wanted, pool, weights)
    }

    /// Tokens start from zeros.
    fn take_hidden_states(&mut self, step: &Step) {
        let hidden = &mut self.buffers[Buffer::Hidden as usize];
        for (entry, rows) in step.entries_with_rows() {
            for (index, row) in rows.enumerate() {
                let values = &mut hidden.row_mut(row)[..self.hidden_size];
                match &entry.input {
                    Input::Hidden(given) => values.copy_from_slice(&given[index]),
                    _ => values.fill(0.0),
                }
            }
        }
    }

    fn run_ops(
        &mut self,
        (ops, rows): (Range<usize>, usize),
        step: &Step,
        pool: &mut Pool,
        weights: &Weights,
        caches: &mut [Cache],
    ) {
        let Self { simd, buffers, prepared, gathered, attention, scratch, .. } = self;
        let simd = *simd;
        let linears = self.body[ops.start..].iter().filter_map(|op| match op {
            Compiled::Linear(_, linear) => Some(linear),
            _ => None,
        });
        let mut upcoming = linears.skip(1);
        for op in &self.body[ops] {
            match op {
                Compiled::Embed(op, table) => {
                    let output = (&mut buffers[op.output as usize], &*scratch);
                    embed((op, table), (pool, weights), (step, &self.sampled), output);
                }
                Compiled::Linear([input, output], linear) => {
                    let (input, parts) = (&buffers[*input as usize], linear.on(rows));
                    linear::prepare(simd, pool, &parts, |row| input.row(row), prepared);
                    if let Some(next) = upcoming.next() {
                        next.announce(pool, weights);
                    }
                    let output = match output {
                        Buffer::PerLayer => (&mut buffers[*output as usize], None),
                        _ => {
                            let [output, per_layer] = two(buffers, [*output, Buffer::PerLayer]);
                            (output, Some(&*per_layer))
                        }
                    };
                    linear::multiply(simd, (pool, weights), &parts, prepared, output);
                }
                Compiled::Normalise(op) => norm::run(simd, pool, op, (buffers, rows), scratch),
                Compiled::PerHead(op) => {
                    op.run(simd, (pool, weights), (two(buffers, op.buffers), rows), gathered);
                }
                Compiled::Experts(op) => op.run(simd, (pool, weights), (buffers, rows), gathered),
                Compiled::RopeAndStore(op) => {
                    let (cache, angles) =
                        (&mut caches[op.cache.group], op.rope.map(|r| &self.angles[r]));
                    let buffers = two(buffers, [Buffer::Qkv, Buffer::Branch]);
                    rope::rope_and_store(
                        simd,
                        pool,
                        op,
                        (step, &self.runs),
                        angles,
                        buffers,
                        cache,
                    );
                }
                Compiled::Attend(op) => {
                    let [qkv, attended] = two(buffers, [Buffer::Qkv, Buffer::Attended]);
                    let attention = attention[op.cache.group].as_mut().expect("it has keys");
                    attention.run(simd, pool, (op, step), &caches[op.cache.group], qkv, attended);
                }
                Compiled::Recur(op) => {
                    let buffers = two(buffers, [Buffer::Qkv, Buffer::Attended]);
                    recur::run(simd, pool, (op, step), &mut caches[op.cache.group], buffers);
                }
            }
        }
    }

    /// In the order of their rows.
    fn wanted<'a>(&self, step: &'a Step) -> Vec<Wanted<'a>> {
        let mut wanted = Vec::new();
        for (entry, rows) in step.entries_with_rows() {
            let just_sampled = match entry.input {
                Input::Sampled { entry } => Some(self.sampled[entry]),
                _ => None,
            };
            let picks = (rows.end - entry.picks().len()..).zip(entry.picks());
            wanted.extend(picks.map(|(row, pick)| Wanted { row, pick, just_sampled }));
        }
        wanted
    }

    fn give_outputs(
        &mut self,
        step: &Step,
        wanted: &[Wanted],
        pool: &mut Pool,
        weights: &Weights,
    ) -> Vec<Outcome> {
        let hidden = &self.buffers[Buffer::Hidden as usize];
        let picked = self
            .head
            .as_mut()
            .map(|head| head.run(self.simd, pool, weights, (hidden, &mut self.prepared), wanted));
        let mut picked = picked.into_iter().flatten();
        let state = |row| &hidden.row(row)[..self.hidden_size];
        let outcomes: Vec<_> = (step.entries_with_rows())
            .map(|(entry, rows)| match &entry.output {
                Output::Picks(picks) => Outcome::of_picks(picked.by_ref().take(picks.len())),
                Output::Hidden => Outcome::Hidden(rows.map(|row| state(row).to_vec()).collect()),
                Output::Pooled => {
                    let op = self.pooling.as_ref().expect("the output is admitted");
                    Outcome::of_pooled(pooling::pool_rows(self.simd, op, rows.map(state)))
                }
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

fn two(buffers: &mut Buffers, names: [Buffer; 2]) -> [&mut Rows; 2] {
    buffers.get_disjoint_mut(names.map(|name| name as usize)).expect("they differ")
}

fn embed<S: Simd>(
    (op, table): (&ops::Embed, &Matrix<S>),
    (pool, weights): (&mut Pool, &Weights),
    (step, sampled): (&Step, &[u32]),
    (output, scratch): (&mut Rows, &PerThread<Rows>),
) {
    let looked_up = step.entries.iter().flat_map(|entry| {
        (entry.position..entry.end()).map(move |position| match (op.by, &entry.input) {
            (Lookup::Token, Input::Tokens(tokens)) => tokens[position - entry.position] as usize,
            (Lookup::Token, Input::Sampled { entry }) => sampled[*entry] as usize,
            (Lookup::Token, Input::Hidden(_)) => {
                unreachable!("a program with a table takes tokens")
            }
            (Lookup::Position, _) => position,
            (Lookup::Text, _) => entry.manner.text_at(position).min(table.rows - 1),
        })
    });
    let (looked_up, output) = (Vec::from_iter(looked_up), output.share());
    norm::each_row(pool, looked_up.len(), |row, thread| {
        let mut scratch = scratch.get(thread);
        let values = &mut scratch.row_mut(0)[..table.columns];
        weights.read_row(table, looked_up[row], values);
        // SAFETY: each task has its own rows.
        let sums = unsafe { output.part(row, 0..table.columns) };
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += op.scale * *value);
    });
}

fn compile<S: Simd>(op: &Op, placement: &Placement<S>, pool: &Pool) -> Option<Compiled<S>> {
    Some(match op {
        Op::Embed(op) => Compiled::Embed(op.clone(), placement.of(&op.table)),
        Op::Linear(op) => {
            Compiled::Linear([op.input, op.output], Linear::new(op, placement, pool, 1))
        }
        Op::Normalise(op) => Compiled::Normalise(op.clone()),
        Op::PerHead(op) => Compiled::PerHead(PerHead::new(op, placement, pool)),
        Op::Experts(op) => Compiled::Experts(Experts::new(op, placement, pool)),
        Op::RopeAndStore(op) => Compiled::RopeAndStore(op.clone()),
        Op::Attend(op) => Compiled::Attend(op.clone()),
        Op::Recur(op) => Compiled::Recur(op.clone()),
        Op::Head(_) | Op::Pool(_) => return None,
    })
}
