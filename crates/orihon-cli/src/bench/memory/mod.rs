//! `orihon bench memory`: its options, and the report. Each row has a file of its own.

mod bursts;
mod elastic;
mod pages;
mod setup;
mod wake;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};

use super::count_from;
use crate::load::{LoadOptions, MODEL_HELP, parse_size};
use crate::terminal::{note, print};
use setup::Setup;

#[derive(Args)]
pub struct MemoryBench {
    #[arg(help = format!("{MODEL_HELP} [default: random:llama-3-8b, or on the CPU random:tiny]"))]
    model: Option<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "pages,wake,elastic,bursts")]
    rows: Vec<Row>,
    /// The requests of one burst
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count_from(4))]
    streams: usize,
    /// The mean length of a prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count_from(1))]
    prompt_tokens: usize,
    /// The mean length of an answer
    #[arg(long, value_name = "N", default_value_t = 192, value_parser = count_from(2))]
    output_tokens: usize,
    /// The models of wake, in a pool that has no room for them all
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count_from(2))]
    models: usize,
    /// Timed rounds of wake and elastic, after warming up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count_from(1))]
    rounds: usize,
    /// The most host memory for the models that sleep beside a GPU [default: half of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    host_memory: Option<usize>,
    /// Decides the lengths, the prompts and the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: LoadOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// The time to commit and to release a page
    Pages,
    /// The first token of a sleeping model, with the pool full
    Wake,
    /// Throughput with an elastic cache, against one committed in advance
    Elastic,
    /// First tokens of three models that take turns: one pool against fixed shares
    Bursts,
}

/// What one row found.
trait Figures: Serialize {
    const ROW: &str;

    /// For the table: what each figure is, and its value.
    fn lines(&self) -> Vec<(String, String)>;
}

impl MemoryBench {
    pub fn execute(self) -> Result<()> {
        ensure!(
            self.options.settings().max_context.is_none(),
            "--max-context has no effect: the context follows the lengths of the requests"
        );
        ensure!(
            self.options.device.len() == 1 && !self.options.swarm.is_given(),
            "this measures the pool of one device"
        );
        ensure!(self.options.settings().speculate.is_none(), "--speculate is for `bench model`");
        let setup = Setup::new(&self)?;
        note(format_args!("Running {} on {}", setup.source, setup.device));
        let mut report = json!({"model": setup.source, "device": setup.device, "seed": self.seed});
        for row in &self.rows {
            match row {
                Row::Pages => self.tell(pages::measure(&setup)?, &mut report),
                Row::Wake => self.tell(wake::measure(&setup)?, &mut report),
                Row::Elastic => self.tell(elastic::measure(&setup)?, &mut report),
                Row::Bursts => self.tell(bursts::measure(&setup)?, &mut report),
            }?;
        }
        if self.json { print(format_args!("{report}\n")) } else { Ok(()) }
    }

    fn tell<F: Figures>(&self, figures: F, report: &mut Value) -> Result<()> {
        if self.json {
            report[F::ROW] = json!(figures);
            return Ok(());
        }
        let line = |(what, value)| print(format_args!("{:9}{what:52}{value}\n", F::ROW));
        figures.lines().into_iter().try_for_each(line)
    }
}
