//! Downloads one file into the cache: once among all processes, resuming where a try broke off.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ring::digest;

use super::cache::{Snapshot, open_for_append, unwritable, writing};
use super::client::{Client, Description, Failure};
use crate::checkpoint::document::file_fault;
use crate::{Error, Result};

/// Tries in a row that bring nothing new, before we give up.
const TRIES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(if cfg!(test) { 5 } else { 250 });
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(330);
const CHUNK_BYTES: usize = 256 << 10;

/// How far the download of one file has come.
#[derive(Debug, Clone)]
pub struct Download {
    file: String,
    done_bytes: u64,
    total_bytes: Option<u64>,
}

impl Download {
    /// The file's name in its repository.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The bytes on disk, those of an earlier, interrupted download included.
    pub fn done_bytes(&self) -> u64 {
        self.done_bytes
    }

    /// The file's size, if the hub has told it. The last report of a file always has it.
    pub fn total_bytes(&self) -> Option<u64> {
        self.total_bytes
    }
}

pub type Progress<'a> = &'a (dyn Fn(&Download) + Sync);

struct Transfer<'a> {
    client: &'a Client,
    commit: &'a str,
    name: &'a str,
    description: &'a Description,
    partial: &'a Path,
    progress: Progress<'a>,
}

pub fn fetch(
    client: &Client,
    snapshot: &Snapshot,
    name: &str,
    description: &Description,
    progress: Progress,
) -> Result<()> {
    let (commit, etag) = (&snapshot.commit, &description.etag);
    let (blob, partial) = (snapshot.blob(etag), &snapshot.partial_blob(etag));
    if !blob.is_file() {
        let transfer = Transfer { client, commit, name, description, partial, progress };
        let _lock = transfer.lock(&snapshot.lock_path(etag))?;
        if !blob.is_file() {
            while !retrying(|| size_of_file(partial), || transfer.append_span())? {}
            transfer.verify()?;
            writing(&blob, || fs::rename(partial, &blob))?;
            super::pieces::discard(snapshot, etag);
        }
        let size = size_of_file(&blob);
        progress(&Download { file: name.into(), done_bytes: size, total_bytes: Some(size) });
    }
    snapshot.link(name, etag)
}

/// Repeats `attempt` through passing failures, for as long as `reached` keeps setting records.
pub fn retrying<T>(
    reached: impl Fn() -> u64,
    attempt: impl Fn() -> Result<T, Failure>,
) -> Result<T> {
    let (mut record, mut failures) = (reached(), 0);
    loop {
        let (error, named) = match attempt() {
            Err(Failure::Passing(error, pause)) if pause <= Some(LONGEST_PAUSE) => (error, pause),
            result => return Ok(result?),
        };
        failures = if reached() > record { 0 } else { failures + 1 };
        record = record.max(reached());
        if failures == TRIES {
            return Err(error);
        }
        match named {
            Some(pause) => tracing::warn!("{error}: waiting {} s, as it asks", pause.as_secs()),
            None => tracing::debug!("{error}; trying again"),
        }
        sleep(named.unwrap_or(PAUSE * (1 << failures)));
    }
}

fn size_of_file(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

impl Transfer<'_> {
    /// Reports all but the end, which waits until the file is verified and in place.
    fn report(&self, done_bytes: u64) {
        let total_bytes = self.description.size;
        if Some(done_bytes) != total_bytes {
            (self.progress)(&Download { file: self.name.into(), done_bytes, total_bytes });
        }
    }

    /// Waits for any other process that is fetching this blob, and reports its progress meanwhile.
    fn lock(&self, path: &Path) -> Result<File> {
        let file = open_for_append(path)?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => self.report(size_of_file(self.partial)),
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("{}: downloading without a lock: {error}", path.display());
                    return Ok(file);
                }
            }
            sleep(PAUSE);
        }
    }

    /// Returns whether that was the last.
    fn append_span(&self) -> Result<bool, Failure> {
        let unwritable = |error| unwritable(self.partial, &error);
        let mut file = open_for_append(self.partial)?;
        let (held, size) = (size_of_file(self.partial), self.description.size);
        if Some(held) == size {
            return Ok(true);
        }
        let end = Some(held + self.client.large_bytes).filter(|&end| Some(end) < size);
        let (mut done, mut body) = self.client.read(self.commit, self.name, (held, end))?;
        if done < held {
            File::create(self.partial).map_err(unwritable)?;
        }
        let mut chunk = vec![0; CHUNK_BYTES];
        while size.is_none_or(|size| done <= size) {
            self.report(done);
            match body.read(&mut chunk).map_err(|error| self.broken(error))? {
                0 if end.or(size).is_some_and(|end| done < end) => {
                    return Err(self.broken(io::ErrorKind::UnexpectedEof.into()));
                }
                0 => break,
                count => {
                    file.write_all(&chunk[..count]).map_err(unwritable)?;
                    done += count as u64;
                }
            }
        }
        file.sync_all().map_err(unwritable)?;
        Ok(size.is_none_or(|size| done >= size))
    }

    fn broken(&self, error: io::Error) -> Failure {
        let (id, name) = (&self.client.id, self.name);
        let problem =
            format!("{id}: the download of {name} broke off: {error}; run again to resume it");
        Failure::Passing(Error::checkpoint(problem), None)
    }

    /// Discards a download that differs from its description.
    fn verify(&self) -> Result<()> {
        let mut intact = self.description.size.is_none_or(|s| s == size_of_file(self.partial));
        if let Some(expected) = self.description.sha256() {
            intact &= sha256(self.partial).map_err(|e| file_fault(self.partial, e))? == expected;
        }
        if intact {
            return Ok(());
        }
        writing(self.partial, || fs::remove_file(self.partial))?;
        let (id, name) = (&self.client.id, self.name);
        Err(Error::checkpoint(format!("{id}: {name} arrived damaged; run again to fetch it anew")))
    }
}

pub fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut chunk) = (File::open(path)?, vec![0; CHUNK_BYTES]);
    let mut context = digest::Context::new(&digest::SHA256);
    while let count @ 1.. = file.read(&mut chunk)? {
        context.update(&chunk[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
