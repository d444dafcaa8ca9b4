//! The name of a model on the hub.

use std::fmt;

pub const MAIN: &str = "main";

/// `ORG/REPO[@REVISION][:QUANT]`. The name and the revision are safe to put in a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RepoId {
    pub name: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// Picks one of the repository's GGUF files.
    pub quant: Option<String>,
}

impl RepoId {
    pub fn parse(text: &str) -> Option<Self> {
        // As a browser shows it, and as Ollama takes it.
        let hosts = ["https://huggingface.co/", "huggingface.co/", "https://hf.co/", "hf.co/"];
        let text = hosts.iter().find_map(|host| text.strip_prefix(host)).unwrap_or(text);
        let (text, quant) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let (name, revision) = text.split_once('@').unwrap_or((text, MAIN));
        // The revision may come last instead.
        let (quant, revision) = match quant.and_then(|quant| quant.split_once('@')) {
            Some((quant, revision)) if name == text => (Some(quant), revision),
            _ => (quant, revision),
        };
        // The cache joins ORG and REPO with two dashes, so the hub forbids those in a name.
        let valid = name.split('/').count() == 2
            && !name.contains("--")
            && quant.is_none_or(|quant| !quant.is_empty() && !quant.contains('@'))
            && name.split('/').chain(revision.split('/')).all(is_plain);
        let quant = quant.map(String::from);
        valid.then(|| Self { name: name.into(), revision: revision.into(), quant })
    }

    /// As it is displayed, and then the choice of a file.
    pub fn with_quant(&self) -> String {
        self.quant.as_ref().map_or_else(|| self.to_string(), |quant| format!("{self}:{quant}"))
    }
}

/// Whether `word` can be a file's name on any system, and nothing more than that.
pub fn is_plain(word: &str) -> bool {
    (1..=200).contains(&word.len())
        && !word.starts_with(['.', '-'])
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub fn is_commit(word: &str) -> bool {
    word.len() == 40 && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The repository, without the choice of a file.
impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            MAIN => f.write_str(&self.name),
            revision => write!(f, "{}@{revision}", self.name),
        }
    }
}

pub fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
