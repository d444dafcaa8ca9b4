//! Each op as its definition reads, in f64, on one whole sequence with no cache.

mod mixers;
mod products;

use std::collections::HashMap;

use crate::Result;
use crate::ops::{Buffer, Draw, Epilogue, Head, Norm, Op, Program, Tensor};

pub type Matrix = Vec<Vec<f64>>;

pub fn matrix(tensor: &Tensor) -> Result<Matrix> {
    Ok(tensor.to_f32()?.chunks(tensor.columns).map(widen).collect())
}

/// The hidden states after the ops between the embedding and the head.
pub fn run(program: &Program, hidden: Matrix) -> Result<Matrix> {
    let (mut buffers, mut cache) = (Buffer::ALL.map(|_| hidden.clone()), HashMap::new());
    for op in &program.ops {
        let of = |buffer: Buffer| &buffers[buffer as usize];
        let (output, rows) = match op {
            Op::Linear(op) => {
                let other = if op.epilogue == Epilogue::Add { op.output } else { Buffer::PerLayer };
                (op.output, products::linear(op, of(op.input), of(other))?)
            }
            Op::Normalise(op) => (op.output, products::normalise(op, of(op.input), of(op.output))),
            Op::PerHead(op) => (op.output, products::per_head(op, of(op.input))?),
            Op::Experts(op) => {
                let mut sums = products::experts(op, of(Buffer::Hidden), of(Buffer::Scores))?;
                if op.output == Buffer::Hidden {
                    let old = of(Buffer::Hidden).iter().flatten();
                    sums.iter_mut().flatten().zip(old).for_each(|(sum, old)| *sum += old);
                }
                (op.output, sums)
            }
            Op::RopeAndStore(op) => {
                let mut qkv = of(Buffer::Qkv).clone();
                let stored = mixers::rotate(program, op, &mut qkv, of(Buffer::Branch));
                cache.extend(op.stores.then_some(((op.cache.group, op.cache.layer), stored)));
                (Buffer::Qkv, qkv)
            }
            Op::Attend(op) => {
                let stored = &cache[&(op.cache.group, op.cache.layer)];
                (Buffer::Attended, mixers::attend(program, op, of(Buffer::Qkv), stored))
            }
            Op::Recur(op) => (Buffer::Attended, mixers::recur(program, op, of(Buffer::Qkv))),
            Op::Embed(_) | Op::Head(_) | Op::Pool(_) => continue,
        };
        buffers[output as usize] = rows;
    }
    let [hidden, ..] = buffers;
    Ok(hidden)
}

pub fn logits(head: &Head, hidden: &Matrix) -> Result<Matrix> {
    let weight = matrix(&head.weight)?;
    Ok(hidden.iter().map(|row| product(&weight, &normed(Some(&head.norm), row))).collect())
}

pub fn log_softmax(logits: &[f64]) -> Vec<f64> {
    let highest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_sum = logits.iter().map(|logit| (logit - highest).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit - highest - log_sum).collect()
}

/// The probability that `draw` gives to each token.
pub fn distribution(draw: &Draw, logits: &[f64]) -> Vec<f64> {
    let (sampling, mut logits) = (draw.sampling, logits.to_vec());
    for adjustment in &draw.adjustments {
        let logit = &mut logits[adjustment.token as usize];
        *logit += f64::from(adjustment.bias);
        if adjustment.seen {
            *logit *= f64::from(sampling.repetition_penalty).powf(-logit.signum());
        }
        *logit -= f64::from(sampling.frequency_penalty) * f64::from(adjustment.generated);
        *logit -= f64::from(sampling.presence_penalty) * f64::from(adjustment.generated.min(1));
    }
    for (token, logit) in (0..).zip(&mut logits) {
        if draw.mask.as_ref().is_some_and(|mask| !mask.read().has(token)) {
            *logit = f64::NEG_INFINITY;
        }
    }
    let highest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if sampling.temperature == 0.0 {
        let best = logits.iter().position(|&logit| logit == highest);
        return (0..logits.len()).map(|token| f64::from(Some(token) == best)).collect();
    }
    let temperature = f64::from(sampling.temperature);
    let weights: Vec<_> = logits.iter().map(|l| ((l - highest) / temperature).exp()).collect();
    let mut ranked = weights.clone();
    ranked.sort_by(|a, b| b.total_cmp(a));
    let kth = ranked.get((sampling.top_k as usize).wrapping_sub(1)).copied().unwrap_or(0.0);
    ranked.retain(|&weight| weight >= kth);
    let mut missing = ranked.iter().sum::<f64>() * f64::from(sampling.top_p);
    let completes = |weight: &&f64| {
        missing -= **weight;
        missing <= 0.0
    };
    let lightest = ranked.iter().find(completes).unwrap_or(&kth).max(sampling.min_p.into());
    let total: f64 = weights.iter().filter(|&&weight| weight >= lightest).sum();
    weights.iter().map(|&weight| if weight >= lightest { weight / total } else { 0.0 }).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn product(weight: &Matrix, input: &[f64]) -> Vec<f64> {
    weight.iter().map(|row| dot(row, input)).collect()
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn normed(norm: Option<&Norm>, values: &[f64]) -> Vec<f64> {
    let Some(norm) = norm else { return values.to_vec() };
    let count = values.len() as f64;
    let mean = if norm.bias.is_some() { values.iter().sum::<f64>() / count } else { 0.0 };
    let values = Vec::from_iter(values.iter().map(|x| x - mean));
    let rms = (dot(&values, &values) / count + f64::from(norm.epsilon)).sqrt();
    let bias = |at: usize| norm.bias.as_ref().map_or(0.0, |bias| f64::from(bias[at]));
    let scaled = values.iter().zip(widen(&norm.weight)).map(|(x, weight)| x / rms * weight);
    scaled.enumerate().map(|(at, x)| x + bias(at)).collect()
}
