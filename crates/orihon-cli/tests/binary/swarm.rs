//! `keygen`, `worker`, and a server in front of workers that die.

use std::fs;
use std::io::read_to_string;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::{COMPLETIONS, Server};
use crate::support::{LLAMA, fails, on_cpu, orihon, succeeds};

struct Key(TempDir);

impl Key {
    fn new() -> Self {
        let key = Self(TempDir::new().unwrap());
        succeeds(&mut orihon(&["keygen", &key.path()]));
        key
    }

    fn path(&self) -> String {
        self.0.path().join("key").display().to_string()
    }

    fn command(&self, args: &[&str]) -> Command {
        on_cpu(&[args, &["--swarm-key", &self.path()]].concat())
    }

    fn worker(&self, layers: &str, peer: Option<&Server>) -> Server {
        let mut command = self.command(&["worker", LLAMA, "--port", "0", "--layers", layers]);
        command.args(peer.iter().flat_map(|peer| ["--peer", &peer.address]));
        Server::spawn_until(command, "serving layers")
    }

    fn front(&self, peer: &Server) -> Server {
        Server::spawn(self.command(&[
            "serve",
            &format!("m={LLAMA}"),
            "--port",
            "0",
            "--peer",
            &peer.address,
        ]))
    }
}

#[test]
fn a_key_is_private_and_never_overwritten() {
    let key = Key::new();
    let text = fs::read_to_string(key.path()).unwrap();
    assert_eq!(fs::metadata(key.path()).unwrap().permissions().mode() & 0o777, 0o600);
    fails(&mut orihon(&["keygen", &key.path()]), "exists");
    assert_eq!(fs::read_to_string(key.path()).unwrap(), text);
    assert_ne!(fs::read_to_string(Key::new().path()).unwrap(), text);
}

#[test]
fn bad_options_are_refused() {
    let key = Key::new();
    let first = key.worker("0..1", None);
    let port = first.address.rsplit_once(':').unwrap().1;
    let gemma = format!("{LLAMA}/../gemma4");
    for (args, cause) in [
        (&["worker", LLAMA, "--layers", "1-2"][..], "A..B"),
        (&["worker", LLAMA, "--port", "0", "--layers", "1..9"], "no layers 1..9"),
        (&["worker", &gemma, "--port", "0", "--layers", "0..1"], "cannot be cut at layer 1"),
        (&["worker", LLAMA, "--port", port], "a port of its own"),
        (&["worker", LLAMA, "--port", "0", "--peer", "127.0.0.1"], "HOST:PORT"),
        (&["worker", LLAMA, "--port", "0", "--memory-limit", "1MiB"], "needs at least"),
        (&["serve", LLAMA, "--port", "0"], "one worker at least"),
        (
            &["serve", LLAMA, "--port", "0", "--peer", &first.address, "--kv-type", "f32"],
            "settings of the workers",
        ),
    ] {
        fails(&mut key.command(args), cause);
    }
    fails(&mut orihon(&["worker", LLAMA]), "--swarm-key");
    fails(&mut orihon(&["serve", LLAMA, "--peer", &first.address]), "--swarm-key");
    fails(
        &mut orihon(&["worker", LLAMA, "--swarm-key", &format!("{LLAMA}/config.json")]),
        "no swarm key",
    );
}

#[test]
fn a_new_front_answers_its_first_request() {
    let key = Key::new();
    let first = key.worker("0..1", None);
    let _second = key.worker("1..2", Some(&first));
    key.front(&first).complete(json!({})).json();
}

#[test]
fn health_names_the_missing_layers_and_answers_outlive_a_dead_and_a_frozen_worker() {
    let (key, alone) = (Key::new(), Server::llama());
    let first = key.worker("0..1", None);
    let front = key.front(&first);
    front.get("/health").error(503, "no worker has layers 1..2");
    front.complete(json!({})).error(503, "no worker has layers 1..2");
    let spares = [0; 3].map(|_| key.worker("1..2", Some(&first)));
    spares.iter().for_each(|_| _ = front.log_until("has layers 1..2"));
    front.get("/health").json();

    let body = json!({"prompt": [9], "n": 8, "max_tokens": 1000, "ignore_eos": true, "seed": 1, "temperature": 2});
    let expected = alone.post(COMPLETIONS, &body).json()["choices"].take();
    front.complete(json!({})).json();
    let mut chain = front.log_until("the chain is");
    for signal in ["KILL", "STOP"] {
        front.log_until("finished");
        let client = front.open(COMPLETIONS, &body);
        front.log_until("started");
        spares
            .iter()
            .find(|spare| chain.trim_end().ends_with(&spare.address))
            .unwrap()
            .signal(signal);
        front.log_until("starts over");
        chain = front.log_until("the chain is");
        let reply = read_to_string(client).unwrap();
        let reply: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        assert!(reply["choices"] == expected, "after {signal}");
    }
}

#[test]
fn two_devices_answer_as_one() {
    let answer = |device| {
        succeeds(&mut orihon(&[
            "run",
            LLAMA,
            "Hi",
            "--seed",
            "1",
            "--max-tokens",
            "20",
            "--device",
            device,
        ]))
        .stdout
    };
    assert_eq!(answer("cpu,cpu"), answer("cpu"));
}
