//! The slices of a program on several devices of one machine, as one stage.
//!
//! The engine shares out the first device. Each other has a pool that can only refuse, so those are
//! asked first.

use std::collections::VecDeque;

use super::{Footprint, Kept, Needs, Part, Stage};
use crate::memory::BlockLayout;
use crate::ops::{Counts, Keeping, Limits, Move, Outcome, Step};
use crate::{Error, Result};

/// For a group that has no layer on the first device.
const WEIGHTLESS: BlockLayout = BlockLayout { stride: 1, slab_blocks: 1 };

pub struct Split {
    parts: Vec<Part>,
    needs: Needs,
    limits: Limits,
    blocks: Counts,
    /// Oldest first.
    flights: VecDeque<Flight>,
}

struct Flight {
    step: Step,
    /// The one that has it, or is to have it next.
    part: usize,
    is_running: bool,
    outcomes: Option<Vec<Outcome>>,
}

impl Split {
    /// The first part has the largest blocks.
    pub fn new(parts: Vec<Part>, keepings: Vec<Keeping>, steps_in_flight: usize) -> Self {
        let first = &parts[0].stage;
        let mut layouts = vec![WEIGHTLESS; keepings.len()];
        parts[0].scales().for_each(|(own, whole, _)| layouts[whole] = first.needs().layouts[own]);
        let blocks = Counts::same(keepings.len(), usize::MAX);
        let mut limits = Limits { steps_in_flight, pipelined: true, blocks, ..first.limits() };
        for part in &parts {
            let own = part.stage.limits();
            limits.step_rows = limits.step_rows.min(own.step_rows);
            limits.step_entries = limits.step_entries.min(own.step_entries);
            limits.context = limits.context.min(own.context);
            for (group, whole, scale) in part.scales() {
                limits.blocks[whole] = limits.blocks[whole].min(own.blocks[group] / scale);
            }
        }
        // The cache grows by whole slabs of the first device, and all have to have room for those.
        for (group, layout) in layouts.iter().enumerate() {
            limits.blocks[group] -= limits.blocks[group] % layout.slab_blocks;
            if keepings[group] == Keeping::All {
                limits.context = limits.context.min(limits.blocks[group] * limits.block_tokens);
            }
        }
        let copies_to_host = parts.iter().any(|part| part.stage.needs().copies_to_host);
        let needs = Needs { layouts, keepings, copies_to_host, ..first.needs().clone() };
        limits.cache_bytes = limits.cache_bytes.min(needs.cache_bytes(limits.blocks));
        Self { parts, needs, limits, blocks: Counts::NONE, flights: VecDeque::new() }
    }

    /// Gives each idle part its next step. A step that is half done cannot be taken back.
    fn feed(&mut self) -> Result<()> {
        let (count, mut ahead) = (self.parts.len(), usize::MAX);
        for flight in &mut self.flights {
            if !flight.is_running && flight.part < count.min(ahead) {
                let part = &mut self.parts[flight.part];
                let step = part
                    .step(flight.step.for_slice(flight.outcomes.take(), flight.part + 1 == count));
                part.stage.submit(&step).map_err(|error| Error::device(error.to_string()))?;
                flight.is_running = true;
            }
            ahead = flight.part;
        }
        Ok(())
    }
}

impl Stage for Split {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let all = || self.parts.iter().map(|part| part.stage.footprint());
        let (first, further) = (self.parts[0].stage.footprint(), || all().skip(1));
        Footprint {
            cache_bytes: match first.parked_bytes {
                0 => self.needs.cache_bytes(self.blocks),
                _ => first.cache_bytes,
            },
            further_bytes: Some([
                further().map(|own| own.weight_bytes).sum(),
                further().map(|own| own.cache_bytes).sum(),
            ]),
            host_bytes: all().map(|own| own.host_bytes).sum(),
            parked_bytes: all().map(|own| own.parked_bytes).sum(),
            uncopied_bytes: all().map(|own| own.uncopied_bytes).sum(),
            ..first
        }
    }

    fn calibrates(&self) -> bool {
        self.parts.iter().any(|part| part.stage.calibrates())
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        let claimed =
            self.parts.iter_mut().rev().try_for_each(|part| part.stage.claim(part.counts(blocks)));
        if let Err(error) = claimed {
            self.give_up();
            return self.resize_cache(self.blocks, &[]).and(Err(error));
        }
        self.blocks = blocks;
        Ok(())
    }

    fn wake(&mut self, hurried: bool) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.stage.wake(hurried))
    }

    fn give_up(&mut self) {
        self.parts.iter_mut().for_each(|part| part.stage.give_up());
    }

    fn sleep(&mut self) -> Result<()> {
        self.parts.iter_mut().try_for_each(|part| part.stage.sleep())
    }

    fn drop_copy(&mut self, kept: Kept) {
        let empties = kept == Kept::Cache && self.footprint().parked_bytes > 0;
        self.parts.iter_mut().for_each(|part| part.stage.drop_copy(kept));
        if empties && let Err(error) = self.resize_cache(Counts::NONE, &[]) {
            tracing::warn!("{error}");
        }
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let mut resize = |blocks| {
            let is_on_device = |part: &&mut Part| part.stage.footprint().parked_bytes == 0;
            self.parts.iter_mut().rev().filter(is_on_device).try_for_each(|part| {
                part.stage.resize_cache(part.counts(blocks), &part.moves(moves))
            })
        };
        match resize(blocks) {
            Ok(()) => self.blocks = blocks,
            // Only growing fails, which moves nothing.
            Err(error) => return resize(self.blocks).and(Err(error)),
        }
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.flights.push_back(Flight {
            step: step.clone(),
            part: 0,
            is_running: false,
            outcomes: None,
        });
        self.feed()
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        while self.flights.front().is_some_and(|oldest| oldest.part < self.parts.len()) {
            for flight in self.flights.iter_mut().filter(|flight| flight.is_running) {
                flight.outcomes = Some(self.parts[flight.part].stage.wait()?);
                (flight.part, flight.is_running) = (flight.part + 1, false);
            }
            self.feed()?;
        }
        let outcomes = self.flights.pop_front().and_then(|flight| flight.outcomes);
        outcomes.ok_or_else(|| Error::invalid("no step is in flight"))
    }
}
