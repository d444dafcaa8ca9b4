//! How long a model's sequences may be, which changes as pinned models come and go.

use super::driver::Allowance;
use crate::backend::Needs;
use crate::bytes::Bytes;
use crate::ops::Limits;

#[derive(Debug, Clone)]
pub struct Context {
    /// What it would be with memory to spare.
    wanted: usize,
    limits: Limits,
    needs: Needs,
    allowance: Allowance,
}

impl Context {
    pub fn new(wanted: usize, limits: Limits, needs: Needs, allowance: Allowance) -> Self {
        Self { wanted, limits, needs, allowance }
    }

    pub fn tokens(&self) -> usize {
        self.limits.context.min(self.needs.context_within(self.bytes(), self.limits))
    }

    pub fn cache_tokens(&self) -> usize {
        (self.needs.blocks_within(self.bytes()) * self.limits.block_tokens).max(self.tokens())
    }

    fn bytes(&self) -> usize {
        self.allowance.bytes().min(self.limits.cache_bytes)
    }

    /// Why a sequence of this length is refused, if only memory stands in its way.
    pub fn shortage(&self, tokens: usize) -> Option<String> {
        (tokens <= self.wanted).then(|| {
            let needed =
                Bytes(self.needs.cache_bytes(self.needs.for_sequence(tokens, self.limits)));
            let most =
                Bytes(self.needs.cache_bytes(self.needs.for_sequence(self.tokens(), self.limits)));
            format!("{tokens} tokens would need {needed} of cache, and {most} are available")
        })
    }
}
