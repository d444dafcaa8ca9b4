//! From hidden states to picked tokens.

use std::sync::OnceLock;

use super::activation::store;
use super::linear::{self, Linear};
use super::pool::{PerThread, Pool};
use super::prepared::Prepared;
use super::rows::Rows;
use super::sample::Sampler;
use super::simd::{LANES, Simd, padded};
use super::weights::{Placement, Weights};
use crate::ops::{self, Pick, Picked};

/// Logits are large, so no more rows than this have them at a time.
const LOGIT_ROWS: usize = 24;

pub struct Head<S> {
    linear: Linear<S>,
    width: usize,
    softcap: Option<f32>,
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
            softcap: head.softcap,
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
            let parts = self.linear.on(wanted.len());
            linear::prepare(simd, pool, &parts, |i| hidden.row(wanted[i].row), prepared);
            linear::multiply(simd, (pool, weights), &parts, prepared, (&mut self.logits, None));
            let logits = self.logits.share();
            pool.run(wanted.len(), |index, thread| {
                let Wanted { pick, just_sampled, .. } = wanted[index];
                // SAFETY: each task has its own row.
                let logits = unsafe { logits.part(index, 0..self.width) };
                let mut sampler = self.samplers.get(thread);
                let picked = simd.enable(
                    #[inline(always)]
                    || {
                        if let Some(cap) = self.softcap {
                            for logits in logits.chunks_mut(LANES) {
                                store(
                                    simd,
                                    simd.capped(simd.load(&padded(logits, 0.0)), cap),
                                    logits,
                                );
                            }
                        }
                        sampler.pick(simd, pick, logits, self.vocabulary, just_sampled)
                    },
                );
                if let Some(picked) = picked {
                    results[index].get_or_init(|| picked);
                }
            });
        }
        results.into_iter().map(OnceLock::into_inner).collect()
    }
}
