//! A file of tensors, which may be on this disk only in pieces.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::file_fault;
use super::hub::{Pieces, is_sha256, sha256};
use crate::Result;
use crate::device::host;
use crate::ops::Source;

/// A smaller file is hashed sooner than its digest is looked up.
const REMEMBERED_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct WeightsFile {
    pub path: PathBuf,
    pub size: u64,
    file: Arc<File>,
    pieces: Option<Arc<Pieces>>,
}

/// Reads from the start, and downloads as it goes.
pub struct Reader<'a> {
    file: &'a WeightsFile,
    position: u64,
}

impl WeightsFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| file_fault(path, error))?;
        let size = file.metadata().map_err(|error| file_fault(path, error))?.len();
        Ok(Self { path: path.into(), size, file: file.into(), pieces: None })
    }

    /// `path` is where the whole file would be.
    pub fn in_pieces(path: PathBuf, pieces: Pieces) -> Result<Self> {
        let sparse = Self::open(&pieces.data)?;
        Ok(Self { path, pieces: Some(pieces.into()), ..sparse })
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { file: self, position: 0 }
    }

    /// Sees to it that these bytes are on the disk.
    pub fn fetch(&self, offset: u64, bytes: u64) -> Result<()> {
        let end = self.size.min(offset.saturating_add(bytes));
        self.pieces.iter().try_for_each(|pieces| pieces.fetch(offset..end))
    }

    pub fn source(&self, offset: u64) -> Source {
        let (file, path) = (self.file.clone(), self.path.clone());
        Source::File { file, path, offset, is_filling: self.pieces.is_some() }
    }

    /// Of the whole file. The hub's cache and Ollama's store name their files by it.
    pub fn sha256(&self) -> Result<String> {
        if let Some(pieces) = &self.pieces {
            return Ok(pieces.sha256.clone());
        }
        let path = fs::canonicalize(&self.path).map_err(|error| file_fault(&self.path, error))?;
        let name = path
            .file_name()
            .and_then(|name| name.to_str())
            .map(|name| name.trim_start_matches("sha256-"));
        if let Some(name) =
            name.filter(|name| is_sha256(name) && path.with_file_name("").ends_with("blobs"))
        {
            return Ok(name.into());
        }
        let version = format!(
            "{:?}",
            (&path, self.size, self.file.metadata().and_then(|m| m.modified()).ok())
        );
        let note = host::cache_folder().filter(|_| self.size > REMEMBERED_BYTES);
        let note = note
            .map(|folder| folder.join("digests").join(&*blake3::hash(version.as_bytes()).to_hex()));
        if let Some(note) = &note {
            match fs::read_to_string(note) {
                Ok(digest) if is_sha256(&digest) => return Ok(digest),
                _ => tracing::info!(
                    "reading all of {} once, to compare it with others",
                    self.path.display()
                ),
            }
        }
        let digest = sha256(&path).map_err(|error| file_fault(&self.path, error))?;
        // Without the note it is only hashed again.
        _ = note.map(|note| {
            fs::create_dir_all(note.with_file_name("")).and_then(|()| fs::write(note, &digest))
        });
        Ok(digest)
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // Requests double in size, since a header's is not known.
        let end = (self.position + bytes.len() as u64).next_power_of_two();
        self.file.fetch(0, end).map_err(io::Error::other)?;
        let mut file = &*self.file.file;
        file.seek(SeekFrom::Start(self.position))?;
        file.read(bytes).inspect(|&count| self.position += count as u64)
    }
}
