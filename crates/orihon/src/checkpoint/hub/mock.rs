//! A hub on loopback that serves one folder as `org/model`.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;
use tempfile::TempDir;

use super::transfer::sha256;
use super::{Fetch, Progress, Settings};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::locate::Places;
use crate::checkpoint::scratch::Scratch;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEWER_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
pub const TOKEN: &str = "hf_test";

pub struct MockHub {
    pub files: Scratch,
    pub cache: TempDir,
    endpoint: String,
    state: Arc<Mutex<State>>,
}

/// How the hub behaves, and what it has seen.
#[derive(Default)]
pub struct State {
    pub gated: bool,
    pub down: bool,
    /// The status and headers of the next answers.
    pub refusals: Vec<(u16, &'static str)>,
    /// Its redirects are absolute, and weights have a plain etag.
    pub is_mirror: bool,
    /// Whether every revision is at the newer commit.
    pub moved_on: bool,
    pub ignores_ranges: bool,
    /// The connection breaks after so many bytes of weights.
    pub piece: Option<usize>,
    /// The bytes of weights that will still be sent, over all requests.
    pub allowance: Option<usize>,
    pub requests: usize,
    /// Of those, the ones for a description of weights.
    pub weights_described: usize,
    pub weight_bytes_sent: usize,
}

impl MockHub {
    pub fn serving(fixture: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            files: Scratch::of(fixture),
            cache: TempDir::new().unwrap(),
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let (folder, endpoint, state) =
            (hub.files.path(""), hub.endpoint.clone(), hub.state.clone());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = Request::read(&stream);
                let answer = request.answer(&folder, &endpoint, &mut state.lock().unwrap());
                // A client may hang up first.
                stream.write_all(&answer).ok();
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn settings(&self) -> Settings {
        Settings {
            endpoint: self.endpoint.clone(),
            cache: self.cache.path().into(),
            token: None,
            offline: false,
            patience: Duration::from_secs(30),
            proxy: None,
            large_bytes: 1 << 30,
        }
    }

    pub fn open<'a>(&self, id: &str, progress: Progress<'a>) -> Result<Checkpoint<'a>> {
        Checkpoint::open_in(id, &self.settings(), Fetch::Missing, progress)
    }

    pub fn open_in_pieces(&self, id: &str) -> Result<Checkpoint<'static>> {
        Checkpoint::open_in(id, &self.settings(), Fetch::Pieces, &|_| {})
    }

    /// A path in the model's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--org--model").join(path)
    }
}

impl Places for Settings {
    fn hub(&self) -> Result<Settings> {
        Ok(self.clone())
    }

    fn ollama(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

struct Request {
    is_head: bool,
    path: String,
    from: Option<usize>,
    last: Option<usize>,
    authorised: bool,
}

impl Request {
    fn read(stream: &TcpStream) -> Self {
        let lines = BufReader::new(stream).lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start| lines.iter().find_map(|line| line.strip_prefix(start));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        Self {
            is_head: lines[0].starts_with("HEAD"),
            path: lines[0].split(' ').nth(1).unwrap().into(),
            from: range.map(|(from, _)| from.parse().unwrap()),
            last: range.and_then(|(_, last)| last.parse().ok()),
            authorised: header("authorization: Bearer ") == Some(TOKEN),
        }
    }

    fn answer(&self, folder: &Path, endpoint: &str, state: &mut State) -> Vec<u8> {
        state.requests += 1;
        state.weights_described += usize::from(self.is_head && is_weights(&self.path));
        if let Some((status, headers)) = state.refusals.pop() {
            return reply(status, headers, &[]);
        }
        match self.path.split('/').collect::<Vec<_>>()[1..] {
            _ if state.down => reply(503, "", &[]),
            ["api", "models", "org", "model", "revision", "main" | "refs%2Fpr%2F1" | COMMIT] => {
                let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
                let siblings: Vec<_> = names.map(|n| json!({"rfilename": n.to_str()})).collect();
                let commit = if state.moved_on { NEWER_COMMIT } else { COMMIT };
                reply(200, "", json!({"sha": commit, "siblings": siblings}).to_string().as_bytes())
            }
            ["api", "models", "org", "model", ..] => {
                reply(404, "x-error-code: RevisionNotFound\r\n", &[])
            }
            ["org", "model", ..] if state.gated && !self.authorised => {
                reply(401, "x-error-code: GatedRepo\r\n", &[])
            }
            // As on the real hub, weights are in separate storage and small files one step away.
            ["org", "model", "resolve", COMMIT | NEWER_COMMIT, name]
                if is_weights(name) && !state.is_mirror =>
            {
                let path = folder.join(name);
                let (etag, size) = (sha256(&path).unwrap(), path.metadata().unwrap().len());
                let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n");
                reply(302, &format!("{linked}location: {endpoint}/storage/{name}\r\n"), &[])
            }
            ["org", "model", "resolve", COMMIT | NEWER_COMMIT, name] => {
                let origin = if state.is_mirror { endpoint } else { "" };
                reply(307, &format!("location: {origin}/small/{name}\r\n"), &[])
            }
            ["small", name] if is_weights(name) && !self.is_head => {
                self.weights(&fs::read(folder.join(name)).unwrap(), state)
            }
            ["small", name] => {
                let (path, etag) = (folder.join(name), sha256(&folder.join(name)).unwrap());
                let body = fs::read(path).unwrap();
                let etag = if is_weights(name) { &etag } else { &etag[..40] };
                let mut bytes = reply(200, &format!("etag: W/\"{etag}\"\r\n"), &body);
                bytes.truncate(bytes.len() - if self.is_head { body.len() } else { 0 });
                bytes
            }
            ["storage", name] => self.weights(&fs::read(folder.join(name)).unwrap(), state),
            _ => reply(401, "x-error-code: RepoNotFound\r\n", &[]),
        }
    }

    fn weights(&self, whole: &[u8], state: &mut State) -> Vec<u8> {
        let (from, size) = (self.from.filter(|_| !state.ignores_ranges), whole.len());
        let end = from.and(self.last).map_or(size, |last| last + 1);
        let Some(body) = whole.get(from.unwrap_or(0)..end) else { return reply(416, "", &[]) };
        let mut bytes = match from {
            Some(from) => {
                reply(206, &format!("content-range: bytes {from}-{}/{size}\r\n", end - 1), body)
            }
            None => reply(200, "", body),
        };
        let sent = state.piece.into_iter().chain(state.allowance).fold(body.len(), usize::min);
        state.allowance = state.allowance.map(|left| left - sent);
        state.weight_bytes_sent += sent;
        bytes.truncate(bytes.len() - (body.len() - sent));
        bytes
    }
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let framing = format!("connection: close\r\ncontent-length: {}\r\n", body.len());
    [format!("HTTP/1.1 {status} Status\r\n{headers}{framing}\r\n").as_bytes(), body].concat()
}
