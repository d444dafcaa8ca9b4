//! From hidden states to picked tokens, all on the device.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::buffers::{self, Buffers, STEP_ROWS};
use super::design::Loading;
use super::kernel::{Kernel, Spec};
use super::linear::{Outline, Product};
use super::multiplier::Multiplier;
use super::preparation::Rows;
use super::upload::{Upload, Uploaded};
use crate::Result;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer, Input, MAX_TOP_LOGPROBS, Mask, Pick, Picked, Selection, Step};

/// Logits are large, so no more rows than this have them at a time.
const LOGIT_ROWS: usize = 256;

/// As `Pick` in `sample.cu`. All zeros is padding.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct PickRecord {
    kind: i32,
    given: u32,
    uniform: u32,
    logprobs: i32,
    entry: i32,
    sampled_row: i32,
    adjustments: i32,
    adjustment_count: i32,
    mask: i32,
    top_k: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
}

/// As `Picked` in `sample.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PickedRecord {
    finite: u32,
    token: u32,
    logprob: f32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

#[repr(C)]
struct Arguments {
    picks: Address,
    lists: Address,
    masks: Address,
    tokens: Address,
    logits: Address,
    changed: Address,
    undecided: Address,
    results: Address,
    sampled: Address,
    stride: i32,
    width: i32,
    vocabulary: i32,
    softcap: f32,
}

pub struct Head {
    product: Product,
    /// The logits in a row, without and with padding.
    width: usize,
    stride: usize,
    pub vocabulary: usize,
    softcap: Option<f32>,
    kernel: Arc<Kernel>,
    /// The logits, and the sampler's two rows of scratch for each.
    rows: [DeviceBuffer; 3],
    pub results: DeviceBuffer,
}

/// Where a step's picks are in its upload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Picks {
    rows: usize,
    records: usize,
    /// With padding.
    count: usize,
    pub have_masks: bool,
}

pub fn spec() -> Spec {
    Spec::new(&[include_str!("sample.cu")], "sample", 1024).define("MAX_TOP", MAX_TOP_LOGPROBS)
}

fn stride(head: &ops::Head) -> usize {
    head.weight.rows.next_multiple_of(64)
}

impl Head {
    pub fn bytes(head: &ops::Head) -> usize {
        3 * 4 * LOGIT_ROWS * stride(head) + STEP_ROWS * size_of::<PickedRecord>()
    }

    pub fn new(loading: Loading, head: &ops::Head) -> Result<Self> {
        Ok(Self {
            product: Product::new(loading, Outline::of_head(loading.design, head))?,
            width: head.weight.rows,
            stride: stride(head),
            vocabulary: head.vocabulary,
            softcap: head.softcap,
            kernel: loading.kernels.get(&spec()),
            rows: loading.buffers([4 * LOGIT_ROWS * stride(head); 3])?,
            results: loading.stream.buffer_of(&vec![PickedRecord::zeroed(); STEP_ROWS])?,
        })
    }

    pub fn mask_bytes(&self) -> usize {
        4 * self.vocabulary.div_ceil(32)
    }

    /// Waits for those that are still being worked out.
    pub fn write_masks(&self, masks: &[Mask], to: &mut [u8]) {
        for (mask, to) in masks.iter().zip(to.chunks_exact_mut(self.mask_bytes())) {
            let allowed = mask.read();
            for (index, word) in to.as_chunks_mut().0.iter_mut().enumerate() {
                *word = allowed.word(index).to_ne_bytes();
            }
        }
    }

    /// # Safety
    /// `upload` holds what [`plan`] made of an admitted step, and `masks` what
    /// [`write_masks`](Self::write_masks) made of its masks.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        (multiplier, buffers): (&mut Multiplier, &Buffers),
        (upload, masks): (Uploaded, Address),
        picks: Picks,
    ) -> Result<()> {
        let [logits, changed, undecided] = self.rows.each_ref().map(DeviceBuffer::address);
        for first in (0..picks.count).step_by(LOGIT_ROWS) {
            let rows = LOGIT_ROWS.min(picks.count - first);
            let arguments = Arguments {
                picks: upload.records(picks.records + first * size_of::<PickRecord>()),
                lists: upload.lists(),
                masks,
                tokens: buffers.tokens.address(),
                logits,
                changed,
                undecided,
                results: self.results.address() + (first * size_of::<PickedRecord>()) as u64,
                sampled: buffers.sampled.address(),
                stride: self.stride as i32,
                width: self.width as i32,
                vocabulary: self.vocabulary as i32,
                softcap: self.softcap.unwrap_or(0.0),
            };
            let mut results = self.product.results(logits, rows);
            results.stride = 4 * self.stride as u64;
            let numbers = upload.records(picks.rows + 4 * first);
            let input = Rows { numbers, ..Rows::first(buffers.of(Buffer::Hidden), rows) };
            // SAFETY: the caller's promise, and the buffers have `LOGIT_ROWS` rows.
            unsafe {
                multiplier.multiply(stream, buffers, &self.product, input, results)?;
                self.kernel.launch(stream, [rows, 1], &arguments)?;
            }
        }
        Ok(())
    }
}

pub fn plan(step: &Step, upload: &mut Upload) -> Picks {
    let (mut rows, mut records, mut masks) = (Vec::new(), Vec::new(), 0);
    for (index, (entry, own)) in step.entries_with_rows().enumerate() {
        for (row, pick) in (own.end - entry.picks().len()..).zip(entry.picks()) {
            let sampled_row = if let Input::Sampled { .. } = entry.input { row as i32 } else { -1 };
            let entry = if row + 1 == own.end { index as i32 } else { -1 };
            rows.push(row as u32);
            let mask = pick.mask().map_or(-1, |_| masks);
            masks += i32::from(mask >= 0);
            records.push(PickRecord { entry, mask, ..record(pick, sampled_row, upload) });
        }
    }
    let count = buffers::bucket(records.len());
    rows.resize(count, 0);
    records.resize(count, PickRecord::default());
    Picks { rows: upload.place(rows), records: upload.place(records), count, have_masks: masks > 0 }
}

fn record(pick: &Pick, sampled_row: i32, upload: &mut Upload) -> PickRecord {
    let logprobs = pick.logprobs.map_or(-1, |count| count as i32);
    let draw = match &pick.selection {
        Selection::Given(given) => {
            return PickRecord { kind: 1, given: *given, logprobs, ..PickRecord::default() };
        }
        Selection::Draw(draw) => draw,
    };
    let adjustments: Vec<_> = draw.adjustments.iter().map(ops::Adjustment::words).collect();
    PickRecord {
        kind: 2,
        uniform: draw.uniform,
        logprobs,
        sampled_row: if draw.sampling.has_penalties() { sampled_row } else { -1 },
        adjustments: upload.append(&adjustments) as i32,
        adjustment_count: adjustments.len() as i32,
        top_k: draw.sampling.top_k,
        temperature: draw.sampling.temperature,
        top_p: draw.sampling.top_p,
        min_p: draw.sampling.min_p,
        repetition_penalty: draw.sampling.repetition_penalty,
        frequency_penalty: draw.sampling.frequency_penalty,
        presence_penalty: draw.sampling.presence_penalty,
        ..PickRecord::default()
    }
}

impl PickedRecord {
    /// `logprobs` is the number of alternatives that the kernel wrote, if it wrote any logprobs.
    pub fn read(&self, logprobs: Option<usize>) -> Option<Picked> {
        let top = self.top_tokens.into_iter().zip(self.top_logprobs).take(logprobs.unwrap_or(0));
        let logprob = logprobs.map(|_| self.logprob);
        (self.finite != 0).then(|| Picked { token: self.token, logprob, top: top.collect() })
    }
}
