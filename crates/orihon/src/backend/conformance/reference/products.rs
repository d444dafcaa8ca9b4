//! The ops that treat each row by itself.

use super::{Matrix, matrix, normed, product, sigmoid, widen};
use crate::Result;
use crate::ops::{Activation, Epilogue, Experts, Linear, Normalise, PerHead, Routing};

/// `other` is the output so far, or for [`Epilogue::GateLayerInput`] the layers' inputs.
pub fn linear(op: &Linear, input: &Matrix, other: &Matrix) -> Result<Matrix> {
    let weight = op.weights.iter().map(|w| matrix(w)).collect::<Result<Vec<_>>>()?.concat();
    let row = |(index, input): (usize, &Vec<f64>)| {
        let mut input = normed(op.norm.as_ref(), &input[..op.weights[0].columns]);
        if let Some(order) = &op.input_order {
            input = order.iter().map(|&column| input[column as usize]).collect();
        }
        let mut sums = product(&weight, &input);
        sums.iter_mut().zip(op.bias.iter().flatten()).for_each(|(sum, &b)| *sum += f64::from(b));
        let gated = |activation, gates: &[f64], ups: &[f64]| {
            let up = |up: f64| match activation {
                Activation::Clamped(limit) => up.clamp(-f64::from(limit), limit.into()) + 1.0,
                _ => up,
            };
            gates.iter().zip(ups).map(|(&x, &y)| activate(activation, x) * up(y)).collect()
        };
        match op.epilogue {
            Epilogue::Store => sums,
            Epilogue::Add => sums.iter().zip(&other[index]).map(|(sum, old)| sum + old).collect(),
            Epilogue::Activate(kind) => sums.iter().map(|&x| activate(kind, x)).collect(),
            Epilogue::Gate(kind) => gated(kind, &sums, &sums[sums.len() / 2..]),
            Epilogue::GateLayerInput(kind, start) => gated(kind, &sums, &other[index][start..]),
        }
    };
    Ok(input.iter().enumerate().map(row).collect())
}

fn activate(activation: Activation, x: f64) -> f64 {
    use std::f64::consts::PI;
    match activation {
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => {
            // The normal distribution's series, whose terms all have one sign.
            let near = x.clamp(-9.0, 9.0);
            let terms = (1..200).scan(near, |term, n| {
                Some(std::mem::replace(term, *term * near * near / f64::from(2 * n + 1)))
            });
            x * (0.5 + terms.sum::<f64>() * (-near * near / 2.0).exp() / (2.0 * PI).sqrt())
        }
        Activation::TanhGelu => {
            x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Activation::Clamped(limit) => x.min(limit.into()) * sigmoid(1.702 * x.min(limit.into())),
    }
}

pub fn normalise(op: &Normalise, input: &Matrix, old: &Matrix) -> Matrix {
    let row = |(input, old): (&Vec<f64>, &Vec<f64>)| {
        let runs = input[..op.width].chunks(op.norm.weight.len());
        let kept = if op.input == op.output { 0.0 } else { 1.0 };
        let values = runs.flat_map(|run| normed(Some(&op.norm), run)).zip(old);
        values.map(|(new, old)| (new + kept * old) * f64::from(op.scale)).collect()
    };
    input.iter().zip(old).map(row).collect()
}

pub fn per_head(op: &PerHead, input: &Matrix) -> Result<Matrix> {
    let weights = op.weights.iter().map(|w| matrix(w)).collect::<Result<Vec<_>>>()?;
    let head = |(head, weight): (&[f64], &Matrix)| {
        [&product(weight, head)[..], &head[head.len() - op.carried..]].concat()
    };
    let row = |row: &Vec<f64>| row.chunks(op.input_size()).zip(&weights).flat_map(head).collect();
    Ok(input.iter().map(row).collect())
}

/// Their weighted sum. Every expert computes every row, and most weigh nothing.
pub fn experts(op: &Experts, hidden: &Matrix, scores: &Matrix) -> Result<Matrix> {
    let input = Vec::from_iter(hidden.iter().map(|row| normed(Some(&op.norm), row)));
    let weights = Vec::from_iter(scores.iter().map(|scores| {
        let (routed, rest) = scores.split_at(op.routed.len());
        let shared = if op.gates_shared { sigmoid(rest[0]) } else { 1.0 };
        [route(&op.routing, routed), vec![shared]].concat()
    }));
    let mut sums = vec![vec![0.0; input[0].len()]; input.len()];
    for (expert, [gate, down]) in op.routed.iter().chain(&op.shared).enumerate() {
        let outputs = linear(down, &linear(gate, &input, &input)?, &input)?;
        for ((sums, output), weights) in sums.iter_mut().zip(outputs).zip(&weights) {
            sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += weights[expert] * value);
        }
    }
    Ok(sums)
}

fn route(routing: &Routing, scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    let weigh = |&score: &f64| if routing.sigmoid { sigmoid(score) } else { score.exp() / total };
    let weights = Vec::from_iter(scores.iter().map(weigh));
    let corrections = widen(&routing.corrections.clone().unwrap_or(vec![0.0; scores.len()]));
    let rank = |expert: usize| weights[expert] + corrections[expert];
    let best = |mut items: Vec<usize>, rank: &dyn Fn(usize) -> f64, count| {
        items.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
        items.into_iter().take(count)
    };
    let ([groups, kept], size) = (routing.groups, scores.len() / routing.groups[0]);
    let members = |group: usize| Vec::from_iter(group * size..(group + 1) * size);
    let group_rank = |group| best(members(group), &rank, 2).map(rank).sum();
    let candidates = best((0..groups).collect(), &group_rank, kept).flat_map(members).collect();
    let chosen = Vec::from_iter(best(candidates, &rank, routing.chosen));
    let sum: f64 = chosen.iter().map(|&expert| weights[expert]).sum();
    let weight = |(expert, scale): (usize, f64)| {
        let divisor = if routing.renormalises { sum } else { 1.0 };
        f64::from(chosen.contains(&expert)) * weights[expert] / divisor * scale
    };
    widen(&routing.scales).into_iter().enumerate().map(weight).collect()
}
