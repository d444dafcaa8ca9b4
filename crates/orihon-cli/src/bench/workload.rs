//! One shape of work for the engine, and the timing of one round of it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use orihon::{Answer, Event, Model, Request, Summary};
use serde::Serialize;

/// The prefix cache holds whole blocks, and no device has larger ones.
const LARGEST_BLOCK_TOKENS: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// Prompt tokens over the time to the first token
    Prefill,
    /// The rate of one stream after its first token
    Decode,
    /// Generated tokens of all streams over the wall time, their prefill included
    Batch,
    /// The same for streams whose prompts are in the cache already
    BatchDecode,
}

impl Row {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Batch => "batch",
            Self::BatchDecode => "batch-decode",
        }
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    pub row: Row,
    pub streams: usize,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
}

impl Workload {
    /// Runs the work once on new prompts, and returns its tokens per second.
    pub fn measure(&self, model: &Model, random: &mut fastrand::Rng) -> Result<f64> {
        let lengths = Lengths { prompt: self.prompt_tokens, output: self.output_tokens };
        let (summaries, elapsed) = match self.row {
            Row::BatchDecode => decode_together(model, lengths, self.streams, random)?,
            _ => run_together(model, &vec![lengths; self.streams], random)?,
        };
        let (first, total) = (summaries[0].time_to_first_token(), summaries[0].total_time());
        let (tokens, time) = match self.row {
            Row::Prefill => (self.prompt_tokens, first),
            Row::Decode => (self.output_tokens - 1, total - first),
            Row::Batch | Row::BatchDecode => (self.streams * self.output_tokens, elapsed),
        };
        Ok(tokens as f64 / time.as_secs_f64())
    }
}

/// The tokens of one request.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub prompt: usize,
    pub output: usize,
}

/// Sends new prompts all at once, and returns their summaries and the wall time.
pub fn run_together(
    model: &Model,
    lengths: &[Lengths],
    random: &mut fastrand::Rng,
) -> Result<(Vec<Summary>, Duration)> {
    let requests: Vec<_> = lengths.iter().map(|&lengths| request(model, lengths, random)).collect();
    let (summaries, elapsed) = run(model, &requests)?;
    for (summary, asked) in summaries.iter().zip(lengths) {
        let as_asked = summary.generated_tokens() == asked.output;
        ensure!(as_asked && summary.cached_tokens() == 0, "work was skipped: {summary:?}");
    }
    Ok((summaries, elapsed))
}

/// Reads new prompts first, and then times their answers. Each has one token more than is asked
/// for, which the first step takes as it would a drawn one.
fn decode_together(
    model: &Model,
    lengths: Lengths,
    streams: usize,
    random: &mut fastrand::Rng,
) -> Result<(Vec<Summary>, Duration)> {
    let longer = Lengths { prompt: lengths.prompt + 1, ..lengths };
    let requests = Vec::from_iter((0..streams).map(|_| request(model, longer, random)));
    run(model, &Vec::from_iter(requests.iter().map(|request| request.clone().max_tokens(1))))?;
    let (summaries, elapsed) = run(model, &requests)?;
    for summary in &summaries {
        ensure!(summary.generated_tokens() == lengths.output, "work was skipped: {summary:?}");
        let was_cached = summary.cached_tokens() + LARGEST_BLOCK_TOKENS > lengths.prompt;
        ensure!(was_cached, "the cache does not hold {streams} prompts of {}", lengths.prompt);
    }
    Ok((summaries, elapsed))
}

fn run(model: &Model, requests: &[Request]) -> Result<(Vec<Summary>, Duration)> {
    let start = Instant::now();
    let answers = requests.iter().map(|request| model.generate(request));
    let answers = answers.collect::<Result<Vec<_>, _>>()?;
    Ok((answers.into_iter().map(finish).collect::<Result<_>>()?, start.elapsed()))
}

/// Sampling is the same whatever the checkpoint recommends, so that models can be compared.
fn request(model: &Model, lengths: Lengths, random: &mut fastrand::Rng) -> Request {
    let vocabulary = model.info().vocabulary() as u32;
    let prompt: Vec<_> = (0..lengths.prompt).map(|_| random.u32(..vocabulary)).collect();
    Request::tokens(prompt)
        .max_tokens(lengths.output)
        .ignore_eos(true)
        .temperature(1.0)
        .top_k(0)
        .top_p(1.0)
        .min_p(0.0)
        .repetition_penalty(1.0)
        .seed(random.u64(..))
        .cache_salt(random.u64(..).to_string())
}

fn finish(answer: Answer) -> Result<Summary> {
    for event in answer {
        if let Event::Done(summary) = event? {
            return Ok(summary);
        }
    }
    bail!("an answer ended without its summary")
}
