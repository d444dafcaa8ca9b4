//! How both GPU backends divide a backward pass.
//!
//! A first kernel notes two numbers for each query: its log-sum-exp, and the dot product of its
//! output with that's gradient. Then an item keeps a tile of one side, queries or keys, and passes
//! all of the other side that it meets.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use crate::ops::attention::{Batch, Variant};

/// The last items go by length alone, so that all of a GPU finishes together. The others stay beside
/// those of their head, which read the same rows.
const EVENED_ITEMS: usize = 400;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Queries,
    Keys,
}

/// As in `backward/items.cuh` and `backward/items.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    sequence: u32,
    batch: u32,
    /// Of the sequence's first token, and of its first key.
    rows: [u32; 2],
    position: i32,
    tokens: u32,
    keys: u32,
    /// No key outside these may be read.
    reached: [u32; 2],
    /// Where the sequence's notes start among those of a head.
    noted: u32,
    /// Of the side that it keeps.
    head: u32,
    first: u32,
    /// The tokens or keys of the other side.
    passed: [u32; 2],
}

/// The tokens, and the keys, that an item keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    pub queries: usize,
    pub keys: usize,
}

impl Tiling {
    /// The notes of one head. Each sequence has whole tiles of them.
    pub fn noted(&self, batch: &Batch) -> usize {
        batch.all().map(|sequence| sequence.tokens.next_multiple_of(self.queries)).sum()
    }

    pub fn items(&self, variant: &Variant, batch: &Batch, side: Side) -> Vec<Item> {
        let longest_first = |items: &mut [Item]| {
            items.sort_by_key(|item| Reverse(item.passed[1] - item.passed[0]));
        };
        let (mut items, mut noted) = (Vec::new(), 0);
        for sequence in batch.all() {
            let (heads, count, size) = match side {
                Side::Queries => (variant.query_heads, sequence.tokens, self.queries),
                Side::Keys => (variant.kv_heads, sequence.keys, self.keys),
            };
            let reached = variant.reached(sequence, 0..sequence.keys);
            let item = |first: usize| {
                let own = first..count.min(first + size);
                let passed = match side {
                    Side::Queries => variant.visible(sequence, own),
                    Side::Keys => variant.seeing(sequence, own),
                };
                Item {
                    sequence: sequence.index as u32,
                    batch: sequence.batch as u32,
                    rows: [sequence.row as u32, sequence.source as u32],
                    position: variant.position(sequence) as i32,
                    tokens: sequence.tokens as u32,
                    keys: sequence.keys as u32,
                    reached: [reached.start as u32, reached.end as u32],
                    noted: noted as u32,
                    head: 0,
                    first: first as u32,
                    passed: [passed.start as u32, passed.end as u32],
                }
            };
            let mut of_head = Vec::from_iter((0..count).step_by(size).map(item));
            longest_first(&mut of_head);
            for head in 0..heads as u32 {
                items.extend(of_head.iter().map(|item| Item { head, ..*item }));
            }
            noted += sequence.tokens.next_multiple_of(self.queries);
        }
        let evened = items.len().saturating_sub(EVENED_ITEMS);
        longest_first(&mut items[evened..]);
        items
    }
}
