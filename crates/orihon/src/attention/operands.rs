//! The tensors of one run, and whether they fit its plan.

use super::batch::Extent;
use super::{DataType, Tensor, TensorMut, require};
use crate::Result;
use crate::ops::attention::{self, Place, Variant, View};

/// The tensors of one run. [`Batch`](super::Batch) gives their axes.
///
/// A [`Plan`](super::Plan) writes the results, so they are [`TensorMut`]s. A
/// [`Backward`](super::Backward) reads them, as [`Tensor`]s.
#[derive(Debug)]
#[must_use]
pub struct Operands<'a, Results = TensorMut<'a>> {
    queries: Tensor<'a>,
    keys: Tensor<'a>,
    values: Tensor<'a>,
    output: Results,
    log_sums: Option<Results>,
    mask: Option<Tensor<'a>>,
    slopes: Option<Tensor<'a>>,
    sinks: Option<Tensor<'a>>,
    seed: Option<u64>,
}

impl<'a, Results> Operands<'a, Results> {
    /// What every run needs.
    pub fn new(queries: Tensor<'a>, keys: Tensor<'a>, values: Tensor<'a>, output: Results) -> Self {
        Self {
            queries,
            keys,
            values,
            output,
            log_sums: None,
            mask: None,
            slopes: None,
            sinks: None,
            seed: None,
        }
    }

    /// Each query's natural log-sum-exp of its scores and sink: `f32` in the shape of the
    /// output without the last axis. It is minus infinity where there is no score.
    pub fn log_sums(self, log_sums: Results) -> Self {
        Self { log_sums: Some(log_sums), ..self }
    }

    /// `[sequence, head, query, key]`, where queries and keys count from the start of their
    /// sequence and the axes are at least as long as the longest. An axis of length 1 broadcasts.
    pub fn mask(self, mask: Tensor<'a>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// ALiBi's slopes: `f32`, `[head]` or `[sequence, head]`.
    pub fn slopes(self, slopes: Tensor<'a>) -> Self {
        Self { slopes: Some(slopes), ..self }
    }

    /// The sinks' scores, which are not scaled: `f32`, `[head]`.
    pub fn sinks(self, sinks: Tensor<'a>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Decides which weights [`dropout`](super::Attention::dropout) keeps. That is a function of the
    /// seed and of the numbers of sequence, head, query and key, and is the same on every device.
    /// Take a new seed for each layer and step, and give its backward pass the same.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Checks each tensor against its own buffer. `read` gives the tensor of a result.
    pub(super) fn views(
        &self,
        (variant, place): (&Variant, Place),
        read: impl Fn(&Results) -> Tensor<'a>,
    ) -> Result<attention::Operands> {
        require!(self.seed.is_some() || !variant.drops(), "seed: dropout needs one");
        let optional =
            |name, tensor: Option<Tensor>| tensor.map(|t| t.scattered(name, place)).transpose();
        let (queries, output) =
            (self.queries.rows("queries", place)?, read(&self.output).rows("output", place)?);
        let log_sums = optional("log_sums", self.log_sums.as_ref().map(read))?;
        Ok(attention::Operands {
            queries,
            keys: self.keys.rows("keys", place)?,
            values: self.values.rows("values", place)?,
            output,
            log_sums: log_sums.map(|view| as_log_sums("log_sums", view, &output)).transpose()?,
            mask: optional("mask", self.mask)?,
            slopes: optional("slopes", self.slopes)?,
            sinks: optional("sinks", self.sinks)?,
            seed: self.seed.unwrap_or(0),
        })
    }
}

/// Checks the tensors against a plan and its batch.
pub(super) fn fit(views: &attention::Operands, variant: &Variant, extent: &Extent) -> Result<()> {
    let Extent { sequences, queries: [batch, rows], longest, .. } = *extent;
    let heads = variant.query_heads;
    expect("queries", &views.queries, variant.query_type, [batch, rows, heads, variant.key_size])?;
    expect("output", &views.output, variant.output_type, [batch, rows, heads, variant.value_size])?;
    let caches = [
        ("keys", views.keys, variant.stored_key_size()),
        ("values", views.values, variant.value_size),
    ];
    for (name, view, columns) in caches {
        let [mut first, second] = extent.keys;
        if variant.page_keys > 0 {
            let (blocks, highest) = (view.shape[0], first.saturating_sub(1));
            require!(first <= blocks, "{name}: a table names block {highest} of {blocks}");
            first = blocks;
        }
        expect(name, &view, variant.cache_type, [first, second, variant.kv_heads, columns])?;
    }
    // A mask may be longer than any sequence.
    let [queries, keys] = [0, 1].map(|i| views.mask.map_or(0, |m| m.shape[2 + i]).max(longest[i]));
    let f32_if = |on: bool| on.then_some(DataType::F32);
    for (name, view, data_type, mut shape) in [
        ("mask", views.mask, variant.mask, [sequences, heads, queries, keys]),
        ("slopes", views.slopes, f32_if(variant.alibi), [1, 1, sequences, heads]),
        ("sinks", views.sinks, f32_if(variant.sinks), [1, 1, 1, heads]),
    ] {
        let (Some(view), Some(data_type)) = (view, data_type) else {
            require!(view.is_none(), "{name}: given, but not in the plan's `Attention`");
            require!(data_type.is_none(), "{name}: in the plan's `Attention`, but not given");
            continue;
        };
        shape.iter_mut().zip(view.shape).filter(|(_, n)| *n == 1).for_each(|(n, _)| *n = 1);
        expect(name, &view, data_type, shape)?;
    }
    Ok(())
}

pub(super) fn expect(
    name: &str,
    view: &View,
    data_type: DataType,
    shape: [usize; 4],
) -> Result<()> {
    require!(view.data_type == data_type, "{name}: expected {data_type}, not {}", view.data_type);
    require!(view.shape == shape, "{name}: expected the shape {shape:?}, not {:?}", view.shape);
    Ok(())
}

/// Gives a log-sum-exp the axes of its output, with one column.
pub(super) fn as_log_sums(name: &str, mut view: View, output: &View) -> Result<View> {
    let [batch, rows, heads, _] = output.shape;
    expect(name, &view, DataType::F32, [1, batch, rows, heads])?;
    view.shape.rotate_left(1);
    view.strides.rotate_left(1);
    Ok(view)
}
