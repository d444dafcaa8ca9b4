//! The attention library on another program's device. Each operation is one submission.

mod backward;
mod blocks;
pub(super) mod rows;

use std::sync::Arc;

use super::attention::{self, Tensors};
use super::call::Bound;
use super::kernel::{BINDING_ALIGNMENT, Kernels, Window};
use super::shader::Role;
use crate::Result;
use crate::backend::library::{Backward, Direction, Inputs, Library, Plan, Slots};
use crate::device::wgpu::Gpu;
use crate::error::require;
use crate::ops::attention::{Batch, Operands, Part, Place, Variant, View};

struct WgpuLibrary {
    kernels: Kernels,
    /// For tensors that have no numbers.
    nothing: wgpu::Buffer,
}

struct WgpuPlan {
    library: Arc<WgpuLibrary>,
    variant: Variant,
    plan: attention::Plan,
    items: wgpu::Buffer,
    partials: wgpu::Buffer,
}

struct WgpuSlots {
    library: Arc<WgpuLibrary>,
    list: wgpu::Buffer,
}

pub fn library(gpu: Gpu) -> Result<Arc<dyn Library>> {
    Ok(Arc::new(WgpuLibrary { nothing: gpu.storage(0)?, kernels: Kernels::new(gpu) }))
}

impl WgpuLibrary {
    fn gpu(&self) -> &Gpu {
        &self.kernels.gpu
    }

    /// Binds only what the view spans, so that the buffer itself may be of any size.
    ///
    /// # Safety
    /// The view's buffer is alive.
    unsafe fn bind(&self, name: &str, view: &View) -> Result<Bound<Window>> {
        let (Place::Wgpu { buffer }, false) = (view.place, view.shape.contains(&0)) else {
            return Ok(Bound { view: *view, buffer: Window::whole(&self.nothing) });
        };
        // SAFETY: the caller's promise.
        let buffer: &wgpu::Buffer = unsafe { &*std::ptr::with_exposed_provenance(buffer) };
        let is_storage = buffer.usage().contains(wgpu::BufferUsages::STORAGE);
        require!(is_storage, "{name}: its buffer lacks the usage STORAGE");
        let spans = view.shape.iter().zip(view.strides).map(|(length, step)| (length - 1) * step);
        let (first, span) = (view.address as usize, spans.sum::<usize>() + view.data_type.bytes());
        let (start, end) = (first - first % BINDING_ALIGNMENT, (first + span).next_multiple_of(4));
        require!(end as u64 <= buffer.size(), "{name}: its buffer ends within a word of 4 bytes");
        self.gpu().check_binding(name, end - start)?;
        Ok(Bound {
            view: View { address: (first - start) as u64, ..*view },
            buffer: Window { buffer: buffer.clone(), start, bytes: end - start },
        })
    }

    /// # Safety
    /// As for [`bind`](Self::bind).
    unsafe fn tensors(
        &self,
        operands: &Operands,
        [plan, partials]: [&wgpu::Buffer; 2],
    ) -> Result<Tensors<Window>> {
        // SAFETY: the caller's promise.
        let bind = |(name, view): (&str, View)| unsafe { self.bind(name, &view) };
        let optional = |name, view: Option<View>| view.map(|view| bind((name, view))).transpose();
        let [queries, keys, values, output] = operands.named().map(bind);
        Ok(Tensors {
            queries: queries?,
            keys: keys?,
            values: values?,
            output: output?,
            log_sums: optional("log_sums", operands.log_sums)?,
            mask: optional("mask", operands.mask)?,
            slopes: optional("slopes", operands.slopes)?,
            sinks: optional("sinks", operands.sinks)?,
            seed: operands.seed,
            plan: Window::whole(plan),
            partials: Window::whole(partials),
            role: Role::ReadBesideWriter,
        })
    }

    /// Puts `words` at the start of `buffer`, or of a larger one in its place.
    fn refill(&self, buffer: &mut wgpu::Buffer, words: &[u32]) -> Result<()> {
        if buffer.size() < size_of_val(words) as u64 {
            *buffer = self.gpu().storage(size_of_val(words))?;
        }
        self.gpu().write(buffer, words)
    }
}

impl Library for WgpuLibrary {
    fn describe(&self) -> String {
        let info = self.gpu().device.adapter_info();
        format!("{} (wgpu, {})", info.name, info.backend)
    }

    fn place(&self) -> Place {
        Place::Wgpu { buffer: 0 }
    }

    fn plan(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Plan>> {
        Ok(Box::new(WgpuPlan {
            variant: *variant,
            plan: attention::Plan::default(),
            items: self.gpu().storage(0)?,
            partials: self.gpu().storage(0)?,
            library: self,
        }))
    }

    fn backward(self: Arc<Self>, variant: &Variant) -> Result<Box<dyn Backward>> {
        Ok(Box::new(backward::WgpuBackward::new(self, *variant)?))
    }

    fn slots(self: Arc<Self>) -> Result<Box<dyn Slots>> {
        Ok(Box::new(WgpuSlots { list: self.gpu().storage(0)?, library: self }))
    }

    unsafe fn copy_blocks(&self, caches: &[[View; 2]], pairs: &[[u32; 2]]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { blocks::copy(self, caches, pairs) }
    }

    unsafe fn merge(&self, parts: &[Part], output: &View, log_sums: Option<&View>) -> Result<()> {
        // SAFETY: the caller's promise.
        let bind = |name, view| unsafe { self.bind(name, view) };
        let parts = parts.iter().map(|Part { output, log_sums }| {
            Ok([bind("a part's output", output)?, bind("a part's log_sums", log_sums)?])
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let log_sums = log_sums.map(|view| bind("log_sums", view)).transpose()?;
        self.gpu().check_binding("the output in f32", rows::merging_bytes(output))?;
        let sums = Window::whole(&self.gpu().storage(rows::merging_bytes(output))?);
        self.kernels.run(rows::merge(&parts, (&bind("output", output)?, log_sums.as_ref()), sums))
    }

    unsafe fn largest(&self, numbers: &View) -> Result<f32> {
        // SAFETY: the caller's promise.
        let (sample, result) = (unsafe { self.bind("sample", numbers) }?, self.gpu().storage(4)?);
        self.kernels.run(vec![rows::largest(&sample, Window::whole(&result))])?;
        Ok(bytemuck::pod_read_unaligned(&self.gpu().download(&result, 4)?))
    }
}

impl Plan for WgpuPlan {
    fn update(&mut self, batch: &Batch) -> Result<bool> {
        self.plan = attention::Plan::new(&self.variant, batch);
        let (gpu, bytes) = (self.library.gpu(), attention::partial_bytes(&self.variant));
        if self.plan.grids[2][0] > 0 && self.partials.size() < bytes as u64 {
            self.partials = gpu.storage(bytes)?;
        }
        gpu.check_binding("the batch's plan", 4 * self.plan.words.len())?;
        self.library.refill(&mut self.items, &self.plan.words).map(|()| false)
    }

    fn kernels(&self) -> String {
        let names = ["WGSL prefill", "WGSL decode", "merge"].into_iter().zip(self.plan.grids);
        let used = names.filter(|(_, grid)| !grid.contains(&0)).map(|(name, _)| name);
        Vec::from_iter(used).join(", ")
    }

    unsafe fn run(&mut self, operands: &Operands, _: Inputs) -> Result<()> {
        // SAFETY: the caller's promise.
        let tensors = unsafe { self.library.tensors(operands, [&self.items, &self.partials]) }?;
        let calls = attention::calls(&self.variant, &tensors);
        self.library.kernels.run(calls.into_iter().zip(self.plan.grids).collect())
    }
}

impl Slots for WgpuSlots {
    fn update(&mut self, slots: &[u32]) -> Result<bool> {
        self.library.refill(&mut self.list, slots).map(|()| false)
    }

    unsafe fn transfer(&self, rows: &View, cache: &View, direction: Direction) -> Result<()> {
        // SAFETY: the caller's promise.
        let (rows, cache) =
            unsafe { (self.library.bind("tokens", rows)?, self.library.bind("cache", cache)?) };
        let call = rows::transfer([&rows, &cache], Window::whole(&self.list), direction);
        self.library.kernels.run(vec![call])
    }
}
