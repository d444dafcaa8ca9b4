//! From what a user calls a model to its files.

use std::path::{Path, PathBuf};

use super::gguf::{self, choice};
use super::hub::{self, Fetch, Progress, RepoId, Settings};
use super::ollama::{self, Manifest};
use super::random::RandomModel;
use super::{Folder, WEIGHTS, WEIGHTS_INDEX};
use crate::{Error, Result};

const HUB_ID: &str = "ORG/REPO[@REVISION][:QUANT]";

pub enum Location<'a> {
    /// In transformers' layout.
    Folder(Folder<'a>),
    /// A folder, and the name of a file in it.
    Gguf(Folder<'a>, String),
    Ollama(Manifest),
    Random(RandomModel),
}

/// Where models are kept.
pub trait Places {
    fn hub(&self) -> Result<Settings>;
    fn ollama(&self) -> Vec<PathBuf>;
}

/// The places that this process's environment names.
pub struct Environment;

impl Places for Environment {
    fn hub(&self) -> Result<Settings> {
        Settings::from_environment()
    }

    fn ollama(&self) -> Vec<PathBuf> {
        ollama::stores()
    }
}

pub fn locate<'a>(
    source: &str,
    places: &dyn Places,
    fetch: Fetch,
    progress: Progress<'a>,
) -> Result<Location<'a>> {
    if fetch == Fetch::Newest {
        let id = RepoId::parse(source).ok_or_else(|| {
            Error::checkpoint(format!(
                "{source:?} is not a hub id ({HUB_ID}), so it cannot be pulled"
            ))
        })?;
        return on_hub(id.quant.clone(), hub::open(id, places.hub()?, fetch, progress)?);
    }
    if let Some(description) = source.strip_prefix("random:") {
        return Ok(Location::Random(RandomModel::parse(description)?));
    }
    if let Some(name) = source.strip_prefix("ollama:") {
        return Ok(Location::Ollama(Manifest::find(name, &places.ollama())?));
    }
    let path = Path::new(source);
    if path.symlink_metadata().is_ok() {
        let is_named_so = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
        if (is_named_so && !path.is_dir()) || gguf::has_magic(path) {
            let (folder, name) = Folder::around(path);
            return Ok(Location::Gguf(folder, name));
        }
        let folder = Folder::local(path)?;
        return if path.is_dir() { pick(folder, None) } else { Ok(Location::Folder(folder)) };
    }
    if let Some((path, wanted)) = source.rsplit_once(':').filter(|s| Path::new(s.0).is_dir()) {
        return pick(Folder::local(Path::new(path))?, Some(wanted));
    }
    let no_path = format!("there is no file or folder {source:?}");
    // `models/typo.gguf` has the form of a hub id, but is hardly meant as one.
    if source.ends_with(".gguf") && !source.contains(':') && path.parent().is_some_and(Path::is_dir)
    {
        return Err(Error::checkpoint(no_path));
    }
    let id = RepoId::parse(source).ok_or_else(|| {
        let hint =
            if source.contains('/') { "" } else { "; Ollama's models are ollama:NAME[:TAG]" };
        Error::checkpoint(format!("{no_path}, nor is it a hub id ({HUB_ID}){hint}"))
    })?;
    let wanted = id.quant.clone();
    let folder = hub::open(id, places.hub()?, fetch, progress)
        .map_err(|error| Error::checkpoint(format!("{no_path}, and {error}")))?;
    on_hub(wanted, folder)
}

fn on_hub(wanted: Option<String>, folder: Folder<'_>) -> Result<Location<'_>> {
    let location = pick(folder, wanted.as_deref())?;
    match &location {
        Location::Folder(folder) => folder.fetch_descriptions()?,
        Location::Gguf(folder, _) => folder.note_absent(&[WEIGHTS, WEIGHTS_INDEX])?,
        _ => {}
    }
    Ok(location)
}

/// Safetensors come first, unless a quantisation is asked for.
fn pick<'a>(folder: Folder<'a>, wanted: Option<&str>) -> Result<Location<'a>> {
    let names = folder.names();
    let has_safetensors = names.iter().any(|name| [WEIGHTS, WEIGHTS_INDEX].contains(&&**name));
    if wanted.is_none() && (has_safetensors || choice::models(&names).is_empty()) {
        return Ok(Location::Folder(folder));
    }
    let name = choice::choose(&names, wanted, &folder.place())?;
    Ok(Location::Gguf(folder, name))
}
