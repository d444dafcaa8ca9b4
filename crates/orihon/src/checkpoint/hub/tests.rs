use std::path::{Path, PathBuf};
use std::sync::{Barrier, Mutex};
use std::{fs, thread};

use super::mock::{COMMIT, MockHub, State, TOKEN};
use super::transfer::sha256;
use super::*;
use crate::checkpoint::scratch::{self, assert_refused};
use crate::checkpoint::{Checkpoint, WEIGHTS, Weights};

const ID: &str = "org/model";

fn pull(hub: &MockHub) -> Result<Weights> {
    hub.open(ID, &|_| {})?.weights()
}

fn pull_with(settings: Settings) -> Result<Weights> {
    Checkpoint::open_in(ID, &settings, Fetch::Missing, &|_| {})?.weights()
}

fn in_snapshot(hub: &MockHub, name: &str) -> PathBuf {
    hub.cached(&format!("snapshots/{COMMIT}/{name}"))
}

fn weights_etag(hub: &MockHub) -> String {
    sha256(&hub.files.path(WEIGHTS)).unwrap()
}

/// Asserts that the weights arrived intact, and returns their size.
#[track_caller]
fn arrived(hub: &MockHub) -> usize {
    let expected = hub.files.read(WEIGHTS);
    assert!(fs::read(in_snapshot(hub, WEIGHTS)).unwrap() == expected);
    expected.len()
}

#[test]
fn a_download_has_the_layout_of_the_python_library() {
    let hub = MockHub::serving("qwen3");
    let reports = Mutex::new(Vec::new());
    let note = |download: &Download| reports.lock().unwrap().push(download.clone());
    hub.open(ID, &note).unwrap().weights().unwrap();
    let size = arrived(&hub) as u64;
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    assert!(hub.cached(&format!(".no_exist/{COMMIT}/special_tokens_map.json")).is_file());
    if cfg!(unix) {
        let target = fs::read_link(in_snapshot(&hub, WEIGHTS)).unwrap();
        assert_eq!(target, Path::new("../../blobs").join(weights_etag(&hub)));
    }
    let reports = reports.into_inner().unwrap();
    assert_eq!(reports[0].file(), CONFIG);
    let of_weights = reports.iter().filter(|report| report.file() == WEIGHTS);
    assert!(of_weights.clone().all(|report| report.total_bytes() == Some(size)));
    let done: Vec<_> = of_weights.map(Download::done_bytes).collect();
    assert!(done.is_sorted_by(|a, b| a < b) && done.len() > 2 && done.ends_with(&[size]));
    assert!(scratch::open(hub.cached("")).unwrap().weights().is_ok());
}

#[test]
fn only_the_indexed_weights_are_fetched_and_only_when_they_are_used() {
    let hub = MockHub::serving("llama");
    hub.files.write("consolidated.safetensors", "junk");
    let checkpoint = hub.open(ID, &|_| {}).unwrap();
    assert_eq!(hub.state().weight_bytes_sent, 0);
    checkpoint.weights().unwrap();
    let shards = [1, 2].map(|i| hub.files.read(&format!("model-0000{i}-of-00002.safetensors")));
    assert_eq!(hub.state().weight_bytes_sent, shards.concat().len());
    assert!(!in_snapshot(&hub, "expected.json").exists());
}

#[test]
fn a_complete_model_opens_without_a_request() {
    for fixture in ["qwen3", "llama"] {
        let hub = MockHub::serving(fixture);
        pull(&hub).unwrap();
        // Python's snapshot_download leaves no such notes.
        fs::remove_dir_all(hub.cached(".no_exist")).unwrap();
        hub.state().requests = 0;
        pull(&hub).unwrap();
        hub.open(&format!("{ID}@{COMMIT}"), &|_| {}).unwrap().weights().unwrap();
        assert_eq!(hub.state().requests, 0);
    }
}

#[test]
fn files_that_the_hub_lacks_are_asked_for_once() {
    let hub = MockHub::serving("qwen3");
    hub.files.remove(TEMPLATE).remove(GENERATION_CONFIG);
    pull(&hub).unwrap();
    hub.state().requests = 0;
    pull(&hub).unwrap();
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn a_partial_snapshot_is_completed_or_used_as_it_is_when_the_hub_is_down() {
    let hub = MockHub::serving("qwen3");
    pull(&hub).unwrap();
    fs::remove_file(in_snapshot(&hub, TEMPLATE)).unwrap();
    let has_template = || hub.open(ID, &|_| {}).unwrap().chat_template().unwrap().is_some();
    hub.state().down = true;
    assert!(!has_template());
    hub.state().down = false;
    assert!(has_template());

    fs::remove_file(hub.cached("blobs").join(weights_etag(&hub))).unwrap();
    hub.state().down = true;
    assert_refused(pull(&hub), &["503", "try again"]);
    hub.state().down = false;
    pull(&hub).unwrap();
    arrived(&hub);
}

#[test]
fn offline_mode_makes_no_request() {
    let hub = MockHub::serving("qwen3");
    let offline = || pull_with(Settings { offline: true, ..hub.settings() });
    assert_refused(offline(), &["is not in the cache", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.state().requests, 0);
    let checkpoint = hub.open(ID, &|_| {}).unwrap();
    assert_refused(offline(), &["is incomplete in the cache"]);
    checkpoint.weights().unwrap();
    offline().unwrap();
}

#[test]
fn a_broken_download_resumes_in_the_same_run_and_in_the_next() {
    let hub = MockHub::serving("qwen3");
    hub.state().piece = Some(50_000);
    hub.state().allowance = Some(320_000);
    assert_refused(pull(&hub), &[WEIGHTS, "run again to resume"]);
    assert!(!in_snapshot(&hub, WEIGHTS).exists());
    hub.state().allowance = None;
    pull(&hub).unwrap();
    assert_eq!(hub.state().weight_bytes_sent, arrived(&hub));
}

#[test]
fn a_leftover_that_cannot_be_continued_is_replaced() {
    let with_leftover = |length| {
        let hub = MockHub::serving("qwen3");
        hub.open(ID, &|_| {}).unwrap();
        let partial = hub.cached(&format!("blobs/{}.incomplete", weights_etag(&hub)));
        fs::write(partial, vec![1; length]).unwrap();
        hub
    };
    let (no_ranges, too_long, damaged) = [1000, 1 << 20, 1000].map(with_leftover).into();
    no_ranges.state().ignores_ranges = true;
    let mirror = with_leftover(1000);
    mirror.state().is_mirror = true;
    for hub in [&damaged, &mirror] {
        assert_refused(pull(hub), &[WEIGHTS, "damaged"]);
    }
    for hub in [no_ranges, too_long, damaged, mirror] {
        pull(&hub).unwrap();
        arrived(&hub);
    }
}

#[test]
fn a_large_file_comes_in_spans_unless_the_hub_has_none() {
    for ignores_ranges in [false, true] {
        let hub = MockHub::serving("qwen3");
        hub.open(ID, &|_| {}).unwrap();
        *hub.state() = State { ignores_ranges, ..State::default() };
        pull_with(Settings { large_bytes: 100_000, ..hub.settings() }).unwrap();
        let size = arrived(&hub);
        let spans = if ignores_ranges { 1 } else { size.div_ceil(100_000) };
        // The list and the file's description, and a redirect for each span.
        let State { requests, weight_bytes_sent, .. } = *hub.state();
        assert_eq!((requests, weight_bytes_sent), (2 + 2 * spans, size));
    }
}

#[test]
fn a_busy_hub_is_asked_again_unless_it_names_too_long_a_wait() {
    let hub = MockHub::serving("qwen3");
    for headers in ["ratelimit: \"api\";r=0;t=9000\r\n", "retry-after: 9000\r\n"] {
        hub.state().refusals = vec![(429, headers)];
        assert_refused(pull(&hub), &["429", "try again later"]);
    }
    hub.state().refusals = vec![(403, "x-error-message: It is disabled\r\n")];
    assert_refused(pull(&hub), &["It is disabled"]);
    hub.state().refusals =
        vec![(408, ""), (429, "retry-after: 0\r\n"), (503, "ratelimit: \"api\";r=7;t=9000\r\n")];
    pull(&hub).unwrap();
}

#[test]
fn downloads_at_the_same_time_share_one_transfer() {
    let hub = MockHub::serving("qwen3");
    hub.state().piece = Some(100_000);
    let start = Barrier::new(4);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                start.wait();
                pull(&hub).unwrap();
            });
        }
    });
    assert_eq!(hub.state().weight_bytes_sent, arrived(&hub));
}

#[test]
fn refusals_say_what_to_do() {
    let hub = MockHub::serving("qwen3");
    let words = ["no file or folder \"models/typo\"", "has no model models/typo", "HF_TOKEN"];
    assert_refused(hub.open("models/typo", &|_| {}), &words);
    assert_refused(hub.open("org/model@v9", &|_| {}), &["no branch, tag or commit v9"]);
    assert_eq!(fs::read_dir(hub.cache.path()).unwrap().count(), 0);

    hub.state().gated = true;
    let with_token =
        |token: &str| pull_with(Settings { token: Some(token.into()), ..hub.settings() });
    assert_refused(pull(&hub), &["is gated: accept its terms", "set HF_TOKEN"]);
    assert_refused(with_token("hf_other"), &["is gated", "check that your token"]);
    with_token(TOKEN).unwrap();

    let hub = MockHub::serving("qwen3");
    hub.files.remove(WEIGHTS).write("pytorch_model.bin", "");
    assert_refused(pull(&hub), &["org/model has no model.safetensors", "pickle"]);
}

#[test]
fn a_revision_may_have_slashes_but_no_id_leaves_the_cache() {
    let hub = MockHub::serving("qwen3");
    hub.open("org/model@refs/pr/1", &|_| {}).unwrap();
    assert_eq!(fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), COMMIT);
    for text in ["hf.co/a/b:Q8_0", "https://huggingface.co/a/b:Q8_0"] {
        assert_eq!(RepoId::parse(text).unwrap(), RepoId::parse("a/b:Q8_0").unwrap());
    }
    for text in ["model", "a/b/c", "./a", "../a", "/a", "a/b@", "a/b@../c", "a--b/c", "a/b c"] {
        assert_eq!(RepoId::parse(text), None, "{text}");
    }
}

#[test]
fn variables_mean_what_they_mean_in_python() {
    let home = tempfile::tempdir().unwrap();
    let read = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        Settings::from_variables(lookup, Some(home.path().into()))
    };
    let plain = read(&[("HF_HOME", ""), ("HF_HUB_OFFLINE", "0")]).unwrap();
    assert_eq!(plain.cache, home.path().join(".cache/huggingface/hub"));
    assert_eq!(
        (&*plain.endpoint, plain.token, plain.offline),
        ("https://huggingface.co", None, false)
    );
    assert_eq!(read(&[("XDG_CACHE_HOME", "/x")]).unwrap().cache, Path::new("/x/huggingface/hub"));

    fs::write(home.path().join("token"), "hf_file\r\n").unwrap();
    let moved = read(&[("HF_HOME", "~"), ("HF_HUB_OFFLINE", "True")]).unwrap();
    assert_eq!(moved.cache, home.path().join("hub"));
    assert_eq!((moved.token.as_deref(), moved.offline), (Some("hf_file"), true));

    let set = [("HF_HOME", "~"), ("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "t"), ("HF_ENDPOINT", "e/")];
    let set = read(&set).unwrap();
    assert_eq!(
        (&*set.cache, set.token.as_deref(), &*set.endpoint),
        (Path::new("/c"), Some("t"), "e")
    );
    let withheld = read(&[("HF_TOKEN", "t"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).unwrap();
    assert_eq!(withheld.token, None);
    assert_refused(read(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]), &["HF_HUB_DOWNLOAD_TIMEOUT"]);
}

#[cfg(unix)]
#[test]
fn a_cached_model_opens_without_a_write() {
    use std::process::Command;
    let hub = MockHub::serving("llama");
    pull(&hub).unwrap();
    // Permissions would not stop a test that runs as root, so the times are compared instead.
    let find = |args: &[&str]| Command::new("find").arg(hub.cache.path()).args(args).output();
    let aged = find(&["-exec", "touch", "-h", "-t", "200001010000", "{}", "+"]).unwrap();
    assert!(aged.status.success());
    pull(&hub).unwrap();
    assert_eq!(find(&["-mtime", "-1"]).unwrap().stdout, b"");
}
