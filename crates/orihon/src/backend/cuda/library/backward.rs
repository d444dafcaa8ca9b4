//! A backward pass with the memory that its launches need.

use std::sync::Arc;

use super::super::attention::backward::{Method, Pass, Work};
use super::super::growing::Growing;
use super::super::kernel::Kernel;
use super::super::upload::{Upload, Uploaded};
use super::CudaLibrary;
use super::plan::check_strides;
use crate::Result;
use crate::backend::library::Backward;
use crate::ops::attention::{Batch, Gradients, Operands, Variant};

pub struct CudaBackward {
    library: Arc<CudaLibrary>,
    variant: Variant,
    /// With the kernels of its method.
    work: Option<Work>,
    kernels: Vec<(Pass, Arc<Kernel>)>,
    uploaded: Growing,
    scratch: Growing,
}

impl CudaBackward {
    pub fn new(library: Arc<CudaLibrary>, variant: Variant) -> Self {
        let (work, kernels, uploaded, scratch) = Default::default();
        Self { library, variant, work, kernels, uploaded, scratch }
    }
}

impl Backward for CudaBackward {
    fn update(&mut self, batch: &Batch) -> Result<()> {
        let CudaLibrary { gpu, stream, kernels, target, .. } = &*self.library;
        let (_entered, mut upload) = (gpu.enter()?, Upload::default());
        stream.refuse_in_capture("planning")?;
        let method = Method::new(self.variant, *target, batch);
        if self.work.take().is_none_or(|old| old.method != method) {
            let (passes, specs): (Vec<_>, Vec<_>) = method.passes().into_iter().unzip();
            self.kernels = passes.into_iter().zip(kernels.load(&specs)?).collect();
        }
        let work = Work::new(method, batch, &mut upload);
        self.scratch.fit(gpu, work.scratch_bytes())?;
        self.uploaded.send(gpu, stream, &upload).map(|_| self.work = Some(work))
    }

    fn kernels(&self) -> String {
        self.work.map_or("", |work| work.method.name()).into()
    }

    unsafe fn run(&mut self, operands: &Operands, gradients: &Gradients) -> Result<()> {
        check_strides(&self.variant, &operands.named())?;
        check_strides(&self.variant, &gradients.named())?;
        let (_entered, library) = (self.library.gpu.enter()?, &self.library);
        let memory =
            (Uploaded { start: self.uploaded.address(), lists_offset: 0 }, self.scratch.address());
        self.work.iter().try_for_each(|work| {
            // SAFETY: the caller's promise, and `update` sized and filled the memory for this work.
            unsafe { work.launch((&library.stream, &self.kernels), memory, (operands, gradients)) }
        })
    }
}
