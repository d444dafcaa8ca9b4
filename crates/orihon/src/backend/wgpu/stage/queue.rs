//! Steps in flight. A step is one submission, unless its masks have to wait for the step before:
//! then its head is a second one.

use std::collections::VecDeque;
use std::ops::Range;

use wgpu::{CommandEncoder, SubmissionIndex};

use super::cache::Cache;
use super::design::{Held, Load};
use super::head::{RESULT_WORDS, fill_picks, read_result};
use super::inputs::SERIAL_AT;
use super::runner::Runner;
use crate::backend::wgpu::attention::Plan;
use crate::device::wgpu::failure;
use crate::ops::attention::Batch;
use crate::ops::{Buffer, Entry, Input, Outcome, Output, Step};
use crate::{Error, Result};

pub const STEPS_IN_FLIGHT: usize = 2;

pub struct Queue {
    pub runner: Runner,
    hidden_size: usize,
    /// Oldest first.
    flights: VecDeque<Flight>,
    spare_readbacks: Vec<wgpu::Buffer>,
    /// For each entry of the last step, the index of its last pick.
    last_picks: Vec<usize>,
    serial: u32,
    words: Vec<u32>,
}

struct Flight {
    step: Step,
    serial: u32,
    load: Load,
    readback: wgpu::Buffer,
    /// `None` while its head waits.
    ending: Option<SubmissionIndex>,
}

impl Queue {
    pub fn new(runner: Runner, hidden_size: usize) -> Self {
        let (flights, spare_readbacks, last_picks, serial, words) = Default::default();
        Self { runner, hidden_size, flights, spare_readbacks, last_picks, serial, words }
    }

    /// The step is admitted, and its blocks have memory.
    pub fn submit(&mut self, step: &Step, caches: &[Cache]) -> Result<()> {
        self.end_waiting_step()?;
        self.serial = self.serial.wrapping_add(1);
        let load = self.upload(step)?;
        let mut picks = step.entries.iter().flat_map(|entry| entry.picks());
        let waits = !self.flights.is_empty() && picks.any(|pick| pick.mask().is_some());
        let (gpu, bytes) = (self.runner.gpu.clone(), self.results(step, &load).1 + 4);
        let readback = self.spare_readbacks.pop().filter(|own| own.size() >= bytes as u64);
        let readback = readback.map_or_else(|| gpu.readback(bytes), Ok)?;
        let mut flight =
            Flight { step: step.clone(), serial: self.serial, load, readback, ending: None };
        let submitted = gpu.submit(|encoder| {
            self.runner.record(encoder, 0..self.runner.design.ending, (&flight.load, caches));
            if waits { Ok(()) } else { self.record_ending(encoder, &flight) }
        })?;
        flight.ending = (!waits).then_some(submitted);
        self.flights.push_back(flight);
        let ends = step.entries.iter().scan(0, |end, entry| {
            *end += entry.picks().len();
            Some(end.saturating_sub(1))
        });
        self.last_picks = ends.collect();
        Ok(())
    }

    pub fn wait(&mut self) -> Result<Vec<Outcome>> {
        if self.flights.len() == 1 {
            self.end_waiting_step()?;
        }
        let Some(Flight { step, serial, load, readback, ending: Some(ending) }) =
            self.flights.pop_front()
        else {
            return Err(Error::invalid("no step is in flight"));
        };
        let bytes = self.results(&step, &load).1 + 4;
        let words: Vec<u32> =
            self.runner.gpu.read((&readback, bytes), ending, bytemuck::pod_collect_to_vec)?;
        // wgpu takes a submission that Metal has aborted for one that is done.
        if words.last() != Some(&serial) {
            return Err(failure("it did not finish a step"));
        }
        self.spare_readbacks.push(readback);
        Ok(self.outcomes(&step, &words))
    }

    fn end_waiting_step(&mut self) -> Result<()> {
        let Some(mut flight) = self.flights.pop_back_if(|own| own.ending.is_none()) else {
            return Ok(());
        };
        // Its body has run, so it cannot be taken back.
        let ending = self.runner.gpu.clone().submit(|encoder| self.record_ending(encoder, &flight));
        flight.ending = Some(ending.map_err(|error| Error::device(error.to_string()))?);
        self.flights.push_back(flight);
        Ok(())
    }

    fn upload(&mut self, step: &Step) -> Result<Load> {
        let design = self.runner.design.clone();
        design.layout.fill(step, self.serial, &self.last_picks, &mut self.words);
        self.runner.upload(Held::Step, &self.words)?;
        self.words.clear();
        for entry in &step.entries {
            let Input::Hidden(rows) = &entry.input else { continue };
            for row in rows {
                self.words.extend(row.iter().map(|value| value.to_bits()));
                self.words.resize(self.words.len().next_multiple_of(4), 0);
            }
        }
        if !self.words.is_empty() {
            self.runner.upload(Held::Rows(Buffer::Hidden), &self.words)?;
        }
        let mut attention = vec![Default::default(); design.variants.len()];
        for (group, variant) in design.variants.iter().enumerate() {
            let Some(variant) = variant else { continue };
            let plan = Plan::new(variant, &batch(step, group));
            self.runner.upload(Held::Plan(group), &plan.words)?;
            attention[group] = plan.grids;
        }
        Ok(Load {
            rows: step.rows(),
            entries: step.entries.len(),
            picks: step.picks(),
            is_chained: step.entries.iter().any(|own| matches!(own.input, Input::Sampled { .. })),
            attention,
        })
    }

    fn record_ending(&mut self, encoder: &mut CommandEncoder, flight: &Flight) -> Result<()> {
        let Flight { step, load, readback, .. } = flight;
        let design = self.runner.design.clone();
        if load.picks > 0 {
            fill_picks(step, &design.layout, &mut self.words);
            self.runner.upload(Held::Picks, &self.words)?;
        }
        self.runner.record(encoder, design.ending..design.launches.len(), (load, &[]));
        let (held, bytes) = self.results(step, load);
        encoder.copy_buffer_to_buffer(self.runner.buffer(held), 0, readback, 0, bytes as u64);
        let (words, serial) = (self.runner.buffer(Held::Step), 4 * SERIAL_AT as u64);
        encoder.copy_buffer_to_buffer(words, serial, readback, bytes as u64, 4);
        Ok(())
    }

    /// What is read back, and how many bytes of it. A program gives only one kind of output.
    fn results(&self, step: &Step, load: &Load) -> (Held, usize) {
        let gives = |output| step.entries.iter().any(|entry| entry.output == output);
        if gives(Output::Hidden) {
            (Held::Rows(Buffer::Hidden), 4 * load.rows * self.runner.design.stride(Buffer::Hidden))
        } else if gives(Output::Pooled) {
            (Held::Results, 4 * load.entries * self.hidden_size)
        } else {
            (Held::Results, 4 * load.picks * RESULT_WORDS)
        }
    }

    fn outcomes(&self, step: &Step, words: &[u32]) -> Vec<Outcome> {
        let stride = self.runner.design.stride(Buffer::Hidden);
        let vector =
            |start: usize| bytemuck::cast_slice(&words[start..][..self.hidden_size]).to_vec();
        let mut results = words.chunks(RESULT_WORDS);
        let outcome = |(index, (entry, rows)): (usize, (&Entry, Range<usize>))| match &entry.output
        {
            Output::Picks(picks) => {
                let pairs = picks.iter().zip(&mut results);
                Outcome::of_picks(pairs.map(|(pick, words)| read_result(pick, words)))
            }
            Output::Hidden => Outcome::Hidden(rows.map(|row| vector(row * stride)).collect()),
            Output::Pooled => Outcome::of_pooled(vector(index * self.hidden_size)),
        };
        step.entries_with_rows().enumerate().map(outcome).collect()
    }
}

fn batch(step: &Step, group: usize) -> Batch {
    let mut tables = Vec::new();
    let sequences = step.sequences(group, |table| {
        tables.extend(table);
        tables.len() - table.len()
    });
    Batch { sequences, tables, ..Batch::default() }
}
