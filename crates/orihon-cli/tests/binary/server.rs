//! A running `orihon serve`, and a client for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

use crate::support::{LLAMA, PATIENCE, on_cpu};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

pub struct Server {
    pub process: Child,
    pub address: String,
    log: Mutex<Receiver<String>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Server {
    /// Serves the Llama fixture as `m`.
    pub fn llama() -> Self {
        Self::start(&[&format!("m={LLAMA}")])
    }

    pub fn start(args: &[&str]) -> Self {
        Self::spawn(serve(args))
    }

    pub fn spawn(command: Command) -> Self {
        Self::spawn_until(command, "listening on http://")
    }

    /// Waits for the line of the log that has `announcement`, and ends with the address.
    pub fn spawn_until(mut command: Command, announcement: &str) -> Self {
        command.env("ORIHON_LOG", "orihon=debug").stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let (sender, log) = mpsc::channel();
        thread::spawn(move || lines.for_each(|line| _ = sender.send(line)));
        let mut server = Self { process, address: String::new(), log: log.into() };
        let log = server.log_until(announcement);
        server.address = log.trim_end().rsplit_once(['/', ' ']).unwrap().1.into();
        server
    }

    /// Waits for a line of the log, and returns all since the last call.
    #[track_caller]
    pub fn log_until(&self, part: &str) -> String {
        let mut log = String::new();
        while !log.contains(part) {
            match self.log.lock().unwrap().recv_timeout(PATIENCE) {
                Ok(line) => log += &(line + "\n"),
                Err(error) => panic!("{error} before {part:?} came in:\n{log}"),
            }
        }
        log
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        self.send_with(&[], method, path, body)
    }

    pub fn send_with(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: &[u8],
    ) -> Reply {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent: Agent = config.timeout_global(Some(PATIENCE)).build().into();
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        let text = body.read_to_string().unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, text }
    }

    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        crate::support::succeeds(Command::new("sh").args(["-c", &kill]));
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    /// A short greedy completion, with these fields changed.
    pub fn complete(&self, changes: Value) -> Reply {
        self.post(COMPLETIONS, &short_request(json!({"prompt": "Hello"}), changes))
    }

    /// The same for a chat.
    pub fn chat(&self, changes: Value) -> Reply {
        let messages = json!({"messages": [{"role": "user", "content": "Hello"}]});
        self.post(CHAT, &short_request(messages, changes))
    }

    /// The same for the model `name`, with logprobs. Returns the choice.
    #[track_caller]
    pub fn scored(&self, name: &str, prompt: &[u32]) -> Value {
        self.complete(json!({"model": name, "prompt": prompt, "logprobs": 2})).first_choice()
    }

    /// Posts to `/models/ACTION`.
    pub fn manage(&self, action: &str, name: &str) -> Reply {
        self.post(&format!("/models/{action}"), &json!({"model": name}))
    }

    pub fn load(&self, body: Value) -> Reply {
        self.post("/models/load", &body)
    }

    pub fn memory(&self) -> Value {
        self.get("/memory").json()
    }

    pub fn committed(&self) -> u64 {
        self.memory()["committed_bytes"].as_u64().unwrap()
    }

    /// As in `a awake, b asleep`.
    pub fn states(&self) -> String {
        let words = |model: &Value| ["name", "state"].map(|k| model[k].as_str().unwrap()).join(" ");
        Vec::from_iter(self.memory()["models"].as_array().unwrap().iter().map(words)).join(", ")
    }

    pub fn listed(&self) -> Value {
        let list = self.get("/v1/models").json();
        list["data"].as_array().unwrap().iter().map(|card| card["id"].clone()).collect()
    }

    /// Sends a request and reads nothing.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = format!("POST {path} HTTP/1.1\r\nHost: {}\r\nConnection: close", self.address);
        write!(socket, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }
}

pub fn serve(args: &[&str]) -> Command {
    on_cpu(&[&["serve", "--port", "0"], args].concat())
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn short_request(prompt: Value, changes: Value) -> Value {
    let base = json!({"model": "m", "max_tokens": 8, "temperature": 0, "ignore_eos": true});
    merged(merged(base, prompt), changes)
}

pub fn merged(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn first_choice(&self) -> Value {
        self.json()["choices"][0].take()
    }

    /// The events of a stream before its `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        assert_eq!(self.headers["content-type"], "text/event-stream");
        let events = self.text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect()
    }

    /// Expects an error in OpenAI's shape whose message has `cause`, and returns it.
    #[track_caller]
    pub fn error(&self, status: u16, cause: &str) -> Value {
        assert_eq!(self.status, status, "for {cause:?}: {}", self.text);
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        let keys: Vec<_> = error.as_object().unwrap().keys().collect();
        assert_eq!(keys, ["message", "type", "param", "code"]);
        assert!(error["message"].as_str().unwrap().contains(cause), "no {cause:?} in {error}");
        error
    }
}

/// Puts the choices of a stream together as a client does: texts and lists grow, and of the rest
/// the last value that is not null counts.
pub fn joined_choices(events: &[Value]) -> Value {
    fn join(whole: &mut Value, part: &Value) {
        match (whole, part) {
            (_, Value::Null) => {}
            (Value::String(whole), Value::String(part)) => *whole += part,
            (Value::Array(whole), Value::Array(part)) => whole.extend(part.clone()),
            (Value::Object(whole), Value::Object(part)) => part.iter().for_each(|(key, value)| {
                join(whole.entry(key).or_insert(Value::Null), value);
            }),
            (whole, part) => *whole = part.clone(),
        }
    }
    let mut wholes = Vec::new();
    for choice in events.iter().flat_map(|event| event["choices"].as_array().unwrap()) {
        let index = choice["index"].as_u64().unwrap() as usize;
        wholes.resize(wholes.len().max(index + 1), Value::Null);
        join(&mut wholes[index], choice);
    }
    wholes.into()
}
