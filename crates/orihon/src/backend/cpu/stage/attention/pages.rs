//! One tile of queries against one span of the cache.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::super::cache::{Cache, HeadIndex};
use super::super::partial;
use super::super::rows::Rows;
use super::super::simd::{LANES, Simd, Stored};
use super::super::span::{self, BLOCK_TOKENS, Bend, Blocks, Mix, Page, SPAN_BLOCKS, SPAN_TOKENS};
use super::super::tile::{self, MAX_ROWS, Upcoming};
use crate::ops::Attend;

/// One head of one sequence in the cache.
pub struct Keys<'a> {
    pub cache: &'a Cache,
    pub blocks: &'a [u32],
    pub index: HeadIndex,
    pub op: &'a Attend,
}

pub struct Query<'a> {
    pub vector: &'a [f32],
    pub head: usize,
    pub position: usize,
    /// Counted from the start of the span. Neither end falls from one query to the next.
    pub visible: Range<usize>,
}

pub struct SpanScratch {
    scores: Rows,
    /// The result: a row for each query that sees any key.
    pub partials: Rows,
}

/// One block of a span. Its values are fetched while its keys are read, and the keys of the block
/// one span later while its values are: pages are too scattered for the processor to guess.
#[derive(Clone, Copy)]
struct Block<'a, E> {
    page: Page<'a, E>,
    later_keys: *const [E; LANES],
}

impl<E: Stored> Blocks for [Block<'_, E>; SPAN_BLOCKS] {
    type Element = E;

    #[inline(always)]
    fn page(&self, block: usize) -> Page<'_, E> {
        self[block].page
    }

    #[inline(always)]
    fn upcoming(&self, block: usize, step: usize) -> [impl Upcoming; 2] {
        [self[block].page.values.as_ptr(), self[block].later_keys]
            .map(|panel| panel.wrapping_add(step))
    }
}

impl SpanScratch {
    pub fn new(partial_width: usize) -> Self {
        Self {
            scores: Rows::new(MAX_ROWS, SPAN_TOKENS),
            partials: Rows::new(MAX_ROWS, partial_width),
        }
    }

    /// `start` is the position at which the span begins. The queries are a single tile.
    pub fn attend<S: Simd, E: Stored>(
        &mut self,
        simd: S,
        keys: &Keys,
        start: usize,
        queries: &[Query],
    ) {
        let (count, shape) = (queries.len(), &keys.cache.shape);
        let seen = queries[0].visible.start..queries[count - 1].visible.end;
        if seen.is_empty() {
            return;
        }
        let (used, table) = (span::blocks_of(&seen), &keys.blocks[start / BLOCK_TOKENS..]);
        let mut blocks =
            [Block { page: Page::default(), later_keys: std::ptr::null() }; SPAN_BLOCKS];
        for index in used.clone() {
            let later = *table.get(index + SPAN_BLOCKS).unwrap_or(&table[index]);
            let later_keys = keys.cache.read::<E>(later, keys.index).keys.as_ptr();
            blocks[index] = Block { page: keys.cache.read(table[index], keys.index), later_keys };
        }

        let (Self { scores, partials }, blocks) = (self, &blocks);
        let vectors: [_; MAX_ROWS] = std::array::from_fn(|row| queries[row.min(count - 1)].vector);
        span::score(simd, &vectors[..count], (blocks, used.clone()), (scores, 0));
        let width = partial::width(shape.group.value_size());
        for (row, query) in queries.iter().enumerate() {
            let (scores, covered) = (scores.row_mut(row), used.start * LANES..used.end * LANES);
            let (highest, weight) = simd.enable(
                #[inline(always)]
                || {
                    let Attend { scale, softcap, ref slopes, .. } = *keys.op;
                    let mut factor = scale * LOG2_E;
                    if softcap.is_some() || slopes.is_some() {
                        let slope = slopes.as_ref().map(|slopes| slopes[query.head]);
                        let position = query.position as isize - start as isize;
                        Bend { scale, softcap, slope, position }.apply(
                            simd,
                            scores,
                            &query.visible,
                        );
                        factor = 1.0;
                    }
                    span::soften(simd, scores, covered, &query.visible, factor)
                },
            );
            partial::set_statistics(&mut partials.row_mut(row)[..width], highest, weight);
        }
        let mut mix = Mix { weights: scores, blocks, seen, partials, first_row: 0, resume: false };
        tile::compute(simd, count, 0..shape.value_panels(), &mut mix);
    }
}
