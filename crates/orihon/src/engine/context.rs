//! How long a model's sequences may be, which changes as pinned models come and go.

use super::driver::Allowance;
use crate::backend::Needs;
use crate::memory::Bytes;
use crate::ops::Limits;

#[derive(Debug, Clone)]
pub struct Context {
    /// What it would be with memory to spare.
    wanted: usize,
    block_tokens: usize,
    needs: Needs,
    allowance: Allowance,
}

impl Context {
    pub fn new(wanted: usize, limits: Limits, needs: Needs, allowance: Allowance) -> Self {
        Self { wanted, block_tokens: limits.block_tokens, needs, allowance }
    }

    pub fn tokens(&self) -> usize {
        self.wanted.min(self.cache_tokens())
    }

    pub fn cache_tokens(&self) -> usize {
        self.allowance.blocks() * self.block_tokens
    }

    /// Why a sequence of this length is refused, if only memory stands in its way.
    pub fn shortage(&self, tokens: usize) -> Option<String> {
        (tokens <= self.wanted).then(|| {
            let needed = Bytes(self.needs.cache_bytes(tokens.div_ceil(self.block_tokens)));
            let most = Bytes(self.needs.cache_bytes(self.allowance.blocks()));
            format!("{tokens} tokens would need {needed} of cache, and {most} are available")
        })
    }
}
