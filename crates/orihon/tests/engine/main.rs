//! The library as a program uses it, on tiny checkpoints.

mod invariance;
mod oracle;
mod pool;
mod pooling;
mod quantised;
mod requests;
mod speculation;
mod split;
#[cfg(feature = "swarm")]
mod swarm;

use std::fs;
use std::path::{Path, PathBuf};

use orihon::{Answer, Device, Event, Model, ModelBuilder, Request, Summary, Token};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

/// A copy of a fixture's folder, with some words of one file replaced.
fn edited(name: &str, file: &str, [old, new]: [&str; 2]) -> tempfile::TempDir {
    fn copy(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            match (entry.path(), to.join(entry.file_name())) {
                (from, to) if from.is_dir() => copy(&from, &to),
                (from, to) => fs::write(to, fs::read(from).unwrap()).unwrap(),
            }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture(name), folder.path());
    let text = fs::read_to_string(folder.path().join(file)).unwrap();
    assert!(text.contains(old));
    fs::write(folder.path().join(file), text.replace(old, new)).unwrap();
    folder
}

fn named(name: &str) -> ModelBuilder {
    Model::builder(fixture(name).to_str().unwrap())
}

fn on_cpu(name: &str) -> ModelBuilder {
    named(name).device(Device::Cpu).threads(2)
}

/// All events of an answer.
#[derive(Debug)]
struct Whole {
    prompt: Vec<Token>,
    tokens: Vec<Token>,
    summary: Summary,
}

impl Whole {
    fn of(model: &Model, request: &Request) -> Self {
        Self::read(model.generate(request).unwrap())
    }

    fn read(mut answer: Answer) -> Self {
        let (mut prompt, mut tokens) = (Vec::new(), Vec::new());
        let summary = loop {
            match answer.next().unwrap().unwrap() {
                Event::PromptToken(token) => prompt.push(token),
                Event::Token(token) => tokens.push(token),
                Event::Done(summary) => break summary,
                other => panic!("{other:?}"),
            }
        };
        assert_eq!(answer.next(), None);
        Self { prompt, tokens, summary }
    }

    fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(Token::id).collect()
    }

    fn text(&self) -> String {
        self.tokens.iter().map(Token::text).collect()
    }
}

/// Ordinary tokens of the tiny checkpoints, different for each seed.
fn prompt(seed: u32, length: u32) -> Vec<u32> {
    (0..length)
        .map(|index| 3 + (index * index * 31 + index * seed * 7 + seed * 101) % 400)
        .collect()
}

fn exactly(prompt: Vec<u32>, tokens: usize) -> Request {
    Request::tokens(prompt).max_tokens(tokens).ignore_eos(true)
}
