//! Takes a GGUF file through all of loading but the backend: header, config, tensors, tokenizer and
//! chat template. Any input may be refused, and none may panic, hang or exhaust memory.
//!
//! The library's modules are included by path, so that its kernels are not built.

#![no_main]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../../crates/orihon/src/bytes.rs"]
mod bytes;
#[path = "../../crates/orihon/src/checkpoint/mod.rs"]
mod checkpoint;
#[path = "../../crates/orihon/src/error.rs"]
mod error;
#[path = "../../crates/orihon/src/lock.rs"]
mod lock;
#[path = "../../crates/orihon/src/model/mod.rs"]
mod model;
#[path = "../../crates/orihon/src/ops/mod.rs"]
mod ops;
#[path = "../../crates/orihon/src/text/mod.rs"]
mod text;

mod device {
    pub mod host {
        pub fn cache_folder() -> Option<std::path::PathBuf> {
            None
        }
    }
}

use std::fs;
use std::sync::LazyLock;

use checkpoint::{Checkpoint, Fetch};
use error::{Error, ErrorKind, Result};
use tempfile::NamedTempFile;
use text::{Chat, LastTurn, Message};

static FILE: LazyLock<NamedTempFile> =
    LazyLock::new(|| NamedTempFile::with_suffix(".gguf").unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FILE.path(), bytes).unwrap();
    let path = FILE.path().to_str().unwrap();
    let outcomes = match Checkpoint::fetching(path, Fetch::Missing, &|_| {}) {
        Ok(checkpoint) => [read_weights(&checkpoint), use_text(&checkpoint)],
        Err(error) => [Err(error), Ok(())],
    };
    for error in outcomes.into_iter().filter_map(Result::err) {
        let names_the_file = error.to_string().contains(path);
        assert!(names_the_file || error.kind() != ErrorKind::Checkpoint, "{error}");
    }
});

fn read_weights(checkpoint: &Checkpoint) -> Result<()> {
    for matrix in model::build(checkpoint)?.program.matrices() {
        matrix.to_f32().expect("an accepted tensor lies inside its file");
    }
    Ok(())
}

fn use_text(checkpoint: &Checkpoint) -> Result<()> {
    let (tokenizer, template) = text::load(checkpoint, None)?;
    let tokens = tokenizer.encode("ab  a<s>b 12 é\n", true)?;
    tokenizer.decode(&tokens, true)?;
    template
        .iter()
        .try_for_each(|t| t.render(Chat::of([Message::user("ab")], LastTurn::New)).map(drop))
}
