//! The description of a loaded model.

use super::KvType;
use super::context::Context;
use crate::model::Architecture;

/// What a [`Model`](crate::Model) is, and where it runs.
#[derive(Debug, Clone)]
pub struct ModelInfo {
    pub(super) family: &'static str,
    pub(super) task: Task,
    pub(super) dimensions: Option<usize>,
    pub(super) parameters: usize,
    pub(super) weight_bytes: usize,
    pub(super) vocabulary: usize,
    pub(super) context: Context,
    pub(super) kv_type: KvType,
    pub(super) device: String,
}

/// What a model is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// [`Model::generate`](crate::Model::generate).
    Generate,
    /// [`Model::embed`](crate::Model::embed).
    Embed,
    /// [`Model::rerank`](crate::Model::rerank).
    Rerank,
}

impl Task {
    pub(super) fn of(architecture: &Architecture) -> Self {
        match architecture.program.pool() {
            None => Self::Generate,
            Some(_) if architecture.scores_pairs => Self::Rerank,
            Some(_) => Self::Embed,
        }
    }

    /// What such a model is, and what it does.
    pub(super) fn in_words(self) -> [&'static str; 2] {
        match self {
            Self::Generate => ["a text generator", "generate text"],
            Self::Embed => ["an embedding model", "make embeddings"],
            Self::Rerank => ["a reranker", "rerank documents"],
        }
    }
}

impl ModelInfo {
    /// The one thing that it does.
    pub fn task(&self) -> Task {
        self.task
    }

    /// The length of its embeddings, if it makes any.
    pub fn dimensions(&self) -> Option<usize> {
        self.dimensions
    }

    /// The architecture, such as `llama` or `qwen3`.
    pub fn family(&self) -> &str {
        self.family
    }

    /// The number of values in its matrices.
    pub fn parameters(&self) -> usize {
        self.parameters
    }

    /// The memory that its weights take on the device.
    pub fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    /// Token ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that a prompt and its answer can have together. Where memory cuts it,
    /// it changes as pinned models come and go.
    pub fn context(&self) -> usize {
        self.context.tokens()
    }

    /// The most tokens that the cache can hold, over all requests.
    pub fn cache_tokens(&self) -> usize {
        self.context.cache_tokens()
    }

    /// The format of the cache.
    pub fn kv_type(&self) -> KvType {
        self.kv_type
    }

    /// The hardware, described for people.
    pub fn device(&self) -> &str {
        &self.device
    }
}
