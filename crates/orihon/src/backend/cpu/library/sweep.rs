//! The two products of a span: some of its blocks are packed, and then meet all queries of a head.
//! The last tile of those queries fetches the rows that the head packs next.

use std::ops::Range;

use super::pack::{Packed, Source};
use super::rows::Rows;
use super::simd::{LANES, Simd};
use super::span::{self, BLOCK_TOKENS, Mix, SPAN_BLOCKS};
use super::tile::{self, MAX_ROWS, Panel};

/// With at most this many queries for a key head, only a few blocks are packed at a time, which
/// then stay in the nearest cache.
const FEW_QUERIES: usize = 16;
const FEW_BLOCKS: usize = 2;

pub struct Sweep<'a, S> {
    pub simd: S,
    pub heads: Range<usize>,
    /// For each query of a head. Neither end falls from one to the next.
    pub visible: &'a [Range<usize>],
    /// Room for a span.
    pub vectors: &'a mut Panel<f32>,
}

impl<S: Simd> Sweep<'_, S> {
    /// A key is its `parts` end to end. The `values` are fetched at the end.
    ///
    /// # Safety
    /// As for [`Source::keys`].
    pub unsafe fn score(
        &mut self,
        parts: &[&Source],
        values: &Source,
        queries: &Rows,
        scores: &mut Rows,
    ) {
        let key_size = parts.iter().map(|part| part.view.shape[3]).sum();
        for (blocks, head, first_row) in self.pieces() {
            let mut at = 0;
            for block in blocks.clone() {
                for part in parts {
                    // SAFETY: the caller's promise.
                    unsafe { part.keys(self.simd, head, block, &mut self.vectors[at..]) };
                    at += part.view.shape[3];
                }
            }
            let later = match self.blocks() {
                all if blocks.end == all.end => values.later(head, all.start),
                _ => parts[0].later(head, blocks.end),
            };
            let packed =
                Packed { vectors: self.vectors, first_block: blocks.start, key_size, pitch: 0 };
            for (tile, seen) in self.tiles(&blocks) {
                let (first, last) = (first_row + tile.start, first_row + tile.end - 1);
                let rows: [_; MAX_ROWS] = std::array::from_fn(|m| queries.row(last.min(first + m)));
                let (rows, used, target) =
                    (&rows[..tile.len()], span::blocks_of(&seen), (&mut *scores, first));
                if tile.end == self.visible.len() {
                    span::score(self.simd, rows, (&(packed, later), used), target);
                } else {
                    span::score(self.simd, rows, (&packed, used), target);
                }
            }
        }
    }

    /// The next span's keys are fetched at the end. A row that sees no key may be left as it was.
    ///
    /// # Safety
    /// As for [`Source::values`].
    pub unsafe fn mix(
        &mut self,
        values: &Source,
        next: Option<&Source>,
        weights: &Rows,
        partials: &mut Rows,
    ) {
        for (blocks, head, first_row) in self.pieces() {
            // An odd pitch puts a row's pieces in different cache sets.
            let pitch = blocks.len() * BLOCK_TOKENS + 1;
            for (index, block) in blocks.clone().enumerate() {
                let panels = &mut self.vectors[index * BLOCK_TOKENS..];
                // SAFETY: the caller's promise.
                unsafe { values.values(self.simd, head, block, (panels, pitch)) };
            }
            let later = match next {
                Some(keys) if blocks.end == SPAN_BLOCKS => keys.later(head, 0),
                _ => values.later(head, blocks.end),
            };
            let packed =
                Packed { vectors: self.vectors, first_block: blocks.start, key_size: 0, pitch };
            for (tile, seen) in self.tiles(&blocks) {
                let (first_row, resume) =
                    (first_row + tile.start, self.seen(&tile).start < seen.start);
                let (count, panels) = (tile.len(), 0..values.view.shape[3].div_ceil(LANES));
                if tile.end == self.visible.len() {
                    let blocks = &(packed, later);
                    let mut mix = Mix { weights, blocks, seen, partials, first_row, resume };
                    tile::compute(self.simd, count, panels, &mut mix);
                } else {
                    let mut mix =
                        Mix { weights, blocks: &packed, seen, partials, first_row, resume };
                    tile::compute(self.simd, count, panels, &mut mix);
                }
            }
        }
    }

    /// The keys that any of these queries sees.
    fn seen(&self, queries: &Range<usize>) -> Range<usize> {
        self.visible[queries.start].start..self.visible[queries.end - 1].end
    }

    fn blocks(&self) -> Range<usize> {
        span::blocks_of(&self.seen(&(0..self.visible.len())))
    }

    /// The blocks to pack at once, their key head, and that head's first row.
    fn pieces(&self) -> impl Iterator<Item = (Range<usize>, usize, usize)> + use<S> {
        let (all, heads, count) = (self.blocks(), self.heads.clone(), self.visible.len());
        let step = if count <= FEW_QUERIES { FEW_BLOCKS } else { SPAN_BLOCKS };
        all.clone().step_by(step).flat_map(move |first| {
            let heads = heads.clone().enumerate();
            heads.map(move |(index, head)| (first..all.end.min(first + step), head, index * count))
        })
    }

    /// Tiles of a head's queries, each with the keys that it sees in `blocks`.
    fn tiles(&self, blocks: &Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let [first, end] = [blocks.start, blocks.end].map(|block| block * BLOCK_TOKENS);
        tile::cut(self.visible.len(), S::ACCUMULATORS.min(MAX_ROWS)).filter_map(move |tile| {
            let seen = self.seen(&tile);
            let seen = seen.start.max(first)..seen.end.min(end);
            (!seen.is_empty()).then_some((tile, seen))
        })
    }
}
