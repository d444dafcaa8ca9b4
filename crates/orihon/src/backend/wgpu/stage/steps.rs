//! A program on a GPU, awake or asleep. As on the CPU, sleep drops the weights and keeps the cache.

use std::sync::Arc;
use std::thread;

use super::Wgpu;
use super::cache::{BLOCK_TOKENS, Cache, Shape};
use super::design::{Design, Held, Setting};
use super::inputs::STEP_ENTRIES;
use super::queue::{Queue, STEPS_IN_FLIGHT};
use super::runner::{self, Runner};
use super::weights::{self, Loaded};
use crate::backend::bounds::Bounds;
use crate::backend::shared::{Hold, Shared};
use crate::backend::support::{Support, advise};
use crate::backend::wgpu::kernel::Kernels;
use crate::backend::{Footprint, Needs, Stage, StageOptions};
use crate::memory::{Charge, Client};
use crate::ops::{Counts, Element, Limits, Move, Outcome, Program, Step};
use crate::{Error, ErrorKind, Result};

const STEP_ROWS: usize = 512;
/// An integrated GPU is slower, and its driver ends a submission that takes seconds.
const SHORT_STEP_ROWS: usize = 192;
/// A grid has no more workgroups on an axis.
const MAX_ENCODER_ROWS: usize = 65_535;
/// Mesa ends a shader's loops after 65,535 turns in all, which longer attention could need.
const SOFTWARE_CONTEXT: usize = 4096;

pub struct WgpuStage {
    kernels: Arc<Kernels>,
    threads: usize,
    client: Client,
    design: Arc<Design>,
    hidden_size: usize,
    needs: Needs,
    bounds: Bounds,
    weights: Arc<Shared<Loaded>>,
    caches: Vec<Cache>,
    queue: Option<Queue>,
    /// The accounts of the weights and of the buffers.
    claimed: Option<(Hold<Loaded>, Charge)>,
}

/// With as many rows as keep every buffer within a shader's reach.
fn design(program: &Program, setting: Setting) -> Design {
    let design = Design::new(program, setting);
    let fits = design.sizes.values().all(|&bytes| bytes <= setting.abilities.binding_bytes);
    match fits || setting.rows == 1 {
        true => design,
        false => self::design(program, Setting { rows: setting.rows / 2, ..setting }),
    }
}

impl WgpuStage {
    pub fn new(wgpu: &Wgpu, program: &Program, options: &StageOptions) -> Result<Self> {
        Wgpu::check(program)?;
        let (gpu, client) = (&wgpu.kernels.gpu, &options.client);
        let rows = if wgpu.adapter.shares_the_host() { SHORT_STEP_ROWS } else { STEP_ROWS };
        let whole = if program.is_encoder() { options.context.min(MAX_ENCODER_ROWS) } else { 0 };
        let (abilities, element) = (gpu.abilities, options.kv_type.unwrap_or(Element::F16));
        let (rows, deterministic) = (rows.max(whole), options.deterministic);
        let design = design(program, Setting { abilities, rows, kv_type: element, deterministic });
        let (rows, reach) = (design.setting.rows, abilities.binding_bytes);

        let shapes = Vec::from_iter(program.groups.iter().map(|&group| Shape { group, element }));
        let weight_bytes: usize = design.sheets.iter().map(|sheet| sheet.bytes()).sum();
        let needs = Needs {
            weight_bytes: weight_bytes.next_multiple_of(options.page_bytes),
            buffer_bytes: design.buffer_bytes(),
            layouts: shapes.iter().map(|shape| shape.layout(options.memory_limit, reach)).collect(),
            keepings: program.keepings(),
            copies_to_host: false,
        };
        let ceilings =
            [(program.is_encoder(), rows), (wgpu.adapter.is_software(), SOFTWARE_CONTEXT)];
        let ceilings = ceilings.into_iter().filter_map(|(holds, most)| holds.then_some(most));
        let context = ceilings.fold(options.context, usize::min);
        let limits = Limits::unbounded(rows, STEP_ENTRIES.min(rows), BLOCK_TOKENS, context);
        let limits = Limits { steps_in_flight: STEPS_IN_FLIGHT, ..limits };
        let advice = "the devices `wgpu,cpu` need room there for only one layer";
        let limits = needs.fit(limits, options).map_err(|error| advise(error, advice))?;
        let groups = || shapes.iter().copied().zip(needs.layouts.iter().copied());
        let reachable = groups().map(|(shape, layout)| shape.most_blocks(layout, reach)).collect();
        let limits = needs.within(limits, reachable);

        let strips = design.sheets.iter().enumerate().flat_map(|(index, sheet)| {
            sheet.strips.iter().map(move |strip| (strip.tensor.clone(), index))
        });
        let page_bytes = needs.weight_bytes.max(options.page_bytes);
        let cache = |(shape, layout)| Cache::new(gpu, client, shape, layout);
        Ok(Self {
            kernels: wgpu.kernels.clone(),
            threads: wgpu.threads,
            client: client.clone(),
            hidden_size: program.hidden_size,
            bounds: Bounds::new(program, limits),
            weights: (wgpu.weights)
                .find(strips.collect(), || client.reserve(needs.weight_bytes, page_bytes))?,
            caches: groups().map(cache).collect::<Result<_>>()?,
            design: Arc::new(design),
            needs,
            queue: None,
            claimed: None,
        })
    }

    fn blocks(&self) -> Counts {
        self.caches.iter().map(|cache| cache.blocks).collect()
    }

    fn resize(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        if let Some(queue) = &mut self.queue {
            queue.runner.forget(|held| matches!(held, Held::Cache(_)));
        }
        self.caches.iter_mut().enumerate().try_for_each(|(group, cache)| {
            let own = moves.iter().filter(|m| m.group == group).map(|m| [m.from, m.to]);
            cache.resize(&self.kernels.gpu, blocks[group], &Vec::from_iter(own))
        })
    }
}

impl Stage for WgpuStage {
    fn limits(&self) -> Limits {
        self.bounds.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let rounds = self.design.sizes.contains_key(&Held::Peaks);
        let types = [self.design.setting.kv_type, if rounds { Element::F16 } else { Element::F32 }];
        Footprint {
            cache_bytes: self.caches.iter().map(|cache| cache.charge.bytes()).sum(),
            ..Footprint::of(&self.needs, &self.weights, self.claimed.is_some(), types)
        }
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        let claimed = (self.weights.hold()?, self.client.charge(self.needs.buffer_bytes)?);
        self.resize_cache(blocks, &[]).map(|()| self.claimed = Some(claimed))
    }

    fn wake(&mut self, _: bool) -> Result<()> {
        self.claimed.as_ref().ok_or_else(Error::asleep)?;
        let (kernels, design) = (&*self.kernels, &*self.design);
        let sheets = thread::scope(|scope| {
            // The runner meets any error again.
            scope.spawn(|| runner::compile(kernels, design).is_ok());
            weights::load(&kernels.gpu, &self.weights, &design.sheets, self.threads)
        })?;
        let runner = Runner::new(kernels, self.design.clone(), sheets)?;
        self.queue = Some(Queue::new(runner, self.hidden_size));
        Ok(())
    }

    fn give_up(&mut self) {
        self.queue = None;
        if let Err(error) = self.kernels.gpu.finish() {
            tracing::debug!("{error}");
        }
        self.claimed = None;
    }

    fn sleep(&mut self) -> Result<()> {
        self.give_up();
        Ok(())
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let before = self.blocks();
        match self.resize(blocks, moves) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.resize(before, &[]).and(Err(error))
            }
            outcome => outcome,
        }
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.queue.as_ref().ok_or_else(Error::asleep)?;
        self.bounds.admit(step)?;
        let end = |group: usize| {
            let blocks = step.entries.iter().flat_map(|entry| &entry.blocks[group]);
            blocks.max().map_or(0, |&block| block as usize + 1)
        };
        let used = Counts::from_iter((0..self.caches.len()).map(end));
        if !used.within(self.blocks()) {
            self.resize_cache(used.max(self.blocks()), &[])?;
        }
        self.queue.as_mut().ok_or_else(Error::asleep)?.submit(step, &self.caches)
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        self.queue.as_mut().ok_or_else(Error::asleep)?.wait()
    }
}

impl Drop for WgpuStage {
    fn drop(&mut self) {
        self.caches.iter().flat_map(|cache| &cache.layers).for_each(wgpu::Buffer::destroy);
        self.give_up();
    }
}
