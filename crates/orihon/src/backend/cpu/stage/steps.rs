//! A program on the CPU, awake or asleep. A step runs within `submit`, on the caller's thread and a
//! pool.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::Cpu;
use super::cache::{BLOCK_TOKENS, Cache, Shape};
use super::pipeline::{Pipeline, STEP_ENTRIES, STEP_ROWS};
use super::pool::Pool;
use super::simd::Simd;
use super::weights::{Placement, Weights};
use crate::backend::bounds::Bounds;
use crate::backend::shared::Shared;
use crate::backend::{Footprint, Needs, Stage, StageOptions};
use crate::lock::lock;
use crate::memory::{BlockStore, Charge, Client};
use crate::ops::{Counts, Element, Limits, Move, Outcome, Program, Step};
use crate::{Error, Result};

pub struct CpuStage<S> {
    simd: S,
    threads: usize,
    pool: Arc<Mutex<Pool>>,
    client: Client,
    program: Program,
    needs: Needs,
    bounds: Bounds,
    kv_type: Element,
    weights: Arc<Shared<()>>,
    caches: Vec<Cache>,
    /// The weights, and the account of the pipeline's buffers.
    claimed: Option<(Weights, Charge)>,
    pipeline: Option<Pipeline<S>>,
    finished: VecDeque<Vec<Outcome>>,
}

impl<S: Simd> CpuStage<S> {
    pub fn new(cpu: &Cpu<S>, program: &Program, options: &StageOptions) -> Result<Self> {
        let (client, kv_type) = (&options.client, options.kv_type.unwrap_or(Element::F16));
        let shapes = program.groups.iter().map(|&group| Shape { group, element: kv_type });
        let placement = Placement::<S>::new(program);
        let rows = if program.is_encoder() { STEP_ROWS.max(options.context) } else { STEP_ROWS };
        let needs = Needs {
            weight_bytes: placement.bytes().next_multiple_of(options.page_bytes),
            buffer_bytes: Pipeline::<S>::bytes(program, rows),
            layouts: shapes.clone().map(|shape| shape.layout()).collect(),
            keepings: program.keepings(),
            copies_to_host: false,
        };
        let limits = Limits::unbounded(rows, STEP_ENTRIES, BLOCK_TOKENS, options.context);
        let limits = needs.fit(limits, options)?;
        if program.matrices().any(|matrix| matrix.fp8_tile().is_some()) {
            tracing::warn!("the CPU widens FP8 weights to bf16, so they save no memory there");
        }
        let cache = |(shape, blocks)| Cache::new(client, shape, blocks);
        let reserve = || client.reserve(needs.weight_bytes, options.page_bytes);
        Ok(Self {
            simd: cpu.simd,
            threads: cpu.threads,
            pool: cpu.pool()?,
            client: client.clone(),
            program: program.clone(),
            bounds: Bounds::new(program, limits),
            kv_type,
            weights: cpu.weights.find(placement.offsets(), reserve)?,
            caches: shapes.zip(limits.blocks.iter()).map(cache).collect::<Result<_>>()?,
            needs,
            claimed: None,
            pipeline: None,
            finished: VecDeque::new(),
        })
    }
}

impl<S: Simd> Stage for CpuStage<S> {
    fn limits(&self) -> Limits {
        self.bounds.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let types = [self.kv_type, Element::F32];
        Footprint {
            cache_bytes: self.caches.iter().map(|cache| cache.store.committed_bytes()).sum(),
            ..Footprint::of(&self.needs, &self.weights, self.claimed.is_some(), types)
        }
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        let claimed = (Weights(self.weights.hold()?), self.client.charge(self.needs.buffer_bytes)?);
        self.resize_cache(blocks, &[]).map(|()| self.claimed = Some(claimed))
    }

    fn wake(&mut self, _: bool) -> Result<()> {
        let (weights, _) = self.claimed.as_ref().ok_or_else(Error::asleep)?;
        // The shared threads may be busy with another model's steps.
        let (mut pool, placement) = (Pool::new(self.threads)?, Placement::new(&self.program));
        weights.load(&placement, &mut pool)?;
        let program = (&self.program, self.bounds.limits.step_rows);
        self.pipeline = Some(Pipeline::new(self.simd, program, &placement, &self.caches, &pool));
        Ok(())
    }

    fn give_up(&mut self) {
        (self.pipeline, self.claimed) = (None, None);
    }

    fn sleep(&mut self) -> Result<()> {
        self.give_up();
        Ok(())
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        for Move { group, from, to } in moves {
            self.caches[*group].copy_block(*from, *to)?;
        }
        BlockStore::resize_all(
            self.caches.iter_mut().map(|cache| &mut cache.store).zip(blocks.iter()),
        )
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        let (Some(pipeline), Some((weights, _))) = (&mut self.pipeline, &self.claimed) else {
            return Err(Error::asleep());
        };
        self.bounds.admit(step)?;
        for (group, cache) in self.caches.iter_mut().enumerate() {
            step.entries.iter().try_for_each(|entry| cache.store.commit(&entry.blocks[group]))?;
        }
        self.finished.push_back(pipeline.run(
            step,
            &mut lock(&self.pool),
            weights,
            &mut self.caches,
        ));
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        self.finished.pop_front().ok_or_else(|| Error::invalid("no step is in flight"))
    }
}
