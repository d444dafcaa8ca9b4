//! Three models that take turns at bursts: one shared cache against equal fixed shares of it.

use anyhow::{Result, ensure};
use fastrand::Rng;
use orihon::internal::Bytes;
use orihon::{Engine, Model, ModelBuilder};
use serde::Serialize;

use super::setup::{PAGE_BYTES, tokens};
use super::{Figures, Setup};
use crate::bench::workload::{Lengths, run_together};

const MODELS: usize = 3;

#[derive(Serialize)]
pub struct Bursts {
    requests: usize,
    burst_tokens: Vec<usize>,
    share_tokens: usize,
    /// What the fixed shares took with all else, and so the limit of the shared pool.
    limit_bytes: usize,
    shared: Waits,
    fixed: Waits,
    p99_ratio: f64,
}

#[derive(Serialize)]
struct Waits {
    first_token_p50_seconds: f64,
    first_token_p99_seconds: f64,
    total_seconds: f64,
}

pub fn measure(setup: &Setup) -> Result<Bursts> {
    let mut random = setup.random();
    let bursts = setup.bursts(MODELS, &mut random);
    let burst_tokens: Vec<_> = bursts.iter().map(|burst| tokens(burst)).collect();
    let share = (setup.cache_bytes(&bursts) / MODELS).next_multiple_of(PAGE_BYTES);

    let engine = setup.engine().build()?;
    let models = open(setup, &engine, |model| model.cache_floor(share).cache_cap(share))?;
    let share_tokens = models[0].info().cache_tokens();
    ensure!(
        burst_tokens.iter().all(|&tokens| tokens > share_tokens),
        "whole pages make a share of {share_tokens} tokens, which a burst does not outgrow: \
         measure with more --streams"
    );
    let fixed = take_turns(&models, &bursts, random.clone())?;
    let limit_bytes = engine.memory()?.committed_bytes();
    drop((models, engine));

    let engine = setup.engine().memory_limit(limit_bytes).build()?;
    let shared = take_turns(&open(setup, &engine, |model| model)?, &bursts, random)?;
    Ok(Bursts {
        requests: MODELS * setup.streams,
        burst_tokens,
        share_tokens,
        limit_bytes,
        p99_ratio: fixed.first_token_p99_seconds / shared.first_token_p99_seconds,
        shared,
        fixed,
    })
}

/// Pinned, so that the shared cache cannot also have the room of an idle model's weights.
fn open(
    setup: &Setup,
    engine: &Engine,
    with_cache: impl Fn(ModelBuilder) -> ModelBuilder,
) -> Result<Vec<Model>> {
    (0..MODELS).map(|index| Ok(engine.open(with_cache(setup.model(index)).pinned(true))?)).collect()
}

fn take_turns(models: &[Model], bursts: &[Vec<Lengths>], mut random: Rng) -> Result<Waits> {
    // This also fills the cache, so that even the first timed burst has to take from the others.
    for (model, burst) in models.iter().zip(bursts) {
        let brief = Vec::from_iter(burst.iter().map(|&lengths| Lengths { output: 2, ..lengths }));
        run_together(model, &brief, &mut random)?;
    }
    let (mut waits, mut total_seconds) = (Vec::new(), 0.0);
    for (model, burst) in models.iter().zip(bursts) {
        let (summaries, time) = run_together(model, burst, &mut random)?;
        waits.extend(summaries.iter().map(|summary| summary.time_to_first_token()));
        total_seconds += time.as_secs_f64();
    }
    waits.sort();
    let percentile = |rank: usize| waits[(waits.len() * rank).div_ceil(100) - 1].as_secs_f64();
    Ok(Waits {
        first_token_p50_seconds: percentile(50),
        first_token_p99_seconds: percentile(99),
        total_seconds,
    })
}

impl Figures for Bursts {
    const ROW: &str = "bursts";

    fn lines(&self) -> Vec<(String, String)> {
        let show = |waits: &Waits| {
            let Waits { first_token_p50_seconds: p50, first_token_p99_seconds: p99, .. } = waits;
            format!("p99 {p99:.3} s, median {p50:.3}; all done in {:.1} s", waits.total_seconds)
        };
        let shares = format!("first token, fixed shares of {} tokens", self.share_tokens);
        vec![
            (format!("first token, one pool of {}", Bytes(self.limit_bytes)), show(&self.shared)),
            (shares, show(&self.fixed)),
            ("p99 of the shares over that of the pool".into(), format!("{:.2}", self.p99_ratio)),
        ]
    }
}
