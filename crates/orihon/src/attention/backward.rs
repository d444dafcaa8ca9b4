//! The gradients of attention.

use std::fmt;

use super::batch::Extent;
use super::operands::{expect, fit};
use super::{Attention, Batch, Context, Operands, Tensor, TensorMut, require};
use crate::Result;
use crate::backend::library::{self, MAX_BACKWARD_SIZE};
use crate::ops::attention::{self, Place, Variant};

/// The backward pass for one batch, like a [`Plan`](super::Plan) for the forward one. It computes the
/// weights again from their log-sum-exp, so its memory grows only with the lengths.
///
#[doc = concat!("```\n", include_str!("../../examples/gradients.rs"), "```")]
pub struct Backward {
    planned: Box<dyn library::Backward>,
    variant: Variant,
    place: Place,
    /// Absent after an update that failed.
    extent: Option<Extent>,
}

/// The gradients of a loss, each with the shape and type of its operand.
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a> {
    output: Tensor<'a>,
    queries: TensorMut<'a>,
    keys: TensorMut<'a>,
    values: TensorMut<'a>,
    sinks: Option<TensorMut<'a>>,
}

impl Backward {
    /// `attention` is that of the forward pass. The batch is dense or ragged, heads have at most 256
    /// columns, and keys and values have the type of the queries.
    pub fn new(context: &Context, attention: &Attention, batch: &Batch) -> Result<Self> {
        let (library, variant) = (context.library(), attention.checked(0)?);
        let Variant { query_type, cache_type, .. } = variant;
        let size = variant.key_size.max(variant.value_size);
        require!(!variant.latent, "latent attention has no backward pass: train it expanded");
        require!(!variant.allow_fp8, "attention with `allow_fp8` has no backward pass");
        require!(
            cache_type == query_type,
            "a backward pass needs keys and values in the queries' {query_type}, not {cache_type}"
        );
        require!(
            size <= MAX_BACKWARD_SIZE,
            "a backward pass takes heads of up to {MAX_BACKWARD_SIZE} columns, not {size}"
        );
        let (place, planned) = (library.place(), library.clone().backward(&variant)?);
        let mut backward = Self { planned, variant, place, extent: None };
        backward.update(batch).map(|()| backward)
    }

    /// Plans for another batch, in the same memory if that is enough. If it fails, there is no batch.
    pub fn update(&mut self, batch: &Batch) -> Result<()> {
        self.extent = None;
        require!(batch.is_dense_or_ragged(), "a backward pass takes a dense or a ragged batch");
        let (batch, extent) = batch.checked(self.variant.query_heads)?;
        self.planned.update(&batch).map(|()| self.extent = Some(extent))
    }

    /// Writes the gradients, without adding to what they held. The operands are those of the forward
    /// run, with its output and its [`log_sums`](Operands::log_sums). On CUDA it only puts kernels on
    /// the context's stream.
    pub fn run<'a>(
        &mut self,
        operands: Operands<'a, Tensor<'a>>,
        gradients: Gradients,
    ) -> Result<()> {
        require!(self.extent.is_some(), "the plan has no batch, since its last update failed");
        let operands = operands.views((&self.variant, self.place), |result| *result)?;
        fit(&operands, &self.variant, &self.extent.unwrap_or_default())?;
        require!(operands.log_sums.is_some(), "log_sums: a backward pass needs the forward run's");
        let gradients = gradients.views(&operands, self.place)?;
        // SAFETY: the views were checked against the plan, and their tensors borrow the memory.
        unsafe { self.planned.run(&operands, &gradients) }
    }

    /// The kernels that a run uses, for people.
    pub fn kernels(&self) -> String {
        self.planned.kernels()
    }
}

impl fmt::Debug for Backward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backward").field("kernels", &self.kernels()).finish_non_exhaustive()
    }
}

impl<'a> Gradients<'a> {
    /// The output's is given, and the others are written. A key that no query sees gets zeros.
    pub fn new(
        queries: TensorMut<'a>,
        keys: TensorMut<'a>,
        values: TensorMut<'a>,
        output: Tensor<'a>,
    ) -> Self {
        Self { output, queries, keys, values, sinks: None }
    }

    /// Also writes that of the [sinks](Operands::sinks). Masks and slopes have no gradient.
    pub fn sinks(self, sinks: TensorMut<'a>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    fn views(&self, operands: &attention::Operands, place: Place) -> Result<attention::Gradients> {
        let like = |name, view, operand: attention::View| {
            expect(name, &view, operand.data_type, operand.shape).map(|()| view)
        };
        let written = |name, tensor: &TensorMut, of| like(name, tensor.rows(name, place)?, of);
        let sinks = self.sinks.as_ref().map(|tensor| {
            let name = "the sinks' gradient";
            require!(operands.sinks.is_some(), "{name}: given, but the `Attention` has no sinks");
            let (view, heads) = (tensor.scattered(name, place)?, operands.queries.shape[2]);
            expect(name, &view, attention::DataType::F32, [1, 1, 1, heads]).map(|()| view)
        });
        let [queries, keys, values, output] = attention::Gradients::NAMES;
        Ok(attention::Gradients {
            output: like(output, self.output.rows(output, place)?, operands.output)?,
            queries: written(queries, &self.queries, operands.queries)?,
            keys: written(keys, &self.keys, operands.keys)?,
            values: written(values, &self.values, operands.values)?,
            sinks: sinks.transpose()?,
        })
    }
}
