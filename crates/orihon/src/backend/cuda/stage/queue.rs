//! Steps in flight on one stream: their uploads, their graphs and their results.
//!
//! A step with masks stops before its head. So the card computes its layers while the host learns
//! the tokens of the step before, and works out the masks from them.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use super::cache::Cache;
use super::head::{Head, PickedRecord};
use super::kernel::Kernels;
use super::pipeline::{Pipeline, Plan};
use super::upload::Upload;
use super::weights::Weights;
use crate::device::cuda::{DeviceBuffer, Event, Gpu, Graph, PinnedBuffer, Stream};
use crate::ops::{Buffer, Entry, Input, Limits, Mask, Outcome, Output, Pick, Step};
use crate::{Error, Result};

const FIRST_UPLOAD_BYTES: usize = 1 << 20;

/// Its owner waits for the stream before dropping it.
pub struct Queue {
    gpu: Gpu,
    graphs: HashMap<Plan, Graph>,
    pipeline: Pipeline,
    hidden_size: usize,
    upload: Upload,
    uploaded: DeviceBuffer,
    idle: Vec<Transfer>,
    in_flight: VecDeque<(Transfer, Vec<Expected>)>,
    /// Of the newest step in flight.
    held_head: Option<HeldHead>,
}

struct HeldHead {
    plan: Plan,
    masks: Vec<Mask>,
    /// Where the masks go, in `outgoing` and in `uploaded`.
    place: Range<usize>,
    result_bytes: usize,
}

/// The host's side of one step's copies.
struct Transfer {
    outgoing: PinnedBuffer,
    /// Picks, pooled vectors or hidden states, as the program ends.
    incoming: PinnedBuffer,
    done: Event,
}

/// What to read for one entry.
struct Expected {
    /// Its rows of f32 among those that come back, whether it wants them or not.
    rows: usize,
    wanted: Wanted,
}

enum Wanted {
    /// For each, its number of logprobs.
    Picks(Vec<Option<usize>>),
    Hidden,
    Pooled,
}

impl Queue {
    pub fn new(gpu: &Gpu, pipeline: Pipeline, hidden_size: usize, limits: Limits) -> Result<Self> {
        let most_bytes = match (&pipeline.head, &pipeline.pool) {
            (Some(head), _) => head.results.bytes(),
            (_, Some(pool)) => pool.vectors.bytes(),
            _ => limits.step_rows * 4 * hidden_size,
        };
        let transfer = |_| {
            Ok(Transfer {
                outgoing: PinnedBuffer::new(gpu, FIRST_UPLOAD_BYTES)?,
                incoming: PinnedBuffer::new(gpu, most_bytes)?,
                done: Event::new(gpu)?,
            })
        };
        Ok(Self {
            gpu: gpu.clone(),
            graphs: HashMap::new(),
            pipeline,
            hidden_size,
            upload: Upload::default(),
            uploaded: DeviceBuffer::new(gpu, FIRST_UPLOAD_BYTES)?,
            idle: (0..limits.steps_in_flight).map(transfer).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            held_head: None,
        })
    }

    /// # Safety
    /// The step is admitted, and its blocks are committed. It is always the same stream.
    pub unsafe fn submit(
        &mut self,
        stream: &Stream,
        kernels: &Kernels,
        step: &Step,
        weights: &mut Weights,
        caches: &mut [Cache],
    ) -> Result<()> {
        self.release_head(stream)?;
        let mut transfer =
            self.idle.pop().ok_or_else(|| Error::invalid("too many steps are in flight"))?;
        let plan = self.pipeline.plan(step, &mut self.upload);
        let picks = step.entries.iter().flat_map(Entry::picks);
        let masks = Vec::from_iter(picks.filter_map(Pick::mask).cloned());
        let started =
            self.send(stream, step, masks.len(), &mut transfer.outgoing).and_then(|place| {
                weights.fetch(&self.gpu, kernels)?;
                // SAFETY: the caller's promise, and the step's upload is ahead in the stream.
                unsafe { self.launch(stream, &plan, weights, caches) }?;
                let result_bytes = self.result_bytes(step);
                if masks.is_empty() {
                    return receive(&self.pipeline, stream, result_bytes, &mut transfer);
                }
                self.held_head = Some(HeldHead { plan, masks, place, result_bytes });
                Ok(())
            });
        if let Err(error) = started {
            // A copy may still be reading its buffers.
            let settled = stream.synchronise();
            self.idle.push(transfer);
            return settled.and(Err(error));
        }
        let vocabulary = self.pipeline.head.as_ref().map_or(0, |head| head.vocabulary);
        let logprobs = |pick: &Pick| pick.logprobs.map(|count| count.min(vocabulary));
        let expected = step.entries.iter().map(|entry| Expected {
            rows: self.returned_rows(entry),
            wanted: match &entry.output {
                Output::Picks(picks) => Wanted::Picks(picks.iter().map(logprobs).collect()),
                Output::Hidden => Wanted::Hidden,
                Output::Pooled => Wanted::Pooled,
            },
        });
        self.in_flight.push_back((transfer, expected.collect()));
        Ok(())
    }

    pub fn wait(&mut self, stream: &Stream) -> Result<Vec<Outcome>> {
        if self.in_flight.len() == 1 {
            self.release_head(stream)?;
        }
        let (transfer, expected) =
            self.in_flight.pop_front().ok_or_else(|| Error::invalid("no step is in flight"))?;
        let outcomes =
            transfer.done.wait().map(|()| self.read(transfer.incoming.bytes(), &expected));
        self.idle.push(transfer);
        outcomes
    }

    fn release_head(&mut self, stream: &Stream) -> Result<()> {
        let (Some(held), Some(head), Some((transfer, _))) =
            (self.held_head.take(), &self.pipeline.head, self.in_flight.back_mut())
        else {
            return Ok(());
        };
        let (start, staged) = (self.uploaded.address(), transfer.outgoing.bytes_mut());
        let (masks, staged) = (start + held.place.start as u64, &mut staged[held.place]);
        head.write_masks(&held.masks, staged);
        // SAFETY: `send` left room in both buffers, `outgoing` rests until the step ends, and no
        // other step has been sent since.
        let launched = unsafe {
            stream
                .upload(masks, staged)
                .and_then(|()| self.pipeline.launch_head(stream, (start, &held.plan), masks))
        };
        // A step that is half done cannot be taken back, whatever it lacked.
        launched
            .and_then(|()| receive(&self.pipeline, stream, held.result_bytes, transfer))
            .map_err(|error| Error::device(error.to_string()))
    }

    /// # Safety
    /// As for [`Pipeline::launch`].
    unsafe fn launch(
        &mut self,
        stream: &Stream,
        plan: &Plan,
        weights: &mut Weights,
        caches: &mut [Cache],
    ) -> Result<()> {
        if let Some(graph) = self.graphs.get(plan) {
            // SAFETY: a graph replays only the launches of an equal plan, at the same addresses.
            return unsafe { stream.replay(graph) };
        }
        let described = (self.uploaded.address(), plan);
        // SAFETY: the caller's promise.
        let mut launch = || unsafe { self.pipeline.launch(stream, described, weights, caches) };
        // Running it first lets cuBLASLt plan and load, leaves no weights to wait for, and hides
        // the capture's time.
        launch()?;
        if plan.recurs {
            // The step is on its way, and only later ones would be slower without the graph.
            let graph = stream.capture(launch).inspect_err(|error| tracing::warn!("{error}"));
            self.graphs.extend(graph.ok().map(|graph| (plan.clone(), graph)));
        }
        Ok(())
    }

    fn returned_rows(&self, entry: &Entry) -> usize {
        match (&self.pipeline.head, &self.pipeline.pool) {
            (Some(_), _) => 0,
            (_, Some(_)) => 1,
            _ => entry.rows(),
        }
    }

    fn result_bytes(&self, step: &Step) -> usize {
        let rows: usize = step.entries.iter().map(|entry| self.returned_rows(entry)).sum();
        step.picks() * size_of::<PickedRecord>() + rows * 4 * self.hidden_size
    }

    /// Starts to copy the upload, and any hidden states that the step brings. Returns the room
    /// that it leaves for so many masks.
    fn send(
        &mut self,
        stream: &Stream,
        step: &Step,
        masks: usize,
        outgoing: &mut PinnedBuffer,
    ) -> Result<Range<usize>> {
        let hidden = step.entries.iter().flat_map(|entry| match &entry.input {
            Input::Hidden(rows) => &rows[..],
            _ => &[],
        });
        let (bytes, row_bytes) = (self.upload.bytes(), 4 * self.hidden_size);
        let mask_bytes = self.pipeline.head.as_ref().map_or(0, Head::mask_bytes);
        let room = bytes..bytes + masks * mask_bytes;
        let total = room.end + hidden.clone().count() * row_bytes;
        if outgoing.bytes().len() < total {
            *outgoing = PinnedBuffer::new(&self.gpu, 2 * total)?;
        }
        if self.uploaded.bytes() < room.end {
            stream.synchronise()?;
            self.graphs.clear();
            self.uploaded = DeviceBuffer::new(&self.gpu, 2 * room.end)?;
        }
        let (description, states) = outgoing.bytes_mut()[..total].split_at_mut(room.end);
        let description = &mut description[..bytes];
        self.upload.write(description);
        for (to, row) in states.chunks_exact_mut(row_bytes).zip(hidden) {
            to.copy_from_slice(bytemuck::cast_slice(row));
        }
        // SAFETY: the destinations are large enough, and `outgoing` rests until the step ends.
        unsafe {
            stream.upload(self.uploaded.address(), description)?;
            if !states.is_empty() {
                stream.upload(self.pipeline.buffers.of(Buffer::Hidden), states)?;
            }
        }
        Ok(room)
    }

    fn read(&self, incoming: &[u8], expected: &[Expected]) -> Vec<Outcome> {
        let mut records = incoming
            .chunks_exact(size_of::<PickedRecord>())
            .map(bytemuck::from_bytes::<PickedRecord>);
        let mut states = incoming
            .chunks_exact(4 * self.hidden_size)
            .map(|row| bytemuck::cast_slice(row).to_vec());
        let outcome = |Expected { rows, wanted }: &Expected| {
            let own = Vec::from_iter(states.by_ref().take(*rows));
            match wanted {
                Wanted::Picks(picks) => Outcome::of_picks(
                    picks
                        .iter()
                        .zip(records.by_ref())
                        .map(|(logprobs, record)| record.read(*logprobs)),
                ),
                Wanted::Hidden => Outcome::Hidden(own),
                Wanted::Pooled => Outcome::of_pooled(own.concat()),
            }
        };
        expected.iter().map(outcome).collect()
    }
}

/// Starts to copy a step's results.
fn receive(
    pipeline: &Pipeline,
    stream: &Stream,
    bytes: usize,
    transfer: &mut Transfer,
) -> Result<()> {
    let from = match (&pipeline.head, &pipeline.pool) {
        (Some(head), _) => head.results.address(),
        (_, Some(pool)) => pool.vectors.address(),
        _ => pipeline.buffers.of(Buffer::Hidden),
    };
    // SAFETY: both buffers hold a whole step, and `incoming` is read only after `done`.
    unsafe { stream.download(from, &mut transfer.incoming.bytes_mut()[..bytes]) }?;
    stream.record(&transfer.done)
}
