//! Clients that leave, a full queue, and stopping the server.

use serde_json::{Value, json};

use crate::server::{CHAT, COMPLETIONS, Server};

/// Far more work than any test lasts, and more output than a socket holds.
fn flood(stream: bool) -> Value {
    json!({"prompt": vec![[9]; 8], "n": 128, "max_tokens": 2000, "ignore_eos": true, "stream": stream})
}

#[test]
fn a_client_that_leaves_cancels_its_work() {
    let server = Server::llama();
    let messages = json!([{"role": "user", "content": "Hello"}]);
    for stream in [false, true] {
        let chat = json!({"messages": messages, "n": 128, "ignore_eos": true, "stream": stream});
        for (path, body, sequences) in [(COMPLETIONS, flood(stream), 1024), (CHAT, chat, 128)] {
            let client = server.open(path, &body);
            server.log_until("started");
            drop(client);
            server.log_until(&format!("cancelled {sequences} sequences"));
        }
    }
    server.complete(json!({})).json();
}

#[test]
fn a_full_queue_is_a_429_until_clients_leave() {
    let server = Server::llama();
    let clients = [true; 4].map(|stream| {
        let client = server.open(COMPLETIONS, &flood(stream));
        server.log_until("started");
        client
    });
    let refusal = server.complete(json!({}));
    assert_eq!(refusal.error(429, "queue")["type"], "rate_limit_error");
    assert_eq!(refusal.headers["retry-after"], "1");
    server.get("/health").json();
    for client in clients {
        drop(client);
        server.log_until("cancelled");
    }
    server.complete(json!({})).json();
}

#[test]
fn a_client_that_reads_nothing_stalls_nobody() {
    let server = Server::llama();
    let body = json!({"prompt": [9], "n": 8, "max_tokens": 2000, "logprobs": 20, "ignore_eos": true, "stream": true});
    let _unread = server.open(COMPLETIONS, &body);
    server.log_until("started");
    // They run side by side, so the first has been computed too when this one ends.
    let later = server.complete(json!({"prompt": [9], "max_tokens": 2000})).json();
    assert_eq!(later["usage"]["completion_tokens"], 2000);
    assert!(server.get("/metrics").text.contains("orihon_sequences_running{model=\"m\"} 0"));
}

#[cfg(unix)]
mod signals {
    use std::io::read_to_string;

    use super::*;

    #[test]
    fn a_signal_lets_running_requests_finish() {
        for name in ["INT", "TERM"] {
            let mut server = Server::llama();
            let body = json!({"prompt": [9], "n": 2, "max_tokens": 2000, "ignore_eos": true});
            let client = server.open(COMPLETIONS, &body);
            server.log_until("started");
            server.signal(name);
            assert!(read_to_string(client).unwrap().contains(r#""completion_tokens":4000"#));
            assert!(server.process.wait().unwrap().success());
        }
    }

    #[test]
    fn a_second_signal_cuts_them_off() {
        let mut server = Server::llama();
        let client = server.open(COMPLETIONS, &flood(false));
        server.log_until("started");
        server.signal("INT");
        server.log_until("stopping");
        server.signal("INT");
        assert!(read_to_string(client).unwrap().contains("the server is stopping"));
        assert!(server.process.wait().unwrap().success());
    }
}
