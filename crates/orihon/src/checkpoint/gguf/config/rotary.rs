//! The keys of a decoder with RoPE.

use super::super::fused;
use super::{Keys, Translation};
use crate::Result;
use crate::checkpoint::ROPE_DIVISORS;
use crate::ops::Tensor;

const MAX_HEAD_SIZE: usize = 1 << 16;
pub const KIND: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
pub const TURNED: &str = "rope.dimension_count";
pub const INNER: Keys = &[("feed_forward_length", "intermediate_size")];
pub const KV_HEADS: Keys = &[("attention.head_count_kv", "num_key_value_heads")];

const YARN: Keys = &[
    ("rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow"),
    ("rope.scaling.yarn_truncate", "rope_scaling.truncate"),
    // As Ollama's converter spells them.
    ("rope.scaling.beta_fast", "rope_scaling.beta_fast"),
    ("rope.scaling.beta_slow", "rope_scaling.beta_slow"),
];

impl Translation<'_> {
    /// All of a plain decoder. Gives the size of a head.
    pub(super) fn decoder(&mut self) -> Result<usize> {
        fused::part_attention(self.tensors, false)?;
        self.require(INNER)?;
        let head_size = self.heads()?;
        self.same_as_key(TURNED, head_size)?;
        self.rope_divisors(head_size)?;
        self.norms_and_rope().map(|()| head_size)
    }

    pub(super) fn norms_and_rope(&mut self) -> Result<()> {
        self.require(&[("attention.layer_norm_rms_epsilon", "rms_norm_eps")])?;
        self.copy(&[("attention.causal", "is_causal"), ("rope.freq_base", "rope_theta")])?;
        self.scaling()
    }

    /// Their size is always stated, since transformers' default need not be llama.cpp's.
    pub(super) fn heads(&mut self) -> Result<usize> {
        const KEY: &str = "attention.key_length";
        self.fields["num_key_value_heads"] = serde_json::Value::Null;
        self.copy(KV_HEADS)?;
        self.copy(&[(KEY, "head_dim")])?;
        let shared = self.size("hidden_size")? / self.size("num_attention_heads")?;
        let head_size = self.so_far().size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(shared);
        self.set(KEY, "head_dim", head_size);
        self.same_as_key("attention.value_length", head_size).map(|()| head_size)
    }

    pub(super) fn same_as_key(&mut self, key: &'static str, head_size: usize) -> Result<()> {
        match self.take(key)?.filter(|size| size.as_f64() != Some(head_size as f64)) {
            Some(other) => Err(self.fault(
                key,
                format!("is {other}; only the size of a key, {head_size}, is supported"),
            )),
            None => Ok(()),
        }
    }

    /// Gives the number of values that turn.
    pub(super) fn partial_rotation(&mut self, head_size: usize) -> Result<usize> {
        let turned = self.take_size(TURNED)?.unwrap_or(head_size);
        // The share is multiplied out again and rounded down.
        let share =
            if turned == head_size { 1.0 } else { (turned as f64 + 0.5) / head_size as f64 };
        self.set(TURNED, "partial_rotary_factor", share);
        Ok(turned)
    }

    /// As in llama.cpp, a factor of zero is unset, and a factor with no type is linear.
    fn scaling(&mut self) -> Result<()> {
        let (newer, older) = (self.take(FACTOR)?, self.take("rope.scale_linear")?);
        let factor = newer.or(older).filter(|factor| factor.as_f64() != Some(0.0));
        let kind = self.take(KIND)?.unwrap_or("linear".into());
        // They mean nothing to another kind.
        self.used.extend(YARN.iter().map(|(key, _)| key));
        if kind == "none" || (kind == "linear" && factor.is_none()) {
            return Ok(());
        }
        if kind == "yarn" {
            self.copy(YARN)?;
        } else if kind != "linear" {
            return Err(
                self.fault(KIND, format!("is {kind}; only none, linear and yarn are supported"))
            );
        }
        self.set(KIND, "rope_scaling.rope_type", kind);
        self.set(FACTOR, "rope_scaling.factor", factor.unwrap_or(1.into()));
        Ok(())
    }

    /// Without the key no layer slides.
    pub(super) fn window(&mut self) -> Result<()> {
        const KEY: &str = "attention.sliding_window";
        let size = self.take(KEY)?.filter(|size| size.as_f64() != Some(0.0));
        self.set(KEY, "sliding_window", size);
        Ok(())
    }

    pub(super) fn rope_divisors(&mut self, head_size: usize) -> Result<()> {
        self.divisors("rope_freqs.weight", ROPE_DIVISORS, head_size).map(drop)
    }

    /// Moves a tensor with a number for each pair into the config, if the file has it.
    pub(super) fn divisors(&mut self, name: &str, field: &str, turned: usize) -> Result<bool> {
        let Some(stored) = self.tensors.remove(name) else { return Ok(false) };
        let columns = turned.min(MAX_HEAD_SIZE) / 2;
        let element = stored.supported_element(name)?;
        if stored.shape != [columns] {
            let problem = format!("is {:?}, but a head has {columns} pairs", stored.shape);
            return Err(stored.fault(name, problem));
        }
        stored.file.fetch(stored.offset, element.bytes(columns) as u64)?;
        let source = stored.file.source(stored.offset);
        let tensor = Tensor { name: name.into(), element, rows: 1, columns, source };
        self.set(name, field, tensor.to_f32()?);
        self.spellings.insert(field.into(), format!("tensor {name}"));
        Ok(true)
    }
}
