//! The description of a loaded model.

use super::KvType;
use super::context::Context;

/// What a [`Model`](crate::Model) is, and where it runs.
#[derive(Debug, Clone)]
pub struct ModelInfo {
    pub(super) family: &'static str,
    pub(super) parameters: usize,
    pub(super) weight_bytes: usize,
    pub(super) vocabulary: usize,
    pub(super) context: Context,
    pub(super) kv_type: KvType,
    pub(super) device: String,
    pub(super) default_temperature: Option<f32>,
}

impl ModelInfo {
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

    /// The temperature that the checkpoint recommends, if it names one.
    pub fn default_temperature(&self) -> Option<f32> {
        self.default_temperature
    }
}
