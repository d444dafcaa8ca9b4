//! Attention that is ready to run.

use std::fmt;

use super::batch::Extent;
use super::operands::fit;
use super::tensor::disjoint;
use super::{Attention, Batch, Context, Operands, require};
use crate::Result;
use crate::backend::library::{self, Inputs};
use crate::ops::attention::{self, Place, Variant};

/// Attention for one batch: its kernels, its division of the work and its scratch memory. Make it
/// once for a step, and run it for each layer.
pub struct Plan {
    planned: Box<dyn library::Plan>,
    variant: Variant,
    place: Place,
    /// Absent after an update that failed.
    extent: Option<Extent>,
    /// The tensors of the last run, which a graph may have captured.
    last_run: Option<attention::Operands>,
    has_run: bool,
}

impl Plan {
    /// On CUDA, the first plan of a variant compiles its kernels, which are then cached on disk.
    pub fn new(context: &Context, attention: &Attention, batch: &Batch) -> Result<Self> {
        let (library, variant) = (context.library(), attention.checked(batch.page_keys()?)?);
        let (place, planned) = (library.place(), library.clone().plan(&variant)?);
        let mut plan =
            Self { planned, variant, place, extent: None, last_run: None, has_run: false };
        plan.update(batch).map(|_| plan)
    }

    /// Plans for another batch with the same size of block, in the same memory if that is enough.
    /// Runs that are already on the stream are not affected. If it fails, the plan has no batch.
    ///
    /// Returns whether a CUDA graph that captured the last [`run`](Self::run) can be replayed for
    /// the new batch: it has to need the same launches, and to fit that run's tensors.
    pub fn update(&mut self, batch: &Batch) -> Result<bool> {
        let had_batch = self.extent.take().is_some();
        self.has_run = false;
        let (planned, given) = (self.variant.page_keys, batch.page_keys()?);
        require!(given == planned, "the plan is for blocks of {planned} keys, not of {given}");
        let (batch, extent) = batch.checked(self.variant.query_heads)?;
        let same_launches = self.planned.update(&batch)?;
        self.extent = Some(extent);
        let fits =
            |views: &_| had_batch && same_launches && fit(views, &self.variant, &extent).is_ok();
        self.last_run = self.last_run.filter(fits);
        Ok(self.last_run.is_some())
    }

    /// Computes the output. On CUDA it only puts kernels on the context's stream: it neither
    /// allocates nor waits, so a CUDA graph can capture it.
    pub fn run(&mut self, operands: Operands) -> Result<()> {
        self.run_on(operands, Inputs::New)
    }

    /// Like [`run`](Self::run), if queries, keys and values hold what they held in the last run.
    /// [FP8 attention](Attention::allow_fp8) then does not quantise them again, so it can be timed alone.
    pub(crate) fn run_again(&mut self, operands: Operands) -> Result<()> {
        self.run_on(operands, if self.has_run { Inputs::Unchanged } else { Inputs::New })
    }

    /// The kernels that a run uses, for people.
    pub fn kernels(&self) -> String {
        self.planned.kernels()
    }

    fn run_on(&mut self, operands: Operands, inputs: Inputs) -> Result<()> {
        require!(self.extent.is_some(), "the plan has no batch, since its last update failed");
        let views = operands.views((&self.variant, self.place), |result| *result.tensor())?;
        disjoint("output", views.output)?;
        views.log_sums.map(|view| disjoint("log_sums", view)).transpose()?;
        fit(&views, &self.variant, &self.extent.unwrap_or_default())?;
        // SAFETY: the views were checked against the plan, and their tensors borrow the memory.
        unsafe { self.planned.run(&views, inputs) }?;
        (self.last_run, self.has_run) = (Some(views), true);
        Ok(())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("kernels", &self.kernels()).finish_non_exhaustive()
    }
}
