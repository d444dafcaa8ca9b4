//! Models of well-known shapes with random weights, for measuring without a download.

use serde_json::{Map, Value, json};

use super::{Document, Json};
use crate::{Error, Result};

const SIZE_KEYS: [&str; 8] = [
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "vocab_size",
];

struct Shape {
    name: &'static str,
    family: &'static str,
    /// In the order of `SIZE_KEYS`.
    sizes: [usize; 8],
    rope_theta: f64,
    tied: bool,
}

#[rustfmt::skip]
const SHAPES: [Shape; 9] = [
    Shape { name: "llama-3-8b",   family: "llama",   sizes: [32, 4096, 14336, 32, 8, 128,   8192, 128256], rope_theta: 5e5, tied: false },
    Shape { name: "llama-3.1-8b", family: "llama",   sizes: [32, 4096, 14336, 32, 8, 128, 131072, 128256], rope_theta: 5e5, tied: false },
    Shape { name: "llama-3.2-1b", family: "llama",   sizes: [16, 2048,  8192, 32, 8,  64, 131072, 128256], rope_theta: 5e5, tied: true },
    Shape { name: "qwen3-0.6b",   family: "qwen3",   sizes: [28, 1024,  3072, 16, 8, 128,  40960, 151936], rope_theta: 1e6, tied: true },
    Shape { name: "qwen3-30b-a3b", family: "qwen3_moe", sizes: [48, 2048, 6144, 32, 4, 128, 40960, 151936], rope_theta: 1e6, tied: false },
    Shape { name: "qwen3.5-9b", family: "qwen3_5_text", sizes: [32, 4096, 12288, 16, 4, 256, 262144, 248320], rope_theta: 1e7, tied: false },
    Shape { name: "smollm2-135m", family: "llama",   sizes: [30,  576,  1536,  9, 3,  64,   8192,  49152], rope_theta: 1e5, tied: true },
    Shape { name: "smollm2-360m", family: "llama",   sizes: [32,  960,  2560, 15, 5,  64,   8192,  49152], rope_theta: 1e5, tied: true },
    Shape { name: "tiny",         family: "llama",   sizes: [ 2,  128,   256,  4, 2,  32,   4096,    512], rope_theta: 1e4, tied: false },
];

pub struct RandomModel {
    shape: &'static Shape,
    pub seed: u64,
}

impl RandomModel {
    /// Reads `SHAPE[:SEED]`.
    pub fn parse(description: &str) -> Result<Self> {
        let fault = |problem| Error::checkpoint(format!("random:{description}: {problem}"));
        let (name, seed) = description.split_once(':').unwrap_or((description, "0"));
        let shape = SHAPES.iter().find(|shape| shape.name == name).ok_or_else(|| {
            let names = SHAPES.map(|shape| shape.name).join(", ");
            fault(format!("unknown shape; the shapes are {names}"))
        })?;
        let seed = seed.parse().map_err(|_| fault("the seed must be a whole number".into()))?;
        Ok(Self { shape, seed })
    }

    pub fn vocabulary(&self) -> usize {
        let [.., vocabulary] = self.shape.sizes;
        vocabulary
    }

    pub fn config(&self) -> Json {
        let Shape { name, family, sizes, rope_theta, tied } = self.shape;
        let sizes = SIZE_KEYS.into_iter().zip(sizes.map(Value::from));
        let fields = sizes.chain([
            ("model_type", json!(family)),
            ("rope_theta", json!(rope_theta)),
            ("tie_word_embeddings", json!(tied)),
        ]);
        let fields: Map<_, _> = fields.map(|(key, value)| (key.to_owned(), value)).collect();
        // Only the one mixture and the one hybrid read these.
        Json::new(format!("random:{name}"), fields).with(json!({
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "norm_topk_prob": true,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        }))
    }
}

pub fn chat_template() -> Document {
    let text = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\
        {% endfor %}{% if add_generation_prompt %}assistant: {% endif %}";
    Document { origin: "the built-in chat template".into(), text: text.into() }
}
