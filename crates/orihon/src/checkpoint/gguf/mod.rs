//! GGUF files, translated into transformers' terms. Only their headers are read here.

pub mod choice;
mod config;
mod cursor;
mod fused;
mod header;
mod metadata;
pub mod parts;
mod tensors;
mod tokens;

#[cfg(test)]
mod tests;
#[cfg(test)]
pub mod writer;

use std::path::PathBuf;

pub use header::has_magic;
pub use tokens::{Method, TokenKind, TokenList};

use super::weights::Dialect;
use super::{Document, Folder, GenerationDefaults, Json, Sentences, SpecialTokens, Weights};
use crate::Result;
use crate::ops::{Pooling, Readout};
use metadata::Metadata;
use tensors::Tensors;

pub struct Gguf {
    /// Of the first part.
    pub path: PathBuf,
    architecture: &'static config::Architecture,
    metadata: Metadata,
    tensors: Tensors,
}

impl Gguf {
    /// Opens the model that the file `name` is a part of, and gives its config.
    pub fn open(folder: &Folder, name: &str) -> Result<(Self, Json)> {
        let accept = |metadata: &Metadata| config::architecture(metadata).map(drop);
        let (metadata, mut tensors) = parts::read(folder, name, accept)?;
        tensors::drop_other_senses(&mut tensors);
        let config = config::translate(&metadata, &mut tensors)?;
        let path = folder.path().join(parts::names(name).next().unwrap_or_default());
        Ok((
            Self { path, architecture: config::architecture(&metadata)?, metadata, tensors },
            config,
        ))
    }

    pub fn weights(&self) -> Weights {
        let (listing, tensors) = (self.path.clone(), self.tensors.clone());
        let dialect =
            Dialect { config: "the metadata", stored_name: self.architecture.stored_name };
        Weights::stored(listing, tensors, dialect)
    }

    /// The file says only how to pool. Like llama.cpp's server, we give embeddings of length 1.
    pub fn sentences(&self) -> Result<Sentences> {
        let (fields, key) =
            (&self.metadata.fields, format!("{}.{}", self.architecture.name, config::POOLING));
        let pooling = match fields.get::<u32>(&key)? {
            None | Some(0) => None,
            Some(1) => Some(Pooling::Mean),
            Some(2) => Some(Pooling::First),
            Some(3) => Some(Pooling::Last),
            Some(4) if self.architecture.name == "bert" => None,
            Some(other) => {
                return Err(fields
                    .fault(&key, format!("is {other}, which is not supported in this family")));
            }
        };
        let pooling = pooling.map(|pooling| (pooling, fields.place(&key)));
        Ok(Sentences { pooling, readout: vec![Readout::Normalise], ..Sentences::default() })
    }

    pub fn token_list(&self) -> Result<TokenList<'_>> {
        if let Some(table) = self.tensors.get("token_embd.weight") {
            tokens::check_count(&self.metadata, table.shape[0])?;
        }
        TokenList::read(&self.metadata)
    }

    pub fn special_tokens(&self) -> Result<SpecialTokens> {
        tokens::special_tokens(&self.metadata)
    }

    pub fn stop_tokens(&self) -> Result<Vec<u32>> {
        tokens::stop_tokens(&self.metadata)
    }

    pub fn chat_template(&self) -> Result<Option<Document>> {
        const KEY: &str = "tokenizer.chat_template";
        let fields = &self.metadata.fields;
        let tool_use = fields.get::<String>(&format!("{KEY}.tool_use"))?;
        let text = fields
            .get::<String>(KEY)?
            .map(|own| super::text_files::with_tool_use(&own, tool_use.as_deref()));
        Ok(text.map(|text| Document { origin: fields.place(KEY), text }))
    }

    pub fn generation(&self) -> Result<GenerationDefaults> {
        const NAMES: [(&str, &str); 5] = [
            ("general.sampling.temp", "temperature"),
            ("general.sampling.top_k", "top_k"),
            ("general.sampling.top_p", "top_p"),
            ("general.sampling.min_p", "min_p"),
            ("general.sampling.penalty_repeat", "repetition_penalty"),
        ];
        let is_setting = |key: &str| key.starts_with("general.sampling.");
        GenerationDefaults::read_renamed(&self.metadata.fields, &NAMES, is_setting)
    }
}
