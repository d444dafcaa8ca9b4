//! `orihon bench memory`.

use std::process::Command;

use serde_json::Value;

use crate::support::{LLAMA, fails, on_cpu, succeeds};

fn bench(args: &[&str]) -> Command {
    on_cpu(&[&["bench", "memory"], args].concat())
}

#[test]
fn each_row_measures_what_it_says() {
    let flags = ["--streams=48", "--prompt-tokens=64", "--output-tokens=96", "--rounds=2"];
    let ended = succeeds(bench(&flags).arg("--json"));
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    let figure = |path| report.pointer(path).and_then(Value::as_f64).expect(path);
    assert_eq!(report["model"], "random:tiny");
    assert!(figure("/pages/commit_microseconds") > 0.0);
    assert!(figure("/pages/release_microseconds") > 0.0);

    // Every request found its model asleep.
    assert_eq!(report["wake"]["pool_full"], true);
    assert_eq!(report["wake"]["first_token_seconds"]["rounds"].as_array().unwrap().len(), 4);

    assert!(figure("/elastic/grown_bytes") > 0.0);
    let elastic = figure("/elastic/elastic_tokens_per_second/rounds/0");
    let cost = 100.0 * (1.0 - elastic / figure("/elastic/fixed_tokens_per_second/rounds/0"));
    assert!((cost - figure("/elastic/cost_percent/rounds/0")).abs() < 1e-6);

    let (burst, share) = (figure("/bursts/burst_tokens/0"), figure("/bursts/share_tokens"));
    assert!(share < burst && burst < 3.0 * share);
    let fixed = figure("/bursts/fixed/first_token_p99_seconds");
    let ratio = fixed / figure("/bursts/shared/first_token_p99_seconds");
    assert!((ratio - figure("/bursts/p99_ratio")).abs() < 1e-6);
}

#[test]
fn the_table_has_the_chosen_rows_and_says_when_the_pool_is_not_full() {
    let table = succeeds(&mut bench(&[LLAMA, "--rows=wake,pages", "--rounds=1"])).stdout;
    let rows: Vec<_> = table.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(rows, ["wake", "wake", "pages", "pages"]);
    assert!(table.contains("with room to spare"), "{table}");
}

#[test]
fn what_cannot_be_measured_is_refused() {
    for (args, cause) in [
        (&[LLAMA, "--prompt-tokens=2000"][..], "context is 2048"),
        (&["--rows=elastic", "--models=3"], "--models has no effect"),
        (&["--models=1"], "--models"),
        (&["--rows=bursts", "--streams=4", "--prompt-tokens=2", "--output-tokens=2"], "--streams"),
        (&["random:huge"], "unknown shape"),
    ] {
        fails(&mut bench(args), cause);
    }
}
