//! `/models/load` and `/models/unload`, and who may use them.

use std::io::read_to_string;
use std::net::TcpListener;
use std::{fs, thread, time};

use serde_json::json;

use crate::config_file::config;
use crate::server::{COMPLETIONS, Server, merged, serve};
use crate::support::{LLAMA, QWEN3, Variant};

fn allowing() -> Server {
    Server::start(&[&format!("m={LLAMA}"), "--allow-load", "--memory-limit=256MiB"])
}

#[test]
fn a_new_source_comes_and_goes_with_its_memory() {
    let server = allowing();
    let before = server.memory();
    let body = json!({"model": "q", "source": QWEN3, "aliases": ["r"], "top_k": null});
    for _ in 0..2 {
        assert_eq!(server.load(body.clone()).json()["state"], "awake");
    }
    assert_eq!(server.listed(), json!(["m", "q", "r"]));
    assert_eq!(server.scored("r", &[9]), Server::start(&[QWEN3]).scored(QWEN3, &[9]));
    assert_eq!(server.manage("unload", "r").json(), json!({"name": "q", "state": "unloaded"}));
    assert_eq!(server.memory(), before);
    server.manage("load", "q").error(404, "give its source");
}

#[test]
fn without_allow_load_only_a_configured_model_can_come_back() {
    let server = Server::llama();
    let expected = server.scored("m", &[9]);
    server.manage("unload", "m").json();
    assert_eq!((server.listed(), server.committed()), (json!([]), 0));
    server.complete(json!({})).error(404, "was unloaded");
    for (body, key) in [
        (json!({"model": "n", "source": LLAMA}), "source"),
        (json!({"model": "m", "source": QWEN3}), "source"),
        (json!({"model": "m", "chat_template": "own.jinja"}), "chat_template"),
        (json!({"model": "m", "tokenizer": LLAMA}), "tokenizer"),
        (json!({"model": "m", "speculate": QWEN3}), "speculate"),
    ] {
        assert_eq!(server.load(body).error(403, "--allow-load")["param"], key);
    }
    for (body, context) in [
        (json!({"model": "m", "source": LLAMA, "max_context": 50}), 50),
        (json!({"model": "m"}), 2048),
    ] {
        server.load(body).json();
        assert_eq!(server.get("/v1/models/m").json()["max_model_len"], context);
        assert_eq!(server.scored("m", &[9]), expected);
        server.manage("unload", "m").json();
    }
}

#[test]
fn a_load_may_repeat_the_config_file_spell_out_defaults_or_use_an_alias() {
    let (_folder, option) = config(
        "[models.m]\nsource = '.'\ntokenizer = 'tokenizer.json'\naliases = ['n']\n\
         max_context = 99\nquantize = 'q4_0'",
    );
    let server = Server::start(&[&option]);
    let quantised = server.scored("m", &[9]);
    for body in [
        json!({"model": "m", "source": ".", "tokenizer": "./tokenizer.json"}),
        json!({"model": "n", "pinned": false, "cache_floor": 0}),
    ] {
        server.load(body.clone()).json();
        server.manage("unload", "m").json();
        assert_eq!(server.load(body).json()["name"], "m");
        assert_eq!(server.get("/v1/models/m").json()["max_model_len"], 99);
        assert_eq!(server.scored("m", &[9]), quantised);
    }
    server.manage("unload", "m").json();
    server.load(json!({"model": "m", "quantize": "none"})).json();
    assert_eq!(server.scored("m", &[9]), Server::llama().scored("m", &[9]));
}

#[test]
fn a_load_opens_files_again_that_were_written() {
    let copy = Variant::of(QWEN3);
    let server = Server::start(&[&format!("m={}", copy.path())]);
    let expected = server.scored("m", &[9]);
    server.manage("sleep", "m").json();
    let file = fs::File::options().write(true).open(format!("{}/model.safetensors", copy.path()));
    file.unwrap().set_modified(time::UNIX_EPOCH).unwrap();
    server.complete(json!({})).error(500, "load it again");
    assert_eq!(server.manage("load", "m").json()["state"], "awake");
    assert_eq!((server.scored("m", &[9]), server.listed()), (expected, json!(["m"])));
}

#[test]
fn identical_loads_at_once_all_succeed() {
    let server = Server::llama();
    for _ in 0..10 {
        server.manage("unload", "m").json();
        let load = || server.manage("load", "m").json();
        thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(load)));
    }
}

#[test]
fn the_context_of_the_command_line_is_a_ceiling() {
    let server = Server::start(&[&format!("m={LLAMA}"), "--max-context=4096"]);
    assert_eq!(server.get("/v1/models/m").json()["max_model_len"], 2048);
}

#[test]
fn a_failed_load_changes_nothing() {
    let server = allowing();
    let cut = Variant::of(QWEN3).edit("model.safetensors", |bytes| bytes.truncate(9000));
    let before = (server.memory(), server.listed());
    for (changes, status, cause) in [
        (json!({"model": null}), 400, "model is required"),
        (json!({"model": ""}), 400, "may not be empty"),
        (json!({"source": "./no/such/folder"}), 400, "no/such/folder"),
        (json!({"source": cut.path()}), 400, "model.safetensors"),
        (json!({"source": "random:llama-3-8b"}), 503, "256.0 MiB"),
        (json!({"cache_floor": "1GiB", "pinned": true}), 503, "256.0 MiB"),
        (json!({"pined": true}), 400, "pined is not valid"),
        (json!({"kv_type": "f7"}), 400, "kv_type is not valid"),
        (json!({"aliases": "r"}), 400, "aliases is not valid"),
        (json!({"cache_cap": 0.5}), 400, "cache_cap is not valid"),
        (json!({"min_p": 2}), 400, "min_p must be"),
        (json!({"max_context": 9999}), 400, "context"),
        (json!({"aliases": ["m"]}), 409, "two models are named"),
        (json!({"model": "m"}), 409, "unload it first"),
    ] {
        server.load(merged(json!({"model": "q", "source": QWEN3}), changes)).error(status, cause);
        assert_eq!((server.memory(), server.listed()), before, "{cause}");
    }
    server.load(json!({"model": "q", "source": QWEN3})).json();
}

#[test]
fn unloading_lets_running_requests_finish() {
    let server = Server::llama();
    let body = json!({"prompt": [9], "n": 4, "max_tokens": 2000, "ignore_eos": true});
    let client = server.open(COMPLETIONS, &body);
    server.log_until("started");
    server.manage("unload", "m").json();
    assert!(!server.log_until("unloading").contains("finished 4"));
    assert_eq!(server.memory()["unloading"][0]["name"], "m");
    server.complete(json!({})).error(404, "was unloaded");
    assert!(read_to_string(client).unwrap().contains(r#""completion_tokens":8000"#));
    assert_eq!(server.committed(), 0);
}

#[test]
fn each_route_needs_a_known_model() {
    let server = allowing();
    for action in ["load", "unload", "sleep", "wake"] {
        let path = format!("/models/{action}");
        assert_eq!(server.manage(action, "n").error(404, "\"n\"")["code"], "model_not_found");
        server.post(&path, &json!({})).error(400, "model is required");
        server.get(&path).error(405, "GET");
    }
    assert_eq!(server.states(), "m awake");
}

#[test]
fn stalled_downloads_keep_nobody_else_waiting() {
    let (cache, hub) = (Variant::of(LLAMA), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = serve(&[&format!("m={LLAMA}"), "--allow-load"]);
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    command.env("HF_HUB_CACHE", cache.path()).env_remove("HF_HUB_OFFLINE").env("NO_PROXY", "*");
    let server = Server::spawn(command);
    let stall = |index| {
        let body = json!({"model": format!("n{index}"), "source": format!("org/n{index}")});
        (server.open("/models/load", &body), hub.accept().unwrap())
    };
    let stalled: Vec<_> = (0..12).map(stall).collect();
    server.chat(json!({})).json();
    assert_eq!(server.states(), "m awake");
    for (client, _) in stalled {
        client.set_nonblocking(true).unwrap();
        assert!(client.peek(&mut [0]).is_err(), "a load had ended");
    }
}
