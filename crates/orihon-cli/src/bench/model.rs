//! `orihon bench model`: which workloads to run, and the report of their rates.

use anyhow::{Result, ensure};
use clap::Args;
use orihon::Model;
use serde::Serialize;
use serde_json::json;

use super::spread::Spread;
use super::workload::{Row, Workload};
use super::{count_from, refuse_unused};
use crate::options::{GeneratorOptions, MODEL_HELP};
use crate::terminal::{note, print};

const PREFILL_TOKENS: [usize; 2] = [512, 4096];
const PROMPT_TOKENS: usize = 16;
const OUTPUT_TOKENS: usize = 128;
const STREAMS: usize = 16;

#[derive(Args)]
pub struct ModelBench {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// What to measure
    #[arg(
        long,
        value_name = "ROW,...",
        value_delimiter = ',',
        default_value = "prefill,decode,batch"
    )]
    rows: Vec<Row>,
    /// Prompt lengths for prefill [default: 512,4096 where the context allows]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count_from(1))]
    prefill_tokens: Option<Vec<usize>>,
    /// Prompt lengths for all rows but prefill [default: 16]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count_from(1))]
    prompt_tokens: Option<Vec<usize>>,
    /// Tokens that each stream generates, but for prefill [default: 128]
    #[arg(long, value_name = "N", value_parser = count_from(2))]
    output_tokens: Option<usize>,
    /// Numbers of streams for batch and batch-decode [default: 16]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count_from(1))]
    streams: Option<Vec<usize>>,
    /// Timed rounds of each row, after one to warm up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count_from(1))]
    rounds: usize,
    /// Decides the prompts and the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: GeneratorOptions,
}

impl ModelBench {
    pub fn execute(self) -> Result<()> {
        self.refuse_unused_options()?;
        let model = self.options.load(&self.model)?;
        let info = model.info();
        let workloads = self.workloads(info.context())?;
        note(format_args!("Running on {}", info.device()));
        if !self.json {
            print("row          streams   prompt   output     tokens/s  range\n")?;
        }
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut rows = Vec::new();
        for workload in workloads {
            let measured = self.measure(workload, &model, &mut random)?;
            if !self.json {
                print(measured.table_line())?;
            }
            rows.push(measured);
        }
        if self.json {
            let report = json!({
                "model": self.model,
                "device": info.device(),
                "kv_type": info.kv_type().to_string(),
                "seed": self.seed,
                "rows": rows,
            });
            print(format_args!("{report}\n"))?;
        }
        Ok(())
    }

    fn refuse_unused_options(&self) -> Result<()> {
        let generating = [Row::Decode, Row::Batch, Row::BatchDecode];
        refuse_unused(
            &self.rows,
            &[
                ("--prefill-tokens", self.prefill_tokens.is_some(), &[Row::Prefill]),
                ("--prompt-tokens", self.prompt_tokens.is_some(), &generating),
                ("--output-tokens", self.output_tokens.is_some(), &generating),
                ("--speculate", self.options.speculate.is_some(), &generating),
                ("--streams", self.streams.is_some(), &generating[1..]),
            ],
        )
    }

    fn workloads(&self, context: usize) -> Result<Vec<Workload>> {
        let mut fitting: Vec<_> = PREFILL_TOKENS.into_iter().filter(|&n| n < context).collect();
        if fitting.is_empty() {
            fitting.push(context - 1);
        }
        let prefills = self.prefill_tokens.as_deref().unwrap_or(&fitting);
        let prompts = self.prompt_tokens.as_deref().unwrap_or(&[PROMPT_TOKENS]);
        let output = self.output_tokens.unwrap_or(OUTPUT_TOKENS);
        let mut workloads = Vec::new();
        for &row in &self.rows {
            let (stream_counts, prompts, output_tokens) = match row {
                Row::Prefill => (&[1][..], prefills, 1),
                Row::Decode => (&[1][..], prompts, output),
                Row::Batch | Row::BatchDecode => {
                    (self.streams.as_deref().unwrap_or(&[STREAMS]), prompts, output)
                }
            };
            for &prompt_tokens in prompts {
                let more = output_tokens + usize::from(row == Row::BatchDecode);
                ensure!(
                    prompt_tokens + more <= context,
                    "{} needs {prompt_tokens} + {more} tokens, but the context is {context}",
                    row.name()
                );
                let workload = |&streams| Workload { row, streams, prompt_tokens, output_tokens };
                workloads.extend(stream_counts.iter().map(workload));
            }
        }
        Ok(workloads)
    }

    fn measure(
        &self,
        workload: Workload,
        model: &Model,
        random: &mut fastrand::Rng,
    ) -> Result<Measured> {
        let _warm_up = workload.measure(model, random)?;
        let rounds = (0..self.rounds).map(|_| workload.measure(model, random));
        Ok(Measured { workload, tokens_per_second: Spread::of(rounds.collect::<Result<_>>()?) })
    }
}

#[derive(Serialize)]
struct Measured {
    #[serde(flatten)]
    workload: Workload,
    tokens_per_second: Spread,
}

impl Measured {
    fn table_line(&self) -> String {
        let Workload { row, streams, prompt_tokens, output_tokens } = self.workload;
        let Spread { median, min, max, .. } = self.tokens_per_second;
        format!(
            "{:12}{streams:8} {prompt_tokens:8} {output_tokens:8} {median:12.1}  \
             {min:.1} to {max:.1}\n",
            row.name()
        )
    }
}
