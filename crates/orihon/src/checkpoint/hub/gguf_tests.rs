//! GGUF repositories, pulling, and the list of what is in the cache.

use std::fs;

use serde_json::json;

use super::mock::{COMMIT, MockHub, NEWER_COMMIT, State, TOKEN};
use super::*;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::inventory::models_in;
use crate::checkpoint::scratch::{Draft, assert_refused, write_parts};

/// Like many such repositories, it keeps the original's config.json.
fn hub_of_two() -> MockHub {
    let hub = MockHub::serving("llama_legacy");
    hub.files.remove(WEIGHTS).write("mmproj-F16.gguf", "junk");
    hub.files.write("m-Q4_K_M.gguf", Draft::of("qwen3").bytes());
    write_parts(&Draft::of("qwen2").split(), &hub.files.path(""), "m-Q8_0");
    hub
}

fn family(source: &str, settings: &Settings, fetch: Fetch) -> Result<String> {
    let checkpoint = Checkpoint::open_in(source, settings, fetch, &|_| {})?;
    checkpoint.weights()?;
    Ok(checkpoint.config().get("model_type")?.unwrap())
}

fn load(hub: &MockHub, source: &str) -> Result<String> {
    family(source, &hub.settings(), Fetch::Missing)
}

#[test]
fn only_the_chosen_quantisation_is_fetched_and_then_opens_without_a_request() {
    let hub = hub_of_two();
    assert_refused(load(&hub, "org/model"), &["org/model:Q4_K_M\n  org/model:Q8_0"]);
    assert_refused(load(&hub, "org/model:F16"), &["org/model has no F16"]);
    assert_eq!(load(&hub, "org/model:q4_k_m").unwrap(), "qwen3");
    assert_eq!(hub.state().weight_bytes_sent, hub.files.read("m-Q4_K_M.gguf").len());
    let offline = Settings { offline: true, ..hub.settings() };
    let absent = family("org/model:Q8_0", &offline, Fetch::Missing);
    assert_refused(absent, &["org/model:Q8_0 is incomplete in the cache"]);
    assert_eq!(load(&hub, "org/model:Q8_0").unwrap(), "qwen2");
    hub.state().requests = 0;
    for source in ["org/model:Q8_0", "org/model:Q8_0@main", &format!("org/model@{COMMIT}:Q8_0")] {
        assert_eq!(load(&hub, source).unwrap(), "qwen2");
    }
    assert_eq!(hub.state().requests, 0);
    for text in ["a/b:", "a/b:Q@", "a/b@x:Q@y", "a/b:Q@../c"] {
        assert_eq!(RepoId::parse(text), None, "{text}");
    }
}

#[test]
fn a_bare_id_means_the_safetensors_or_else_the_only_file() {
    let hub = MockHub::serving("llama_legacy");
    hub.files.write("m-Q8_0.gguf", Draft::of("qwen3").bytes());
    assert_eq!(load(&hub, "org/model:Q8_0").unwrap(), "qwen3");
    assert_eq!(load(&hub, "org/model").unwrap(), "llama");

    let hub = MockHub::serving("llama_legacy");
    hub.files.remove(WEIGHTS).write("m-Q8_0.gguf", Draft::of("qwen3").bytes());
    assert_eq!(load(&hub, "org/model").unwrap(), "qwen3");
    hub.state().requests = 0;
    assert_eq!((load(&hub, "org/model").unwrap().as_str(), hub.state().requests), ("qwen3", 0));
}

#[test]
fn describing_fetches_no_weights_and_says_how_to() {
    for (hub, source) in
        [(hub_of_two(), "org/model:Q4_K_M"), (MockHub::serving("llama"), "org/model")]
    {
        let describe = || family(source, &hub.settings(), Fetch::NoWeights);
        assert_refused(
            describe(),
            &["KiB) is not on this disk", &format!("`orihon pull {source}`")],
        );
        assert_eq!(hub.state().weight_bytes_sent, 0);
        load(&hub, source).unwrap();
        describe().unwrap();
    }
}

#[test]
fn a_large_file_of_an_unknown_family_is_refused_by_its_header() {
    let hub = hub_of_two();
    let unknown = Draft::of("qwen3").set(json!({"general.architecture": "rwkv9"})).bytes();
    hub.files.write("m-Q2_K.gguf", &unknown);
    let settings = Settings { large_bytes: 100_000, ..hub.settings() };
    assert_refused(family("org/model:Q2_K", &settings, Fetch::Missing), &["rwkv9"]);
    assert!(hub.state().weight_bytes_sent < unknown.len() / 2);
    hub.state().weights_described = 0;
    assert_eq!(family("org/model:Q4_K_M", &settings, Fetch::Missing).unwrap(), "qwen3");
    assert_eq!(hub.state().weights_described, 1);
}

#[test]
fn a_worker_takes_the_whole_file_of_an_older_commit() {
    let hub = hub_of_two();
    load(&hub, "org/model:Q4_K_M").unwrap();
    fs::remove_file(hub.cached("refs/main")).unwrap();
    *hub.state() = State { moved_on: true, ..State::default() };
    hub.open_in_pieces("org/model:Q4_K_M").unwrap();
    assert_eq!(hub.state().weight_bytes_sent, 0);
}

#[test]
fn a_pull_resumes_and_says_how_to_log_in() {
    let hub = hub_of_two();
    let settings = Settings { token: Some(TOKEN.into()), ..hub.settings() };
    let pull = |settings| family("org/model:Q4_K_M", settings, Fetch::Newest);
    hub.state().gated = true;
    let anonymous = hub.settings();
    assert_refused(pull(&anonymous), &["is gated", "hf auth login"]);
    hub.state().allowance = Some(200_000);
    assert_refused(pull(&settings), &["m-Q4_K_M.gguf", "run again to resume"]);
    hub.state().allowance = None;
    pull(&settings).unwrap();
    assert_eq!(hub.state().weight_bytes_sent, hub.files.read("m-Q4_K_M.gguf").len());
}

#[test]
fn only_a_pull_picks_up_a_newer_main_and_it_needs_the_hub() {
    let (hub, source) = (hub_of_two(), "org/model:Q4_K_M");
    let pull = |source| family(source, &hub.settings(), Fetch::Newest);
    load(&hub, source).unwrap();
    hub.files.write("m-Q4_K_M.gguf", Draft::of("llama").bytes());
    hub.state().moved_on = true;
    hub.state().allowance = Some(1000);
    assert_refused(pull(source), &["run again to resume"]);
    assert_refused(load(&hub, "org/model:typo"), &["has no typo"]);
    hub.state().allowance = None;
    assert_eq!(load(&hub, source).unwrap(), "qwen3");
    assert_eq!([pull(source).unwrap(), load(&hub, source).unwrap()], ["llama"; 2]);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), NEWER_COMMIT);
    let sources = models_in(&hub.settings()).unwrap().into_iter().map(|model| model.source);
    assert_eq!(Vec::from_iter(sources), [source, &format!("org/model@{COMMIT}:Q4_K_M")]);

    hub.state().down = true;
    assert_refused(pull(source), &["503"]);
    let offline = Settings { offline: true, ..hub.settings() };
    assert_refused(family(source, &offline, Fetch::Newest), &["unset HF_HUB_OFFLINE"]);
    assert_refused(pull("ollama:m"), &["is not a hub id"]);
}

#[test]
fn the_list_has_complete_models_under_names_that_open_them() {
    let hub = hub_of_two();
    hub.files
        .write(WEIGHTS, fs::read(crate::testing::fixture("llama_legacy").join(WEIGHTS)).unwrap());
    assert_eq!(models_in(&hub.settings()).unwrap(), []);
    for source in ["org/model", "org/model:Q4_K_M", "org/model:Q8_0"] {
        load(&hub, source).unwrap();
    }
    fs::remove_file(hub.cached(&format!("snapshots/{COMMIT}/m-Q8_0-00002-of-00003.gguf"))).unwrap();
    let models = models_in(&hub.settings()).unwrap();
    let rows = models.iter().map(|model| (&*model.source, model.format, model.bytes as usize));
    let [plain, file] = [WEIGHTS, "m-Q4_K_M.gguf"].map(|name| hub.files.read(name).len());
    let expected = [("org/model", "safetensors", plain), ("org/model:Q4_K_M", "GGUF", file)];
    assert_eq!(Vec::from_iter(rows), expected);
}
