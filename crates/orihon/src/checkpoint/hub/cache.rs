//! The layout of the hub's cache, which other programs share.
//!
//! ```text
//! .locks/models--ORG--REPO/ETAG.lock
//! models--ORG--REPO/refs/REVISION             holds a commit
//!                   snapshots/COMMIT/FILE     a relative link to a blob
//!                   .no_exist/COMMIT/FILE     empty: the commit has no such file
//!                   blobs/ETAG[.incomplete]
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use super::id::{MAIN, RepoId, is_commit};
use crate::Result;
use crate::checkpoint::document::file_fault;
use crate::checkpoint::folder::names_in;

#[derive(Clone)]
pub struct Repository {
    path: PathBuf,
    locks: PathBuf,
}

/// The files of one commit.
pub struct Snapshot {
    repository: Repository,
    pub commit: String,
}

/// If `path` is a repository in a cache, the folder of its main branch.
pub fn main_snapshot(path: &Path) -> Option<PathBuf> {
    Some(path.join("snapshots").join(read_ref(path, MAIN)?))
}

/// Each snapshot in a cache, with the shortest id that leads to it.
pub fn snapshots(cache: &Path) -> Vec<(RepoId, PathBuf)> {
    let mut found = Vec::new();
    for folder in names_in(cache) {
        let Some(name) = folder.strip_prefix("models--") else { continue };
        let (name, path) = (name.replace("--", "/"), cache.join(&folder));
        let revisions = [vec![MAIN.into()], names_in(&path.join("refs"))].concat();
        for commit in names_in(&path.join("snapshots")).into_iter().filter(|c| is_commit(c)) {
            let named =
                revisions.iter().find(|name| read_ref(&path, name).as_ref() == Some(&commit));
            let id = RepoId::parse(&format!("{name}@{}", named.unwrap_or(&commit)));
            found.extend(id.map(|id| (id, path.join("snapshots").join(&commit))));
        }
    }
    found
}

fn read_ref(repository: &Path, revision: &str) -> Option<String> {
    let text = fs::read_to_string(repository.join("refs").join(revision)).ok()?;
    Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
}

impl Repository {
    pub fn new(cache: &Path, id: &RepoId) -> Self {
        let name = format!("models--{}", id.name.replace('/', "--"));
        Self { path: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot_of(&self, revision: &str) -> Option<Snapshot> {
        let commit =
            if is_commit(revision) { revision.into() } else { read_ref(&self.path, revision)? };
        Some(Snapshot { repository: self.clone(), commit }).filter(|found| found.path().is_dir())
    }

    pub fn at(self, commit: String) -> Snapshot {
        Snapshot { repository: self, commit }
    }
}

impl Snapshot {
    pub fn path(&self) -> PathBuf {
        self.repository.path.join("snapshots").join(&self.commit)
    }

    pub fn is_named(&self, revision: &str) -> bool {
        revision == self.commit
            || read_ref(&self.repository.path, revision).as_ref() == Some(&self.commit)
    }

    /// Notes that `revision` is at this commit now.
    pub fn name_as(&self, revision: &str) -> Result<()> {
        if self.is_named(revision) {
            return Ok(());
        }
        let path = self.repository.path.join("refs").join(revision);
        replace(&path, |new| fs::write(new, &self.commit))
    }

    /// Whether the file is here, or is known not to exist.
    pub fn knows(&self, name: &str) -> bool {
        self.path().join(name).is_file() || self.lacks(name)
    }

    /// Whether the file is known not to exist.
    pub fn lacks(&self, name: &str) -> bool {
        self.absence(name).exists()
    }

    pub fn mark_absent(&self, name: &str) -> Result<()> {
        let path = self.absence(name);
        if path.exists() { Ok(()) } else { open_for_append(&path).map(drop) }
    }

    fn absence(&self, name: &str) -> PathBuf {
        self.repository.path.join(".no_exist").join(&self.commit).join(name)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.repository.path.join("blobs").join(etag)
    }

    pub fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    pub fn lock_path(&self, etag: &str) -> PathBuf {
        self.repository.locks.join(format!("{etag}.lock"))
    }

    /// Makes a blob appear as the file `name`.
    pub fn link(&self, name: &str, etag: &str) -> Result<()> {
        let up = "../".repeat(Path::new(name).components().count() + 1);
        let (target, blob) = (Path::new(&up).join("blobs").join(etag), self.blob(etag));
        // Windows and some file systems allow no symbolic links, or no links at all.
        replace(&self.path().join(name), |new| {
            symlink(&target, new)
                .or_else(|_| fs::hard_link(&blob, new))
                .or_else(|_| fs::copy(&blob, new).map(drop))
        })
    }
}

#[cfg(unix)]
use std::os::unix::fs::symlink;

#[cfg(not(unix))]
fn symlink(_target: &Path, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn open_for_append(path: &Path) -> Result<File> {
    writing(path, || File::options().create(true).append(true).open(path))
}

/// Makes a file under another name first, so that no reader sees half of it.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let unique = format!("{}-{}.tmp", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let new = path.with_added_extension(unique);
    writing(path, || make(&new).and_then(|()| fs::rename(&new, path)))
}

/// Runs a write to `path`, whose folder is made first.
pub fn writing<T>(path: &Path, write: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| write()).map_err(|error| unwritable(path, &error))
}

pub fn unwritable(path: &Path, error: &io::Error) -> crate::Error {
    file_fault(path, format!("cannot be written: {error}; HF_HOME chooses another place"))
}
