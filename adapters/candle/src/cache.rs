//! A paged cache of keys and values, and attention over it.

use std::fmt;

use candle_core::{DType, Device, Result, Tensor, bail};
use orihon::attention::{self, Attention, Batch, DataType, Operands, TensorMut};
use orihon::memory::Pool;

use crate::device::with_plans;
use crate::growing::{Growing, check_block_size};
use crate::views::{self, Output, check, read, readable, share_storage};
use crate::{CacheShape, Options, graph, require};

/// Of its two sides.
const NAMES: [&str; 2] = ["keys", "values"];

/// One layer's keys and values, each `[block, slot, head, column]`.
///
/// A slot's number is its block's times the block size, plus its place in the block. For latent
/// attention the values are the latents, and the keys are the rotary parts.
pub struct Cache {
    blocks: Blocks,
    device: Device,
    data_type: DataType,
    scales: Option<[f32; 2]>,
}

enum Blocks {
    Given([Tensor; 2]),
    Growing(Box<Growing>),
}

impl Cache {
    /// In your own tensors, which it writes in place. They may have any strides but for the last.
    pub fn new(keys: &Tensor, values: &Tensor) -> Result<Self> {
        let device = keys.device().clone();
        let (data_type, other) =
            (check("keys", keys, 4, &device)?, check("values", values, 4, &device)?);
        require!(other == data_type, "values: expected the keys' type {data_type}, not {other}");
        let [wanted, own] = [keys, values].map(|tensor| &tensor.dims()[..3]);
        require!(
            own == wanted,
            "values: expected the keys' blocks, slots and heads {wanted:?}, not {own:?}"
        );
        for (name, tensor) in NAMES.into_iter().zip([keys, values]) {
            let mut axes = tensor.dims().iter().zip(tensor.stride());
            let is_broadcast = axes.any(|(&length, &stride)| length > 1 && stride == 0);
            let has_rows = tensor.stride()[3] == 1 && !is_broadcast;
            require!(has_rows, "{name}: a cache needs adjacent columns, and may not be broadcast");
        }
        let [first, second] = [keys, values].map(|tensor| tensor.layout().start_offset());
        require!(
            first != second || !share_storage(keys, values),
            "values: they are the keys' own numbers; `clone` does not copy a tensor"
        );
        check_block_size("keys", wanted[1])?;
        Ok(Self {
            blocks: Blocks::Given([keys, values].map(Tensor::detach)),
            device,
            data_type,
            scales: None,
        })
    }

    /// With addresses for `most_blocks`, and no memory yet. Whatever writes to it takes memory from
    /// the pool up to the highest block, and what is stored never moves. If the pool has too little,
    /// the error is `Error::Io` of the kind `OutOfMemory`.
    pub fn growing(
        pool: &Pool,
        device: &Device,
        shape: CacheShape,
        most_blocks: usize,
    ) -> Result<Self> {
        let growing = Growing::new(pool, device, shape, most_blocks)?;
        let (data_type, blocks) = (growing.data_type, Blocks::Growing(growing.into()));
        Ok(Self { blocks, device: device.clone(), data_type, scales: None })
    }

    /// What an `F8E4M3` cache's numbers are multiplied by. It needs them, and they may not change while
    /// it holds anything.
    pub fn scales(self, keys: f32, values: f32) -> Result<Self> {
        require!(self.data_type == DataType::Fp8, "scales: a cache of {} has none", self.data_type);
        let are_good = [keys, values].iter().all(|scale| scale.is_normal() && *scale > 0.0);
        require!(are_good, "scales: they must be positive and finite, not {keys} and {values}");
        Ok(Self { scales: Some([keys, values]), ..self })
    }

    /// The number of blocks that have memory.
    pub fn blocks(&self) -> usize {
        self.dims(0)[0]
    }

    /// Takes memory for the first `blocks` of a cache that grows, and gives the rest back to the pool.
    pub fn resize(&mut self, blocks: usize) -> Result<()> {
        match &mut self.blocks {
            Blocks::Growing(own) => own.resize(blocks),
            Blocks::Given(_) => bail!("only a cache from `Cache::growing` can be resized"),
        }
    }

    /// Writes tokens of `[token, head, column]` to their slots. A negative slot skips its token.
    /// No gradient flows back through a cache.
    pub fn store(&mut self, slots: &[i64], keys: &Tensor, values: &Tensor) -> Result<()> {
        let mut tokens = Vec::new();
        for (side, (name, tensor)) in NAMES.into_iter().zip([keys, values]).enumerate() {
            let is_fp8 = check(name, tensor, 3, &self.device)? == DataType::Fp8;
            require!(
                !is_fp8,
                "{name}: expected f32, f16 or bf16, which the cache quantises itself"
            );
            let (own, wanted) =
                (tensor.dims(), [slots.len(), self.dims(side)[2], self.dims(side)[3]]);
            require!(own == wanted, "{name}: expected the shape {wanted:?}, not {own:?}");
            tokens.push(if self.holds(tensor) {
                tensor.force_contiguous()?
            } else {
                readable(tensor)?
            });
        }
        let needed = slots.iter().max().map_or(0, |&last| last.saturating_add(1).max(0) as usize);
        let device = self.device.clone();
        self.write_both(needed.div_ceil(self.dims(0)[1]), |side, cache| {
            read(&[&tokens[side]], |views| {
                with_plans(&device, |plans| plans.slots(slots)?.store(views[0], cache))
            })
        })
    }

    /// The keys and the values in these slots, as tokens of `dtype`. A negative slot gives zeros.
    pub fn gather(&self, slots: &[i64], dtype: DType) -> Result<(Tensor, Tensor)> {
        let is_fp8 = views::data_type("dtype", dtype)? == DataType::Fp8;
        require!(!is_fp8, "dtype: expected f32, f16 or bf16");
        let [keys, values] = [0, 1].map(|side| {
            let [.., heads, size] = self.dims(side);
            let tokens = Tensor::zeros((slots.len(), heads, size), dtype, &self.device)?;
            self.read(|cache| {
                views::write(&tokens, |own| {
                    with_plans(&self.device, |plans| plans.slots(slots)?.gather(cache[side], own))
                })
            })
            .map(|()| tokens)
        });
        Ok((keys?, values?))
    }

    /// Copies each `(from, to)` of `blocks`. No block may be written twice, or both read and written.
    pub fn copy_blocks(&mut self, blocks: &[(u32, u32)]) -> Result<()> {
        let device = self.device.clone();
        self.check_sources(blocks)?;
        self.write_both(end_of_targets(blocks), |_, cache| {
            with_plans(&device, |plans| plans.context().copy_blocks([cache], blocks))
        })
    }

    /// Copies each `(from, to)` of `blocks` into another cache with the same type, scales and blocks.
    /// One of the two may be on the CPU, and the call then waits for the copy.
    pub fn swap_blocks(&self, target: &mut Self, blocks: &[(u32, u32)]) -> Result<()> {
        let device = if self.device.is_cpu() { &target.device } else { &self.device }.clone();
        require!(
            target.device.is_cpu() || target.device.same_device(&device),
            "target: it is on another GPU"
        );
        let overlaps =
            matches!(&target.blocks, Blocks::Given(own) if own.iter().any(|own| self.holds(own)));
        require!(!overlaps, "target: it shares its storage with this cache; use `copy_blocks`");
        require!(target.dims(1)[1..] == self.dims(1)[1..], "target: its blocks have another shape");
        require!(target.scales == self.scales, "target: it has other scales");
        self.read(|from| {
            target.write_both(end_of_targets(blocks), |side, to| {
                with_plans(&device, |plans| plans.context().swap_blocks([(from[side], to)], blocks))
            })
        })
    }

    /// Attention of queries of `[token, head, column]`, whose own keys and values are already stored.
    /// The batch is a [`Batch::paged`], and may mix prefill and decode. It has no gradient.
    pub fn attend(&self, queries: &Tensor, batch: &Batch, options: &Options) -> Result<Tensor> {
        let data_type = check("queries", queries, 3, &self.device)?;
        let ([.., kv_heads, size], value_size) = (self.dims(0), self.dims(1)[3]);
        let attention =
            Attention::new(data_type, queries.dim(1)?, kv_heads, size).value_size(value_size);
        self.run(attention, queries, batch, options)
    }

    /// The same for multi-head latent attention in its absorbed form. A query has the columns of a
    /// latent and then those of a rotary part. The options need the model's [`scale`](Options::scale).
    pub fn attend_latent(
        &self,
        queries: &Tensor,
        batch: &Batch,
        options: &Options,
    ) -> Result<Tensor> {
        let data_type = check("queries", queries, 3, &self.device)?;
        let Some(scale) = options.scale else { bail!("options: latent attention needs a `scale`") };
        let attention =
            Attention::latent(data_type, queries.dim(1)?, self.dims(1)[3], self.dims(0)[3], scale);
        self.run(attention, queries, batch, options)
    }

    fn run(
        &self,
        attention: Attention,
        queries: &Tensor,
        batch: &Batch,
        options: &Options,
    ) -> Result<Tensor> {
        let (attention, extras) =
            options.prepare(attention.kv_type(self.data_type), &self.device)?;
        let (tokens, heads, _) = queries.dims3()?;
        let mut output =
            Output::new(&[tokens, heads, self.dims(1)[3]], queries.dtype(), &self.device)?;
        read(&extras.after([&readable(queries)?]), |views| {
            self.read(|[keys, values]| {
                let operands =
                    extras.add(Operands::new(views[0], keys, values, output.view()?), &views[1..]);
                with_plans(&self.device, |plans| plans.forward(&attention, batch)?.run(operands))
            })
        })?;
        let sinks = options.sinks.as_ref().unwrap_or(queries);
        graph::attach_barrier(output, [queries, sinks], "attention over a paged cache")
    }

    fn dims(&self, side: usize) -> [usize; 4] {
        match &self.blocks {
            Blocks::Given(own) => std::array::from_fn(|axis| own[side].dims()[axis]),
            Blocks::Growing(own) => own.dims(side),
        }
    }

    /// Whether writing the cache would have to wait for a reader of `tensor`.
    fn holds(&self, tensor: &Tensor) -> bool {
        matches!(&self.blocks, Blocks::Given(own) if own.iter().any(|own| share_storage(own, tensor)))
    }

    fn read(&self, work: impl FnOnce([attention::Tensor; 2]) -> Result<()>) -> Result<()> {
        let scaled =
            |views: &[attention::Tensor]| {
                work([0, 1].map(|side| {
                    self.scales.map_or(views[side], |own| views[side].scale(own[side]))
                }))
            };
        match &self.blocks {
            Blocks::Given(own) => read(&own.each_ref(), scaled),
            Blocks::Growing(own) => scaled(&[own.view(0)?, own.view(1)?]),
        }
    }

    /// Growing first would make a source out of a block that never held anything.
    fn check_sources(&self, blocks: &[(u32, u32)]) -> Result<()> {
        let (count, highest) = (self.blocks(), blocks.iter().map(|pair| pair.0).max());
        require!(
            highest.is_none_or(|own| (own as usize) < count),
            "blocks: there is no block {} of {count}",
            highest.unwrap_or(0)
        );
        Ok(())
    }

    /// Lends the keys and then the values, with `needed` blocks if it can grow. The two pass the same
    /// checks, so a refusal comes before anything is written.
    fn write_both(
        &mut self,
        needed: usize,
        work: impl Fn(usize, TensorMut) -> Result<()>,
    ) -> Result<()> {
        let (scales, before) = (self.scales, self.blocks());
        let scaled = |side: usize, view: TensorMut| {
            work(side, scales.iter().fold(view, |view, own| view.scale(own[side])))
        };
        match &mut self.blocks {
            Blocks::Given(own) => {
                (0..2).try_for_each(|side| views::write(&own[side], |view| scaled(side, view)))
            }
            Blocks::Growing(own) => {
                own.resize(needed.max(before))?;
                let written = (0..2).try_for_each(|side| scaled(side, own.view_mut(side)?));
                written.or_else(|error| own.resize(before).and(Err(error)))
            }
        }
    }
}

fn end_of_targets(blocks: &[(u32, u32)]) -> usize {
    blocks.iter().map(|pair| pair.1 as usize + 1).max().unwrap_or(0)
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Cache");
        fields.field("keys", &self.dims(0)).field("values", &self.dims(1)).finish_non_exhaustive()
    }
}
