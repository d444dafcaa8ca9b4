//! Finds a model's files and reads them. It knows file formats and no model family.
//!
//! Whatever its origin, a checkpoint presents a config, tensors, a tokenizer and a chat template in
//! transformers' terms. A new format translates into those, and nothing above it changes.

mod document;
mod folder;
mod generation;
mod gguf;
mod hub;
mod inventory;
mod json;
mod locate;
mod ollama;
mod quantised;
mod random;
mod safetensors;
mod sentences;
mod text_files;
mod weights;
mod weights_file;

#[cfg(test)]
pub mod scratch;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use document::Document;
pub use generation::GenerationDefaults;
pub use gguf::{Method, TokenKind, TokenList};
#[cfg(test)]
pub use hub::mock::MockHub;
pub use hub::{Download, Fetch};
pub use inventory::{LocalModel, local_models};
pub use json::Json;
pub use quantised::Scheme;
pub use sentences::{Sentences, activation as sentence_activation};
pub use text_files::{SpecialTokens, TokenizerSource};
pub use weights::Weights;

use crate::Result;
use document::file_fault;
use folder::Folder;
use gguf::Gguf;
use hub::Progress;
use locate::{Environment, Location, Places};
use ollama::Manifest;
use random::RandomModel;

/// The most tokens that a tokenizer or an embedding may have.
pub const MAX_VOCABULARY: usize = 1 << 22;
/// A field that we add to transformers' config: a divisor for each of RoPE's frequencies.
pub const ROPE_DIVISORS: &str = "rope_frequency_divisors";
/// Another: value head `h` of a recurrent layer has key head `h % key heads`.
pub const TILED_HEADS: &str = "linear_heads_tiled";

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";
const TOOLS_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// A model's files. It borrows the progress callback, because weights are fetched on first use.
pub struct Checkpoint<'a> {
    origin: Origin<'a>,
    config: Json,
    generation: GenerationDefaults,
    stop_tokens: Vec<u32>,
    /// The user's choices, in place of the model's own. The tokenizer is a file in a folder.
    tokenizer: Option<(Folder<'a>, String)>,
    chat_template: Option<Document>,
}

enum Origin<'a> {
    Folder(Folder<'a>),
    Gguf(Gguf),
    Random(RandomModel),
}

impl<'a> Checkpoint<'a> {
    #[cfg(test)]
    pub fn open(source: &str, progress: Progress<'a>) -> Result<Self> {
        Self::fetching(source, Fetch::Missing, progress)
    }

    /// Opens a folder, a GGUF file, a hub id, `ollama:NAME[:TAG]` or `random:SHAPE[:SEED]`.
    pub fn fetching(source: &str, fetch: Fetch, progress: Progress<'a>) -> Result<Self> {
        Self::open_in(source, &Environment, fetch, progress)
    }

    fn open_in(
        source: &str,
        places: &dyn Places,
        fetch: Fetch,
        progress: Progress<'a>,
    ) -> Result<Self> {
        match locate::locate(source, places, fetch, progress)? {
            Location::Folder(folder) => Self::in_folder(folder),
            Location::Gguf(folder, name) => Self::in_gguf(&folder, &name),
            Location::Ollama(manifest) => Self::in_ollama(&manifest),
            Location::Random(model) => Ok(Self::new(model.config(), Origin::Random(model))),
        }
    }

    fn new(config: Json, origin: Origin<'a>) -> Self {
        let (generation, stop_tokens) = Default::default();
        Self { origin, config, generation, stop_tokens, tokenizer: None, chat_template: None }
    }

    fn in_gguf(folder: &Folder, name: &str) -> Result<Self> {
        let (file, config) = Gguf::open(folder, name)?;
        let (generation, stop_tokens) = (file.generation()?, file.stop_tokens()?);
        Ok(Self { generation, stop_tokens, ..Self::new(config, Origin::Gguf(file)) })
    }

    fn in_ollama(manifest: &Manifest) -> Result<Self> {
        let (folder, name) = Folder::around(&manifest.model()?);
        let checkpoint = Self::in_gguf(&folder, &name)?;
        manifest.report_unused(checkpoint.chat_template()?.is_some());
        Ok(Self { generation: manifest.generation(checkpoint.generation)?, ..checkpoint })
    }

    fn in_folder(folder: Folder<'a>) -> Result<Self> {
        let config = folder.json(CONFIG)?.ok_or_else(|| folder.lacks(CONFIG))?;
        let generation = folder.json(GENERATION_CONFIG)?;
        let mut stop_tokens = Vec::new();
        for file in [Some(&config), config.child("text_config")?.as_ref(), generation.as_ref()] {
            stop_tokens.extend(file.map(generation::stop_tokens).transpose()?.unwrap_or_default());
        }
        let generation = generation.as_ref().map(GenerationDefaults::read).transpose()?;
        let generation = generation.unwrap_or_default();
        Ok(Self { generation, stop_tokens, ..Self::new(config, Origin::Folder(folder)) })
    }

    /// Replaces the tokenizer with a tokenizer.json, or with that of a folder.
    pub fn use_tokenizer(&mut self, path: &Path) -> Result<()> {
        let is_folder = path.metadata().map_err(|error| file_fault(path, error))?.is_dir();
        self.tokenizer = Some(if is_folder {
            (Folder::local(path)?, TOKENIZER.into())
        } else {
            Folder::around(path)
        });
        Ok(())
    }

    /// Replaces the chat template with a Jinja file, or with the one in a JSON config.
    pub fn use_chat_template(&mut self, path: &Path) -> Result<()> {
        self.chat_template = Some(text_files::template_file(path)?);
        Ok(())
    }

    /// Whether the stop tokens may lack the one with which the chat template ends a turn.
    pub fn template_may_add_a_stop(&self) -> bool {
        // gpt-oss ends its thoughts with that token too.
        self.config.value("model_type").is_none_or(|name| name != "gpt_oss")
            && (self.chat_template.is_some() || matches!(self.origin, Origin::Gguf(_)))
    }

    /// The folder, or the first GGUF file.
    pub fn path(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Folder(folder) => Some(folder.path()),
            Origin::Gguf(file) => Some(&file.path),
            Origin::Random(_) => None,
        }
    }

    pub fn config(&self) -> &Json {
        &self.config
    }

    pub fn generation(&self) -> &GenerationDefaults {
        &self.generation
    }

    /// The ids that the configs end a turn with. The tokenizer may name one more.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Lists the tensors, after downloading their files if need be.
    pub fn weights(&self) -> Result<Weights> {
        match &self.origin {
            Origin::Folder(folder) => safetensors::read(folder),
            Origin::Gguf(file) => Ok(file.weights()),
            Origin::Random(model) => Ok(Weights::Random { seed: model.seed }),
        }
    }

    /// Of the config and the files of weights.
    pub fn digest(&self) -> Result<[u8; 32]> {
        let text =
            serde_json::json!([self.config.fields(), self.weights()?.digests()?]).to_string();
        Ok(blake3::hash(text.as_bytes()).into())
    }

    pub fn sentences(&self) -> Result<Sentences> {
        match &self.origin {
            Origin::Folder(folder) => sentences::read(folder),
            Origin::Gguf(file) => file.sentences(),
            Origin::Random(_) => Ok(Sentences::default()),
        }
    }

    pub fn tokenizer(&self) -> Result<TokenizerSource<'_>> {
        if let Some((folder, name)) = &self.tokenizer {
            return text_files::tokenizer(folder, name);
        }
        match &self.origin {
            Origin::Folder(folder) => text_files::tokenizer(folder, TOKENIZER),
            Origin::Gguf(file) => file.token_list().map(TokenizerSource::Listed),
            Origin::Random(model) => Ok(TokenizerSource::Bytes { size: model.vocabulary() }),
        }
    }

    pub fn special_tokens(&self) -> Result<SpecialTokens> {
        let mut tokens = match &self.origin {
            Origin::Folder(folder) => text_files::special_tokens(folder)?,
            Origin::Gguf(file) => file.special_tokens()?,
            Origin::Random(_) => SpecialTokens::new(),
        };
        if let Some((folder, _)) = &self.tokenizer {
            tokens.extend(text_files::special_tokens(folder)?);
        }
        Ok(tokens)
    }

    pub fn chat_template(&self) -> Result<Option<Document>> {
        match &self.origin {
            _ if self.chat_template.is_some() => Ok(self.chat_template.clone()),
            Origin::Folder(folder) => text_files::chat_template(folder),
            Origin::Gguf(file) => file.chat_template(),
            Origin::Random(_) => Ok(Some(random::chat_template())),
        }
    }
}
