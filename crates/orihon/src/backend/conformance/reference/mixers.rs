//! The ops that look at other positions.

use super::{Matrix, dot, log_softmax, normed, sigmoid, widen};
use crate::ops::{Attend, Form, Program, Recur, RopeAndStore};

/// By position and head, a key and a value.
pub type Stored = Vec<Vec<[Vec<f64>; 2]>>;

/// Rotates the queries in place, and gives what is stored.
pub fn rotate(program: &Program, op: &RopeAndStore, qkv: &mut Matrix, latents: &Matrix) -> Stored {
    let group = program.groups[op.cache.group];
    let (size, is_latent) = (group.head_size, matches!(group.form, Form::Latent { .. }));
    let turn = |position: usize, norm: Option<&_>, head: &[f64]| {
        let (start, end) = head.split_at(if is_latent { group.value_size() } else { size });
        let mut head = [&normed(norm, start)[..], end].concat();
        let Some(rope) = op.rope.map(|rope| &program.ropes[rope]) else { return head };
        let (first, half) = (if is_latent { start.len() } else { 0 }, rope.frequencies.len());
        for (i, frequency) in (first..).zip(&rope.frequencies) {
            let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
            let [a, b] = [head[i], head[i + half]].map(|x| x * f64::from(rope.magnitude));
            (head[i], head[i + half]) = (a * cosine - b * sine, b * cosine + a * sine);
        }
        head
    };
    let of_position = |(position, row): (usize, &mut Vec<f64>)| {
        let (queries, rest) = row.split_at_mut(op.query_heads * size);
        for query in queries.chunks_mut(size) {
            query.copy_from_slice(&turn(position, op.query_norm.as_ref(), query));
        }
        let head = |index: usize| &rest[index * size..][..size];
        let stored = |index| {
            let key = if is_latent { &latents[position][..size] } else { head(index) };
            let key = turn(position, op.key_norm.as_ref(), key);
            let value =
                if is_latent { &key[..group.value_size()] } else { head(group.kv_heads + index) };
            [key.clone(), normed(op.value_norm.as_ref(), value)]
        };
        (0..if op.stores { group.kv_heads } else { 0 }).map(stored).collect()
    };
    qkv.iter_mut().enumerate().map(of_position).collect()
}

pub fn attend(program: &Program, op: &Attend, qkv: &Matrix, stored: &Stored) -> Matrix {
    let group = program.groups[op.cache.group];
    let one = |position: usize, query: usize| {
        let head = |index: usize| &qkv[position][index * group.head_size..][..group.head_size];
        let own = |row: usize| &stored[row][query / (op.query_heads / group.kv_heads)];
        let end = if group.form == Form::Scratch { qkv.len() } else { position + 1 };
        let visible = end.saturating_sub(group.window.unwrap_or(usize::MAX))..end;
        let score = |row: usize| {
            let plain = f64::from(op.scale) * dot(head(query), &own(row)[0]);
            let capped = op.softcap.map(f64::from).map_or(plain, |cap| cap * (plain / cap).tanh());
            let slope = op.slopes.as_ref().map_or(0.0, |slopes| slopes[query].into());
            capped - slope * position.abs_diff(row) as f64
        };
        let sink = op.sinks.as_ref().map(|sinks| f64::from(sinks[query]));
        let scores = Vec::from_iter(visible.clone().map(score).chain(sink));
        let mut output = vec![0.0; group.value_size()];
        for (row, logprob) in visible.zip(log_softmax(&scores)) {
            let weight = logprob.exp();
            output.iter_mut().zip(&own(row)[1]).for_each(|(sum, value)| *sum += weight * value);
        }
        if op.gated {
            let gates = head(op.query_heads + 2 * group.kv_heads + query);
            output.iter_mut().zip(gates).for_each(|(value, &gate)| *value *= sigmoid(gate));
        }
        output
    };
    (0..qkv.len())
        .map(|at| (0..op.query_heads).flat_map(|query| one(at, query)).collect())
        .collect()
}

pub fn recur(program: &Program, op: &Recur, qkv: &Matrix) -> Matrix {
    let group = program.groups[op.cache.group];
    let (heads, key_size, value_size) = (group.kv_heads, group.head_size, group.value_size());
    let (keys_width, width) = (op.key_heads * key_size, op.taps[0].len());
    let unit =
        |head: &[f64]| Vec::from_iter(head.iter().map(|x| x / (dot(head, head) + 1e-6).sqrt()));
    // By head and value, a column over the key's dimensions.
    let mut states = vec![vec![vec![0.0; key_size]; value_size]; heads];
    let (rates, biases) = (widen(&op.decay_rates), widen(&op.decay_biases));
    let of_position = |position: usize| {
        let mixed = Vec::from_iter((0..width).map(|column| {
            let terms = op.taps.iter().rev().zip(qkv[..=position].iter().rev());
            let sum: f64 = terms.map(|(taps, row)| f64::from(taps[column]) * row[column]).sum();
            sum * sigmoid(sum)
        }));
        let (gates, scalars) = qkv[position][width..].split_at(heads * value_size);
        let mut outputs = Vec::new();
        for (head, state) in states.iter_mut().enumerate() {
            let start = op.key_head(head, heads) * key_size;
            let [query, key] = [0, keys_width].map(|part| unit(&mixed[part + start..][..key_size]));
            let decay = (-rates[head] * (scalars[heads + head] + biases[head]).exp().ln_1p()).exp();
            for (column, value) in
                state.iter_mut().zip(&mixed[2 * keys_width + head * value_size..])
            {
                column.iter_mut().for_each(|x| *x *= decay);
                let change = (value - dot(&key, column)) * sigmoid(scalars[head]);
                column.iter_mut().zip(&key).for_each(|(x, key)| *x += key * change);
            }
            let read = |column: &Vec<f64>| dot(&query, column) / (key_size as f64).sqrt();
            let output = normed(Some(&op.norm), &Vec::from_iter(state.iter().map(read)));
            outputs.extend(
                output.iter().zip(&gates[head * value_size..]).map(|(x, &z)| x * z * sigmoid(z)),
            );
        }
        outputs
    };
    (0..qkv.len()).map(of_position).collect()
}
