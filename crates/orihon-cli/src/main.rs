//! The `orihon` command.

mod bench;
mod checkpoints;
mod doctor;
mod download;
mod embed;
mod foreign_flags;
mod keygen;
mod options;
mod run;
mod serve;
mod server;
mod settings;
#[cfg(test)]
mod surface;
mod terminal;
mod units;
mod worker;

use std::env;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Runs and serves language models.
#[derive(Parser)]
#[command(name = "orihon", version)]
#[command(after_help = "ORIHON_LOG filters the log, as in debug or warn,orihon=debug.")]
enum Command {
    /// Stream one answer, or chat
    Run(run::Run),
    /// Serve models over HTTP, with OpenAI's and Anthropic's APIs
    Serve(serve::Serve),
    /// Compute some layers of a model for other machines
    Worker(worker::Worker),
    /// Write a new key for a swarm of workers
    Keygen(keygen::Keygen),
    /// Print a JSON vector for each text
    Embed(embed::Embed),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Show what a model is and the memory that it needs, without loading it
    Info(checkpoints::Info),
    /// List the models on this disk
    List,
    /// Download a model from the hub, or its newer revision
    Pull(checkpoints::Pull),
    /// Show the devices and libraries found, and how to get what is missing
    Doctor(doctor::Doctor),
    /// Print the script that completes this command in a shell
    Completions {
        /// The shell that the script is for
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let command =
        Command::try_parse().unwrap_or_else(|e| foreign_flags::with_counterpart(e).exit());
    match execute(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<()> {
    let runs_for_long = matches!(command, Command::Serve(_) | Command::Worker(_));
    start_logging(runs_for_long)?;
    if runs_for_long {
        orihon::internal::bound_spare_heap();
    }
    match command {
        Command::Run(run) => run.execute(),
        Command::Serve(serve) => serve.execute(),
        Command::Worker(worker) => worker.execute(),
        Command::Keygen(keygen) => keygen.execute(),
        Command::Embed(embed) => embed.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Info(info) => info.execute(),
        Command::List => checkpoints::list(),
        Command::Pull(pull) => pull.execute(),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // Writing straight to stdout would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "orihon", &mut script);
    terminal::print(String::from_utf8_lossy(&script))
}

fn start_logging(as_server: bool) -> Result<()> {
    let chosen = ["ORIHON_LOG", "RUST_LOG"]
        .into_iter()
        .find_map(|name| Some((name, env::var(name).ok().filter(|filter| !filter.is_empty())?)));
    let filter = match chosen {
        Some((name, filter)) => filter.parse().with_context(|| {
            format!("{name}={filter} is not a log filter such as debug or warn,orihon=debug")
        })?,
        None => Targets::new()
            .with_default(Level::WARN)
            // It warns that the first worker knows no other.
            .with_target("libp2p_kad", Level::ERROR)
            .with_target("orihon", if as_server { Level::INFO } else { Level::WARN }),
    };
    // Its report of a failed write would panic on the same closed stderr.
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let lines = lines.with_writer(io::stderr).with_target(false);
    let lines = if as_server { lines.boxed() } else { lines.without_time().boxed() };
    Ok(tracing_subscriber::registry().with(lines).with(filter).try_init()?)
}
