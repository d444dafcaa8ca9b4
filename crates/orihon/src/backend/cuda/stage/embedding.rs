//! The tables of tokens, of positions and of texts.

use std::iter;
use std::slice::from_ref;
use std::sync::Arc;

use super::buffers::Buffers;
use super::design::{Design, Loading};
use super::kernel::{Kernel, Spec};
use super::linear::Stacked;
use super::product::{LookedUp, Storage, Widener};
use super::upload::Upload;
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::{self, Buffer, Entry, Input, Lookup, Step};

pub struct Embed {
    pub table: Stacked,
    kernel: Arc<Kernel>,
    /// For a packed table, which is one of tokens.
    widener: Option<Widener>,
    by: Lookup,
    scale: f32,
    adds: bool,
    output: Buffer,
}

#[repr(C)]
struct Arguments {
    inputs: Address,
    sampled: Address,
    table: Address,
    to: LookedUp,
    width: u32,
}

impl Embed {
    /// Any table's widener is among the multiplier's.
    pub fn spec(design: Design) -> Spec {
        Spec::new(&[include_str!("embed.cu")], "embed", 256).format("FORMAT", design.format())
    }

    /// Of op number `index`.
    pub fn new(loading: Loading, index: usize, op: &ops::Embed) -> Self {
        let table = Stacked::new(loading, from_ref(&op.table));
        let widener = match table.matrices[0].storage {
            Storage::Packed(packing) => Some(Widener::new(loading.kernels, packing)),
            _ => None,
        };
        let kernel = loading.kernels.get(&Self::spec(loading.design));
        let ops::Embed { by, scale, output, .. } = *op;
        Self { table, kernel, widener, by, scale, adds: index > 0, output }
    }

    /// Places an input for each of `rows`, and returns their offset.
    pub fn plan(&self, step: &Step, rows: usize, upload: &mut Upload) -> usize {
        let last = self.table.matrices[0].height - 1;
        let input = move |entry: &Entry, position: usize| match (self.by, &entry.input) {
            (Lookup::Token, Input::Tokens(tokens)) => tokens[position - entry.position] as i32,
            (Lookup::Token, Input::Sampled { entry }) => -1 - *entry as i32,
            (Lookup::Token, Input::Hidden(_)) => {
                unreachable!("a program with a table takes tokens")
            }
            (Lookup::Position, _) => position as i32,
            (Lookup::Text, _) => entry.manner.text_at(position).min(last) as i32,
        };
        let entries = step.entries.iter();
        let inputs =
            entries.flat_map(|entry| (entry.position..entry.end()).map(move |at| input(entry, at)));
        upload.place(inputs.chain(iter::repeat(0)).take(rows))
    }

    /// A table of tokens also fills `buffers.tokens`.
    ///
    /// # Safety
    /// `inputs` holds what `plan` made of an admitted step, and the table has arrived.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        inputs: Address,
        rows: usize,
    ) -> Result<()> {
        let table = &self.table.matrices[0];
        let to = LookedUp {
            rows: if self.by == Lookup::Token { buffers.tokens.address() } else { 0 },
            output: buffers.of(self.output),
            scale: self.scale,
            adds: self.adds.into(),
        };
        let arguments = Arguments {
            inputs,
            sampled: buffers.sampled.address(),
            table: if self.widener.is_some() { 0 } else { table.start },
            to,
            width: table.width as u32,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.kernel.launch(stream, [rows, 1], &arguments)?;
            self.widener.iter().try_for_each(|own| own.look_up(stream, table, to, rows))
        }
    }
}
