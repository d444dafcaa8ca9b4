//! A program on a GPU, awake or asleep.

use std::sync::Arc;
use std::thread;

use super::buffers::{self, STEP_ENTRIES};
use super::cache::{BLOCK_TOKENS, Cache, Shape};
use super::design::{Design, Loading, Setting};
use super::host_copy::{Discarded, HostCopy};
use super::kernel::Kernels;
use super::pipeline::Pipeline;
use super::placement::Placement;
use super::queue::Queue;
use super::weights::{Standby, Weights};
use super::{Cuda, blas, support};
use crate::backend::bounds::Bounds;
use crate::backend::shared::Shared;
use crate::backend::support::advise;
use crate::backend::{Footprint, Kept, Needs, Stage, StageOptions};
use crate::bytes::Bytes;
use crate::device::cuda::{Gpu, Stream};
use crate::memory::{BlockStore, Charge, Client};
use crate::ops::{Counts, Element, Limits, Move, Outcome, Program, Step, Tensor};
use crate::{Error, Result};

/// Each call to the driver costs the same at any size.
const WEIGHT_PAGE_BYTES: usize = 32 << 20;

pub struct CudaStage {
    /// Dropped first, which waits for the work that uses the other fields.
    stream: Stream,
    gpu: Gpu,
    kernels: Arc<Kernels>,
    blas: Arc<blas::Handle>,
    setting: Setting,
    threads: usize,
    client: Client,
    host_client: Client,
    program: Program,
    placement: Arc<Placement>,
    needs: Needs,
    bounds: Bounds,
    kv_type: Element,
    weights: Arc<Shared<Standby>>,
    caches: Vec<Cache>,
    /// The caches' contents, while they have no memory on the device.
    parked: Option<HostCopy>,
    /// What held them last. Pinning and unpinning take far longer than copying.
    spare: Option<HostCopy>,
    discarded: Discarded,
    queue: Option<Queue>,
    /// The weights, and the account of the pipeline's buffers.
    claimed: Option<(Weights, Charge)>,
}

impl CudaStage {
    pub fn new(cuda: &Cuda, program: &Program, options: &StageOptions) -> Result<Self> {
        let (_entered, client) = (cuda.gpu.enter()?, &options.client);
        let rows = buffers::step_rows(program, options.context);
        let setting = Setting { target: cuda.target, deterministic: options.deterministic, rows };
        support::check(program, setting, options.kv_type)?;
        let placement = Arc::new(Placement::new(program, cuda.target));
        let (element, kv_type) = (placement.element, options.kv_type.unwrap_or(placement.element));
        let shapes = Shape::all(program, element, kv_type);
        let design = Design { program, placement: &placement, shapes: &shapes, setting };
        let page_bytes =
            placement.bytes.clamp(1, WEIGHT_PAGE_BYTES).next_multiple_of(options.page_bytes);
        let needs = Needs {
            weight_bytes: placement.bytes.next_multiple_of(page_bytes),
            buffer_bytes: Pipeline::bytes(design),
            layouts: shapes.iter().map(|shape| shape.layout(options.page_bytes)).collect(),
            keepings: program.keepings(),
            copies_to_host: true,
        };
        let limits = Limits::unbounded(rows, STEP_ENTRIES, BLOCK_TOKENS, options.context);
        let limits = needs.fit(Limits { steps_in_flight: 2, ..limits }, options);
        let limits = limits.map_err(|error| advise(error, "try the device `cpu`"))?;
        if let Some(Tensor { name, .. }) = placement.converted() {
            let size = Bytes(placement.bytes);
            tracing::warn!("on this GPU, weights such as {name} become {element}; all take {size}");
        }
        let cache = |group: usize| {
            Cache::new(client, shapes[group], needs.layouts[group], limits.blocks[group])
        };
        let reserve = || client.reserve(needs.weight_bytes, page_bytes);
        Ok(Self {
            stream: Stream::new(&cuda.gpu)?,
            gpu: cuda.gpu.clone(),
            kernels: cuda.kernels.clone(),
            blas: cuda.blas.clone(),
            setting,
            threads: cuda.threads,
            client: client.clone(),
            host_client: options.host_client.clone(),
            program: program.clone(),
            bounds: Bounds::new(program, limits),
            kv_type,
            weights: cuda.weights.find(placement.offsets(), reserve)?,
            caches: (0..shapes.len()).map(cache).collect::<Result<_>>()?,
            placement,
            needs,
            parked: None,
            spare: None,
            discarded: cuda.discarded.clone(),
            queue: None,
            claimed: None,
        })
    }

    fn spare_bytes(&self) -> usize {
        self.spare.as_ref().map_or(0, HostCopy::bytes)
    }

    fn cache_bytes(&self) -> usize {
        self.caches.iter().map(|cache| cache.store.committed_bytes()).sum()
    }
}

impl Stage for CudaStage {
    fn limits(&self) -> Limits {
        self.bounds.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let (types, cache_bytes) = ([self.kv_type, self.placement.coarsest()], self.cache_bytes());
        let parked_bytes = self.parked.as_ref().map_or(0, HostCopy::bytes);
        let copied_bytes = self.weights.extra.copy().map_or(0, |copy| copy.bytes());
        Footprint {
            cache_bytes,
            host_bytes: parked_bytes + copied_bytes + self.spare_bytes(),
            parked_bytes,
            uncopied_bytes: cache_bytes.saturating_sub(self.spare_bytes())
                + self.needs.weight_bytes
                - copied_bytes,
            ..Footprint::of(&self.needs, &self.weights, self.claimed.is_some(), types)
        }
    }

    fn calibrates(&self) -> bool {
        self.kv_type == Element::Fp8
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        let weights = Weights::new(self.weights.hold()?, self.placement.clone(), self.threads);
        let claimed = (weights, self.client.charge(self.needs.buffer_bytes)?);
        self.resize_cache(blocks, &[]).map(|()| self.claimed = Some(claimed))
    }

    fn wake(&mut self, hurried: bool) -> Result<()> {
        let (_entered, gpu, stream, kernels) =
            (self.gpu.enter()?, &self.gpu, &self.stream, &self.kernels);
        let (weights, _) = self.claimed.as_mut().ok_or_else(Error::asleep)?;
        // The first step starts the copy, so that its own upload does not queue behind it.
        let fetches = !hurried || !weights.keep_copy();
        let shapes = Vec::from_iter(self.caches.iter().map(|cache| cache.shape));
        let (program, placement, setting) = (&self.program, &*self.placement, self.setting);
        let design = Design { program, placement, shapes: &shapes, setting };
        let specs = Pipeline::specs(design);
        thread::scope(|scope| {
            let compiler = scope.spawn(|| gpu.bind().and_then(|()| kernels.load(&specs)));
            let fetched = if fetches { weights.fetch(gpu, kernels) } else { Ok(()) };
            let panicked = |_| Error::device("the thread that loads kernels panicked");
            compiler.join().map_err(panicked)?.and(fetched)
        })?;
        let loading = Loading { design, gpu, stream, kernels, weights: weights.start() };
        let pipeline = Pipeline::new(loading, &self.blas)?;
        self.queue = Some(Queue::new(gpu, pipeline, self.program.hidden_size, self.bounds.limits)?);
        if let Some(parked) = &self.parked {
            // SAFETY: `claim` committed the caches again, and the copy is kept past the wait.
            unsafe { parked.restore(gpu, stream) }.and(stream.synchronise())?;
        }
        self.spare = self.parked.take();
        if fetches {
            weights.wait_for_all(stream).and(stream.synchronise())?;
            weights.settle();
        }
        Ok(())
    }

    fn give_up(&mut self) {
        let settled = self.gpu.enter().and_then(|_entered| self.stream.synchronise());
        (self.queue, self.claimed) = (None, None);
        let emptied =
            if self.parked.is_some() { self.resize_cache(Counts::NONE, &[]) } else { Ok(()) };
        if let Err(error) = settled.and(emptied) {
            tracing::warn!("{error}");
        }
    }

    fn sleep(&mut self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // The weights go first, since whoever waits for the memory gains most from them. The cache
        // is dearer to get back, so its room on the host is held meanwhile.
        let cache_room =
            self.host_client.charge(self.cache_bytes().saturating_sub(self.spare_bytes()));
        if let Some((weights, _)) = &mut self.claimed {
            weights.copy_to_host((&self.gpu, &self.stream), &self.host_client, &self.discarded)?;
        }
        drop(cache_room);
        self.give_up();
        let ranges = Vec::from_iter(self.caches.iter().flat_map(|cache| cache.store.committed()));
        let spare = self.spare.take().unwrap_or_else(|| HostCopy::empty(&self.discarded));
        if !ranges.is_empty() {
            // SAFETY: the ranges are committed, and only this stream writes them.
            self.parked =
                unsafe { spare.refill((&self.gpu, &self.stream), &self.host_client, &ranges) }?;
        }
        if self.parked.is_some() { self.resize_cache(Counts::NONE, &[]) } else { Ok(()) }
    }

    fn drop_copy(&mut self, kept: Kept) {
        self.spare = None;
        match kept {
            Kept::Weights => self.weights.extra.drop_copy(),
            Kept::Cache => self.parked = None,
        }
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let _entered = self.gpu.enter()?;
        for Move { group, from, to } in moves {
            self.caches[*group].copy_block(&self.stream, *from, *to)?;
        }
        // Unmapping waits for nothing.
        let mut groups = self.caches.iter().zip(&self.needs.layouts).zip(blocks.iter());
        if groups.any(|((cache, layout), own)| layout.bytes(own) < cache.store.committed_bytes()) {
            self.stream.synchronise()?;
        }
        BlockStore::resize_all(
            self.caches.iter_mut().map(|cache| &mut cache.store).zip(blocks.iter()),
        )
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let (Some(queue), Some((weights, _))) = (&mut self.queue, &mut self.claimed) else {
            return Err(Error::asleep());
        };
        self.bounds.admit(step)?;
        for (group, cache) in self.caches.iter_mut().enumerate() {
            step.entries.iter().try_for_each(|entry| cache.store.commit(&entry.blocks[group]))?;
        }
        // SAFETY: the step is admitted, and its blocks are committed.
        unsafe { queue.submit(&self.stream, &self.kernels, step, weights, &mut self.caches) }
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        let _entered = self.gpu.enter()?;
        let outcomes = self.queue.as_mut().ok_or_else(Error::asleep)?.wait(&self.stream)?;
        self.claimed.iter_mut().for_each(|(weights, _)| weights.settle());
        Ok(outcomes)
    }
}
