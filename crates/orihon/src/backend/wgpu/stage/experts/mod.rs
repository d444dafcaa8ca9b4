//! The calls of a mixture of experts. The host never learns which were chosen.

use super::design::{Design, Held};
use super::layers::THREADS;
use super::product::{Ending, Operand, Product, Rows};
use crate::backend::wgpu::call::Call;
use crate::ops::{Buffer, Epilogue, Experts, Linear};

pub const MAX_EXPERTS: usize = 1024;

impl Design {
    pub fn experts(&mut self, op: &Experts, width: usize) {
        let (chosen, experts, most) = (op.routing.chosen, op.routed.len(), self.setting.rows);
        let rows = Rows::Routed { chosen, experts };
        self.choose(op);
        self.sort(rows, [chosen, experts]);
        let normed = self.normed(Rows::Step, (self.hidden(), width), (Some(&op.norm), None));
        let mut room = |held, rows, width| Operand::new(self.need(held, rows * width), width);
        let inner = room(Held::ExpertInner, most * chosen, op.routed[0][0].output_width());
        let outputs = room(Held::ExpertOutput, most * chosen, width);
        let shared = room(Held::SharedOutput, most * op.shared.iter().len(), width);

        for (product, mut operands, mut input_sharing) in
            [(0, [normed, inner], chosen), (1, [inner, outputs], 1)]
        {
            let linears = Vec::from_iter(op.routed.iter().map(|own| &own[product]));
            if let Some(orders) = op.input_orders(product) {
                let reordered = self.reorder((operands[0], input_sharing), &orders, chosen);
                (operands[0], input_sharing) = (reordered, 1);
            }
            for half in (0..linears[0].epilogue.factors()).rev() {
                let weights = Vec::from_iter(linears.iter().map(|own| own.weights[half].clone()));
                let product = Product {
                    input_sharing,
                    bias: biases(&linears, half),
                    ending: Ending::Of(if half == 0 {
                        linears[0].epilogue
                    } else {
                        Epilogue::Store
                    }),
                    ..Product::new(rows, operands, self.bank(&weights))
                };
                self.multiply(product);
            }
        }
        if let Some([gate, down]) = &op.shared {
            let size = gate.output_width();
            let inner = Operand::new(self.need(Held::ExpertInner, most * size), size);
            for (linear, [ready, output], source, norm) in [
                (gate, [normed, inner], (self.hidden(), width), Some(&op.norm)),
                (down, [inner, shared], (inner, size), None),
            ] {
                let order = linear.input_order.as_deref();
                let input = order.map_or(ready, |_| self.normed(Rows::Step, source, (norm, order)));
                self.apply(linear, [input, output]);
            }
        }

        let call = Call::new("combine", &[include_str!("combine.wgsl")], THREADS)
            .numbers([("width", width), ("chosen", chosen), ("experts", experts)])
            .numbers([("has_shared", op.shared.is_some().into())])
            .numbers([("gates_shared", op.gates_shared.into())])
            .numbers([("adds", (op.output == Buffer::Hidden).into())])
            .numbers([
                ("stride", self.stride(op.output)),
                ("score_stride", self.stride(Buffer::Scores)),
            ])
            .bind([
                ("choices", Held::Choices),
                ("routed", outputs.held),
                ("shared_rows", shared.held),
            ])
            .bind([("scores", Held::Rows(Buffer::Scores)), ("output", Held::Rows(op.output))]);
        self.launch(call, move |load| [load.rows, width.div_ceil(THREADS), 1]);
    }

    /// Gives a row for each choice, in its expert's order. `sharing` choices have one input row.
    fn reorder(
        &mut self,
        (input, sharing): (Operand, usize),
        orders: &[u32],
        chosen: usize,
    ) -> Operand {
        let width = input.stride;
        let output = self.need(Held::Reordered, self.setting.rows * chosen * width);
        let call = Call::new("reorder", &[include_str!("reorder.wgsl")], THREADS)
            .numbers([("width", width), ("chosen", chosen), ("sharing", sharing)])
            .bind([("choices", Held::Choices), ("orders", self.vector(orders))])
            .bind([("input", input.held), ("output", output)]);
        self.launch(call, move |load| [load.rows, width.div_ceil(THREADS), chosen]);
        Operand::new(output, width)
    }

    fn choose(&mut self, Experts { routing, routed, .. }: &Experts) {
        let corrections = routing.corrections.clone().unwrap_or(vec![0.0; routed.len()]);
        let call = Call::new("choose", &[include_str!("choose.wgsl")], 64)
            .constant("EXPERTS", routed.len())
            .numbers([("chosen", routing.chosen), ("stride", self.stride(Buffer::Scores))])
            .numbers([("groups", routing.groups[0]), ("kept_groups", routing.groups[1])])
            .numbers([("by_sigmoid", routing.sigmoid.into())])
            .numbers([("renormalises", routing.renormalises.into())])
            .bind([("scores", Held::Rows(Buffer::Scores))])
            .bind([("constants", self.vector(&[&corrections[..], &routing.scales].concat()))])
            .bind([("choices", self.need(Held::Choices, 2 * self.setting.rows * routing.chosen))]);
        self.launch(call, |load| [load.rows, 1, 1]);
    }

    fn sort(&mut self, rows: Rows, [chosen, experts]: [usize; 2]) {
        let (count_at, deterministic) = (self.segments_at(chosen), self.setting.deterministic);
        // There are never more segments than choices.
        let routes = self.need(Held::Routes, count_at + 1 + 3 * count_at);
        for &way in self.ways() {
            let call = Call::new("sort", &[include_str!("sort.wgsl")], THREADS)
                .constant("EXPERTS", experts)
                .numbers([("chosen", chosen), ("count_at", count_at), ("segment_rows", way.rows())])
                .bind([("step_words", Held::Step), ("choices", Held::Choices), ("routes", routes)]);
            self.launch(call, move |load| [(rows.way(load, deterministic) == way).into(), 1, 1]);
        }
    }
}

/// Of one factor of each expert, in turn.
fn biases(linears: &[&Linear], half: usize) -> Option<Vec<f32>> {
    let width = linears[0].output_width();
    let own = |linear: &&Linear| match &linear.bias {
        Some(bias) => bias[half * width..][..width].to_vec(),
        None => vec![0.0; width],
    };
    linears.iter().any(|own| own.bias.is_some()).then(|| linears.iter().flat_map(own).collect())
}
