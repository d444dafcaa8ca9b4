//! Models on the Hugging Face hub, kept in the cache that its Python library uses.

mod cache;
mod client;
mod id;
mod pieces;
mod proxy;
mod settings;
mod transfer;

#[cfg(test)]
mod gguf_tests;
#[cfg(test)]
pub mod mock;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Mutex;

pub use cache::{main_snapshot, snapshots};
pub use id::{RepoId, is_plain, is_sha256};
pub use pieces::Pieces;
pub use settings::Settings;
pub use transfer::{Download, Progress, sha256};

use super::gguf::{choice, parts};
use super::{
    CONFIG, Folder, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS,
    WEIGHTS_INDEX, safetensors, sentences, text_files,
};
use crate::bytes::Bytes;
use crate::lock::lock;
use crate::{Error, Result};
use cache::{Repository, Snapshot};
use client::{Client, Description};

/// What may be downloaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fetch {
    /// The hub is never asked.
    Nothing,
    /// What the cache lacks. The hub is not asked about a model that is complete there.
    Missing,
    /// The same, but needing weights that are not there is an error.
    NoWeights,
    /// Of files of weights, only the headers and the tensors that are read.
    Pieces,
    /// The revision as it is now, which only the hub can say.
    Newest,
}

/// A commit on the hub, and the snapshot that its files go to.
pub struct Remote<'a> {
    client: Client,
    snapshot: Snapshot,
    files: Vec<String>,
    /// Of the files that were asked about. Within a commit they cannot change.
    descriptions: Mutex<HashMap<String, Description>>,
    fetch: Fetch,
    progress: Progress<'a>,
}

/// The model's folder in the cache. The hub is asked only if something may be missing there.
pub fn open(
    id: RepoId,
    settings: Settings,
    fetch: Fetch,
    progress: Progress<'_>,
) -> Result<Folder<'_>> {
    let offline = settings.offline || fetch == Fetch::Nothing;
    let repository = Repository::new(&settings.cache, &id);
    let cached = repository.snapshot_of(&id.revision);
    let quant = id.quant.as_deref();
    let local = |snapshot: &Snapshot| Folder::new(snapshot.path(), None);
    let usable =
        cached.as_ref().filter(|own| fetch != Fetch::Newest && can_run(&local(own), quant));
    if let Some(snapshot) = usable
        && (offline || quant.is_some() || is_settled(&local(snapshot), snapshot))
    {
        return Ok(local(snapshot));
    }
    if settings.offline && fetch == Fetch::Newest {
        return Err(Error::checkpoint(format!("{id} cannot be pulled: unset HF_HUB_OFFLINE")));
    }
    if offline {
        let remedy = if settings.offline { "unset HF_HUB_OFFLINE" } else { "use `orihon pull`" };
        let id = id.with_quant();
        let (state, cache) =
            (if cached.is_some() { "incomplete" } else { "not" }, settings.cache.display());
        return Err(Error::checkpoint(format!(
            "{id} is {state} in the cache at {cache}; {remedy} to download it"
        )));
    }
    let asked = Client::new(id, settings).and_then(|client| {
        // With a usable copy, waiting for the hub is not worth it.
        let list = || client.list();
        let listing = if usable.is_some() { list()? } else { transfer::retrying(|| 0, list)? };
        Ok((client, listing))
    });
    let (client, listing) = match (asked, usable) {
        (Err(error), Some(snapshot)) => {
            tracing::warn!("{error}; using the files that are in the cache");
            return Ok(local(snapshot));
        }
        (asked, _) => asked?,
    };
    let (snapshot, files) = (repository.at(listing.commit), listing.files);
    if cached.is_none() {
        snapshot.name_as(&client.id.revision)?;
    }
    let remote =
        Remote { client, snapshot, files, descriptions: Mutex::default(), fetch, progress };
    remote.replace_older()?;
    Ok(Folder::new(remote.snapshot.path(), Some(remote)))
}

fn can_run(folder: &Folder, quant: Option<&str>) -> bool {
    let name = choice::choose(&folder.names(), quant, "");
    name.is_ok_and(|name| has_all_parts(folder, &name))
        || (quant.is_none() && has_safetensors(folder))
}

pub fn has_all_parts(folder: &Folder, name: &str) -> bool {
    parts::names(name).all(|part| folder.holds(&part))
}

pub fn has_safetensors(folder: &Folder) -> bool {
    [CONFIG, TOKENIZER].iter().all(|name| folder.holds(name)) && safetensors::all_present(folder)
}

/// Whether the optional files that shape answers are all here, or known not to exist. Another
/// program may have fetched only some.
fn is_settled(folder: &Folder, snapshot: &Snapshot) -> bool {
    if !has_safetensors(folder) {
        // A GGUF file is meant only if the hub has no safetensors.
        return [WEIGHTS, WEIGHTS_INDEX].iter().all(|name| snapshot.lacks(name));
    }
    let has_modules = || {
        sentences::SETTINGS.iter().all(|name| snapshot.knows(name))
            && sentences::read(folder).is_ok()
    };
    [GENERATION_CONFIG, TOKENIZER_CONFIG].iter().all(|name| snapshot.knows(name))
        && (!folder.path().join(sentences::MODULES).exists() || has_modules())
        && (snapshot.knows(TEMPLATE) || matches!(text_files::chat_template(folder), Ok(Some(_))))
}

impl Remote<'_> {
    pub fn id(&self) -> &RepoId {
        &self.client.id
    }

    pub fn files(&self) -> &[String] {
        &self.files
    }

    fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    /// Whether the commit has this file. The cache remembers it if not.
    pub fn offers(&self, name: &str) -> Result<bool> {
        if self.has(name) { Ok(true) } else { self.snapshot.mark_absent(name).map(|()| false) }
    }

    fn describe(&self, name: &str) -> Result<Description> {
        if let Some(known) = lock(&self.descriptions).get(name) {
            return Ok(known.clone());
        }
        let new = transfer::retrying(|| 0, || self.client.describe(&self.snapshot.commit, name))?;
        lock(&self.descriptions).insert(name.into(), new.clone());
        Ok(new)
    }

    /// The revision stays at its older commit until the model can run from this one.
    fn replace_older(&self) -> Result<()> {
        let RepoId { revision, quant, .. } = self.id();
        let moves = !self.snapshot.is_named(revision)
            && can_run(&Folder::new(self.snapshot.path(), None), quant.as_deref());
        if moves { self.snapshot.name_as(revision) } else { Ok(()) }
    }

    /// Unless the file is to be fetched whole.
    pub fn pieces(&self, name: &str) -> Result<Option<Pieces>> {
        if self.fetch == Fetch::Pieces { self.pieces_if_over(0, name) } else { Ok(None) }
    }

    /// If the file is large, and is to be fetched whole.
    pub fn preview(&self, name: &str) -> Option<Pieces> {
        let is_wanted = matches!(self.fetch, Fetch::Missing | Fetch::Newest);
        // The download meets any error again.
        is_wanted.then(|| self.pieces_if_over(self.client.large_bytes, name))?.ok()?
    }

    fn pieces_if_over(&self, bytes: u64, name: &str) -> Result<Option<Pieces>> {
        let description = self.has(name).then(|| self.describe(name)).transpose()?;
        match description.filter(|own| own.size.is_none_or(|size| size > bytes)) {
            Some(description) => Pieces::open(&self.client, &self.snapshot, name, description),
            None => Ok(None),
        }
    }

    /// Brings a file into the snapshot, if the commit has it.
    pub fn fetch(&self, name: &str) -> Result<()> {
        if !self.offers(name)? {
            return Ok(());
        }
        let description = self.describe(name)?;
        let is_weights =
            [".gguf", ".safetensors"].iter().any(|end| name.to_lowercase().ends_with(end));
        if is_weights && self.fetch == Fetch::NoWeights {
            let size = description.size.map(|size| format!(" ({})", Bytes(size as usize)));
            let (size, source) = (size.unwrap_or_default(), self.id().with_quant());
            return Err(Error::checkpoint(format!(
                "{name}{size} is not on this disk; `orihon pull {source}` downloads the model"
            )));
        }
        transfer::fetch(&self.client, &self.snapshot, name, &description, self.progress)?;
        self.replace_older()
    }
}
