//! Divides a batch into the items of `items.wgsl`.

use std::ops::Range;

use super::{NARROW_ROWS, TILE, wide_rows};
use crate::backend::wgpu::call::{Grid, NONE, flat_grid};
use crate::ops::attention::{Batch, Sequence, Variant};

/// Keys are split until there are about this many workgroups.
const WANTED_GROUPS: usize = 512;
const MAX_PARTS: usize = 32;
/// The start and the length of each list.
const HEADER_WORDS: usize = 6;

type Item = [u32; 10];

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// The header, the block tables, and the three lists.
    pub words: Vec<u32>,
    /// For each of [`calls`](super::calls).
    pub grids: [Grid; 3],
}

/// The most that any plan needs.
pub fn partial_bytes(variant: &Variant) -> usize {
    WANTED_GROUPS * NARROW_ROWS * (variant.value_size.div_ceil(4) + 1) * 16
}

impl Plan {
    pub fn new(variant: &Variant, batch: &Batch) -> Self {
        let queries = |sequence: &Sequence| sequence.tokens * variant.sharing();
        // Two kernels could differ in their last bits, and so would two ways to split.
        let is_narrow =
            |own: &&Sequence| variant.invariant || own.tokens == 1 || queries(own) <= NARROW_ROWS;
        let narrow = batch.sequences.iter().filter(is_narrow);
        let groups = narrow.map(|own| queries(own).div_ceil(NARROW_ROWS) * variant.kv_heads);
        let most_parts = if variant.invariant { 1 } else { MAX_PARTS };
        let wanted_parts = (WANTED_GROUPS / groups.sum::<usize>().max(1)).clamp(1, most_parts);

        let (mut lists, mut parts): ([Vec<Item>; 3], usize) = Default::default();
        for sequence in &batch.sequences {
            let (list, rows, wanted) = match is_narrow(&sequence) {
                true => (1, NARROW_ROWS, wanted_parts),
                false => (0, wide_rows(variant), 1),
            };
            // The last queries have the most keys, so they start first.
            for first in (0..queries(sequence)).step_by(rows).rev() {
                let end = (first + rows).div_ceil(variant.sharing()).min(sequence.tokens);
                let keys = variant.visible(sequence, first / variant.sharing()..end);
                let item = |range, part| item(variant, sequence, first, range, part);
                let pieces = split(keys.clone(), wanted);
                if pieces.len() < 2 {
                    lists[list].push(item(keys, NONE));
                    continue;
                }
                lists[2].push(item(parts..parts + pieces.len(), NONE));
                for keys in pieces {
                    lists[list].push(item(keys, parts as u32));
                    parts += 1;
                }
            }
        }

        let mut words = [&[0; HEADER_WORDS][..], &batch.tables].concat();
        for (index, list) in lists.iter().enumerate() {
            (words[2 * index], words[2 * index + 1]) = (words.len() as u32, list.len() as u32);
            words.extend(list.as_flattened());
        }
        let [wide, narrow] = [0, 1].map(|list| flat_grid(lists[list].len(), variant.kv_heads));
        Self { words, grids: [wide, narrow, [lists[2].len(), NARROW_ROWS, variant.kv_heads]] }
    }
}

/// Into at most `count` runs of whole tiles.
fn split(keys: Range<usize>, count: usize) -> Vec<Range<usize>> {
    let first = keys.start / TILE * TILE;
    let size = (keys.end - first).div_ceil(TILE * count).max(1) * TILE;
    let piece = |start: usize| start.max(keys.start)..keys.end.min(start + size);
    (first..keys.end).step_by(size).map(piece).collect()
}

fn item(variant: &Variant, own: &Sequence, first: usize, range: Range<usize>, part: u32) -> Item {
    let source = own.source + if variant.page_keys > 0 { HEADER_WORDS } else { 0 };
    let (Sequence { index, batch, row, tokens, .. }, position) = (*own, variant.position(own));
    let (position, part) = (position as usize, part as usize);
    [index, batch, row, tokens, position, source, first, range.start, range.end, part]
        .map(|number| number as u32)
}
