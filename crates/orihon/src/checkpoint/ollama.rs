//! Models in a local Ollama store: a manifest for each name, and blobs named by their hashes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;

use super::hub::is_plain;
use super::{Document, GenerationDefaults, Json};
use crate::{Error, Result};

const REGISTRY: &str = "registry.ollama.ai";
const NAMESPACE: &str = "library";
const LATEST: &str = "latest";
/// Where the Linux service keeps its models, as its installer and as distributions set it up.
const SYSTEM_STORES: [&str; 3] =
    ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama"];
const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "repetition_penalty"),
];

pub struct Manifest {
    store: PathBuf,
    file: Json,
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl Layer {
    fn kind(&self) -> &str {
        self.media_type.trim_start_matches("application/vnd.ollama.image.")
    }
}

pub fn stores() -> Vec<PathBuf> {
    match env::var_os("OLLAMA_MODELS").filter(|path| !path.is_empty()) {
        Some(path) => vec![path.into()],
        None => {
            let own = env::home_dir().map(|home| home.join(".ollama").join("models"));
            own.into_iter().chain(SYSTEM_STORES.map(PathBuf::from)).collect()
        }
    }
}

/// Each model's name, as short as Ollama prints it, and its manifest.
pub fn models(store: &Path) -> Vec<(String, PathBuf)> {
    let mut found = vec![(Vec::new(), store.join("manifests"))];
    for _ in ["registry", "namespace", "name", "tag"] {
        let children = found.into_iter().flat_map(|(words, path): (Vec<String>, _)| {
            fs::read_dir(path).into_iter().flatten().flatten().filter_map(move |entry| {
                let word =
                    entry.file_name().into_string().ok().filter(|word| !word.starts_with('.'))?;
                Some(([words.clone(), vec![word]].concat(), entry.path()))
            })
        });
        found = children.collect();
    }
    let named = found.into_iter().map(|(words, path)| {
        let implied = words.iter().zip([REGISTRY, NAMESPACE]).take_while(|(a, b)| a == b).count();
        (format!("{}:{}", words[implied..3].join("/"), words[3]), path)
    });
    let mut models: Vec<_> = named.collect();
    models.sort();
    models
}

impl Manifest {
    /// `name` is `[[REGISTRY/]NAMESPACE/]NAME[:TAG]`, in any case.
    pub fn find(name: &str, stores: &[PathBuf]) -> Result<Self> {
        let short = name.strip_prefix(&format!("{REGISTRY}/")).unwrap_or(name);
        let short = short.strip_prefix(&format!("{NAMESPACE}/")).unwrap_or(short);
        let has_tag = short.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let wanted = if has_tag { short.into() } else { format!("{short}:{LATEST}") };
        let mut others = Vec::new();
        for store in stores {
            for (other, path) in models(store) {
                if other.eq_ignore_ascii_case(&wanted) {
                    return Self::read(store, &path);
                }
                others.push(format!("ollama:{other}"));
            }
        }
        let places: Vec<_> = stores.iter().map(|store| store.display().to_string()).collect();
        let others = if others.is_empty() { "none".into() } else { others.join(", ") };
        Err(Error::checkpoint(format!(
            "there is no Ollama model {wanted} in {} (found: {others}); run `ollama pull {name}`, \
             or set OLLAMA_MODELS to a store that you may read",
            places.join(", ")
        )))
    }

    pub fn read(store: &Path, path: &Path) -> Result<Self> {
        let file = Json::parse(&Document::read(path)?)?;
        let layers = file.required("layers")?;
        Ok(Self { store: store.into(), file, layers })
    }

    /// The GGUF file.
    pub fn model(&self) -> Result<PathBuf> {
        let count = |kind| self.layers.iter().filter(|layer| layer.kind() == kind).count();
        let problem = match (count("adapter"), count("model"), self.blob("model")?) {
            (0, 1, Some(path)) => return Ok(path),
            (0, 0, _) => "has no GGUF model: it is a cloud model, or in another format",
            (0, ..) => "has several models",
            _ => "has a LoRA adapter, which is not supported; merge it into the model",
        };
        Err(self.file.fault("layers", problem))
    }

    /// Lays the system prompt and the parameters over the GGUF file's own `defaults`.
    pub fn generation(&self, defaults: GenerationDefaults) -> Result<GenerationDefaults> {
        let system = self.document("system")?.map(|prompt| prompt.text).filter(|t| !t.is_empty());
        let Some(parameters) = self.document("params")? else {
            return Ok(GenerationDefaults { system, ..defaults });
        };
        let parameters = Json::parse(&parameters)?;
        let is_other = |key: &str| !["stop", "num_predict", "seed"].contains(&key);
        let own = GenerationDefaults::read_renamed(&parameters, &SAMPLING, is_other)?;
        // Negative values mean "no limit" and "a random seed".
        let unsigned = |key| parameters.get::<i64>(key).map(|n| u64::try_from(n?).ok());
        let mut stop: Vec<String> = parameters.get("stop")?.unwrap_or_default();
        stop.retain(|text| !text.is_empty());
        Ok(GenerationDefaults {
            top_k: if parameters.has("top_k") { own.top_k } else { defaults.top_k },
            max_tokens: unsigned("num_predict")?.filter(|&n| n > 0).map(|n| n as usize),
            seed: unsigned("seed")?,
            stop,
            system,
            ..own.or(defaults)
        })
    }

    /// Says which layers have no effect.
    pub fn report_unused(&self, has_template: bool) {
        let place = self.file.place("layers");
        for layer in &self.layers {
            match layer.kind() {
                "model" | "system" | "params" | "license" => {}
                "template" if has_template => {
                    tracing::info!("{place} has a Go template; the GGUF file's own is used");
                }
                "template" => tracing::warn!(
                    "{place} has a Go template, which cannot be used, and the GGUF file has none: \
                     chat needs --chat-template"
                ),
                "projector" => tracing::info!("loading the language model, without its vision"),
                other => {
                    tracing::warn!("{place} has {other}, which is not supported and has no effect")
                }
            }
        }
    }

    fn document(&self, kind: &str) -> Result<Option<Document>> {
        self.blob(kind)?.map(|path| Document::read(&path)).transpose()
    }

    fn blob(&self, kind: &str) -> Result<Option<PathBuf>> {
        let Some(layer) = self.layers.iter().rfind(|layer| layer.kind() == kind) else {
            return Ok(None);
        };
        let name = layer.digest.replace(':', "-");
        if !is_plain(&name) {
            return Err(self.file.fault("layers", format!("gives the {kind} an invalid digest")));
        }
        let path = self.store.join("blobs").join(name);
        if !path.is_file() {
            let problem = format!("names {}, which is missing; pull it again", path.display());
            return Err(self.file.fault("layers", problem));
        }
        Ok(Some(path))
    }
}
