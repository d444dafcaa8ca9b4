//! The config.json that a file's metadata and tensors amount to.

mod architectures;
mod gemma;
mod mixtures;
mod rotary;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use super::metadata::Metadata;
use super::tensors::Tensors;
use crate::Result;
use crate::checkpoint::Json;
use architectures::ARCHITECTURES;
pub use architectures::Architecture;

const ARCHITECTURE: &str = "general.architecture";
pub const POOLING: &str = "pooling_type";
const MAX_SIZE: usize = 1 << 24;

/// A key after the architecture's name, and the field that it becomes.
type Keys<'a> = &'a [(&'static str, &'static str)];

const REQUIRED: Keys = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
];
/// Keys that change a model in ways that its family may lack: the value that does not, and what the
/// key is.
const UNSUPPORTED: [(&str, Option<f64>, &str); 11] = [
    ("expert_count", Some(0.0), "a mixture of experts in this family"),
    ("attention.sliding_window", Some(0.0), "a window in this family"),
    ("attention.scale", Some(0.0), "a scale of its own"),
    ("attention.temperature_scale", Some(0.0), "a scale that grows with the position"),
    ("attention.clamp_kqv", Some(0.0), "clamping"),
    ("attention.max_alibi_bias", Some(0.0), "ALiBi"),
    ("rope.scaling.attn_factor", Some(1.0), "this scaling"),
    ("rope.scaling.yarn_ext_factor", Some(1.0), "this scaling"),
    ("rope.scaling.extrapolation_factor", Some(1.0), "this scaling"),
    ("rope.scaling.yarn_log_multiplier", Some(0.0), "this scaling"),
    // The converter writes two fields of different meanings under this one key.
    ("rope.scaling.yarn_attn_factor", None, "this scaling"),
];
/// Keys that converters write and that say nothing more about these families.
const IDLE: [&str; 11] = [
    POOLING,
    "classifier.",
    "expert_used_count",
    "use_parallel_residual",
    "tensor_data_layout",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.dimension_sections",
    "vision.",
    "mm.",
    "audio.",
];

pub fn architecture(metadata: &Metadata) -> Result<&'static Architecture> {
    let fields = &metadata.fields;
    let name: String = fields.required(ARCHITECTURE)?;
    if name == "clip" {
        return Err(fields.fault(ARCHITECTURE, "is clip: this is an mmproj file, and no model"));
    }
    if let Some(kind) = fields.get::<String>("general.type")?.filter(|kind| kind != "model") {
        return Err(fields.fault("general.type", format!("is {kind}: this is not a whole model")));
    }
    if let Some(key) = fields.keys().find(|key| key.starts_with("prism.hadamard.")) {
        return Err(fields.fault(key, "says that the weights are rotated, which is not supported"));
    }
    ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
        let supported = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.name)).join(", ");
        fields.fault(ARCHITECTURE, format!("is {name}; only {supported} are supported"))
    })
}

/// Also takes out of `tensors` what belongs to the config, and notes how the rest are arranged.
pub fn translate(metadata: &Metadata, tensors: &mut Tensors) -> Result<Json> {
    let architecture = architecture(metadata)?;
    let layers = metadata.fields.size(&format!("{}.block_count", architecture.name), usize::MAX)?;
    let mut config = Translation {
        metadata,
        tensors,
        architecture: architecture.name,
        layers: layers.unwrap_or(0),
        fields: json!({"model_type": architecture.model_type}),
        spellings: BTreeMap::new(),
        used: BTreeSet::new(),
    };
    config.require(REQUIRED)?;
    config.copy(&[("vocab_size", "vocab_size")])?;
    config.drop_drafting_layers()?;
    config.infer_from_tensors();
    (architecture.translate)(&mut config)?;
    config.check_other_keys()?;
    Ok(config.so_far())
}

struct Translation<'a> {
    metadata: &'a Metadata,
    tensors: &'a mut Tensors,
    architecture: &'static str,
    layers: usize,
    fields: Value,
    /// For each field, the key that messages name in its place.
    spellings: BTreeMap<String, String>,
    used: BTreeSet<&'static str>,
}

impl Translation<'_> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn fault(&self, key: &str, problem: impl std::fmt::Display) -> crate::Error {
        self.metadata.fields.fault(&self.full(key), problem)
    }

    fn take(&mut self, key: &'static str) -> Result<Option<Value>> {
        self.used.insert(key);
        self.metadata.uniform(&self.full(key), self.layers)
    }

    /// Zero counts as absent.
    fn take_size(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.used.insert(key);
        Ok(self.metadata.fields.count(&self.full(key), MAX_SIZE)?.filter(|&size| size > 0))
    }

    fn required_size(&mut self, key: &'static str) -> Result<usize> {
        self.take_size(key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    /// A number for each layer, if the file lists them.
    fn take_list(&mut self, key: &'static str) -> Result<Option<Vec<f64>>> {
        self.used.insert(key);
        self.metadata.for_each_layer(&self.full(key), self.layers)
    }

    fn set(&mut self, key: &str, field: &str, value: impl Into<Value>) {
        self.spellings.insert(field.into(), self.full(key));
        *field.split('.').fold(&mut self.fields, |object, step| &mut object[step]) = value.into();
    }

    /// Those that the file has.
    fn copy(&mut self, keys: Keys) -> Result<()> {
        for (key, field) in keys {
            self.take(key)?.into_iter().for_each(|value| self.set(key, field, value));
        }
        Ok(())
    }

    /// A field that is set already is the default for its key.
    fn require(&mut self, keys: Keys) -> Result<()> {
        for (key, field) in keys {
            let value = self.take(key)?.or_else(|| self.fields.get(field).cloned());
            self.set(key, field, value.ok_or_else(|| self.fault(key, "is missing"))?);
        }
        Ok(())
    }

    /// The list under `key`, if there is one, says which layers are of this kind and not full.
    fn layer_types(&mut self, key: &'static str, kind: &str) -> Result<Option<Vec<bool>>> {
        let Some(list) = self.take_list(key)? else { return Ok(None) };
        let list = Vec::from_iter(list.into_iter().map(|is_kind| is_kind != 0.0));
        let names = list.iter().map(|&is_kind| if is_kind { kind } else { "full_attention" });
        let layers = self.size("num_hidden_layers")?;
        self.set(key, "layer_types", Vec::from_iter(names.take(layers)));
        Ok(Some(list))
    }

    fn so_far(&self) -> Json {
        let fields = self.fields.as_object().cloned().unwrap_or_else(Map::new);
        self.metadata.fields.translated(fields, self.spellings.clone())
    }

    /// Of a field that has been set.
    fn size(&self, field: &str) -> Result<usize> {
        self.so_far().required_size(field, MAX_SIZE)
    }

    /// The last layers may serve only to guess tokens ahead.
    fn drop_drafting_layers(&mut self) -> Result<()> {
        const KEY: &str = "nextn_predict_layers";
        let Some(drafting) = self.take_size(KEY)? else { return Ok(()) };
        let kept = self.layers.saturating_sub(drafting);
        self.tensors
            .retain(|name, _| super::tensors::layer_of(name).is_none_or(|layer| layer < kept));
        self.set(KEY, "num_hidden_layers", kept);
        Ok(())
    }

    fn check_other_keys(&mut self) -> Result<()> {
        for (key, neutral, what) in UNSUPPORTED {
            if !self.used.contains(key)
                && let Some(value) = self.take(key)?
                && (neutral.is_none() || value.as_f64() != neutral)
            {
                return Err(self.fault(key, format!("is {value}: {what} is not supported")));
            }
        }
        let (fields, prefix) = (&self.metadata.fields, self.full(""));
        for key in fields.keys().filter_map(|key| key.strip_prefix(&prefix)) {
            if self.used.contains(key) || IDLE.iter().any(|idle| key.starts_with(idle)) {
                continue;
            }
            if key.starts_with("rope.scaling.") {
                return Err(self.fault(key, "is set, and this scaling is not supported"));
            }
            tracing::warn!("{} is not known and has no effect", fields.place(&self.full(key)));
        }
        Ok(())
    }

    /// What no key says, but the tensors show.
    fn infer_from_tensors(&mut self) {
        let has = |name: &str| self.tensors.contains_key(name);
        self.fields["tie_word_embeddings"] = (!has("output.weight")).into();
        self.fields["attention_bias"] = has("blk.0.attn_output.bias").into();
        self.fields["mlp_bias"] = has("blk.0.ffn_up.bias").into();
        if self.fields["vocab_size"].is_null() {
            // With no table any size will do, since its absence is reported.
            let rows = self.tensors.get("token_embd.weight").map_or(1, |table| table.shape[0]);
            self.fields["vocab_size"] = rows.into();
            self.spellings.insert("vocab_size".into(), "the height of token_embd.weight".into());
        }
    }
}
