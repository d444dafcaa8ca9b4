//! Multi-head latent attention.
//!
//! Keys and values are never expanded. The keys' matrix goes onto the queries instead, and the
//! values' onto the output of attention.

use std::sync::Arc;

use super::assembly::{Assembly, Stack};
use super::attention::Attention;
use super::decoder::Decoder;
use super::dimensions::{MAX_HEAD_SIZE, MAX_WIDTH};
use super::rope;
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::Buffer::{Attended, Branch, Hidden, Inner, Qkv};
use crate::ops::{CacheGroup, Form, Norm, Op, PerHead, Tensor, paired_place};

pub struct Latent {
    query_rank: Option<usize>,
    rank: usize,
    /// Of a query head, the part that RoPE leaves alone.
    plain: usize,
    value_size: usize,
    /// Whether the values that RoPE turns together are neighbours.
    paired: bool,
}

impl Latent {
    /// It also sets the scale of the decoder, whose head is the part that RoPE turns.
    pub fn read(config: &Json, decoder: &mut Decoder) -> Result<Self> {
        let latent = Self {
            query_rank: config.size("q_lora_rank", MAX_WIDTH)?,
            rank: config.required_size("kv_lora_rank", MAX_HEAD_SIZE)?,
            plain: config.required_size("qk_nope_head_dim", MAX_HEAD_SIZE)?,
            value_size: config.required_size("v_head_dim", MAX_HEAD_SIZE)?,
            paired: config.get("rope_interleave")?.unwrap_or(true),
        };
        let size = (latent.plain + decoder.dimensions.head_size) as f64;
        let scale = (rope::gain_of_all_dimensions(config)?.powi(2) / size.sqrt()) as f32;
        decoder.attentions().for_each(|attention| attention.scale = scale);
        Ok(latent)
    }

    pub fn add(&self, a: &mut Assembly, attention: &Attention) -> Result<()> {
        let Self { rank, plain, value_size, .. } = *self;
        let Attention { query_heads: heads, head_size: turned, qkv_bias: biased, .. } = *attention;
        let (hidden, input) = (a.hidden(), a.normed("input_layernorm")?);
        // transformers gives these two its default epsilon, whatever the config says.
        let norm = |a: &mut Assembly, name, width| {
            a.norm(name, width).map(|norm| Norm { epsilon: 1e-6, ..norm })
        };
        let latent = a.stack(&[("self_attn.kv_a_proj_with_mqa", rank + turned)], hidden, biased)?;
        a.project(input.clone(), self.unpaired(latent, rank, turned), Branch)?;
        let (input, name, width) = match self.query_rank {
            None => (input, "self_attn.q_proj", hidden),
            Some(width) => {
                let down = a.stack(&[("self_attn.q_a_proj", width)], hidden, biased)?;
                a.project(input, down, Attended)?;
                let norm = norm(a, "self_attn.q_a_layernorm", width)?;
                ((Attended, Some(norm)), "self_attn.q_b_proj", width)
            }
        };
        let queries = a.stack(&[(name, heads * (plain + turned))], width, false)?;
        a.project(input, self.unpaired(queries, plain, turned), Inner)?;

        let [keys, values] = self.expansions(a, heads)?;
        a.push(Op::PerHead(PerHead { input: Inner, weights: keys, carried: turned, output: Qkv }));
        let form = Form::Latent { value_size: rank };
        let group = CacheGroup { kv_heads: 1, head_size: rank + turned, form, ..attention.group() };
        let (mut store, attend) = attention.core_on(a.cache(group));
        store.key_norm = Some(norm(a, "self_attn.kv_a_layernorm", rank)?);
        a.program.ops.extend([Op::RopeAndStore(store), Op::Attend(attend)]);
        a.push(Op::PerHead(PerHead {
            input: Attended,
            weights: values,
            carried: 0,
            output: Inner,
        }));
        let back = a.stack(&[("self_attn.o_proj", hidden)], heads * value_size, biased)?;
        a.project((Inner, None), back, Hidden)
    }

    /// For each head, the matrix that takes its query to a latent, and a latent to its value.
    fn expansions(&self, a: &mut Assembly, heads: usize) -> Result<[Vec<Arc<Tensor>>; 2]> {
        // GGUF has them so.
        if a.stores("self_attn.k_b_proj.weight") {
            let keys = a.tensor("self_attn.k_b_proj.weight", &[heads, self.rank, self.plain])?;
            let values =
                a.tensor("self_attn.v_b_proj.weight", &[heads, self.value_size, self.rank])?;
            return Ok([keys, values].map(|all| all.cut(heads)));
        }
        let (name, size) = ("self_attn.kv_b_proj", self.plain + self.value_size);
        let both = a.stack(&[(name, heads * size)], self.rank, false)?.weights.remove(0);
        if both.input_order().is_some() {
            return Err(a
                .weights
                .fault(&both.name, "reorders its inputs (g_idx), which is unsupported"));
        }
        let starts = (0..heads).map(|head| head * size);
        let keys = starts.clone().map(|at| both.select(at..at + self.plain).transposed());
        Ok([keys.collect(), starts.map(|at| both.select(at + self.plain..at + size)).collect()])
    }

    /// Each head is `plain` rows and then `turned` ones.
    fn unpaired(&self, stack: Stack, plain: usize, turned: usize) -> Stack {
        let place = |row: usize| match (row % (plain + turned)).checked_sub(plain) {
            Some(within) if self.paired => row - within + paired_place(within, turned),
            _ => row,
        };
        stack.split([(0..stack.weights[0].rows).map(place).collect()])
    }
}
