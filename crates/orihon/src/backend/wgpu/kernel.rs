//! Compiles shaders, and dispatches them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use wgpu::{BindGroup, BufferBinding, BufferBindingType, BufferUsages, ComputePass};

use super::call::{Call, Grid};
use super::shader::{Shader, Text};
use crate::Result;
use crate::device::wgpu::{Gpu, NO_MATRICES};
use crate::lock::lock;

/// Every device takes a binding that starts at a multiple of this.
pub const BINDING_ALIGNMENT: usize = 256;

/// Locked while it is compiled.
type Compiled = Arc<Mutex<Option<Arc<Kernel>>>>;

/// The pipelines of one device. Its driver keeps their machine code on disk.
pub struct Kernels {
    pub gpu: Gpu,
    compiled: Mutex<HashMap<Shader, Compiled>>,
}

pub struct Kernel {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    bindings: Vec<String>,
}

/// Some bytes of a buffer.
#[derive(Debug, Clone)]
pub struct Window {
    pub buffer: wgpu::Buffer,
    pub start: usize,
    pub bytes: usize,
}

impl Window {
    pub fn whole(buffer: &wgpu::Buffer) -> Self {
        Self { buffer: buffer.clone(), start: 0, bytes: buffer.size() as usize }
    }
}

impl Kernels {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, compiled: Mutex::default() }
    }

    pub fn get(&self, shader: &Shader) -> Result<Arc<Kernel>> {
        let slot = lock(&self.compiled).entry(shader.clone()).or_default().clone();
        let mut slot = lock(&slot);
        if let Some(kernel) = &*slot {
            return Ok(kernel.clone());
        }
        let kernel =
            self.gpu.guard(|| Ok(self.compile(shader))).map_err(|error| match shader.name {
                "matrices" => error.reworded(|error| format!("{error}; try {NO_MATRICES}=1")),
                _ => error,
            })?;
        Ok(slot.insert(Arc::new(kernel)).clone())
    }

    /// The arguments of all `calls`, in one buffer.
    pub fn arguments<'a, B: 'a>(
        &self,
        calls: impl Iterator<Item = &'a Call<B>>,
    ) -> Result<Vec<Window>> {
        let (mut words, mut ranges) = (Vec::new(), Vec::new());
        for call in calls {
            let start = words.len();
            words.extend(&call.arguments);
            words.resize(words.len().next_multiple_of(BINDING_ALIGNMENT / 4), 0);
            ranges.push((4 * start, 4 * (words.len() - start)));
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let buffer = self.gpu.buffer(4 * words.len(), usage)?;
        self.gpu.write(&buffer, &words)?;
        let window = |(start, bytes)| Window { buffer: buffer.clone(), start, bytes };
        Ok(ranges.into_iter().map(window).collect())
    }

    /// Submits calls that are made only once.
    pub fn run(&self, mut calls: Vec<(Call<Window>, Grid)>) -> Result<()> {
        calls.retain(|(_, grid)| !grid.contains(&0));
        let arguments = self.arguments(calls.iter().map(|(call, _)| call))?;
        let submitted = self.gpu.submit(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for ((call, grid), arguments) in calls.iter().zip(&arguments) {
                let kernel = self.get(&call.shader)?;
                let group = kernel.bind(&self.gpu, call, arguments, Window::clone);
                kernel.dispatch(&mut pass, &group, *grid);
            }
            Ok(())
        });
        submitted.map(drop)
    }

    fn compile(&self, shader: &Shader) -> Kernel {
        let (device, label) = (&self.gpu.device, Some(shader.name));
        let Text { wgsl, bindings } = shader.text(self.gpu.abilities.subgroups);
        let source = wgpu::ShaderSource::Wgsl(wgsl.into());
        // SAFETY: loops end, and indices are in range: `Bounds` checks a step's, and the library
        // a tensor's. The checks that wgpu would add keep compilers from unrolling.
        let module = unsafe {
            let unchecked = wgpu::ShaderRuntimeChecks::unchecked();
            let descriptor = wgpu::ShaderModuleDescriptor { label, source };
            device.create_shader_module_trusted(descriptor, unchecked)
        };
        let kinds = bindings.iter().map(|&(_, read_only)| BufferBindingType::Storage { read_only });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let kinds = [BufferBindingType::Uniform].into_iter().chain(kinds);
        let entries = &Vec::from_iter((0..).zip(kinds).map(entry));
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let layouts = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layouts),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Kernel { pipeline, layout, bindings: bindings.into_iter().map(|(name, _)| name).collect() }
    }
}

impl Kernel {
    pub fn bind<B>(
        &self,
        gpu: &Gpu,
        call: &Call<B>,
        arguments: &Window,
        find: impl Fn(&B) -> Window,
    ) -> BindGroup {
        let named = |name: &String| {
            let given = call.bindings.iter().find(|(own, _)| own == name);
            find(&given.expect("a call binds all that its shader declares").1)
        };
        let windows = Vec::from_iter(self.bindings.iter().map(named));
        let entries =
            (0..).zip([arguments].into_iter().chain(&windows)).map(|(binding, window)| {
                let Window { buffer, start, bytes } = window;
                let (offset, size) = (*start as u64, wgpu::BufferSize::new(*bytes as u64));
                let resource =
                    wgpu::BindingResource::Buffer(BufferBinding { buffer, offset, size });
                wgpu::BindGroupEntry { binding, resource }
            });
        gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(call.shader.name),
            layout: &self.layout,
            entries: &Vec::from_iter(entries),
        })
    }

    pub fn dispatch(&self, pass: &mut ComputePass, group: &BindGroup, grid: Grid) {
        let [x, y, z] = grid.map(|count| count as u32);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}
