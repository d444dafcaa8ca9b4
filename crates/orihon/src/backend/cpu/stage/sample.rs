//! Picks a token from one row of logits, as [`Draw`] defines it.

use std::f32::consts::LOG2_E;

use super::simd::{LANES, Simd, padded};
use crate::ops::{Adjustment, Draw, Mask, Pick, Picked, Sampling, Selection};

/// The weight of the likeliest token.
const FULL_WEIGHT: f32 = (1u32 << 31) as f32;

/// Buffers that are kept from one pick to the next.
#[derive(Default)]
pub struct Sampler {
    adjusted: Vec<f32>,
    weights: Vec<u32>,
    heaviest: Vec<u32>,
}

impl Sampler {
    /// `None` if a logit is not finite. `just_sampled` is the token of an `Input::Sampled`.
    #[inline(always)]
    pub fn pick<S: Simd>(
        &mut self,
        simd: S,
        pick: &Pick,
        logits: &[f32],
        vocabulary: usize,
        just_sampled: Option<u32>,
    ) -> Option<Picked> {
        if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return None;
        }
        let token = match &pick.selection {
            Selection::Given(token) => *token,
            Selection::Draw(draw) => self.draw(simd, draw, &logits[..vocabulary], just_sampled),
        };
        let Some(count) = pick.logprobs else {
            return Some(Picked { token, logprob: None, top: Vec::new() });
        };
        let (highest, log_sum) = log_sum(simd, logits);
        let logprob = |logit: f32| logit - highest - log_sum;
        let mut top = likeliest(&logits[..vocabulary], count);
        top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        Some(Picked { token, logprob: Some(logprob(logits[token as usize])), top })
    }

    #[inline(always)]
    fn draw<S: Simd>(
        &mut self,
        simd: S,
        draw: &Draw,
        logits: &[f32],
        just_sampled: Option<u32>,
    ) -> u32 {
        let logits = adjust(draw, logits, just_sampled, &mut self.adjusted);
        let highest = highest(simd, logits);
        if draw.sampling.temperature == 0.0 {
            let has_it = |chunk: &[f32]| chunk.iter().fold(false, |any, l| any | (*l == highest));
            let start = logits.chunks(64).position(has_it).unwrap_or(0) * 64;
            return (start + logits[start..].iter().position(|&l| l == highest).unwrap_or(0))
                as u32;
        }
        let scale = simd.splat((LOG2_E / draw.sampling.temperature).min(f32::MAX));
        self.weights.clear();
        for chunk in logits.chunks(LANES) {
            let below = simd.sub(simd.load(&padded(chunk, f32::NEG_INFINITY)), simd.splat(highest));
            let weights = simd.mul(simd.exp2(simd.mul(below, scale)), simd.splat(FULL_WEIGHT));
            self.weights.extend_from_slice(&simd.to_array(weights).map(|weight| weight as u32));
        }
        let lightest = lightest_kept(&draw.sampling, &self.weights, &mut self.heaviest);
        let kept = |&weight: &u32| if weight >= lightest { u64::from(weight) } else { 0 };
        let total: u64 = self.weights.iter().map(kept).sum();
        let mut left = ((u128::from(total) * u128::from(draw.uniform)) >> 32) as u64;
        let wins = |weight| left.checked_sub(kept(weight)).map(|rest| left = rest).is_none();
        self.weights.iter().position(wins).expect("the target is below the total") as u32
    }
}

fn adjust<'a>(
    draw: &Draw,
    logits: &'a [f32],
    just_sampled: Option<u32>,
    adjusted: &'a mut Vec<f32>,
) -> &'a [f32] {
    let allowed = draw.mask.as_ref().map(Mask::read).filter(|allowed| !allowed.bits.is_empty());
    if draw.adjustments.is_empty() && just_sampled.is_none() && allowed.is_none() {
        return logits;
    }
    logits.clone_into(adjusted);
    let unlisted = just_sampled.filter(|token| draw.adjustments.iter().all(|a| a.token != *token));
    let unlisted = unlisted.map(|token| Adjustment { token, ..Adjustment::default() });
    for adjustment in draw.adjustments.iter().chain(&unlisted) {
        let Sampling { repetition_penalty, frequency_penalty, presence_penalty, .. } =
            draw.sampling;
        let generated = adjustment.generated + u32::from(just_sampled == Some(adjustment.token));
        let logit = &mut adjusted[adjustment.token as usize];
        *logit += adjustment.bias;
        if adjustment.seen || generated > 0 {
            *logit = if *logit > 0.0 {
                *logit / repetition_penalty
            } else {
                *logit * repetition_penalty
            };
        }
        if generated > 0 {
            *logit -= presence_penalty + frequency_penalty * generated as f32;
        }
    }
    if let Some(allowed) = allowed {
        for (index, logits) in adjusted.chunks_mut(32).enumerate() {
            let word = allowed.word(index);
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    adjusted
}

/// The least weight that survives `top_k`, `top_p` and `min_p`.
fn lightest_kept(sampling: &Sampling, weights: &[u32], heaviest: &mut Vec<u32>) -> u32 {
    let (k, mut lightest) = (sampling.top_k as usize, 1);
    if k > 0 || sampling.top_p < 1.0 {
        heaviest.clear();
        heaviest.extend(weights.iter().filter(|&&weight| weight > 0));
    }
    if k > 0 && k < heaviest.len() {
        lightest = *heaviest.select_nth_unstable_by(k - 1, |a, b| b.cmp(a)).1;
        heaviest.retain(|&weight| weight >= lightest);
    }
    if sampling.top_p < 1.0 {
        let total: u64 = heaviest.iter().copied().map(u64::from).sum();
        let needed = (total as f64 * f64::from(sampling.top_p)).ceil() as u64;
        // Weights under this cannot be needed even all together, which leaves few to sort.
        let negligible = (total - needed) / heaviest.len() as u64;
        heaviest.retain(|&weight| u64::from(weight) >= negligible);
        heaviest.sort_unstable_by(|a, b| b.cmp(a));
        let mut sum = 0;
        let reaches = |&&weight: &&u32| {
            sum += u64::from(weight);
            sum >= needed
        };
        lightest = *heaviest.iter().find(reaches).expect("what is needed is at most the total");
    }
    lightest.max((sampling.min_p * FULL_WEIGHT) as u32)
}

#[inline(always)]
fn highest<S: Simd>(simd: S, logits: &[f32]) -> f32 {
    let mut highest = simd.splat(f32::NEG_INFINITY);
    for chunk in logits.chunks(LANES) {
        highest = simd.max(highest, simd.load(&padded(chunk, f32::NEG_INFINITY)));
    }
    simd.highest(highest)
}

/// The highest logit, and the log of the sum of all exponentials relative to it.
#[inline(always)]
fn log_sum<S: Simd>(simd: S, logits: &[f32]) -> (f32, f32) {
    let (highest, mut total) = (highest(simd, logits), 0.0);
    // In pieces, since an f32 that holds the likeliest token would swallow a long, light tail.
    for piece in logits.chunks(32 * LANES) {
        let mut sum = simd.splat(0.0);
        for chunk in piece.chunks(LANES) {
            let below = simd.sub(simd.load(&padded(chunk, f32::NEG_INFINITY)), simd.splat(highest));
            sum = simd.add(sum, simd.exp2(simd.mul(below, simd.splat(LOG2_E))));
        }
        total += f64::from(simd.sum(sum));
    }
    (highest, total.ln() as f32)
}

fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    let mut to_beat = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &logit) in (0..).zip(logits) {
        if logit > to_beat {
            top.insert(top.partition_point(|(_, other)| *other >= logit), (token, logit));
            top.truncate(count);
            to_beat = top.get(count - 1).map_or(to_beat, |last| last.1);
        }
    }
    top
}
