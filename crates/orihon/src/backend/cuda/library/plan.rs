//! A route with the memory that its launches need.

use std::sync::Arc;

use super::super::attention::{self, Route, Work};
use super::super::growing::Growing;
use super::super::leg::{self, Leg};
use super::super::upload::{Upload, Uploaded};
use super::{CudaLibrary, starts_aligned};
use crate::backend::library::{Inputs, Plan};
use crate::ops::attention::{Batch, Operands, Variant, View};
use crate::{Error, Result};

/// Kernels step from key to key in 32 bits.
const MAX_TOKEN_STRIDE: usize = u32::MAX as usize;

pub struct CudaPlan {
    library: Arc<CudaLibrary>,
    route: Route,
    /// One of each for each of the route's paths. Kernels are compiled once there is work for them.
    legs: [Leg; 2],
    works: [Work; 2],
    uploaded: Growing,
    lists_offset: usize,
}

impl CudaPlan {
    pub fn new(library: Arc<CudaLibrary>, variant: Variant) -> Self {
        let (legs, works, uploaded, lists_offset) = Default::default();
        let route = Route::new(variant, library.target);
        Self { library, route, legs, works, uploaded, lists_offset }
    }
}

impl Plan for CudaPlan {
    fn update(&mut self, batch: &Batch) -> Result<bool> {
        let CudaLibrary { gpu, stream, kernels, .. } = &*self.library;
        let (_entered, mut upload) = (gpu.enter()?, Upload::default());
        stream.refuse_in_capture("planning")?;
        upload.append(&batch.tables);
        let decodes = batch.sequences.iter().all(|sequence| sequence.tokens == 1);
        let room = Some(batch.sequences.len()).filter(|&count| decodes && count > 0);
        let works = self.route.plan(&batch.sequences, room, &mut upload);

        let mut same = self.lists_offset == upload.lists_offset();
        for (index, work) in works.into_iter().enumerate() {
            let (leg, path) = (&mut self.legs[index], &self.route.paths[index]);
            same &= std::mem::take(&mut self.works[index]) == work;
            if work.items.count > 0 {
                if leg.kernels.is_empty() {
                    leg.kernels = kernels.load(&path.specs())?;
                }
                same &= leg.scratch.fit(gpu, work.scratch_bytes)?;
                if !leg.counters.fit(gpu, work.counter_bytes)? {
                    same = false;
                    leg.counters.0.iter().try_for_each(|counters| stream.clear(counters))?;
                }
            }
            self.works[index] = work;
        }
        self.lists_offset = upload.lists_offset();
        Ok(self.uploaded.send(gpu, stream, &upload)? && same)
    }

    fn kernels(&self) -> String {
        let used = self.route.paths.iter().zip(self.works).filter(|(_, work)| work.items.count > 0);
        used.map(|(path, _)| path.name()).collect::<Vec<_>>().join(" and ")
    }

    unsafe fn run(&mut self, operands: &Operands, inputs: Inputs) -> Result<()> {
        check_strides(&self.route.variant, &operands.named())?;
        let _entered = self.library.gpu.enter()?;
        let Self { library, route, legs, works, uploaded, lists_offset } = &*self;
        let upload = Uploaded { start: uploaded.address(), lists_offset: *lists_offset };
        let call = (&route.variant, operands, inputs);
        // SAFETY: the caller's promise, and `update` sized and filled the memory for this work.
        unsafe { leg::launch_all(&library.stream, (route, legs), (upload, *works), call) }
    }
}

pub fn check_strides(variant: &Variant, named: &[(&str, View)]) -> Result<()> {
    for (name, view) in named {
        let cause = if attention::is_aligned(variant) && !starts_aligned(view) {
            "its address and strides must be multiples of 16 bytes"
        } else if view.strides[1] > MAX_TOKEN_STRIDE {
            "its tokens must be less than 4 GiB apart"
        } else {
            continue;
        };
        return Err(Error::invalid(format!("{name}: on a GPU {cause}")));
    }
    Ok(())
}
