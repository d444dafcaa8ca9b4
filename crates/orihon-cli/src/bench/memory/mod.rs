//! `orihon bench memory`: its options, and the report. Each row has a file of its own.

mod bursts;
mod elastic;
mod pages;
mod setup;
mod wake;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};

use super::{count_from, refuse_unused};
use crate::options::{HOST_MEMORY_HELP, MODEL_HELP, SingleDeviceOptions};
use crate::terminal::{note, print};
use crate::units::parse_size;
use setup::Setup;

#[derive(Args)]
pub struct MemoryBench {
    #[arg(help = format!("{MODEL_HELP} [default: random:llama-3-8b, or on the CPU random:tiny]"))]
    model: Option<String>,
    /// What to measure
    #[arg(
        long,
        value_name = "ROW,...",
        value_delimiter = ',',
        default_value = "pages,wake,elastic,bursts"
    )]
    rows: Vec<Row>,
    /// The requests of one burst [default: 64]
    #[arg(long, value_name = "N", value_parser = count_from(4))]
    streams: Option<usize>,
    /// The mean length of a prompt [default: 256]
    #[arg(long, value_name = "N", value_parser = count_from(1))]
    prompt_tokens: Option<usize>,
    /// The mean length of an answer [default: 192]
    #[arg(long, value_name = "N", value_parser = count_from(2))]
    output_tokens: Option<usize>,
    /// The models of wake, in a pool that has no room for them all [default: 2]
    #[arg(long, value_name = "N", value_parser = count_from(2))]
    models: Option<usize>,
    /// Timed rounds of wake and elastic, after warming up [default: 3]
    #[arg(long, value_name = "N", value_parser = count_from(1))]
    rounds: Option<usize>,
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help = HOST_MEMORY_HELP)]
    host_memory: Option<usize>,
    /// Decides the lengths, the prompts and the sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: SingleDeviceOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
        self.refuse_unused_options()?;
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

    fn refuse_unused_options(&self) -> Result<()> {
        use Row::{Bursts, Elastic, Wake};
        refuse_unused(
            &self.rows,
            &[
                ("--streams", self.streams.is_some(), &[Elastic, Bursts]),
                ("--prompt-tokens", self.prompt_tokens.is_some(), &[Wake, Elastic, Bursts]),
                ("--output-tokens", self.output_tokens.is_some(), &[Wake, Elastic, Bursts]),
                ("--models", self.models.is_some(), &[Wake]),
                ("--rounds", self.rounds.is_some(), &[Wake, Elastic]),
            ],
        )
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
