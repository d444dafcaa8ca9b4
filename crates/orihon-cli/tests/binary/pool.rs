//! Several models in one pool: who is awake, what they answer, and what they give back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::config_file::config;
use crate::server::{Server, serve};
use crate::support::{LLAMA, PATIENCE, Variant, fails};

fn prompt(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|position| (seed + position * position) % 400).collect()
}

/// A limit with room for one of the fixture's copies and a whole context, but not for two.
fn room_for_one() -> u64 {
    let server = Server::llama();
    server.scored("m", &prompt(0, 2040));
    server.committed() + server.memory()["models"][0]["weight_bytes"].as_u64().unwrap() / 2
}

/// Separate copies named `a`, `b` and `c`, with room for one.
fn crowded() -> (Server, [Variant; 3]) {
    let copies = [(); 3].map(|()| Variant::of(LLAMA));
    let named = ["a", "b", "c"].iter().zip(&copies);
    let mut command = serve(&[&format!("--memory-limit={}", room_for_one())]);
    command.args(named.map(|(name, copy)| format!("{name}={}", copy.path())));
    (Server::spawn(command), copies)
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn memory_has_the_shape_of_the_contract_and_two_names_share_their_weights() {
    let (a, b, copy) = (format!("a={LLAMA}"), format!("b={LLAMA}"), Variant::of(LLAMA));
    let memory = Server::start(&[&a, &b, "--memory-limit=256MiB"]).memory();
    let keys = |object: &Value| json!(Vec::from_iter(object.as_object().unwrap().keys()));
    assert_eq!(
        keys(&memory),
        json!(["limit_bytes", "committed_bytes", "host_bytes", "models", "unloading"])
    );
    assert_eq!(
        keys(&memory["models"][1]),
        json!(["name", "state", "weight_bytes", "cache_bytes", "host_bytes", "pinned"])
    );
    assert_eq!(memory["limit_bytes"], 256 << 20);
    let apart = Server::start(&[&a, &format!("b={}", copy.path())]).committed();
    let saved = apart - memory["committed_bytes"].as_u64().unwrap();
    assert!(saved > 0 && saved >= memory["models"][0]["weight_bytes"].as_u64().unwrap());
}

#[test]
fn more_models_than_fit_answer_interleaved_requests_as_each_does_alone() {
    let (alone, (server, _copies)) = (Server::llama(), crowded());
    assert_eq!(server.states(), "a awake, b asleep, c asleep");
    assert_eq!(server.listed(), json!(["a", "b", "c"]));
    let client = |first: u32| {
        for turn in first..first + 6 {
            let (name, prompt) = (["a", "b", "c"][turn as usize % 3], prompt(turn, 30 + 9 * turn));
            assert_eq!(server.scored(name, &prompt), alone.scored("m", &prompt));
            let memory = server.memory();
            assert!(memory["committed_bytes"].as_u64() <= memory["limit_bytes"].as_u64());
        }
    };
    thread::scope(|scope| (0..6).for_each(|first| _ = scope.spawn(move || client(first))));
    for name in ["a", "b", "c"] {
        server.manage("unload", name).json();
    }
    assert_eq!(server.committed(), 0);
}

#[test]
fn a_model_is_served_while_requests_to_another_keep_coming() {
    let ((server, _copies), served) = (crowded(), AtomicBool::new(false));
    let start = Instant::now();
    let keep_busy = || {
        while !served.load(Ordering::Relaxed) {
            assert!(start.elapsed() < PATIENCE, "b starves");
            server.complete(json!({"model": "a", "max_tokens": 100})).json();
        }
    };
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(keep_busy));
        (0..8).for_each(|_| _ = server.log_until("started"));
        let reply = server.complete(json!({"model": "b"}));
        served.store(true, Ordering::Relaxed);
        reply.json();
    });
    assert_eq!(server.manage("wake", "c").json()["state"], "awake");
}

#[test]
fn thirty_requests_to_a_pool_that_holds_two_finish_as_they_do_alone() {
    let (alone, (server, _copies)) = (Server::llama(), crowded());
    let ask = |seed| {
        let prompt = prompt(seed, 1000);
        assert_eq!(server.scored("a", &prompt), alone.scored("m", &prompt));
    };
    thread::scope(|scope| (0..30).for_each(|seed| _ = scope.spawn(move || ask(seed))));
}

#[test]
fn a_prefix_survives_sleep() {
    let server = Server::llama();
    let ask = || {
        let mut reply = server.complete(json!({"prompt": prompt(1, 1000), "logprobs": 5})).json();
        (reply["usage"]["prompt_tokens_details"]["cached_tokens"].take(), reply["choices"].take())
    };
    let (first, second) = (ask(), ask());
    assert!(first.0 == 0 && second.0.as_u64() > Some(900), "{second:?}");
    let awake = server.committed();
    let asleep = server.manage("sleep", "m").json();
    assert!(asleep["state"] == "asleep" && asleep["weight_bytes"] == 0, "{asleep}");
    assert!(server.committed() < awake);
    assert_eq!(server.manage("wake", "m").json()["state"], "awake");
    assert_eq!(ask(), second);
    server.manage("sleep", "m").json();
    assert_eq!((ask(), server.states()), (second, "m awake".into()));
}

#[test]
fn a_pinned_model_gets_its_room_first_and_never_sleeps() {
    let text = format!("[models.a]\nsource = '{LLAMA}'\n[models.b]\nsource = '.'\npinned = true");
    let ((_folder, option), limit) = (config(&text), format!("--memory-limit={}", room_for_one()));
    let server = Server::start(&[&option, "--sleep-idle=0.2"]);
    eventually("asleep", || server.states() == "a asleep, b awake");
    server.manage("sleep", "b").error(400, "b is pinned");
    assert_eq!(
        [0, 1].map(|index| server.memory()["models"][index]["pinned"].take()),
        [false, true]
    );

    fails(&mut serve(&[&option, &limit]), "are available beside the pinned models");
}

#[test]
fn a_bad_path_is_seen_before_a_pinned_model_loads() {
    let text = "[models.a]\nsource = '.'\npinned = true\n[models.b]\nsource = './absent'";
    let (_folder, option) = config(text);
    let log = fails(serve(&[&option]).env("ORIHON_LOG", "info"), "cannot load b").stderr;
    assert!(log.contains("opened a") && !log.contains("is awake"), "{log}");
}

#[test]
fn a_model_is_not_pinned_at_the_cost_of_another() {
    let (server, _copies) = crowded();
    server.manage("unload", "b").json();
    server.load(json!({"model": "b", "pinned": true})).error(503, "then a needs");
    server.complete(json!({"model": "a"})).json();
}

#[test]
fn idle_models_give_back_their_cache_and_their_weights() {
    let model = format!("m={LLAMA}");
    let server = Server::start(&[&model, "--cache-idle=2", "--host-memory=0"]);
    let cache = || server.memory()["models"][0]["cache_bytes"].as_u64().unwrap();
    let prompts: Vec<_> = (0..64).map(|seed| prompt(seed, 500)).collect();
    server.complete(json!({"prompt": prompts, "max_tokens": 1})).json();
    let busy = cache();
    assert!(busy >= 64 * 480 * 512, "{busy}");
    eventually("given back", || cache() <= busy / 4);
    assert_eq!(server.states(), "m awake");

    let server = Server::start(&[&model, "--sleep-idle=0.2", "--cache-idle=1e30"]);
    let expected = server.scored("m", &[9]);
    eventually("asleep", || server.states() == "m asleep");
    assert_eq!(server.scored("m", &[9]), expected);
}
