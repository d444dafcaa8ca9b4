//! Which layers of a model go on which of the engine's devices.

use std::ops::Range;
use std::sync::Arc;

use tracing::subscriber::{NoSubscriber, with_default};

use super::Engine;
use super::driver::Driver;
use crate::backend::{Backend, Part, Split, Stage, StageOptions};
use crate::bytes::Bytes;
use crate::error::require;
use crate::ops::{Program, Slice};
use crate::{Device, Error, ErrorKind, Result};

/// A device takes no more layers than leave it the cache for this many tokens.
const LEAST_CONTEXT: usize = 8192;

/// Why a model's workers cannot answer now, if they cannot.
pub type Outage = Box<dyn Fn() -> Option<Error> + Send + Sync>;

/// A model's stage, and where that is.
pub struct Placed {
    pub stage: Box<dyn Stage>,
    pub driver: Arc<Driver>,
    pub device: String,
    pub weight_bytes: usize,
    pub is_whole: bool,
    pub outage: Option<Outage>,
}

/// A device, and the terms on which a stage is made there.
pub struct Site<'a> {
    pub backend: &'a dyn Backend,
    pub options: StageOptions,
}

impl Site<'_> {
    /// `block_tokens` are those of the whole, unless this part decides them.
    pub fn part(
        &self,
        program: &Program,
        layers: Range<usize>,
        block_tokens: Option<usize>,
    ) -> Result<Part> {
        let Slice { program, groups } = program.slice(layers)?;
        let stage = self.backend.prepare(&program, &self.options)?;
        Ok(Part {
            block_tokens: block_tokens.unwrap_or(stage.limits().block_tokens),
            stage,
            groups,
        })
    }

    /// How many of `ends`, which rise, make spans from `start` that it has room for.
    pub fn fitting(&self, program: &Program, start: usize, ends: &[usize]) -> usize {
        let least = self.options.context.min(LEAST_CONTEXT);
        // Any other refusal comes again when the part is made for good, and so do the warnings.
        let fits = |&end: &usize| match self.part(program, start..end, None) {
            Ok(part) => part.stage.limits().context >= least,
            Err(error) => error.kind() != ErrorKind::OutOfMemory,
        };
        with_default(NoSubscriber::new(), || ends.partition_point(fits))
    }

    fn is_cpu(&self) -> bool {
        self.backend.device() == Device::Cpu
    }
}

impl Engine {
    pub(super) fn place(&self, program: &Program, options: &StageOptions) -> Result<Placed> {
        let whole = (self.further.is_empty() || self.spills)
            .then(|| self.backend.prepare(program, options));
        match whole {
            None => self.split(program, options),
            Some(Err(error)) if self.spills && error.kind() == ErrorKind::OutOfMemory => {
                self.split(program, options).map_err(|_| error)
            }
            Some(stage) => stage.map(|stage| Placed {
                weight_bytes: stage.needs().weight_bytes,
                stage,
                driver: self.driver.clone(),
                device: self.backend.describe(),
                is_whole: true,
                outage: None,
            }),
        }
    }

    fn split(&self, program: &Program, options: &StageOptions) -> Result<Placed> {
        let mut sites = vec![Site { backend: &*self.backend, options: options.clone() }];
        for (backend, pool) in &self.further {
            let StageOptions { kv_type, context, deterministic, .. } = *options;
            let own = StageOptions::within(pool, &self.host_pool, pool.statistics().limit_bytes())?;
            sites.push(Site {
                backend: &**backend,
                options: StageOptions { kv_type, context, deterministic, ..own },
            });
        }
        let (mut parts, mut places) = (Vec::<Part>::new(), Vec::new());
        let (spans, mut on_the_host) = (spans(program, &sites)?, 0);
        for (site, layers) in sites.iter_mut().zip(spans) {
            // An integrated GPU and the CPU have one budget between them.
            let shared = usize::from(site.backend.shares_the_host());
            let limit = &mut site.options.memory_limit;
            *limit = limit.saturating_sub(shared * on_the_host);
            let part =
                site.part(program, layers.clone(), parts.first().map(|first| first.block_tokens))?;
            let size = Bytes(part.stage.needs().weight_bytes);
            on_the_host += shared * (size.0 + part.stage.needs().buffer_bytes);
            places.push(format!("{} for layers {layers:?} ({size})", site.backend.describe()));
            parts.push(part);
        }
        let (device, weights) =
            (places.join(", and "), parts.iter().map(|part| part.stage.needs().weight_bytes));
        if self.spills {
            tracing::warn!("the model is too large for the GPU, so it takes {device}");
        }
        let weight_bytes = weights.sum();
        // A CPU behind GPUs sets the pace, and would read its weights once for each step in flight.
        let is_cpu = sites.last().is_some_and(Site::is_cpu);
        let depth = sites.iter().filter(|site| site.is_cpu() == is_cpu).count();
        let stage =
            Split::new(parts, program.groups.iter().map(|group| group.keeping()).collect(), depth);
        if stage.limits().context == 0 {
            return Err(Error::out_of_memory(format!("there is no room for a cache on {device}")));
        }
        let (stage, driver) = (Box::new(stage), self.driver.clone());
        Ok(Placed { stage, driver, device, weight_bytes, is_whole: false, outage: None })
    }
}

fn spans(program: &Program, sites: &[Site]) -> Result<Vec<Range<usize>>> {
    let (cuts, layers) = (program.cuts(), program.layers.len());
    let (devices, most) = (sites.len(), cuts.len() - 1);
    require!(
        devices <= most,
        "the model can be cut in {most} at most, and there are {devices} devices: layers that \
         share a cache or an embedding stay together"
    );
    let bytes = |span| {
        program
            .slice(span)
            .map_or(0.0, |own| own.program.matrices().map(|m| m.bytes() as f64).sum())
    };
    let (mut spans, mut start) = (Vec::new(), 0);
    for (index, site) in sites[..devices - 1].iter().enumerate() {
        // Each later device needs a span too.
        let ends = &cuts[cuts.partition_point(|&cut| cut <= start)..=most - (devices - 1 - index)];
        let peers = sites[index..].iter().filter(|other| other.is_cpu() == site.is_cpu());
        let memory: f64 = peers.map(|other| other.options.memory_limit as f64).sum();
        let share = bytes(start..layers) * site.options.memory_limit as f64 / memory;
        let miss = |&end: &usize| (bytes(start..end) - share).abs();
        let fitting = &ends[..site.fitting(program, start, ends).max(1)];
        let end =
            fitting.iter().copied().min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap_or(ends[0]);
        spans.push(std::mem::replace(&mut start, end)..end);
    }
    spans.push(start..layers);
    Ok(spans)
}
