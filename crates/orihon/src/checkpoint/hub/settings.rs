//! The environment variables of Python's huggingface_hub, with the same meanings.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use super::proxy;
use crate::{Error, Result};

const DEFAULT_PATIENCE_SECONDS: f64 = 30.0;
const LARGE_BYTES: u64 = 4 << 30;

#[derive(Clone)]
pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// How long the hub may stay silent.
    pub patience: Duration,
    pub proxy: Option<proxy::Setting>,
    /// A larger file is asked for in spans of this size, since the hub's storage refuses answers
    /// of over 50 GB. It is also worth a look at its header first.
    pub large_bytes: u64,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var(name).ok(), env::home_dir())
    }

    pub(super) fn from_variables(
        lookup: impl Fn(&str) -> Option<String>,
        home: Option<PathBuf>,
    ) -> Result<Self> {
        let text = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let path = |name: &str| {
            let value = text(name)?;
            match (Path::new(&value).strip_prefix("~"), &home) {
                (Ok(rest), Some(home)) => Some(home.join(rest)),
                _ => Some(PathBuf::from(value)),
            }
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
        let hf_home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_hf_home = |name: &str| Some(hf_home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| in_hf_home("hub"))
            .ok_or_else(|| Error::checkpoint("there is no home folder for models; set HF_HOME"))?;
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_hf_home("token"))?).ok()
        });
        let offline = text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"));
        let is_true = |word: String| matches!(&*word.to_lowercase(), "1" | "on" | "yes" | "true");
        let token = token.filter(|_| !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true));
        let seconds =
            text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(DEFAULT_PATIENCE_SECONDS), |text| {
                text.parse().ok().filter(|&seconds| seconds > 0.0).ok_or_else(|| {
                    Error::checkpoint(format!(
                        "HF_HUB_DOWNLOAD_TIMEOUT must be seconds, not {text:?}"
                    ))
                })
            })?;
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: offline.is_some_and(is_true),
            patience: Duration::from_secs_f64(seconds.min(86_400.0)),
            proxy: proxy::Setting::find(&endpoint, text),
            large_bytes: LARGE_BYTES,
        })
    }
}
