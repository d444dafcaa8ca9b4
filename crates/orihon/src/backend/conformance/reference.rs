//! Each op as its definition reads, in f64, on one whole sequence with no cache.

use crate::Result;
use crate::ops::{
    Attend, Buffer, Draw, Epilogue, Head, Linear, Norm, Op, Program, RopeAndStore, Tensor,
};

pub type Matrix = Vec<Vec<f64>>;

pub fn matrix(tensor: &Tensor) -> Result<Matrix> {
    let widen = |row: &[f32]| row.iter().copied().map(f64::from).collect();
    Ok(tensor.to_f32()?.chunks(tensor.columns).map(widen).collect())
}

/// The hidden states after the ops between the embedding and the head.
pub fn run(program: &Program, hidden: Matrix) -> Result<Matrix> {
    let mut buffers = [hidden, Matrix::new(), Matrix::new(), Matrix::new()];
    for op in &program.ops {
        match op {
            Op::Linear(op) => {
                let (input, output) = (op.input as usize, op.output as usize);
                buffers[output] = linear(op, &buffers[input], &buffers[output])?;
            }
            Op::RopeAndStore(op) => rotate(program, op, &mut buffers[Buffer::Qkv as usize]),
            Op::Attend(op) => {
                buffers[Buffer::Attended as usize] =
                    attend(program, op, &buffers[Buffer::Qkv as usize]);
            }
            Op::Embed(_) | Op::Head(_) => {}
        }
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

fn normed(norm: Option<&Norm>, values: &[f64]) -> Vec<f64> {
    let Some(norm) = norm else { return values.to_vec() };
    let rms = (dot(values, values) / values.len() as f64 + f64::from(norm.epsilon)).sqrt();
    values.iter().zip(&norm.weight).map(|(x, &weight)| x / rms * f64::from(weight)).collect()
}

fn linear(op: &Linear, input: &Matrix, old: &Matrix) -> Result<Matrix> {
    let weight = op.weights.iter().map(|w| matrix(w)).collect::<Result<Vec<_>>>()?.concat();
    let row = |(index, input): (usize, &Vec<f64>)| {
        let mut input = normed(op.norm.as_ref(), input);
        if let Some(order) = &op.input_order {
            input = order.iter().map(|&column| input[column as usize]).collect();
        }
        let mut sums = product(&weight, &input);
        sums.iter_mut().zip(op.bias.iter().flatten()).for_each(|(sum, &b)| *sum += f64::from(b));
        match op.epilogue {
            Epilogue::Store => sums,
            Epilogue::Add => sums.iter().zip(&old[index]).map(|(sum, old)| sum + old).collect(),
            Epilogue::SiluGate => {
                let (gate, up) = sums.split_at(sums.len() / 2);
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
            }
        }
    };
    Ok(input.iter().enumerate().map(row).collect())
}

fn rotate(program: &Program, op: &RopeAndStore, qkv: &mut Matrix) {
    let (group, rope) = (program.groups[op.cache.group], &program.ropes[op.rope]);
    let (half, magnitude) = (group.head_size / 2, f64::from(rope.magnitude));
    for (position, row) in qkv.iter_mut().enumerate() {
        let heads = row.chunks_mut(group.head_size).take(op.query_heads + group.kv_heads);
        for (index, head) in heads.enumerate() {
            let norm = if index < op.query_heads { &op.query_norm } else { &op.key_norm };
            let x = normed(norm.as_ref(), head);
            for (i, frequency) in rope.frequencies.iter().enumerate() {
                let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
                head[i] = magnitude * (x[i] * cosine - x[i + half] * sine);
                head[i + half] = magnitude * (x[i + half] * cosine + x[i] * sine);
            }
        }
    }
}

fn attend(program: &Program, op: &Attend, qkv: &Matrix) -> Matrix {
    let group = program.groups[op.cache.group];
    let head = |row: usize, index: usize| &qkv[row][index * group.head_size..][..group.head_size];
    let one = |position: usize, query: usize| {
        let key = op.query_heads + query / (op.query_heads / group.kv_heads);
        let visible = (position + 1).saturating_sub(group.window.unwrap_or(usize::MAX))..=position;
        let score = |row| f64::from(op.scale) * dot(head(position, query), head(row, key));
        let scores: Vec<_> = visible.clone().map(score).collect();
        let mut output = vec![0.0; group.head_size];
        for (row, logprob) in visible.zip(log_softmax(&scores)) {
            let (weight, values) = (logprob.exp(), head(row, key + group.kv_heads));
            output.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
        output
    };
    (0..qkv.len())
        .map(|at| (0..op.query_heads).flat_map(|query| one(at, query)).collect())
        .collect()
}
