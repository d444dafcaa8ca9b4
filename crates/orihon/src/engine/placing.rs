//! Which layers of a model go on which of the engine's devices.

use std::ops::Range;
use std::sync::Arc;

use tracing::subscriber::{NoSubscriber, with_default};

use super::Engine;
use super::driver::Driver;
use super::handle::Further;
use crate::backend::{Backend, Part, Split, Stage, StageOptions};
use crate::bytes::Bytes;
use crate::error::require;
use crate::memory::Charge;
use crate::ops::{Limits, Program, Slice};
use crate::{Device, Error, ErrorKind, Result};

/// A device takes no more layers than leave it the cache for this many tokens.
const LEAST_CONTEXT: usize = 8192;
/// A GPU that leaves a model less context than this counts as too small for it.
const USABLE_CONTEXT: usize = 2048;

/// Why a model's workers cannot answer now, if they cannot.
pub type Outage = Box<dyn Fn() -> Option<Error> + Send + Sync>;

/// A model's stage, and where that is.
pub struct Placed {
    pub stage: Box<dyn Stage>,
    pub driver: Arc<Driver>,
    pub device: String,
    pub weight_bytes: usize,
    pub outage: Option<Outage>,
    /// What it holds for good on each further device, if it is pinned.
    pub least_further: Vec<usize>,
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
    /// A split leaves room on the first device for the `draft`.
    pub(super) fn place(
        &self,
        program: &Program,
        options: &StageOptions,
        draft: Option<&dyn Stage>,
    ) -> Result<Placed> {
        let beside = draft.map_or(0, |draft| bytes_for(draft, LEAST_CONTEXT));
        let memory_limit = options.memory_limit.saturating_sub(beside);
        let split = || self.split(program, &StageOptions { memory_limit, ..options.clone() });
        if !self.further.is_empty() && !self.spills {
            return split();
        }
        let whole = self.backend.prepare(program, options);
        let is_cramped = match &whole {
            Ok(stage) => {
                let limits @ Limits { cache_bytes, .. } = stage.limits();
                let context =
                    stage.needs().context_within(cache_bytes.saturating_sub(beside), limits);
                context < options.context.min(USABLE_CONTEXT) && cache_bytes < options.cache_cap
            }
            Err(error) => error.kind() == ErrorKind::OutOfMemory,
        };
        if self.spills
            && is_cramped
            && let Ok(placed) = split()
        {
            tracing::warn!("the model is too large for the GPU, so it takes {}", placed.device);
            return Ok(placed);
        }
        whole.map(|stage| Placed {
            weight_bytes: stage.needs().weight_bytes,
            stage,
            driver: self.driver.clone(),
            device: self.backend.describe(),
            outage: None,
            least_further: Vec::new(),
        })
    }

    /// Keeps later models from counting on these bytes of each further device.
    pub(super) fn pin_further(&self, least: &[usize]) -> Result<Vec<Charge>> {
        let pin = |(own, &bytes): (&Further, _)| own.pinned.client(0, usize::MAX)?.charge(bytes);
        self.further.iter().zip(least).map(pin).collect()
    }

    fn split(&self, program: &Program, options: &StageOptions) -> Result<Placed> {
        let mut sites = vec![Site { backend: &*self.backend, options: options.clone() }];
        for Further { backend, pool, ceiling, pinned } in &self.further {
            // The driver may not have followed a device that no model uses.
            if pool.statistics().committed_bytes() == 0 {
                ceiling.update(pool)?;
                pool.set_limit(ceiling.bytes());
            }
            let StageOptions { kv_type, context, deterministic, .. } = *options;
            let limit = ceiling.highest().saturating_sub(pinned.statistics().committed_bytes());
            let own = StageOptions::within(pool, &self.host_pool, limit)?;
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
        let weight_bytes = weights.sum();
        let least_further = parts[1..].iter().map(|part| bytes_for(&*part.stage, 1)).collect();
        // A CPU behind GPUs sets the pace, and would read its weights once for each step in flight.
        let is_cpu = sites.last().is_some_and(Site::is_cpu);
        let depth = sites.iter().filter(|site| site.is_cpu() == is_cpu).count();
        let stage = Split::new(parts, program.keepings(), depth);
        if stage.limits().context == 0 {
            return Err(Error::out_of_memory(format!("there is no room for a cache on {device}")));
        }
        let (stage, driver) = (Box::new(stage), self.driver.clone());
        Ok(Placed { stage, driver, device, weight_bytes, outage: None, least_further })
    }
}

/// To be awake with a cache for this many tokens.
fn bytes_for(stage: &dyn Stage, tokens: usize) -> usize {
    let (needs, limits) = (stage.needs(), stage.limits());
    let blocks = needs.evenly(limits.context.min(tokens).div_ceil(limits.block_tokens));
    needs.weight_bytes + needs.buffer_bytes + needs.cache_bytes(blocks)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::scratch::open;
    use crate::testing::fixture;

    #[test]
    fn layers_spill_only_if_the_first_device_lacks_room_for_the_weights_or_a_usable_context() {
        let mut engine = Engine::builder().devices([Device::Cpu; 2]).threads(1).build().unwrap();
        engine.spills = true;
        let mut program = crate::model::build(&open(fixture("llama")).unwrap()).unwrap().program;
        program.groups[0].kv_heads *= 16;
        let options = |limit| StageOptions {
            context: 4096,
            ..StageOptions::within(&engine.pool, &engine.host_pool, limit).unwrap()
        };
        let whole = engine.backend.prepare(&program, &options(1 << 30)).unwrap();
        let is_split = |limit| {
            let placed = engine.place(&program, &options(limit), None).unwrap();
            placed.device.contains("for layers 0..1")
        };
        let limits =
            [bytes_for(&*whole, 2048), bytes_for(&*whole, 1024), bytes_for(&*whole, 1) - 1];
        assert_eq!(limits.map(is_split), [false, true, true]);
        let _pins = engine.pin_further(&[engine.further[0].ceiling.highest() * 2]).unwrap();
        assert!(!is_split(limits[1]), "the pinned models' memory was promised again");
    }
}
