//! Tests of the real binary, with the tiny checkpoints in `fixtures/`.

mod access;
mod bad_requests;
mod bench_memory;
mod chat_route;
mod checkpoints;
mod commands;
mod completions_route;
mod config_file;
mod embeddings;
mod lifecycle;
mod loading;
mod metrics;
mod other_routes;
mod pool;
mod server;
mod start_up;
mod structured;
mod support;
#[cfg(unix)]
mod swarm;
#[cfg(unix)]
mod terminal;
