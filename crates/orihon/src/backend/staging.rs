//! Blocks cross between a GPU and the host by way of a dense run of them that both can reach.

use crate::ops::attention::{Place, View};

/// About this much crosses at a time.
pub const BYTES: usize = 16 << 20;

pub fn block_bytes(cache: &View) -> usize {
    cache.shape[1] * cache.shape[2] * cache.row_bytes()
}

/// `count` blocks like those of `cache`, with no gaps.
pub fn view(cache: &View, count: usize, address: usize) -> View {
    let [_, slots, heads, columns] = cache.shape;
    View::dense(Place::Host, address as u64, cache.data_type, [count, slots, heads, columns])
}

/// Cuts each `[from, to]` in two: a copy into the run, and one out of it.
pub fn halves(pairs: &[[u32; 2]]) -> [Vec<[u32; 2]>; 2] {
    let placed = (0..).zip(pairs);
    let inward = placed.clone().map(|(place, pair)| [pair[0], place]);
    [inward.collect(), placed.map(|(place, pair)| [place, pair[1]]).collect()]
}
