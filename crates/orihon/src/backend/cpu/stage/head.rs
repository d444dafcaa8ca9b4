//! From hidden states to picked tokens.

use std::sync::OnceLock;

use super::linear::{Linear, Prepared};
use super::pool::{PerThread, Pool};
use super::rows::Rows;
use super::sample::Sampler;
use super::simd::Simd;
use super::weights::{Placement, Weights};
use crate::ops::{self, Pick, Picked};

/// Logits are large, so no more rows than this have them at a time.
const LOGIT_ROWS: usize = 24;

pub struct Head<S> {
    linear: Linear<S>,
    width: usize,
    vocabulary: usize,
    logits: Rows,
    samplers: PerThread<Sampler>,
}

/// A pick, with the row of the step that it is for.
pub struct Wanted<'a> {
    pub row: usize,
    pub pick: &'a Pick,
    pub just_sampled: Option<u32>,
}

impl<S: Simd> Head<S> {
    pub fn new(head: &ops::Head, placement: &Placement<S>, pool: &Pool) -> Self {
        Self {
            linear: Linear::head(head, placement, pool),
            width: head.weight.rows,
            vocabulary: head.vocabulary,
            logits: Rows::new(0, head.weight.rows),
            samplers: PerThread::new(pool, Sampler::default),
        }
    }

    pub fn bytes(head: &ops::Head) -> usize {
        Rows::bytes(LOGIT_ROWS, head.weight.rows)
    }

    /// A result for each of `wanted`, or `None` where the logits are not finite.
    pub fn run(
        &mut self,
        simd: S,
        pool: &mut Pool,
        weights: &Weights,
        (hidden, prepared): (&Rows, &mut Prepared),
        wanted: &[Wanted],
    ) -> Vec<Option<Picked>> {
        let results: Vec<_> = wanted.iter().map(|_| OnceLock::new()).collect();
        for (wanted, results) in wanted.chunks(LOGIT_ROWS).zip(results.chunks(LOGIT_ROWS)) {
            self.logits.grow(wanted.len());
            self.linear.prepare(simd, pool, wanted.len(), |i| hidden.row(wanted[i].row), prepared);
            self.linear.multiply(simd, pool, weights, wanted.len(), prepared, &mut self.logits);
            pool.run(wanted.len(), |index, thread| {
                let Wanted { pick, just_sampled, .. } = wanted[index];
                let logits = &self.logits.row(index)[..self.width];
                let mut sampler = self.samplers.get(thread);
                let picked = simd.enable(
                    #[inline(always)]
                    || sampler.pick(simd, pick, logits, self.vocabulary, just_sampled),
                );
                if let Some(picked) = picked {
                    results[index].get_or_init(|| picked);
                }
            });
        }
        results.into_iter().map(OnceLock::into_inner).collect()
    }
}
