//! A backward pass with its buffers.

use std::sync::Arc;

use super::super::attention::backward::{self, Work};
use super::WgpuLibrary;
use crate::Result;
use crate::backend::backward::Item;
use crate::backend::library::Backward;
use crate::ops::attention::{Batch, Gradients, Operands, Variant, View};

pub struct WgpuBackward {
    library: Arc<WgpuLibrary>,
    variant: Variant,
    work: Work,
    items: wgpu::Buffer,
    notes: wgpu::Buffer,
}

impl WgpuBackward {
    pub(super) fn new(library: Arc<WgpuLibrary>, variant: Variant) -> Result<Self> {
        let (items, notes) = (library.gpu().storage(size_of::<Item>())?, library.gpu().storage(0)?);
        Ok(Self { library, variant, work: Work::default(), items, notes })
    }
}

impl Backward for WgpuBackward {
    fn update(&mut self, batch: &Batch) -> Result<()> {
        self.work = Work::new(&self.variant, batch);
        let (gpu, bytes) = (self.library.gpu(), self.work.note_bytes(&self.variant));
        gpu.check_binding("the batch's plan", bytes.max(size_of_val(&self.work.items[..])))?;
        if self.notes.size() < bytes as u64 {
            self.notes = gpu.storage(bytes)?;
        }
        self.library.refill(&mut self.items, bytemuck::cast_slice(&self.work.items))
    }

    fn kernels(&self) -> String {
        "WGSL backward".into()
    }

    unsafe fn run(&mut self, operands: &Operands, gradients: &Gradients) -> Result<()> {
        // SAFETY: the caller's promise.
        let tensors = unsafe { self.library.tensors(operands, [&self.items, &self.notes]) }?;
        // SAFETY: the caller's promise.
        let bind = |(name, view): (&str, View)| unsafe { self.library.bind(name, &view) };
        let [queries, keys, values, output] = gradients.named().map(bind);
        let sinks = gradients.sinks.map(|view| bind(("the sinks' gradient", view))).transpose()?;
        let gradients = backward::Gradients { rows: [queries?, keys?, values?, output?], sinks };
        self.library.kernels.run(self.work.calls(&self.variant, &tensors, &gradients))
    }
}
