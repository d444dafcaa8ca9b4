//! Some queries against one span of keys: their scores, their weights, and the mix of the values.
//!
//! Spans and their blocks of sixteen keys lie at fixed positions of a sequence. A block's keys are
//! one panel whose lanes are the positions. Its values are a panel for each sixteen dimensions,
//! whose steps are the positions. All ranges of keys count from the start of the span.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::f16;

use super::rows::Rows;
use super::simd::{LANES, Simd, Stored, padded};
use super::tile::{self, Operand, Panel, Product, Upcoming};

/// Part of every result: another length rounds differently.
pub const SPAN_TOKENS: usize = 256;
pub const BLOCK_TOKENS: usize = LANES;
pub const SPAN_BLOCKS: usize = SPAN_TOKENS / BLOCK_TOKENS;

/// The panels of values, and the steps of keys, that share a scale.
pub const SCALED_PANELS: usize = 2;
pub const SCALED_DIMENSIONS: usize = SCALED_PANELS * LANES;

/// One head's part of a block. The scales are empty unless `E` is scaled.
#[derive(Clone, Copy, Default)]
pub struct Page<'a, E> {
    pub keys: &'a Panel<E>,
    /// From the start of its first panel.
    pub values: &'a Panel<E>,
    pub key_scales: &'a Panel<f16>,
    pub value_scales: &'a Panel<f16>,
}

/// The blocks of a span. The methods must be `#[inline(always)]`.
pub trait Blocks {
    type Element: Stored;
    /// Whether each panel of values runs on through the following blocks.
    const JOINED: bool = false;

    /// The steps from the start of one panel of values to the next.
    #[inline(always)]
    fn pitch(&self) -> usize {
        BLOCK_TOKENS
    }

    fn page(&self, block: usize) -> Page<'_, Self::Element>;

    /// What to fetch while the block's keys are read from `step` on, and while its values are.
    fn upcoming(&self, block: usize, step: usize) -> [impl Upcoming; 2];
}

/// The blocks that hold any of these keys.
#[inline(always)]
pub fn blocks_of(keys: &Range<usize>) -> Range<usize> {
    keys.start / BLOCK_TOKENS..keys.end.div_ceil(BLOCK_TOKENS)
}

/// Writes the dot products of `queries` with the `used` blocks to `scores`, from `first_row` on.
#[inline(always)]
pub fn score<S: Simd>(
    simd: S,
    queries: &[&[f32]],
    (blocks, used): (&impl Blocks, Range<usize>),
    (scores, first_row): (&mut Rows, usize),
) {
    tile::compute(simd, queries.len(), used, &mut Scores { queries, blocks, scores, first_row });
}

/// What happens to one query's dot products before the softmax.
pub struct Bend {
    pub scale: f32,
    pub softcap: Option<f32>,
    /// ALiBi's.
    pub slope: Option<f32>,
    /// The query's, counted from the start of the span.
    pub position: isize,
}

impl Bend {
    /// Turns the `visible` dot products into scores, as powers of two.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, scores: &mut [f32], visible: &Range<usize>) {
        for block in blocks_of(visible) {
            let vector = &mut scores.as_chunks_mut::<LANES>().0[block];
            let mut score = simd.mul(simd.load(vector), simd.splat(self.scale));
            if let Some(cap) = self.softcap {
                score = simd.capped(score, cap);
            }
            if let Some(slope) = self.slope {
                let first = (block * LANES) as i32 - self.position as i32;
                let distance = std::array::from_fn(|lane| (first + lane as i32).abs() as f32);
                score = simd.mul_add(simd.load(&distance), simd.splat(-slope), score);
            }
            *vector = simd.to_array(simd.mul(score, simd.splat(LOG2_E)));
        }
    }
}

/// Turns the `covered` scores into weights, which are zero outside `visible`. Returns the highest
/// score times `scale`, which makes it a power of two, and the sum of the weights.
#[inline(always)]
pub fn soften<S: Simd>(
    simd: S,
    scores: &mut [f32],
    covered: Range<usize>,
    visible: &Range<usize>,
    scale: f32,
) -> (f32, f32) {
    scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
    let vectors = scores[covered].as_chunks_mut::<LANES>().0;
    let mut highest = simd.splat(f32::MIN);
    for vector in &*vectors {
        highest = simd.max(highest, simd.load(vector));
    }
    let highest = simd.highest(highest) * scale;
    let (scale, offset, mut sum) = (simd.splat(scale), simd.splat(-highest), simd.splat(0.0));
    // In one loop the chain of operations is too long for the processor to overlap enough turns.
    for vector in &mut *vectors {
        *vector = simd.to_array(simd.clamp_power(simd.mul_add(simd.load(vector), scale, offset)));
    }
    for vector in vectors {
        let weights = simd.exp2_of_clamped(simd.load(vector));
        sum = simd.add(sum, weights);
        *vector = simd.to_array(weights);
    }
    (highest, simd.sum(sum))
}

/// Queries times keys. A panel is a block.
struct Scores<'a, B> {
    queries: &'a [&'a [f32]],
    blocks: &'a B,
    scores: &'a mut Rows,
    first_row: usize,
}

impl<S: Simd, E: Stored, B: Blocks<Element = E>> Product<S> for Scores<'_, B> {
    #[inline(always)]
    fn tile<const M: usize, const P: usize>(&mut self, simd: S, row: usize, first_panel: usize) {
        let pages: [_; P] = std::array::from_fn(|p| self.blocks.page(first_panel + p));
        let size = pages[0].keys.len();
        let (mut sums, depth) =
            ([[simd.splat(0.0); P]; M], if E::SCALED { SCALED_DIMENSIONS } else { size });
        for group in 0..if E::SCALED { pages[0].key_scales.len() } else { 1 } {
            let dimensions = group * depth..size.min((group + 1) * depth);
            let left = std::array::from_fn(|m| &self.queries[row + m][dimensions.clone()]);
            let right = std::array::from_fn(|p| {
                let [upcoming, _] = self.blocks.upcoming(first_panel + p, dimensions.start);
                Operand { panel: &pages[p].keys[dimensions.clone()], upcoming }
            });
            let mut own = [[simd.splat(0.0); P]; M];
            tile::accumulate(simd, &mut own, left, right);
            for (sums, own) in sums.iter_mut().zip(own) {
                for ((sum, own), page) in sums.iter_mut().zip(own).zip(&pages) {
                    *sum = if E::SCALED {
                        simd.mul_add(own, simd.load_f16(&page.key_scales[group]), *sum)
                    } else {
                        own
                    };
                }
            }
        }
        tile::store(simd, sums, self.scores, self.first_row + row, first_panel);
    }
}

/// Weights times values, as a [`Product`]. A panel is sixteen dimensions.
pub struct Mix<'a, B> {
    pub weights: &'a Rows,
    pub blocks: &'a B,
    /// Slots after these may hold a NaN that no zero weight cancels. Those before them in their
    /// first block may not.
    pub seen: Range<usize>,
    pub partials: &'a mut Rows,
    /// Of both weights and partials.
    pub first_row: usize,
    /// Whether the sums go on from those in `partials`.
    pub resume: bool,
}

impl<S: Simd, E: Stored, B: Blocks<Element = E>> Product<S> for Mix<'_, B> {
    #[inline(always)]
    fn tile<const M: usize, const P: usize>(&mut self, simd: S, row: usize, first_panel: usize) {
        let row = self.first_row + row;
        let weights: [_; M] = std::array::from_fn(|m| &self.weights.row(row + m)[..SPAN_TOKENS]);
        let mut sums = [[simd.splat(0.0); P]; M];
        if self.resume {
            sums = tile::load(simd, self.partials, row, first_panel);
        }
        let blocks = blocks_of(&self.seen);
        for block in blocks.start..if B::JOINED { blocks.start + 1 } else { blocks.end } {
            let (page, start) = (self.blocks.page(block), block * BLOCK_TOKENS);
            let room = if B::JOINED { SPAN_TOKENS - start } else { BLOCK_TOKENS };
            let depth = room.min(self.seen.end - start);
            let mut left = std::array::from_fn(|m| &weights[m][start..][..room]);
            let mut scaled = [[0.0; LANES]; M];
            if E::SCALED {
                // A tile's panels start at a multiple of their count, so they share a scale.
                let scales = simd.load_f16(&page.value_scales[first_panel / SCALED_PANELS]);
                for (scaled, weights) in scaled.iter_mut().zip(left) {
                    *scaled = simd.to_array(simd.mul(simd.load(&padded(weights, 0.0)), scales));
                }
                left = scaled.each_ref().map(|row| &row[..]);
            }
            let right = std::array::from_fn(|p| {
                let panel = first_panel + p;
                let [_, upcoming] = self.blocks.upcoming(block, panel * BLOCK_TOKENS);
                Operand { panel: &page.values[panel * self.blocks.pitch()..][..depth], upcoming }
            });
            tile::accumulate(simd, &mut sums, left, right);
        }
        tile::store(simd, sums, self.partials, row, first_panel);
    }
}
