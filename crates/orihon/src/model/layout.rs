//! Where a checkpoint keeps its language model, which may sit inside a multimodal one.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;

/// Multimodal models that treat text exactly as the language model inside them does, and whether
/// each ties its head unless it says otherwise.
const WRAPPERS: [(&str, bool); 6] = [
    ("gemma3", true),
    ("gemma4", true),
    ("llava", false),
    ("mistral3", true),
    ("qwen3_5", false),
    ("qwen3_5_moe", false),
];
const OTHER_SENSES: [&str; 6] = [
    "vision_tower",
    "multi_modal_projector",
    "visual",
    "embed_vision",
    "audio_tower",
    "embed_audio",
];

/// What the names of a decoder's tensors begin with, but for its head.
pub const BODIES: [&str; 4] = ["model.", "language_model.model.", "model.language_model.", ""];

/// The language model's config, if `config` is that of a multimodal model whose text we can run.
pub fn language_model(config: &Json) -> Result<Option<Json>> {
    let name = config.get::<String>("model_type")?;
    let Some((name, ties)) = WRAPPERS.iter().find(|wrapper| name.as_deref() == Some(wrapper.0))
    else {
        return Ok(None);
    };
    tracing::info!("loading only the language model of this {name} checkpoint");
    let inner = config.required_child("text_config")?;
    let ties = config.get("tie_word_embeddings")?.unwrap_or(*ties);
    Ok(Some(if ties { inner.with(json!({"tie_word_embeddings": true})) } else { inner }))
}

/// What the tensors for images and sound begin with.
pub fn other_senses() -> impl Iterator<Item = String> {
    OTHER_SENSES.iter().flat_map(|part| [format!("{part}."), format!("model.{part}.")])
}
