//! What layers keep of a sequence.

use crate::ops::attention::{DataType, UNLIMITED, Variant};

/// Layers that keep the same kind of state, and so share a block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheGroup {
    pub layers: usize,
    pub kv_heads: usize,
    /// Of a key.
    pub head_size: usize,
    /// A query sees this many keys at most, its own included.
    pub window: Option<usize>,
    pub form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// A key and a value of the same size, for each head and position.
    Keys,
    /// One key for each position, which begins with its value.
    Latent { value_size: usize },
    /// An encoder's keys and values. Each query sees all of them, and each layer overwrites them.
    Scratch,
    /// A block is a whole sequence's state, in f32: a matrix of key by value for each head, and the
    /// last inputs of the convolution, which are `history` numbers.
    State { value_size: usize, history: usize },
}

/// Which of a sequence's blocks its next positions need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    All,
    /// Those within a window of this many positions.
    Window(usize),
    /// The one that holds the state so far.
    State,
    /// None: the sequence is computed in one step.
    Nothing,
}

/// One layer's place in the cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheLayer {
    /// An index into [`Program::groups`](super::Program::groups).
    pub group: usize,
    /// Counted within the group.
    pub layer: usize,
}

impl CacheGroup {
    pub fn value_size(&self) -> usize {
        match self.form {
            Form::Keys | Form::Scratch => self.head_size,
            Form::Latent { value_size } | Form::State { value_size, .. } => value_size,
        }
    }

    /// Attention over this group, with all else as in [`Variant::new`].
    pub fn variant(&self, queries: DataType, query_heads: usize) -> Variant {
        let Self { kv_heads, head_size, window, form, .. } = *self;
        let before = window.map_or(UNLIMITED, |keys| UNLIMITED.min(keys - 1));
        Variant {
            value_size: self.value_size(),
            latent: matches!(form, Form::Latent { .. }),
            reach: [before, if form == Form::Scratch { UNLIMITED } else { 0 }],
            ..Variant::new(queries, query_heads, kv_heads, head_size)
        }
    }

    pub fn keeping(&self) -> Keeping {
        match self.form {
            Form::Keys | Form::Latent { .. } => self.window.map_or(Keeping::All, Keeping::Window),
            Form::Scratch => Keeping::Nothing,
            Form::State { .. } => Keeping::State,
        }
    }
}

impl Keeping {
    /// The first block that a query at `position` reads.
    pub fn first_block(self, position: usize, block_tokens: usize) -> usize {
        let Self::Window(window) = self else { return 0 };
        (position + 1).saturating_sub(window) / block_tokens
    }
}
