//! Throughput with a cache that is committed as it fills, against one committed in advance.

use anyhow::Result;
use orihon::internal::Bytes;
use serde::Serialize;

use super::setup::PAGE_BYTES;
use super::{Figures, Setup};
use crate::bench::spread::Spread;
use crate::bench::workload::run_together;

#[derive(Serialize)]
pub struct Elastic {
    elastic_tokens_per_second: Spread,
    fixed_tokens_per_second: Spread,
    /// The share of the fixed cache's throughput that is lost, round by round.
    cost_percent: Spread,
    /// The least that the elastic cache had to commit in a round.
    grown_bytes: usize,
}

/// The two models share their weights, and take turns at going first with the same requests.
pub fn measure(setup: &Setup) -> Result<Elastic> {
    let mut random = setup.random();
    let bursts = setup.bursts(1 + setup.rounds, &mut random);
    let cache = setup.cache_bytes(&bursts).next_multiple_of(PAGE_BYTES);
    let engine = setup.engine().build()?;
    let fixed = engine.open(setup.model(0).cache_floor(cache).cache_cap(cache).pinned(true))?;
    let elastic = engine.open(setup.model(0).pinned(true))?;
    let (mut rates, mut growth) = ([Vec::new(), Vec::new()], Vec::new());
    for (round, burst) in bursts.iter().enumerate() {
        let (before, prompts) = (elastic.memory()?.cache_bytes(), random.fork());
        let generated: usize = burst.iter().map(|lengths| lengths.output).sum();
        for side in [round % 2, 1 - round % 2] {
            let (_, time) = run_together([&elastic, &fixed][side], burst, &mut prompts.clone())?;
            rates[side].push(generated as f64 / time.as_secs_f64());
        }
        growth.push(elastic.memory()?.cache_bytes().saturating_sub(before));
    }
    let [elastic, fixed] = rates.map(|mut rates| rates.split_off(1));
    let costs = elastic.iter().zip(&fixed).map(|(elastic, fixed)| 100.0 * (1.0 - elastic / fixed));
    Ok(Elastic {
        cost_percent: Spread::of(costs.collect()),
        elastic_tokens_per_second: Spread::of(elastic),
        fixed_tokens_per_second: Spread::of(fixed),
        grown_bytes: growth.into_iter().skip(1).min().unwrap_or(0),
    })
}

impl Figures for Elastic {
    const ROW: &str = "elastic";

    fn lines(&self) -> Vec<(String, String)> {
        let show = |Spread { median, min, max, .. }: &Spread, unit| {
            format!("{median:.1}{unit}, {min:.1} to {max:.1}")
        };
        let growing = format!("growing by {} or more a round", Bytes(self.grown_bytes));
        vec![
            (growing, show(&self.elastic_tokens_per_second, " tokens/s")),
            ("committed in advance".into(), show(&self.fixed_tokens_per_second, " tokens/s")),
            ("cost of growing".into(), show(&self.cost_percent, "%")),
        ]
    }
}
