//! Checkpoints, and running the binary to its end.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use orihon::{Device, Event, Model, Request, Token};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_orihon");
pub const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/llama");
pub const QWEN3: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/qwen3");
/// One thread, since the tests run side by side.
pub const ON_CPU: [&str; 4] = ["--device", "cpu", "--threads", "1"];
/// Only keeps a broken test from hanging.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn orihon(args: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(args).env("HF_HUB_OFFLINE", "1").env_remove("ORIHON_LOG").env_remove("RUST_LOG");
    command.env_remove("ORIHON_API_KEY");
    command
}

pub fn on_cpu(args: &[&str]) -> Command {
    orihon(&[args, &ON_CPU].concat())
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn finish(command: &mut Command, stdin: &[u8]) -> Ended {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    Ended { code: output.status.code(), stdout, stderr }
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> Ended {
    let ended = finish(command, b"");
    assert_eq!(ended.code, Some(0), "{ended:?}");
    ended
}

/// Expects the exit code of an error or of wrong usage, which a panic does not have.
#[track_caller]
pub fn fails(command: &mut Command, cause: &str) -> Ended {
    let ended = finish(command, b"");
    assert!(matches!(ended.code, Some(1 | 2)), "{ended:?}");
    assert!(ended.stderr.contains(cause) && ended.stdout.is_empty(), "no {cause:?} in {ended:?}");
    ended
}

/// What the library generates: the binary has to pass it on unchanged.
pub fn library_tokens(source: &str, request: &Request) -> Vec<Token> {
    let model = Model::builder(source).device(Device::Cpu).threads(1).load().unwrap();
    let token = |event| if let Event::Token(token) = event { Some(token) } else { None };
    model.generate(request).unwrap().map(Result::unwrap).filter_map(token).collect()
}

pub fn library_text(source: &str, request: &Request) -> String {
    library_tokens(source, request).iter().map(Token::text).collect()
}

/// A copy of a fixture, for a test to change.
pub struct Variant(TempDir);

impl Variant {
    pub fn of(fixture: &str) -> Self {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let path = self.0.path().join(file);
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
        self
    }

    pub fn set(self, file: &str, key: &str, value: impl Into<Value>) -> Self {
        self.edit(file, |bytes| {
            let mut json: Value = serde_json::from_slice(bytes).unwrap();
            json[key] = value.into();
            *bytes = json.to_string().into();
        })
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.0.path().join(file)).unwrap();
        self
    }
}
