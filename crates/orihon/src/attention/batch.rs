//! The lengths of the sequences, and where their keys lie.

use super::require;
use crate::Result;
use crate::ops::attention::{self, Sequence};

const MAX_SEQUENCES: usize = 1 << 20;
/// Of the queries of a batch, of keys that are not paged, and of one sequence's keys.
const MAX_TOKENS: usize = 1 << 28;
/// Tokens times heads. A plan's size follows this.
const MAX_QUERIES: usize = 1 << 27;

/// The sequences of one call. Any may have no query or no key, and prefill and decode may mix.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Batch(Layout);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Layout {
    Dense { sequences: usize, lengths: (usize, usize) },
    Padded { queries: usize, capacity: usize, keys: Vec<usize> },
    Ragged(Vec<(usize, usize)>),
    Paged { block_size: usize, lengths: Vec<(usize, usize)>, tables: Vec<Vec<u32>> },
}

/// The shapes that a batch asks of its tensors.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Extent {
    pub sequences: usize,
    /// The first two axes of queries and output.
    pub queries: [usize; 2],
    /// Those of keys and values. With pages, the first is the least that it may be.
    pub keys: [usize; 2],
    /// The most tokens of a sequence, and the most keys.
    pub longest: [usize; 2],
}

impl Batch {
    /// Sequences of one length. Each tensor is `[sequence, token, head, column]`.
    pub fn dense(sequences: usize, queries: usize, keys: usize) -> Self {
        Self(Layout::Dense { sequences, lengths: (queries, keys) })
    }

    /// Like [`dense`](Self::dense), but each sequence has only the first of its `capacity` keys, as
    /// in a cache that was allocated whole. `keys` gives their numbers.
    pub fn padded(queries: usize, capacity: usize, keys: impl IntoIterator<Item = usize>) -> Self {
        Self(Layout::Padded { queries, capacity, keys: keys.into_iter().collect() })
    }

    /// Sequences that follow each other, given as their numbers of queries and of keys. Each tensor
    /// is `[token, head, column]`.
    pub fn ragged(lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self(Layout::Ragged(lengths.into_iter().collect()))
    }

    /// Sequences whose keys lie in blocks of 8, 16, 32 or 64, given as their number of queries,
    /// their number of keys and their blocks in order. Blocks beyond the last key do not count.
    ///
    /// Queries and output are `[token, head, column]`. Keys and values are
    /// `[block, slot, head, column]`, and already hold those of the queries' own tokens.
    pub fn paged<Table: AsRef<[u32]>>(
        block_size: usize,
        sequences: impl IntoIterator<Item = (usize, usize, Table)>,
    ) -> Self {
        let split = |(queries, keys, table): (usize, usize, Table)| {
            let used = keys.div_ceil(block_size.max(1)).min(table.as_ref().len());
            ((queries, keys), table.as_ref()[..used].to_vec())
        };
        let (lengths, tables) = sequences.into_iter().map(split).unzip();
        Self(Layout::Paged { block_size, lengths, tables })
    }

    pub(super) fn is_dense_or_ragged(&self) -> bool {
        matches!(self.0, Layout::Dense { .. } | Layout::Ragged(_))
    }

    /// Zero without pages.
    pub(super) fn page_keys(&self) -> Result<usize> {
        let Layout::Paged { block_size, .. } = self.0 else { return Ok(0) };
        require!(
            [8, 16, 32, 64].contains(&block_size),
            "a block holds 8, 16, 32 or 64 keys, not {block_size}"
        );
        Ok(block_size)
    }

    pub(super) fn checked(&self, query_heads: usize) -> Result<(attention::Batch, Extent)> {
        let (count, page_keys) = (self.count(), self.page_keys()?);
        require!(
            count <= MAX_SEQUENCES,
            "a batch has up to {MAX_SEQUENCES} sequences, not {count}"
        );
        let (mut batch, mut extent) = (attention::Batch::default(), Extent::default());
        let (mut all_tokens, mut all_keys) = (0usize, 0);
        for index in 0..count {
            let (tokens, keys) = self.lengths(index);
            let (sequence_batch, row, source) = match &self.0 {
                Layout::Dense { .. } => (index, 0, 0),
                Layout::Padded { capacity, .. } => {
                    require!(
                        keys <= *capacity,
                        "sequence {index} has {keys} keys, but room for {capacity}"
                    );
                    (index, 0, 0)
                }
                Layout::Ragged(_) => (0, all_tokens, all_keys),
                Layout::Paged { tables, .. } => {
                    let (table, source) = (&tables[index], batch.tables.len());
                    require!(
                        table.len() == keys.div_ceil(page_keys),
                        "sequence {index} has {keys} keys, but only {} blocks of {page_keys}",
                        table.len()
                    );
                    batch.tables.extend(table);
                    (0, all_tokens, source)
                }
            };
            all_tokens = all_tokens.saturating_add(tokens);
            all_keys = source.saturating_add(keys);
            require!(
                all_tokens <= MAX_TOKENS && all_keys <= MAX_TOKENS,
                "at sequence {index} the batch passes the limit of {MAX_TOKENS} queries or keys"
            );
            extent.longest = [extent.longest[0].max(tokens), extent.longest[1].max(keys)];
            let sequence = Sequence { index, batch: sequence_batch, row, tokens, keys, source };
            if tokens > 0 { &mut batch.sequences } else { &mut batch.idle }.push(sequence);
        }
        require!(
            all_tokens * query_heads <= MAX_QUERIES,
            "{all_tokens} tokens times {query_heads} heads pass the limit of {MAX_QUERIES}"
        );
        let blocks = batch.tables.iter().max().map_or(0, |&highest| highest as usize + 1);
        let (queries, keys) = match self.0 {
            Layout::Dense { lengths, .. } => ([count, lengths.0], [count, lengths.1]),
            Layout::Padded { queries, capacity, .. } => ([count, queries], [count, capacity]),
            Layout::Ragged(_) => ([1, all_tokens], [1, all_keys]),
            Layout::Paged { .. } => ([1, all_tokens], [blocks, page_keys]),
        };
        Ok((batch, Extent { sequences: count, queries, keys, ..extent }))
    }

    fn count(&self) -> usize {
        match &self.0 {
            Layout::Dense { sequences, .. } => *sequences,
            Layout::Padded { keys, .. } => keys.len(),
            Layout::Ragged(lengths) | Layout::Paged { lengths, .. } => lengths.len(),
        }
    }

    fn lengths(&self, index: usize) -> (usize, usize) {
        match &self.0 {
            Layout::Dense { lengths, .. } => *lengths,
            Layout::Padded { queries, keys, .. } => (*queries, keys[index]),
            Layout::Ragged(lengths) | Layout::Paged { lengths, .. } => lengths[index],
        }
    }
}
