//! A norm that no product follows.

use super::buffers::Buffers;
use super::design::Loading;
use super::preparation::{Preparation, Rows, Treatment};
use super::product::Inputs;
use crate::Result;
use crate::device::cuda::Stream;
use crate::ops::{self, Buffer};

pub struct Normalise {
    preparation: Preparation,
    input: Buffer,
    output: Buffer,
    /// In a row.
    runs: usize,
}

impl Normalise {
    pub fn new(loading: Loading, op: &ops::Normalise) -> Result<Self> {
        let preparation = Preparation::new(loading, Treatment::of_norm(loading.design, op))?;
        Ok(Self {
            preparation: preparation.expect("it has a norm"),
            input: op.input,
            output: op.output,
            runs: op.width / op.norm.weight.len(),
        })
    }

    /// # Safety
    /// The buffers were sized for this program and this many rows.
    pub unsafe fn launch(&self, stream: &Stream, buffers: &Buffers, rows: usize) -> Result<()> {
        let rows = Rows::first(buffers.of(self.input), rows * self.runs);
        let to = Inputs::wide(buffers.of(self.output));
        // SAFETY: the caller's promise.
        unsafe { self.preparation.launch(stream, rows, to) }.map(drop)
    }
}
