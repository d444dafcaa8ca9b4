//! A folder of model files, some of which may still be on the hub.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use super::document::file_fault;
use super::hub::{self, Remote};
use super::weights_file::WeightsFile;
use super::{
    CONFIG, Document, GENERATION_CONFIG, Json, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON, TOKENIZER,
    TOKENIZER_CONFIG, TOOLS_TEMPLATE, WEIGHTS, WEIGHTS_INDEX, sentences,
};
use crate::{Error, Result};

const NO_LORA: &str = "this is a LoRA adapter; merge it into its base model, and pass the result";
const NO_PICKLE: &str = "that is a pickle, which can run code; convert it to safetensors";
const NO_MISTRAL: &str = "that is Mistral's own layout; use the release in transformers' layout";
const NO_SLOW_TOKENIZER: &str = "convert it with transformers: \
    AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)";

/// For a missing file: how the name ends of another that often stands in its place, and the remedy.
const STAND_INS: [(&str, &str, &str); 10] = [
    (CONFIG, "adapter_config.json", NO_LORA),
    (CONFIG, "params.json", NO_MISTRAL),
    (WEIGHTS, "adapter_config.json", NO_LORA),
    (WEIGHTS, "pytorch_model.bin", NO_PICKLE),
    (WEIGHTS, "pytorch_model.bin.index.json", NO_PICKLE),
    (WEIGHTS, "consolidated.safetensors", NO_MISTRAL),
    (WEIGHTS, ".safetensors", "shards need their model.safetensors.index.json"),
    (TOKENIZER, "tokenizer.model", NO_SLOW_TOKENIZER),
    (TOKENIZER, "vocab.json", NO_SLOW_TOKENIZER),
    (TOKENIZER, "tekken.json", NO_SLOW_TOKENIZER),
];

pub struct Folder<'a> {
    /// Never resolved: in the hub's cache, the files are links into a folder of nameless blobs.
    path: PathBuf,
    remote: Option<Box<Remote<'a>>>,
}

impl<'a> Folder<'a> {
    pub fn new(path: PathBuf, remote: Option<Remote<'a>>) -> Self {
        Self { path, remote: remote.map(Box::new) }
    }

    /// The folder that `path` is, or whose main file it is.
    pub fn local(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::new(hub::main_snapshot(path).unwrap_or_else(|| path.into()), None));
        }
        let (folder, name) = Self::around(path);
        if [CONFIG, WEIGHTS, WEIGHTS_INDEX].contains(&&*name) {
            return Ok(folder);
        }
        let problem = "is neither a GGUF file nor a folder; pass the model's";
        Err(file_fault(path, format!("{problem}, such as {}", folder.path.display())))
    }

    /// The folder that holds a file, and the file's name.
    pub fn around(file: &Path) -> (Self, String) {
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
        let name = file.file_name().unwrap_or_default().to_string_lossy().into();
        (Self::new(parent.unwrap_or(Path::new(".")).into(), None), name)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fetches every file but the weights, so that a snapshot with weights is a complete one.
    pub fn fetch_descriptions(&self) -> Result<()> {
        self.find(CONFIG)?.ok_or_else(|| self.lacks(CONFIG))?;
        [
            GENERATION_CONFIG,
            TOKENIZER_CONFIG,
            SPECIAL_TOKENS,
            TEMPLATE,
            TEMPLATE_JSON,
            TOOLS_TEMPLATE,
            TOKENIZER,
            sentences::MODULES,
        ]
        .iter()
        .try_for_each(|name| self.find(name).map(drop))
    }

    /// Lets the cache remember that the hub has none of these files.
    pub fn note_absent(&self, names: &[&str]) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        names.iter().try_for_each(|name| remote.offers(name).map(drop))
    }

    /// Whether a file is on this disk already.
    pub fn holds(&self, name: &str) -> bool {
        self.path.join(name).is_file()
    }

    /// Where a file has to come from, unless it is here.
    fn remote_for(&self, name: &str) -> Option<&Remote<'a>> {
        self.remote.as_deref().filter(|_| !self.path.join(name).exists())
    }

    /// The path of a file, which is downloaded first if need be.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.path.join(name);
        if let Some(remote) = self.remote_for(name) {
            remote.fetch(name)?;
        }
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => Ok(Some(path)),
            Ok(_) => Err(file_fault(&path, "is not a regular file")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(file_fault(&path, error)),
            Err(_) => match fs::read_link(&path) {
                Ok(target) => {
                    let problem = format!("is a link to {}, which is gone", target.display());
                    Err(file_fault(&path, format!("{problem}; download the model again")))
                }
                Err(_) => Ok(None),
            },
        }
    }

    pub fn weights_file(&self, name: &str) -> Result<Option<WeightsFile>> {
        match self.remote_for(name).map(|remote| remote.pieces(name)).transpose()?.flatten() {
            Some(pieces) => WeightsFile::in_pieces(self.path.join(name), pieces).map(Some),
            None => self.find(name)?.map(|path| WeightsFile::open(&path)).transpose(),
        }
    }

    /// A large file that is still on the hub, to be read in part before all of it is fetched.
    pub fn preview(&self, name: &str) -> Option<WeightsFile> {
        let pieces = self.remote_for(name)?.preview(name)?;
        WeightsFile::in_pieces(self.path.join(name), pieces).ok()
    }

    pub fn document(&self, name: &str) -> Result<Option<Document>> {
        self.find(name)?.map(|path| Document::read(&path)).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<Json>> {
        self.document(name)?.as_ref().map(Json::parse).transpose()
    }

    /// The error for a file that is needed and absent. It says what is there in its place.
    pub fn lacks(&self, needed: &str) -> Error {
        let (place, mut names) = (self.place(), self.names());
        names.retain(|name| !name.contains('/'));
        let stand_in = STAND_INS.iter().filter(|(missing, ..)| *missing == needed).find_map(
            |(_, ending, remedy)| {
                let name = names.iter().filter(|name| name.ends_with(ending)).min()?;
                Some(format!(", only {name}: {remedy}"))
            },
        );
        Error::checkpoint(format!("{place} has no {needed}{}", stand_in.unwrap_or_default()))
    }

    /// What a user calls this folder.
    pub fn place(&self) -> String {
        let local = || self.path.display().to_string();
        self.remote.as_ref().map_or_else(local, |remote| remote.id().to_string())
    }

    /// The names of the files, and of those one folder down, where large quantisations are kept.
    pub fn names(&self) -> Vec<String> {
        if let Some(remote) = &self.remote {
            return remote.files().to_vec();
        }
        let with_children = |name: String| {
            let children = names_in(&self.path.join(&name)).into_iter();
            let children: Vec<_> = children.map(|child| format!("{name}/{child}")).collect();
            if children.is_empty() { vec![name] } else { children }
        };
        names_in(&self.path).into_iter().flat_map(with_children).collect()
    }
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Whether a path that a checkpoint gives leads into its folder.
pub fn is_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|c| matches!(c, Component::Normal(_)))
}
