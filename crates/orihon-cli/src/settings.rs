//! The settings of one model, as the command line, a config file and `/models/load` give them.

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use orihon::{KvType, ModelBuilder, Quantization, Speculation, ToolFormat, internal};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::units::parse_size;

/// The library checks the ranges of the values that it is given.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
pub struct ModelSettings {
    pub source: Option<String>,
    pub aliases: Option<Vec<String>>,
    #[serde(deserialize_with = "parsed_or_none")]
    pub quantize: Option<Option<Quantization>>,
    #[serde(deserialize_with = "parsed")]
    pub kv_type: Option<KvType>,
    pub max_context: Option<usize>,
    pub chat_template: Option<PathBuf>,
    #[serde(deserialize_with = "parsed")]
    pub tool_format: Option<ToolFormat>,
    pub tokenizer: Option<PathBuf>,
    /// `ngram`, `none`, or the source of a draft model.
    pub speculate: Option<String>,
    pub deterministic: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_tokens: Option<NonZeroUsize>,
    #[serde(deserialize_with = "size")]
    pub cache_floor: Option<usize>,
    #[serde(deserialize_with = "size")]
    pub cache_cap: Option<usize>,
    pub pinned: Option<bool>,
    /// What a server's `--max-context` is to a model that has no `max_context`.
    #[serde(skip)]
    pub context_ceiling: Option<usize>,
    /// That of the config file, which its paths were joined to.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
}

impl ModelSettings {
    /// These settings, with the gaps filled from `defaults`.
    pub fn or(self, defaults: &Self) -> Self {
        let defaults = defaults.clone();
        Self {
            source: self.source.or(defaults.source),
            aliases: self.aliases.or(defaults.aliases),
            quantize: self.quantize.or(defaults.quantize),
            kv_type: self.kv_type.or(defaults.kv_type),
            max_context: self.max_context.or(defaults.max_context),
            chat_template: self.chat_template.or(defaults.chat_template),
            tool_format: self.tool_format.or(defaults.tool_format),
            tokenizer: self.tokenizer.or(defaults.tokenizer),
            speculate: self.speculate.or(defaults.speculate),
            deterministic: self.deterministic.or(defaults.deterministic),
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            cache_floor: self.cache_floor.or(defaults.cache_floor),
            cache_cap: self.cache_cap.or(defaults.cache_cap),
            pinned: self.pinned.or(defaults.pinned),
            context_ceiling: self.context_ceiling.or(defaults.context_ceiling),
            folder: self.folder.or(defaults.folder),
        }
    }

    /// Without the paths that only repeat those of `known`, in full or as its file has them.
    pub fn without_paths_of(self, known: &Self) -> Self {
        let folder = known.folder.clone().unwrap_or_default();
        let is_new = |path: &Path, own: Option<&Path>| {
            own.is_none_or(|own| own != path && own != folder.join(path))
        };
        let source = known.source.as_ref().map(Path::new);
        Self {
            source: self.source.filter(|path| is_new(Path::new(path), source)),
            chat_template: self.chat_template.filter(|p| is_new(p, known.chat_template.as_deref())),
            tokenizer: self.tokenizer.filter(|path| is_new(path, known.tokenizer.as_deref())),
            speculate: self
                .speculate
                .filter(|path| is_new(Path::new(path), known.draft().map(Path::new))),
            ..self
        }
    }

    /// Whether they are equal, but for defaults that one of them spells out.
    pub fn means_the_same(&self, other: &Self) -> bool {
        let defaults = Self {
            aliases: Some(Vec::new()),
            quantize: Some(None),
            speculate: Some("none".into()),
            deterministic: Some(false),
            cache_floor: Some(0),
            pinned: Some(false),
            ..Self::default()
        };
        self.clone().or(&defaults) == other.clone().or(&defaults)
    }

    pub fn apply(&self, builder: ModelBuilder) -> ModelBuilder {
        let builder = self.quantize.flatten().into_iter().fold(builder, ModelBuilder::quantize);
        let builder = self.kv_type.into_iter().fold(builder, ModelBuilder::kv_type);
        let builder = self.max_context.into_iter().fold(builder, ModelBuilder::max_context);
        let ceiling = self.context_ceiling.filter(|_| self.max_context.is_none());
        let builder = ceiling.into_iter().fold(builder, internal::context_ceiling);
        let builder = self.chat_template.iter().fold(builder, ModelBuilder::chat_template);
        let builder = self.tool_format.into_iter().fold(builder, ModelBuilder::tool_format);
        let builder = self.tokenizer.iter().fold(builder, ModelBuilder::tokenizer);
        let builder = self.speculation().into_iter().fold(builder, ModelBuilder::speculate);
        let builder = self.deterministic.into_iter().fold(builder, ModelBuilder::deterministic);
        let builder = self.temperature.into_iter().fold(builder, ModelBuilder::default_temperature);
        let builder = self.top_k.into_iter().fold(builder, ModelBuilder::default_top_k);
        let builder = self.top_p.into_iter().fold(builder, ModelBuilder::default_top_p);
        let builder = self.min_p.into_iter().fold(builder, ModelBuilder::default_min_p);
        let penalty = self.repetition_penalty;
        let builder = penalty.into_iter().fold(builder, ModelBuilder::default_repetition_penalty);
        let max_tokens = self.max_tokens.map(NonZeroUsize::get);
        let builder = max_tokens.into_iter().fold(builder, ModelBuilder::default_max_tokens);
        let builder = self.cache_floor.into_iter().fold(builder, ModelBuilder::cache_floor);
        let builder = self.cache_cap.into_iter().fold(builder, ModelBuilder::cache_cap);
        self.pinned.into_iter().fold(builder, ModelBuilder::pinned)
    }

    /// The first key that names a file which belongs to one particular model.
    pub fn replaced_file(&self) -> Option<&'static str> {
        let template = self.chat_template.as_ref().map(|_| "chat_template");
        let tokenizer = self.tokenizer.as_ref().map(|_| "tokenizer");
        template.or(tokenizer).or(self.draft().map(|_| "speculate"))
    }

    pub fn draft(&self) -> Option<&str> {
        self.speculate.as_deref().filter(|text| !["ngram", "none"].contains(text))
    }

    fn speculation(&self) -> Option<Speculation> {
        let ngram = (self.speculate.as_deref() == Some("ngram")).then_some(Speculation::Ngram);
        ngram.or(self.draft().map(|source| Speculation::Draft(source.into())))
    }
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    String::deserialize(value)?.parse().map(Some).map_err(D::Error::custom)
}

/// `"none"` is a value too: it overrides a default.
fn parsed_or_none<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    value: D,
) -> Result<Option<Option<T>>, D::Error> {
    let text = Some(String::deserialize(value)?).filter(|text| text != "none");
    text.map(|text| text.parse()).transpose().map(Some).map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(value: D) -> Result<Option<usize>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a number of bytes, or a size such as \"600MiB\"")]
    enum Size {
        Bytes(usize),
        Text(String),
    }
    match Size::deserialize(value)? {
        Size::Bytes(bytes) => Ok(Some(bytes)),
        Size::Text(text) => parse_size(&text).map(Some).map_err(D::Error::custom),
    }
}
