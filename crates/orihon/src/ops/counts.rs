//! Numbers of blocks.

use std::ops::{Index, IndexMut};

/// The most cache groups of a model and its draft together.
const MAX_GROUPS: usize = 6;

/// A number of blocks for each cache group. Groups that do not exist have none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts([usize; MAX_GROUPS]);

impl Counts {
    pub const NONE: Self = Self([0; MAX_GROUPS]);

    pub fn same(groups: usize, count: usize) -> Self {
        std::iter::repeat_n(count, groups).collect()
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.0.into_iter()
    }

    pub fn combine(self, other: Self, each: impl Fn(usize, usize) -> usize) -> Self {
        Self(std::array::from_fn(|group| each(self[group], other[group])))
    }

    pub fn max(self, other: Self) -> Self {
        self.combine(other, usize::max)
    }

    pub fn min(self, other: Self) -> Self {
        self.combine(other, usize::min)
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, usize::saturating_add)
    }

    /// Whether no group has more than in `other`.
    pub fn within(self, other: Self) -> bool {
        self.max(other) == other
    }

    /// Those before `group`, and those from there on.
    pub fn split_at(self, group: usize) -> [Self; 2] {
        [self.iter().take(group).collect(), self.iter().skip(group).collect()]
    }
}

impl FromIterator<usize> for Counts {
    fn from_iter<T: IntoIterator<Item = usize>>(counts: T) -> Self {
        let mut all = Self::NONE;
        counts.into_iter().enumerate().for_each(|(group, count)| all[group] = count);
        all
    }
}

impl Index<usize> for Counts {
    type Output = usize;

    fn index(&self, group: usize) -> &usize {
        &self.0[group]
    }
}

impl IndexMut<usize> for Counts {
    fn index_mut(&mut self, group: usize) -> &mut usize {
        &mut self.0[group]
    }
}
