//! Downloads only some ranges of a file, for a process that runs only some layers.
//!
//! Beside the cache's blobs, `ETAG.pieces` is a sparse file of the full size, and each line of
//! `ETAG.ranges` has the start and the end of a range that is in it. Any number of processes may
//! add to both.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;

use super::cache::{Snapshot, open_for_append, unwritable, writing};
use super::client::{Client, Description, Failure};
use super::transfer::retrying;
use crate::bytes::Bytes;
use crate::lock::lock;
use crate::{Error, Result};

const REPORT_BYTES: u64 = 256 << 20;

pub struct Pieces {
    pub data: PathBuf,
    pub sha256: String,
    client: Client,
    commit: String,
    name: String,
    list: PathBuf,
    /// In the order of their starts.
    present: Mutex<Vec<Range<u64>>>,
}

fn paths(snapshot: &Snapshot, etag: &str) -> [PathBuf; 2] {
    ["pieces", "ranges"].map(|kind| snapshot.blob(&format!("{etag}.{kind}")))
}

/// Once the whole file is there. Mostly there are none.
pub fn discard(snapshot: &Snapshot, etag: &str) {
    paths(snapshot, etag).iter().for_each(|path| _ = fs::remove_file(path));
}

impl Pieces {
    /// `None` if the file is in the cache, or unless the hub gives its size and digest.
    pub fn open(
        client: &Client,
        snapshot: &Snapshot,
        name: &str,
        description: Description,
    ) -> Result<Option<Self>> {
        if snapshot.blob(&description.etag).is_file() {
            return Ok(None);
        }
        let Some(size) = description.size.filter(|_| description.sha256().is_some()) else {
            tracing::warn!("the hub gives no size or digest for {name}, so all of it is needed");
            return Ok(None);
        };
        let ([data, list], sha256) = (paths(snapshot, &description.etag), description.etag);
        if !data.metadata().is_ok_and(|metadata| metadata.len() == size) {
            // A list may have outlived its data.
            writing(&list, || File::create(&list))?;
            writing(&data, || {
                File::options().create(true).truncate(false).write(true).open(&data)?.set_len(size)
            })?;
        }
        let range = |line: &str| {
            let (start, end) = line.strip_suffix('\n')?.split_once(' ')?;
            Some(start.parse().ok()?..end.parse().ok()?)
        };
        let listed = fs::read_to_string(&list).unwrap_or_default();
        let mut present = Vec::from_iter(listed.split_inclusive('\n').filter_map(range));
        present.sort_by_key(|range| range.start);
        let (client, commit, name) = (client.clone(), snapshot.commit.clone(), name.into());
        Ok(Some(Self { data, sha256, client, commit, name, list, present: present.into() }))
    }

    pub fn fetch(&self, wanted: Range<u64>) -> Result<()> {
        let mut present = lock(&self.present);
        let covered =
            |start: u64, range: &Range<u64>| if range.contains(&start) { range.end } else { start };
        let start = present.iter().fold(wanted.start, covered);
        if start >= wanted.end {
            return Ok(());
        }
        let reached = Cell::new(start);
        retrying(|| reached.get(), || self.copy(&reached, wanted.end))?;
        let line = format!("{start} {}\n", wanted.end);
        open_for_append(&self.list)?
            .write_all(line.as_bytes())
            .map_err(|error| unwritable(&self.list, &error))?;
        let place = present.partition_point(|range| range.start < start);
        present.insert(place, start..wanted.end);
        let total: u64 = present.iter().map(|range| range.end.saturating_sub(range.start)).sum();
        if total % REPORT_BYTES < wanted.end - start && total >= REPORT_BYTES {
            tracing::info!("{} of {} are here", Bytes(total as usize), self.name);
        }
        Ok(())
    }

    fn copy(&self, reached: &Cell<u64>, end: u64) -> Result<(), Failure> {
        let (start, unwritable) = (reached.get(), |error| unwritable(&self.data, &error));
        let mut file = File::options().write(true).open(&self.data).map_err(unwritable)?;
        file.seek(SeekFrom::Start(start)).map_err(unwritable)?;
        let body = self.client.read_range(&self.commit, &self.name, start..end)?;
        let copied = io::copy(&mut body.take(end - start), &mut file);
        reached.set(file.stream_position().map_err(unwritable)?);
        if reached.get() < end {
            let cause = copied.err().unwrap_or_else(|| io::ErrorKind::UnexpectedEof.into());
            let problem =
                format!("{}: the download of {} broke off: {cause}", self.client.id, self.name);
            return Err(Failure::Passing(Error::checkpoint(problem), None));
        }
        Ok(file.sync_data().map_err(unwritable)?)
    }
}
