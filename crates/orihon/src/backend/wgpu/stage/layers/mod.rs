//! The calls of the ops that work row by row.

mod mixers;

use super::design::{Design, Held};
use super::head::PICK_WORDS;
use super::inputs::SAMPLED;
use super::product::{Ending, Operand, Product, Rows};
use crate::backend::wgpu::call::{Call, NONE};
use crate::ops::{Buffer, Embed, Epilogue, Linear, Lookup, Norm, Normalise, PerHead};

pub const THREADS: usize = 256;

/// A norm, a new order of columns, or both.
struct Norming<'a> {
    rows: Rows,
    input: Operand,
    output: Operand,
    width: usize,
    norm: Option<&'a Norm>,
    order: Option<&'a [u32]>,
    adds: bool,
    scale: f32,
}

impl Design {
    pub fn embed(&mut self, op: &Embed, is_first: bool) {
        let (stride, lookups) = (self.layout.row_words(), self.layout.lookup_at(op.by));
        if is_first {
            let call = Call::new("resolve", &[include_str!("resolve.wgsl")], THREADS)
                .constant("SAMPLED", SAMPLED as usize)
                .numbers([("tokens_at", self.layout.lookup_at(Lookup::Token)), ("stride", stride)])
                .bind([("step_words", Held::Step), ("results", Held::Results)]);
            self.launch(call, |load| [load.rows.div_ceil(THREADS), load.is_chained.into(), 1]);
        }
        for piece in self.stack(std::slice::from_ref(&op.table)) {
            let call =
                (piece.packing.call(("embed", &[include_str!("embed.wgsl")], 64), piece.sheet))
                    .numbers([
                        ("lookups_at", lookups),
                        ("stride", stride),
                        ("last_row", op.table.rows - 1),
                        ("first_row", piece.first_row),
                        ("height", piece.height),
                        ("quads", op.table.columns / 4),
                        ("output_stride", self.stride(op.output) / 4),
                        ("adds", (!is_first).into()),
                    ])
                    .float("scale", op.scale)
                    .bind([("step_words", Held::Step), ("output", Held::Rows(op.output))]);
            self.launch(call, |load| [load.rows, 1, 1]);
        }
    }

    pub fn linear(&mut self, op: &Linear) {
        let (input, width) = (self.operand(op.input), op.weights[0].columns);
        let input = match (op.norm.as_ref(), op.input_order.as_deref()) {
            (None, None) => input,
            norming => self.normed(Rows::Step, (input, width), norming),
        };
        self.apply(op, [input, self.operand(op.output)]);
    }

    /// All of a product but its norm. A gate is two: first `up`, and then the gate itself.
    pub fn apply(&mut self, op: &Linear, operands: [Operand; 2]) {
        let (factors, width) = (op.epilogue.factors(), op.output_width());
        for (half, weights) in op.weights.chunks(op.weights.len() / factors).enumerate().rev() {
            let product = Product {
                bias: op.bias.as_ref().map(|bias| bias[half * width..][..width].into()),
                ending: Ending::Of(if half == 0 { op.epilogue } else { Epilogue::Store }),
                is_delicate: op.is_router(),
                ..Product::new(Rows::Step, operands, self.stack(weights))
            };
            self.multiply(product);
        }
    }

    /// Puts the rows in [`Held::Normed`].
    pub fn normed(
        &mut self,
        rows: Rows,
        (input, width): (Operand, usize),
        (norm, order): (Option<&Norm>, Option<&[u32]>),
    ) -> Operand {
        let output = Operand::new(self.need(Held::Normed, self.setting.rows * width), width);
        self.norm(Norming { rows, input, output, width, norm, order, adds: false, scale: 1.0 });
        output
    }

    pub fn normalise(&mut self, op: &Normalise) {
        let ([input, output], adds) =
            ([op.input, op.output].map(|own| self.operand(own)), op.input != op.output);
        let (width, norm, scale) = (op.width, Some(&op.norm), op.scale);
        self.norm(Norming {
            rows: Rows::Step,
            input,
            output,
            width,
            norm,
            order: None,
            adds,
            scale,
        });
    }

    fn norm(&mut self, Norming { rows, input, output, width, norm, order, adds, scale }: Norming) {
        let run = norm.map_or(width, |norm| norm.weight.len());
        let (picks, first_pick) = match rows {
            Rows::Picked(round) => (Held::Picks, round * super::head::LOGIT_ROWS * PICK_WORDS),
            _ => (Held::Step, NONE as usize),
        };
        let bias = norm.and_then(|norm| norm.bias.as_deref());
        let call = Call::new("norm", &[include_str!("norm.wgsl")], THREADS)
            .constant("PICK_WORDS", PICK_WORDS)
            .numbers([
                ("run", run),
                ("input_stride", input.stride),
                ("output_stride", output.stride),
            ])
            .numbers([("first_pick", first_pick), ("adds", adds.into())])
            .numbers([("has_norm", norm.is_some().into()), ("has_bias", bias.is_some().into())])
            .numbers([("has_order", order.is_some().into())])
            .float("epsilon", norm.map_or(0.0, |norm| norm.epsilon))
            .float("scale", scale)
            .bind([("input", input.held), ("output", output.held), ("picks", picks)])
            .bind([("weights", self.optional(norm.map(|norm| &norm.weight[..])))])
            .bind([("biases", self.optional(bias)), ("order", self.optional(order))]);
        self.launch(call, move |load| [rows.count(load), width / run, 1]);
    }

    pub fn per_head(&mut self, op: &PerHead) {
        let input = Operand { step: op.input_size(), ..self.operand(op.input) };
        let output = Operand { step: op.output_size(), ..self.operand(op.output) };
        let pieces = self.bank(&op.weights);
        self.multiply(Product::new(Rows::Step, [input, output], pieces));
        let starts = [op.weights[0].columns, op.weights[0].rows];
        self.columns([input, output], starts, [op.weights.len(), op.carried], false);
    }

    /// Copies `size` columns of each head from `starts`, or with `gates` multiplies by their sigmoid.
    fn columns(
        &mut self,
        [input, output]: [Operand; 2],
        starts: [usize; 2],
        [heads, size]: [usize; 2],
        gates: bool,
    ) {
        let call = Call::new("columns", &[include_str!("columns.wgsl")], THREADS)
            .numbers([("heads", heads), ("size", size), ("gates", gates.into())])
            .numbers([("input_start", starts[0]), ("input_stride", input.stride)])
            .numbers([("output_start", starts[1]), ("output_stride", output.stride)])
            .numbers([("input_step", input.step), ("output_step", output.step)])
            .bind([("input", input.held), ("output", output.held)]);
        self.launch(call, move |load| [load.rows, (heads * size).div_ceil(THREADS), 1]);
    }

    pub fn hidden(&self) -> Operand {
        self.operand(Buffer::Hidden)
    }
}
