//! The calls that go through tensors row by row.

use crate::backend::library::Direction;
use crate::backend::wgpu::call::{Bound, Call, Grid, flat_grid};
use crate::backend::wgpu::shader::Role::{ReadBesideWriter, Written};
use crate::ops::attention::View;

const THREADS: usize = 32;

pub fn transfer<B: Clone>(
    [rows, cache]: [&Bound<B>; 2],
    slots: B,
    direction: Direction,
) -> (Call<B>, Grid) {
    let ([_, tokens, heads, size], stores) = (rows.view.shape, direction == Direction::Store);
    let (source, result) = if stores { (rows, cache) } else { (cache, rows) };
    let call = Call::new("transfer", &[include_str!("transfer.wgsl")], THREADS)
        .numbers([("tokens", tokens), ("heads", heads), ("size", size)])
        .numbers([("block_size", cache.view.shape[1]), ("stores", stores.into())])
        .bind([("slots", slots)])
        .tensor("source", ReadBesideWriter, Some(source))
        .tensor("result", Written, Some(result));
    (call, flat_grid(tokens * heads, 1))
}

/// `pairs` has `count` of them.
pub fn copy<B: Clone>([source, result]: [&Bound<B>; 2], pairs: B, count: usize) -> (Call<B>, Grid) {
    let [_, slots, heads, size] = source.view.shape;
    let call = Call::new("copy", &[include_str!("copy.wgsl")], 4 * THREADS)
        .numbers([("pairs", count), ("slots", slots), ("heads", heads), ("size", size)])
        .bind([("pairs", pairs)])
        .tensor("source", ReadBesideWriter, Some(source))
        .tensor("result", Written, Some(result));
    (call, flat_grid(count * slots, 1))
}

/// Of the `sums` of a merge, which start as zeros.
pub fn merging_bytes(output: &View) -> usize {
    output.shape[..3].iter().product::<usize>() * (output.shape[3].div_ceil(4) + 1) * 16
}

/// Each part is an output and its log-sum-exp.
pub fn merge<B: Clone>(
    parts: &[[Bound<B>; 2]],
    (output, log_sums): (&Bound<B>, Option<&Bound<B>>),
    sums: B,
) -> Vec<(Call<B>, Grid)> {
    let add = |(index, [part, log]): (usize, &[Bound<B>; 2])| {
        let (call, grid) = over_rows("merge", include_str!("merge.wgsl"), &output.view);
        let (is_first, is_last) = (index == 0, index + 1 == parts.len());
        let call = call
            .numbers([("is_first", is_first.into()), ("is_last", is_last.into())])
            .bind([("sums", sums.clone())])
            .tensor("part", ReadBesideWriter, Some(part))
            .tensor("part_log", ReadBesideWriter, Some(log))
            .tensor("output", Written, Some(output))
            .tensor("log_sums", Written, log_sums);
        (call, grid)
    };
    parts.iter().enumerate().map(add).collect()
}

/// `result` is a word that starts as zero.
pub fn largest<B: Clone>(sample: &Bound<B>, result: B) -> (Call<B>, Grid) {
    let (call, grid) = over_rows("largest", include_str!("largest.wgsl"), &sample.view);
    (call.bind([("largest", result)]).tensor("sample", ReadBesideWriter, Some(sample)), grid)
}

fn over_rows<B: Clone>(name: &'static str, file: &'static str, view: &View) -> (Call<B>, Grid) {
    let [batch, tokens, heads, size] = view.shape;
    let rows = batch * tokens * heads;
    let sizes = [("rows", rows), ("tokens", tokens), ("heads", heads), ("size", size)];
    (Call::new(name, &[file], THREADS).numbers(sizes), flat_grid(rows, 1))
}
