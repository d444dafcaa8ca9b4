//! Matrices of activations, and the way in which threads write parts of one buffer.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::simd::LANES;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// Rows of f32 that start on cache lines, and are padded to whole vectors.
pub struct Rows {
    lines: Vec<Line>,
    stride: usize,
}

impl Rows {
    pub fn new(rows: usize, width: usize) -> Self {
        let stride = Self::stride(width);
        Self { lines: vec![Line::zeroed(); rows * stride / LANES], stride }
    }

    pub fn bytes(rows: usize, width: usize) -> usize {
        rows * Self::stride(width) * size_of::<f32>()
    }

    /// An odd number of lines, so that the rows of a tile fall in different cache sets.
    fn stride(width: usize) -> usize {
        (width.div_ceil(LANES) | 1) * LANES
    }

    pub fn copy_row(&mut self, from: usize, to: usize) {
        let lines = self.stride / LANES;
        self.lines.copy_within(from * lines..(from + 1) * lines, to * lines);
    }

    /// Adds rows if there are fewer than `rows`.
    pub fn grow(&mut self, rows: usize) {
        self.lines.resize(self.lines.len().max(rows * self.stride / LANES), Line::zeroed());
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[row * self.stride..][..self.stride]
    }

    /// The numbers from a row on, and how many lie between one row's start and the next.
    pub fn onward(&self, row: usize) -> (&[f32], usize) {
        (&bytemuck::cast_slice(&self.lines)[row * self.stride..], self.stride)
    }

    pub fn clear(&mut self, rows: usize) {
        self.lines[..rows * self.stride / LANES].fill(Line::zeroed());
    }

    /// All of the memory, without regard to rows.
    #[inline(always)]
    pub fn vectors_mut(&mut self) -> &mut [[f32; LANES]] {
        bytemuck::cast_slice_mut(&mut self.lines)
    }

    pub fn share(&mut self) -> SharedRows<'_> {
        let values = Disjoint::new(bytemuck::cast_slice_mut(&mut self.lines));
        SharedRows { values, stride: self.stride }
    }
}

/// [`Rows`] that several tasks write at once.
pub struct SharedRows<'a> {
    values: Disjoint<'a, f32>,
    stride: usize,
}

impl SharedRows<'_> {
    /// # Safety
    /// As for [`Disjoint::part`].
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(columns.end <= self.stride);
        let start = row * self.stride;
        // SAFETY: the caller's promise.
        unsafe { self.values.part(start + columns.start..start + columns.end) }
    }
}

/// A slice of which each task takes its own parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out exclusive parts, which is like sending `&mut T` to another thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrowed: PhantomData }
    }

    /// # Safety
    /// No [`part`](Self::part) that overlaps `range` may be alive while this is.
    pub unsafe fn read(&self, range: Range<usize>) -> &[T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller promises no writer.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No other part that overlaps `range` may be alive while this one is.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller promises exclusivity.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
