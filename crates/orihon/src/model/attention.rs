//! The attention of one layer, in pieces that a family can replace.

use super::assembly::{Assembly, Input, Stack};
use super::dimensions::Dimensions;
use crate::Result;
use crate::ops::{Attend, Buffer, CacheGroup, CacheLayer, Form, Op, RopeAndStore};

#[derive(Clone, Copy)]
pub struct Attention {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub window: Option<usize>,
    /// An index into the program's ropes.
    pub rope: Option<usize>,
    pub scale: f32,
    pub softcap: Option<f32>,
    /// Whether each query and key head is normalised.
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

/// What comes between a layer's projections.
pub type Core = (RopeAndStore, Attend);

impl Attention {
    /// With nothing but the usual scale.
    pub fn new(&Dimensions { query_heads, kv_heads, head_size, .. }: &Dimensions) -> Self {
        let (window, rope, softcap, head_norms, qkv_bias, output_bias) = Default::default();
        let scale = (head_size as f64).powf(-0.5) as f32;
        Self {
            query_heads,
            kv_heads,
            head_size,
            window,
            rope,
            scale,
            softcap,
            head_norms,
            qkv_bias,
            output_bias,
        }
    }

    /// Of the queries, and of the keys or the values.
    pub fn widths(&self) -> [usize; 2] {
        [self.query_heads, self.kv_heads].map(|heads| heads * self.head_size)
    }

    pub fn group(&self) -> CacheGroup {
        let Self { kv_heads, head_size, window, .. } = *self;
        CacheGroup { layers: 1, kv_heads, head_size, window, form: Form::Keys }
    }

    /// All of it, as Llama names its tensors.
    pub fn add(&self, a: &mut Assembly, output: Buffer) -> Result<()> {
        let (qkv, core) = (self.projections(a)?, self.core(a)?);
        self.add_with(a, qkv, core, output)
    }

    pub fn projections(&self, a: &mut Assembly) -> Result<Stack> {
        let [queries, keys] = self.widths();
        let parts =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        a.stack(&parts, a.hidden(), self.qkv_bias)
    }

    /// With a layer of its own in the cache.
    pub fn core(&self, a: &mut Assembly) -> Result<Core> {
        let (mut store, attend) = self.core_on(a.cache(self.group()));
        if self.head_norms {
            store.query_norm = Some(a.norm("self_attn.q_norm", self.head_size)?);
            store.key_norm = Some(a.norm("self_attn.k_norm", self.head_size)?);
        }
        Ok((store, attend))
    }

    /// With no norms.
    pub fn core_on(&self, cache: CacheLayer) -> Core {
        let attend =
            Attend { softcap: self.softcap, ..Attend::new(self.query_heads, self.scale, cache) };
        (RopeAndStore::new(self.query_heads, self.rope, cache), attend)
    }

    /// The norm and the output's product are named as Llama's.
    pub fn add_with(&self, a: &mut Assembly, qkv: Stack, core: Core, output: Buffer) -> Result<()> {
        let input = a.normed("input_layernorm")?;
        let back =
            a.stack(&[("self_attn.o_proj", a.hidden())], self.widths()[0], self.output_bias)?;
        between(a, input, [qkv, back], core, output)
    }
}

/// The four ops of attention.
pub fn between(
    a: &mut Assembly,
    input: Input,
    [qkv, back]: [Stack; 2],
    (store, attend): Core,
    output: Buffer,
) -> Result<()> {
    a.project(input, qkv, Buffer::Qkv)?;
    a.program.ops.extend([Op::RopeAndStore(store), Op::Attend(attend)]);
    a.project((Buffer::Attended, None), back, output)
}
