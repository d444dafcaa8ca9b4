//! What a backend gives the public attention library.
//!
//! The library has checked all that does not depend on the backend. So each `unsafe` method here
//! asks the same: the views are live memory of the backend's place and fit each other and the plan,
//! every index is in range, and no number is written twice or both read and written.

use std::sync::Arc;

use crate::Result;
use crate::ops::attention::{Batch, Gradients, Operands, Part, Place, Variant, View};

/// The most partial results of one merge.
pub const MAX_PARTS: usize = 16;
pub const MAX_BACKWARD_SIZE: usize = 256;
/// The slot of a row that is skipped.
pub const NO_SLOT: u32 = u32::MAX;

pub trait Library: Send + Sync {
    /// The hardware, for people.
    fn describe(&self) -> String;

    fn place(&self) -> Place;

    /// A plan for no sequence yet.
    fn plan(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Plan>>;

    /// The same for the backward pass. The variant has one type of number, heads of at most
    /// [`MAX_BACKWARD_SIZE`] columns, and neither pages nor a latent.
    fn backward(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Backward>>;

    /// A list of no slot yet.
    fn slots(self: Arc<Self>) -> Result<Box<dyn Slots>>;

    /// For each `[from, to]` of `caches`, copies the bits of each `[from, to]` of `blocks`. Both
    /// have one type and one shape of block. On a GPU, either may be on the host.
    ///
    /// # Safety
    /// See the module.
    unsafe fn copy_blocks(&self, caches: &[[View; 2]], blocks: &[[u32; 2]]) -> Result<()>;

    /// There are from one to [`MAX_PARTS`] parts. One whose log-sum-exp is infinite adds
    /// nothing, whatever its output holds.
    ///
    /// # Safety
    /// See the module.
    unsafe fn merge(&self, parts: &[Part], output: &View, log_sums: Option<&View>) -> Result<()>;

    /// The highest magnitude among the finite numbers. It waits for the device.
    ///
    /// # Safety
    /// See the module.
    unsafe fn largest(&self, numbers: &View) -> Result<f32>;
}

pub trait Plan: Send {
    /// Returns whether `run` still launches exactly what it did.
    fn update(&mut self, batch: &Batch) -> Result<bool>;

    /// The kernels that `run` uses, for people.
    fn kernels(&self) -> String;

    /// Neither allocates nor waits for a device.
    ///
    /// # Safety
    /// See the module.
    unsafe fn run(&mut self, operands: &Operands, inputs: Inputs) -> Result<()>;
}

pub trait Backward: Send {
    fn update(&mut self, batch: &Batch) -> Result<()>;

    /// The kernels that `run` uses, for people.
    fn kernels(&self) -> String;

    /// The operands are only read, and have a log-sum-exp. Neither allocates nor waits for a device.
    ///
    /// # Safety
    /// See the module.
    unsafe fn run(&mut self, operands: &Operands, gradients: &Gradients) -> Result<()>;
}

/// Whether the queries, keys and values of a run are those of the run before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Inputs {
    New,
    /// A kernel may use what it quantised then.
    Unchanged,
}

/// A slot is a block's number times the cache's second axis, plus a place in the block.
pub trait Slots: Send {
    /// Returns whether `transfer` still launches exactly what it did.
    fn update(&mut self, slots: &[u32]) -> Result<bool>;

    /// Converts between row `i` on the second axis of `rows` and slot `i` of the list, by their
    /// types and scales. Neither allocates nor waits for a device.
    ///
    /// # Safety
    /// See the module.
    unsafe fn transfer(&self, rows: &View, cache: &View, direction: Direction) -> Result<()>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Store,
    Gather,
}
