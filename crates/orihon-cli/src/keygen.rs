//! `orihon keygen`: a new key for a swarm.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use orihon::SwarmKey;

#[derive(Args)]
pub struct Keygen {
    /// Where to write it. An existing file is left alone
    file: PathBuf,
}

impl Keygen {
    pub fn execute(self) -> Result<()> {
        let (key, mut options) = (SwarmKey::generate()?, File::options());
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(&self.file);
        let written = file.and_then(|mut file| file.write_all(key.to_file_text().as_bytes()));
        written.with_context(|| format!("cannot write {}", self.file.display()))
    }
}
