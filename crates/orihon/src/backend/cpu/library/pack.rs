//! Copies the caller's keys and values into the f32 panels that the products read.

use std::ops::Range;

use super::numbers::{self, with_stored};
use super::simd::{LANES, Simd};
use super::span::{BLOCK_TOKENS, Blocks, Page, SPAN_TOKENS};
use super::tile::{Panel, UNROLL, Upcoming};
use crate::ops::attention::{Sequence, Variant, View};

/// The 16-bit numbers of a cache line.
const STRIP: usize = 32;

/// Where a span's rows lie in a tensor of keys or values.
pub struct Source<'a> {
    pub view: &'a View,
    /// Of the first head.
    addresses: [usize; SPAN_TOKENS],
}

/// Some neighbouring blocks of a span: either their keys or their values.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub vectors: &'a Panel<f32>,
    pub first_block: usize,
    /// The vectors of a block's keys. Zero for values.
    pub key_size: usize,
    /// From one panel of values to the next. Each runs through all the blocks. Zero for keys.
    pub pitch: usize,
}

/// Blocks of one head's rows. They are fetched during the products: pages are too scattered for the
/// processor to guess, and packing is too brief to hide the wait.
#[derive(Clone, Copy)]
pub struct Later<'a> {
    blocks: &'a [[usize; BLOCK_TOKENS]],
    offset: usize,
    number_bytes: usize,
}

/// Those blocks from one on. The steps of a product go down its rows, [`STRIP`] columns at a time.
#[derive(Clone, Copy)]
struct LaterBlock<'a> {
    later: Later<'a>,
    block: usize,
    first_step: usize,
    /// Whether the steps go on to the same columns of the next block, as those of values do.
    joined: bool,
}

impl Blocks for Packed<'_> {
    type Element = f32;
    const JOINED: bool = true;

    #[inline(always)]
    fn pitch(&self) -> usize {
        self.pitch
    }

    #[inline(always)]
    fn page(&self, block: usize) -> Page<'_, f32> {
        let block = block - self.first_block;
        let keys = &self.vectors[block * self.key_size..][..self.key_size];
        Page { keys, values: &self.vectors[block * BLOCK_TOKENS..], ..Page::default() }
    }

    /// The processor foresees these reads, which go straight through memory.
    #[inline(always)]
    fn upcoming(&self, _: usize, _: usize) -> [impl Upcoming; 2] {
        [(); 2]
    }
}

/// With the rows that will be packed in their place.
impl Blocks for (Packed<'_>, Later<'_>) {
    type Element = f32;
    const JOINED: bool = true;

    #[inline(always)]
    fn pitch(&self) -> usize {
        self.0.pitch()
    }

    #[inline(always)]
    fn page(&self, block: usize) -> Page<'_, f32> {
        self.0.page(block)
    }

    #[inline(always)]
    fn upcoming(&self, block: usize, first_step: usize) -> [impl Upcoming; 2] {
        let (later, block) = (self.1, block - self.0.first_block);
        let keys = LaterBlock { later, block, first_step, joined: false };
        [keys, LaterBlock { joined: true, ..keys }]
    }
}

impl Upcoming for LaterBlock<'_> {
    #[inline(always)]
    fn fetch<S: Simd>(self, simd: S, step: usize) {
        const ROWS: usize = UNROLL * BLOCK_TOKENS / STRIP;
        let Later { blocks, offset, number_bytes } = self.later;
        let (block, step) = match self.joined {
            true => (self.block + step / BLOCK_TOKENS, self.first_step + step % BLOCK_TOKENS),
            false => (self.block, self.first_step + step),
        };
        let Some(rows) = blocks.get(block) else { return };
        let offset = offset + step / STRIP * STRIP * number_bytes;
        for row in rows.as_chunks::<ROWS>().0[step % STRIP / UNROLL] {
            simd.prefetch_far(std::ptr::without_provenance(row + offset));
            if number_bytes > 2 {
                simd.prefetch_far(std::ptr::without_provenance(row + offset + 2 * STRIP));
            }
        }
    }
}

impl<'a> Source<'a> {
    /// Of the span that begins at key `start`, only the rows `seen` are ever read. Any other, which
    /// may hold NaN or not exist, is replaced by the nearest of them.
    pub fn new(
        view: &'a View,
        (variant, tables): (&Variant, &[u32]),
        sequence: &Sequence,
        start: usize,
        seen: &Range<usize>,
    ) -> Self {
        let (page_keys, shift) = (variant.page_keys, variant.page_keys.trailing_zeros());
        let addresses = std::array::from_fn(|key| {
            let key = start + key.clamp(seen.start, seen.end - 1);
            view.row_address(match page_keys {
                0 => [sequence.batch, sequence.source + key, 0],
                _ => [tables[sequence.source + (key >> shift)] as usize, key & (page_keys - 1), 0],
            }) as usize
        });
        Self { view, addresses }
    }

    pub fn later(&self, head: usize, first_block: usize) -> Later<'_> {
        let blocks = &self.addresses.as_chunks().0[first_block..];
        let (offset, number_bytes) = (head * self.view.strides[2], self.view.data_type.bytes());
        Later { blocks, offset, number_bytes }
    }

    /// Writes a step for each column.
    ///
    /// # Safety
    /// The view is live, and has the head and the rows that were seen.
    pub unsafe fn keys<S: Simd>(&self, simd: S, head: usize, block: usize, panel: &mut Panel<f32>) {
        let (squares, rest) = panel[..self.view.shape[3]].as_chunks_mut::<LANES>();
        with_stored!(self.view, E => simd.enable(
            #[inline(always)]
            || {
                let (rows, scale) = (self.rows(block), self.view.scale);
                let mut offset = head * self.view.strides[2];
                for square in squares {
                    simd.transpose(
                        #[inline(always)]
                        // SAFETY: the caller's promise, and these sixteen columns exist.
                        |row| numbers::widen(simd, unsafe { at::<E>(rows[row] + offset) }, scale),
                        square,
                    );
                    offset += size_of::<[E; LANES]>();
                }
            },
        ));
        // SAFETY: the caller's promise.
        unsafe {
            self.last_columns(simd, head, block, |row, numbers| {
                rest.iter_mut().zip(numbers).for_each(|(step, number)| step[row] = number);
            })
        };
    }

    /// Writes a step for each row, to panels that lie `pitch` steps apart.
    ///
    /// # Safety
    /// As for [`keys`](Self::keys).
    pub unsafe fn values<S: Simd>(
        &self,
        simd: S,
        head: usize,
        block: usize,
        (panels, pitch): (&mut Panel<f32>, usize),
    ) {
        let whole = self.view.shape[3] / LANES;
        with_stored!(self.view, E => simd.enable(
            #[inline(always)]
            || {
                let (rows, scale) = (self.rows(block), self.view.scale);
                let offset = head * self.view.strides[2];
                for (row, address) in rows.iter().enumerate() {
                    let mut address = address + offset;
                    for panel in 0..whole {
                        // SAFETY: the caller's promise, and these sixteen columns exist.
                        let numbers = unsafe { at::<E>(address) };
                        panels[panel * pitch + row] =
                            simd.to_array(numbers::widen(simd, numbers, scale));
                        address += size_of::<[E; LANES]>();
                    }
                }
            },
        ));
        // SAFETY: the caller's promise.
        unsafe {
            self.last_columns(simd, head, block, |row, numbers| {
                panels[whole * pitch + row] = numbers
            })
        };
    }

    /// Gives `put` each row's columns after the last whole vector, if there are any.
    ///
    /// # Safety
    /// As for [`keys`](Self::keys).
    unsafe fn last_columns<S: Simd>(
        &self,
        simd: S,
        head: usize,
        block: usize,
        mut put: impl FnMut(usize, [f32; LANES]),
    ) {
        let count = self.view.shape[3] % LANES;
        if count == 0 {
            return;
        }
        for (row, &address) in self.rows(block).iter().enumerate() {
            let (view, mut lanes) = (View { address: address as u64, ..*self.view }, [0.0; LANES]);
            let column = view.shape[3] - count;
            // SAFETY: the caller's promise.
            unsafe { numbers::read(simd, &view, [0, 0, head], column, &mut lanes[..count]) };
            put(row, lanes);
        }
    }

    #[inline(always)]
    fn rows(&self, block: usize) -> &[usize; BLOCK_TOKENS] {
        &self.addresses.as_chunks().0[block]
    }
}

/// # Safety
/// Sixteen numbers lie at the address, whose provenance is exposed.
#[inline(always)]
unsafe fn at<'a, E>(address: usize) -> &'a [E; LANES] {
    // SAFETY: the caller's promise.
    unsafe { &*std::ptr::with_exposed_provenance(address) }
}
