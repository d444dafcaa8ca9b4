//! The first token of a sleeping model, when another has to make way for it.

use anyhow::{Result, ensure};
use orihon::Model;
use orihon::internal::Bytes;
use serde::Serialize;

use super::{Figures, Setup};
use crate::bench::spread::Spread;
use crate::bench::workload::{Lengths, run_together};

/// The first loads the models, and by the end of the second each has slept.
const WARM_UP_ROUNDS: usize = 2;

#[derive(Serialize)]
pub struct Wake {
    models: usize,
    /// False for a checkpoint, whose one model is put to sleep by hand.
    pool_full: bool,
    limit_bytes: usize,
    host_bytes: usize,
    prompt_tokens: usize,
    first_token_seconds: Spread,
}

pub fn measure(setup: &Setup) -> Result<Wake> {
    let pool_full = setup.has_distinct_weights();
    let (engine, count) = match pool_full {
        true => (setup.engine().memory_limit(tight_limit(setup)?).build()?, setup.waking_models),
        false => (setup.engine().build()?, 1),
    };
    let models = (0..count).map(|index| engine.open(setup.model(index)));
    let models = models.collect::<Result<Vec<_>, _>>()?;
    let mut random = setup.random();
    let mut first_token = |model: &Model| {
        let lengths = Lengths { prompt: setup.prompt_tokens, output: 1 };
        let (summaries, _) = run_together(model, &[lengths], &mut random)?;
        anyhow::Ok(summaries[0].time_to_first_token().as_secs_f64())
    };
    let mut times = Vec::new();
    for round in 0..WARM_UP_ROUNDS + setup.rounds {
        for model in &models {
            if !pool_full {
                model.sleep()?;
            }
            let asleep = !model.memory()?.is_awake();
            let time = first_token(model)?;
            times.extend((asleep && round >= WARM_UP_ROUNDS).then_some(time));
        }
    }
    ensure!(!times.is_empty(), "no model had to sleep: measure with more --models");
    let pool = engine.memory()?;
    Ok(Wake {
        models: count,
        pool_full,
        limit_bytes: pool.limit_bytes(),
        host_bytes: pool.host_bytes(),
        prompt_tokens: setup.prompt_tokens,
        first_token_seconds: Spread::of(times),
    })
}

/// Half a model too little for all of them, or the whole device if that is less.
fn tight_limit(setup: &Setup) -> Result<usize> {
    let engine = setup.engine().build()?;
    let model = engine.open(setup.model(0))?;
    let lengths = Lengths { prompt: model.info().context() - 1, output: 1 };
    run_together(&model, &[lengths], &mut setup.random())?;
    let (pool, weights) = (engine.memory()?, model.memory()?.weight_bytes());
    let others = weights.saturating_mul(setup.waking_models - 1) - weights / 2;
    Ok(pool.limit_bytes().min(pool.committed_bytes().saturating_add(others)))
}

impl Figures for Wake {
    const ROW: &str = "wake";

    fn lines(&self) -> Vec<(String, String)> {
        let Spread { median, min, max, .. } = self.first_token_seconds;
        let what = match self.pool_full {
            true => format!("first token, {} models in {}", self.models, Bytes(self.limit_bytes)),
            false => "first token, with room to spare".into(),
        };
        vec![
            (what, format!("{median:.3} s, {min:.3} to {max:.3}")),
            ("copies in host memory".into(), Bytes(self.host_bytes).to_string()),
        ]
    }
}
