//! What the rows share: engines, models of one shape, and seeded bursts of requests.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use fastrand::Rng;
use orihon::{EngineBuilder, Model, ModelBuilder, internal};

use super::MemoryBench;
use crate::bench::workload::Lengths;

/// A GPU's smallest page, and the least by which a cache grows on any device.
pub const PAGE_BYTES: usize = 2 << 20;
const CPU_MODEL: &str = "random:tiny";
const GPU_MODEL: &str = "random:llama-3-8b";
const STREAMS: usize = 64;
const PROMPT_TOKENS: usize = 256;
const OUTPUT_TOKENS: usize = 192;
const WAKING_MODELS: usize = 2;
const ROUNDS: usize = 3;

pub struct Setup<'a> {
    pub bench: &'a MemoryBench,
    pub source: String,
    pub device: String,
    pub token_bytes: usize,
    pub streams: usize,
    pub prompt_tokens: usize,
    pub waking_models: usize,
    pub rounds: usize,
    prompts: RangeInclusive<usize>,
    outputs: RangeInclusive<usize>,
}

impl<'a> Setup<'a> {
    pub fn new(bench: &'a MemoryBench) -> Result<Self> {
        let engine = bench.loading.engine().build()?;
        let device = engine.open(Model::builder(CPU_MODEL))?.info().device().to_owned();
        let usual = if device.starts_with("CPU") { CPU_MODEL } else { GPU_MODEL };
        let source = bench.model.as_deref().unwrap_or(usual).to_owned();
        let checkpoint = || bench.loading.model(&source);
        // This downloads what is missing, which `describe` does not.
        engine.open(checkpoint())?;
        let description = internal::describe(&checkpoint())?;
        let around = |mean: usize, reach: usize| mean - reach..=mean + reach;
        let prompt_tokens = bench.prompt_tokens.unwrap_or(PROMPT_TOKENS);
        let output_tokens = bench.output_tokens.unwrap_or(OUTPUT_TOKENS);
        let prompts = around(prompt_tokens, prompt_tokens / 2);
        let outputs = around(output_tokens, output_tokens / 3);
        let (prompt, output, context) = (prompts.end(), outputs.end(), description.context);
        ensure!(
            prompt + output <= context,
            "a request needs up to {prompt} + {output} tokens, but the context is {context}"
        );
        Ok(Self {
            bench,
            source,
            device,
            token_bytes: description.token_bytes,
            streams: bench.streams.unwrap_or(STREAMS),
            prompt_tokens,
            waking_models: bench.models.unwrap_or(WAKING_MODELS),
            rounds: bench.rounds.unwrap_or(ROUNDS),
            prompts,
            outputs,
        })
    }

    pub fn engine(&self) -> EngineBuilder {
        let engine = self.bench.loading.engine();
        self.bench.host_memory.into_iter().fold(engine, EngineBuilder::host_memory)
    }

    /// Only random models can differ in their weights. Those of one checkpoint share them.
    pub fn has_distinct_weights(&self) -> bool {
        self.source.starts_with("random:")
    }

    /// One of any number of models of the same shape.
    pub fn model(&self, index: usize) -> ModelBuilder {
        let source = match self.source.strip_prefix("random:") {
            Some(rest) => {
                let (shape, seed) = rest.split_once(':').unwrap_or((rest, "0"));
                let seed = seed.parse::<u64>().unwrap_or(0).wrapping_add(index as u64);
                format!("random:{shape}:{seed}")
            }
            None => self.source.clone(),
        };
        let context = self.prompts.end() + self.outputs.end();
        self.bench.loading.model(&source).max_context(context)
    }

    /// Each row starts anew, so that its work does not depend on which others are run.
    pub fn random(&self) -> Rng {
        Rng::with_seed(self.bench.seed)
    }

    pub fn bursts(&self, count: usize, random: &mut Rng) -> Vec<Vec<Lengths>> {
        let mut lengths = || Lengths {
            prompt: random.usize(self.prompts.clone()),
            output: random.usize(self.outputs.clone()),
        };
        (0..count).map(|_| (0..self.streams).map(|_| lengths()).collect()).collect()
    }

    /// A cache that the largest of these bursts fills to four fifths.
    pub fn cache_bytes(&self, bursts: &[Vec<Lengths>]) -> usize {
        bursts.iter().map(|burst| tokens(burst)).max().unwrap_or(0) * 5 / 4 * self.token_bytes
    }
}

pub fn tokens(burst: &[Lengths]) -> usize {
    burst.iter().map(|lengths| lengths.prompt + lengths.output).sum()
}
