//! One combination of attention's variants, and its trial.

mod derivatives;
mod draw;
mod numbers;
mod placement;
mod reference;
mod staged;
mod training;
mod verdict;

pub use draw::Dice;
pub use reference::rounding;
pub use staged::{Outcome, Staged};
pub use training::Training;

use super::Rig;
use crate::Result;
use crate::attention::{Attention, Batch, DataType, Plan};

/// All that a trial depends on. The fields follow [`Attention`]'s methods.
#[derive(Debug, Clone, PartialEq)]
pub struct Case {
    /// Of the numbers, the block tables and dropout.
    pub seed: u64,
    pub form: Form,
    pub arrangement: Arrangement,
    /// The queries and the keys of each sequence. They are all alike if the form is dense.
    pub lengths: Vec<(usize, usize)>,
    pub query_heads: usize,
    pub kv_heads: usize,
    /// Of a query. With `latent`, of the latent and the rotary part together.
    pub key_size: usize,
    pub value_size: usize,
    pub latent: bool,
    pub query_type: DataType,
    pub cache_type: DataType,
    /// Of keys and of values, if they are FP8.
    pub cache_scales: [f32; 2],
    pub scale: Option<f32>,
    /// The standard deviation of the scores, before any outliers.
    pub sharpness: f32,
    pub hazard: Option<Hazard>,
    /// Keys before and after a query's position. Causal attention has `(usize::MAX, 0)`.
    pub window: Option<(usize, usize)>,
    pub top_left: bool,
    pub softcap: Option<f32>,
    pub alibi: bool,
    pub sinks: bool,
    pub mask: Option<Mask>,
    pub dropout: f32,
    pub log_sums: bool,
    pub invariant: bool,
    pub allow_fp8: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Dense,
    /// With room for this many keys in each sequence. All have equally many queries.
    Padded(usize),
    Ragged,
    /// With this many keys in a block.
    Paged(usize),
}

/// Numbers that are hard on FP8 products, or on a backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hazard {
    /// Two columns of queries and keys are ten times the others, so few roundings decide a score.
    Outliers,
    /// The values have a mean of three, so their sums keep growing.
    Drift,
    /// Runs of keys and of values differ in size.
    Steps,
    /// The output's gradient is NaN in all sequences but the first.
    Overflow,
}

/// How the tensors lie in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrangement {
    Plain,
    HeadsFirst,
    /// With a gap after each axis.
    Padded,
    /// Keys and values in one buffer, and the queries too if they have the same type and rows.
    Packed,
    /// Keys and values have a stride of zero: between sequences if dense, or else between heads.
    Broadcast,
    /// The blocks, or all dense sequences but the first, are over 2^32 numbers into their buffers.
    Far,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mask {
    pub data_type: DataType,
    /// Which of sequence, head, query and key have a length of one.
    pub broadcasts: [bool; 4],
    /// Whether neighbouring queries are adjacent, and not neighbouring keys.
    pub transposed: bool,
}

impl Case {
    pub const CAUSAL: Option<(usize, usize)> = Some((usize::MAX, 0));

    /// Ragged attention to all keys, with its log-sum-exp. `heads` are of queries and of keys.
    pub fn new(
        data_type: DataType,
        heads: [usize; 2],
        head_size: usize,
        lengths: &[(usize, usize)],
    ) -> Self {
        Self {
            seed: 0,
            form: Form::Ragged,
            arrangement: Arrangement::Plain,
            lengths: lengths.to_vec(),
            query_heads: heads[0],
            kv_heads: heads[1],
            key_size: head_size,
            value_size: head_size,
            latent: false,
            query_type: data_type,
            cache_type: data_type,
            cache_scales: [0.021, 0.013],
            scale: None,
            sharpness: 1.0,
            hazard: None,
            window: None,
            top_left: false,
            softcap: None,
            alibi: false,
            sinks: false,
            mask: None,
            dropout: 0.0,
            log_sums: true,
            invariant: false,
            allow_fp8: false,
        }
    }

    /// Causal latent attention of 512 + 64 columns, in blocks of 64.
    pub fn latent(data_type: DataType, heads: usize, lengths: &[(usize, usize)]) -> Self {
        Self {
            form: Form::Paged(64),
            value_size: 512,
            latent: true,
            scale: Some(192f32.sqrt().recip()),
            window: Self::CAUSAL,
            ..Self::new(data_type, [heads, 1], 576, lengths)
        }
    }

    /// Says how close the rig came to the reference and with which kernels, or how it failed.
    pub fn check(&self, rig: &Rig) -> Result<String> {
        let mut plan = self.plan(rig)?;
        self.judge(&self.run(rig, &mut plan)?, &plan.kernels())
    }

    pub(super) fn plan(&self, rig: &Rig) -> Result<Plan> {
        Plan::new(&rig.context, &self.attention(), &self.batch())
    }

    pub(super) fn run(&self, rig: &Rig, plan: &mut Plan) -> Result<Outcome> {
        let mut staged = Staged::new(self, rig)?;
        plan.run(staged.operands())?;
        staged.outcome()
    }

    pub(super) fn attention(&self) -> Attention {
        let Self { query_type, query_heads, key_size, value_size, .. } = *self;
        let mut attention = if self.latent {
            let rope_size = key_size - value_size;
            Attention::latent(query_type, query_heads, value_size, rope_size, self.score_scale())
        } else {
            Attention::new(query_type, query_heads, self.kv_heads, key_size).value_size(value_size)
        };
        attention = attention.kv_type(self.cache_type).dropout(self.dropout);
        attention = self.scale.into_iter().fold(attention, Attention::scale);
        attention = self.softcap.into_iter().fold(attention, Attention::softcap);
        attention = self.mask.iter().map(|mask| mask.data_type).fold(attention, Attention::mask);
        attention = match self.window {
            Self::CAUSAL => attention.causal(),
            Some((before, after)) => attention.window(before, after),
            None => attention,
        };
        let switches: [(_, fn(_) -> _); 5] = [
            (self.top_left, Attention::top_left),
            (self.alibi, Attention::alibi),
            (self.sinks, Attention::sinks),
            (self.invariant, Attention::deterministic),
            (self.allow_fp8, Attention::allow_fp8),
        ];
        switches.into_iter().filter(|(on, _)| *on).fold(attention, |all, (_, switch)| switch(all))
    }

    pub(super) fn batch(&self) -> Batch {
        let lengths = self.lengths.iter().copied();
        match self.form {
            Form::Dense => Batch::dense(lengths.len(), self.longest().0, self.longest().1),
            Form::Padded(room) => Batch::padded(self.longest().0, room, lengths.map(|own| own.1)),
            Form::Ragged => Batch::ragged(lengths),
            Form::Paged(size) => {
                Batch::paged(size, lengths.zip(self.tables()).map(|((q, k), table)| (q, k, table)))
            }
        }
    }

    pub(super) fn score_scale(&self) -> f32 {
        self.scale.unwrap_or((self.key_size as f32).sqrt().recip())
    }

    /// The most queries of a sequence, and the most keys.
    pub(super) fn longest(&self) -> (usize, usize) {
        self.lengths.iter().fold((0, 0), |most, own| (most.0.max(own.0), most.1.max(own.1)))
    }

    /// The multiplications that it takes if every query sees every key.
    pub(super) fn products(&self) -> usize {
        let pairs: usize = self.lengths.iter().map(|(queries, keys)| queries * keys).sum();
        pairs * self.query_heads * (self.key_size + self.value_size)
    }
}
