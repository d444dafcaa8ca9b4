//! A design on the device: its pipelines, its buffers and the bind groups between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use wgpu::{BindGroup, Buffer, CommandEncoder};

use super::cache::Cache;
use super::design::{Design, Held, Load};
use crate::Result;
use crate::backend::wgpu::kernel::{Kernel, Kernels, Window};
use crate::device::wgpu::Gpu;

pub struct Runner {
    pub gpu: Gpu,
    pub design: Arc<Design>,
    /// By launch.
    kernels: Vec<Arc<Kernel>>,
    arguments: Vec<Window>,
    /// Each is made when it is first needed.
    groups: Vec<Option<BindGroup>>,
    buffers: HashMap<Held, Buffer>,
    sheets: Arc<Vec<Buffer>>,
}

pub fn compile(kernels: &Kernels, design: &Design) -> Result<Vec<Arc<Kernel>>> {
    design.launches.iter().map(|launch| kernels.get(&launch.call.shader)).collect()
}

impl Runner {
    pub fn new(kernels: &Kernels, design: Arc<Design>, sheets: Arc<Vec<Buffer>>) -> Result<Self> {
        let gpu = kernels.gpu.clone();
        let sized = design.sizes.iter().map(|(&held, &bytes)| Ok((held, gpu.storage(bytes)?)));
        let vectors = design.vectors.iter().enumerate();
        let vectors = vectors.map(|(index, words)| Ok((Held::Vector(index), gpu.filled(words)?)));
        Ok(Self {
            buffers: sized.chain(vectors).collect::<Result<_>>()?,
            kernels: compile(kernels, &design)?,
            arguments: kernels.arguments(design.launches.iter().map(|launch| &launch.call))?,
            groups: vec![None; design.launches.len()],
            gpu,
            design,
            sheets,
        })
    }

    pub fn buffer(&self, held: Held) -> &Buffer {
        &self.buffers[&held]
    }

    /// Writes the start of a buffer, which grows if it has to.
    pub fn upload(&mut self, held: Held, words: &[u32]) -> Result<()> {
        let bytes = size_of_val(words);
        if self.buffer(held).size() < bytes as u64 {
            let ample = (2 * bytes).min(self.gpu.abilities.binding_bytes).max(bytes);
            self.buffers.insert(held, self.gpu.storage(ample)?);
            self.forget(|bound| bound == held);
        }
        self.gpu.write(self.buffer(held), words)
    }

    /// Drops the bind groups of buffers that were replaced.
    pub fn forget(&mut self, is_replaced: impl Fn(Held) -> bool) {
        for (group, launch) in self.groups.iter_mut().zip(&self.design.launches) {
            group.take_if(|_| launch.call.bindings.iter().any(|(_, held)| is_replaced(*held)));
        }
    }

    pub fn record(
        &mut self,
        encoder: &mut CommandEncoder,
        launches: Range<usize>,
        (load, caches): (&Load, &[Cache]),
    ) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        let find = |held: &Held| {
            Window::whole(match *held {
                Held::Sheet(index) => &self.sheets[index],
                Held::Cache(place) => &caches[place.group].layers[place.layer],
                _ => &self.buffers[held],
            })
        };
        for index in launches {
            let (launch, kernel) = (&self.design.launches[index], &self.kernels[index]);
            let grid = (launch.grid)(load);
            if !grid.contains(&0) {
                let bind = || kernel.bind(&self.gpu, &launch.call, &self.arguments[index], find);
                kernel.dispatch(&mut pass, self.groups[index].get_or_insert_with(bind), grid);
            }
        }
    }
}
