//! `/metrics`.

use serde_json::json;

use crate::server::{COMPLETIONS, Server};
use crate::support::LLAMA;

#[track_caller]
fn read<const N: usize>(server: &Server, names: [&str; N]) -> [u64; N] {
    let report = server.get("/metrics").text;
    names.map(|name| {
        let start = format!("orihon_{name}{{model=\"m\"}} ");
        report.lines().find_map(|line| line.strip_prefix(&start)).expect(&start).parse().unwrap()
    })
}

#[test]
fn requests_tokens_and_memory_are_counted_by_model() {
    let server = Server::start(&[&format!("m={LLAMA}"), &format!("a\"\nb={LLAMA}")]);
    let usages = [0; 2]
        .map(|_| server.complete(json!({"prompt": vec![9; 100], "n": 2})).json()["usage"].take());
    let cached = usages[1]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    let totals = [
        "requests_finished_total",
        "prompt_tokens_total",
        "cached_prompt_tokens_total",
        "generated_tokens_total",
    ];
    assert!(cached > 0);
    assert_eq!(read(&server, totals), [2, 200, cached, 32]);
    assert_eq!(
        read(&server, ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]),
        [4, 28]
    );
    let own = &server.memory()["models"][0];
    let gauges = ["model_awake", "model_weight_bytes", "model_cache_bytes"];
    assert_eq!(json!(read(&server, gauges)), json!([1, own["weight_bytes"], own["cache_bytes"]]));
    let report = server.get("/metrics").text;
    assert!(report.contains(r#"orihon_generated_tokens_total{model="a\"\nb"} 0"#), "{report}");
    assert!(report.contains(&format!("orihon_pool_committed_bytes {}\n", server.committed())));
}

#[test]
fn the_queue_refusals_and_cancellations_are_counted() {
    let server = Server::start(&[&format!("m={LLAMA}"), "--max-queue", "128"]);
    let client = server.open(
        COMPLETIONS,
        &json!({"prompt": [9], "n": 128, "max_tokens": 2000, "ignore_eos": true}),
    );
    server.log_until("started");
    server.complete(json!({})).error(429, "full, at 128");
    server.complete(json!({"prompt": [[1], [2]], "n": 65})).error(400, "the queue holds 128");
    let [running, waiting] = read(&server, ["sequences_running", "sequences_waiting"]);
    assert!(running + waiting == 128 && waiting >= 32, "{running} {waiting}");
    drop(client);
    server.log_until("cancelled");
    assert_eq!(read(&server, ["requests_refused_total", "requests_cancelled_total"]), [1, 1]);
}

#[test]
fn preemptions_are_counted() {
    let server = Server::start(&[&format!("m={LLAMA}")]);
    server.manage("unload", "m").json();
    server.load(json!({"model": "m", "cache_cap": "2MiB"})).json();
    assert_eq!(read(&server, ["preemptions_total"]), [0]);
    server.complete(json!({"n": 32, "max_tokens": 400, "temperature": 1})).json();
    assert!(read(&server, ["preemptions_total"])[0] > 0);
}
