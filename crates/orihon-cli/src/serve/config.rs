//! The file of `--config`: a table of settings for each model.

use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;

use crate::settings::ModelSettings;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    models: toml::Table,
}

/// The models by name, in the file's order. Each has a source.
pub fn read(path: &Path) -> Result<Vec<(String, ModelSettings)>> {
    let file: File = toml::from_str(&fs::read_to_string(path)?)?;
    let path = path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let model = |(name, table): (String, toml::Value)| {
        let inner = table.as_table().and_then(|own| own.iter().find(|(_, value)| value.is_table()));
        if let Some((rest, _)) = inner {
            bail!("[models.{name}.{rest}] is no model: a name with a dot needs quotes");
        }
        let settings = settings(table, folder).with_context(|| format!("in [models.{name}]"))?;
        Ok((name, settings))
    };
    file.models.into_iter().map(model).collect()
}

fn settings(table: toml::Value, folder: &Path) -> Result<ModelSettings> {
    let settings: ModelSettings = serde_path_to_error::deserialize(table).map_err(|error| {
        match error.path().iter().next() {
            Some(key) => anyhow!("{key} is not valid: {}", error.inner().message()),
            None => anyhow!("{}", error.inner().message()),
        }
    })?;
    let draft = settings.draft().map(|source| source_beside(source.into(), folder));
    let source = settings.source.filter(|source| !source.is_empty());
    Ok(ModelSettings {
        source: Some(source_beside(source.context("source is required")?, folder)),
        chat_template: settings.chat_template.map(|file| folder.join(at_home(&file))),
        tokenizer: settings.tokenizer.map(|file| folder.join(at_home(&file))),
        speculate: draft.or(settings.speculate),
        folder: Some(folder.into()),
        ..settings
    })
}

/// `a/b` is a path if it exists beside the file, and a hub id otherwise.
fn source_beside(source: String, folder: &Path) -> String {
    let before_quant = source.rsplit_once(':').map_or(&*source, |(before, _)| before);
    let repository = before_quant.split_once('@').map_or(before_quant, |(before, _)| before);
    let is_hub_id = repository.matches('/').count() == 1
        && !repository.starts_with(['.', '~'])
        && !repository.ends_with(".gguf")
        && !folder.join(before_quant).exists();
    let schemes = ["random:", "ollama:", "https://", "huggingface.co/", "hf.co/"];
    if is_hub_id || schemes.iter().any(|scheme| source.starts_with(scheme)) {
        return source;
    }
    folder.join(at_home(source.as_ref())).to_string_lossy().into()
}

/// With a leading `~` resolved, where no shell has.
pub fn at_home(path: &Path) -> PathBuf {
    let within = path.strip_prefix("~").ok().zip(env::home_dir());
    within.map_or_else(|| path.into(), |(rest, home)| home.join(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_are_put_beside_the_file() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
        for source in
            ["org/repo", "org/repo@refs/pr/1:Q8_0", "hf.co/a/b", "random:tiny", "ollama:a/b/c:1b"]
        {
            assert_eq!(source_beside(source.into(), folder), source);
        }
        for source in ["gone", "./gone", "../gone", "a/b/c", "a/b.gguf", "src/serve:Q8_0"] {
            assert_eq!(Path::new(&source_beside(source.into(), folder)), folder.join(source));
        }
        assert_eq!(
            Path::new(&source_beside("~/a".into(), folder)),
            env::home_dir().unwrap().join("a")
        );
    }
}
