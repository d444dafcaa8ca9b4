//! A decoder's sizes. None is zero, and no product of two overflows.

use serde_json::json;

use crate::Result;
use crate::checkpoint::{Json, MAX_VOCABULARY};

/// Positions beyond this are not exact as an f32.
pub const MAX_CONTEXT: usize = 1 << 24;
pub const MAX_LAYERS: usize = 1024;
pub const MAX_WIDTH: usize = 1 << 20;
pub const MAX_HEADS: usize = 1024;
pub const MAX_HEAD_SIZE: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub struct Dimensions {
    pub layers: usize,
    pub hidden: usize,
    pub inner: usize,
    pub vocabulary: usize,
    /// A multiple of `kv_heads`.
    pub query_heads: usize,
    pub kv_heads: usize,
    /// Even.
    pub head_size: usize,
}

impl Dimensions {
    /// Of an older family, whose heads all have keys and share out the hidden size, and whose inner
    /// width is four times that unless it says otherwise.
    pub fn read_fourfold(config: &Json) -> Result<Self> {
        let hidden = config.required_size("hidden_size", MAX_WIDTH / 4)?;
        let is_even = |heads: f64| hidden as f64 % heads == 0.0;
        config.number("num_attention_heads", "a divisor of the hidden size", is_even)?;
        let inner = config.size("intermediate_size", MAX_WIDTH)?.unwrap_or(4 * hidden);
        Self::read(&config.with(
            json!({"intermediate_size": inner, "num_key_value_heads": null, "head_dim": null}),
        ))
    }

    pub fn read(config: &Json) -> Result<Self> {
        let required = |key, most| config.required_size(key, most);
        let hidden = required("hidden_size", MAX_WIDTH)?;
        let query_heads = required("num_attention_heads", MAX_HEADS)?;
        let kv_heads = config.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            let problem = format!("is {kv_heads}, which does not divide the {query_heads} heads");
            return Err(config.fault("num_key_value_heads", problem));
        }
        let head_size = config.size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(hidden / query_heads);
        if !head_size.is_multiple_of(2) || !(2..=MAX_HEAD_SIZE).contains(&head_size) {
            let problem = format!("comes to {head_size}; it must be even, 2 to {MAX_HEAD_SIZE}");
            return Err(config.fault("head_dim", problem));
        }
        Ok(Self {
            layers: required("num_hidden_layers", MAX_LAYERS)?,
            hidden,
            inner: required("intermediate_size", MAX_WIDTH)?,
            vocabulary: required("vocab_size", MAX_VOCABULARY)?,
            query_heads,
            kv_heads,
            head_size,
        })
    }
}
