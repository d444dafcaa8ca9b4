//! The end of a program: picked tokens, or pooled vectors.

use std::f32::consts::LOG2_E;

use super::design::{Design, Held};
use super::inputs::{ENTRIES_AT, Layout, MAX_ROUNDS, STEP_ENTRIES};
use super::layers::THREADS;
use super::product::{Ending, Operand, Product, Rows};
use crate::backend::wgpu::call::{Call, NONE};
use crate::ops::{
    Draw, Epilogue, Head, Input, Lookup, MAX_TOP_LOGPROBS, Pick, Picked, Pool, Pooling, Selection,
    Step,
};

/// Logits are large, so no more rows than this have them at a time.
pub const LOGIT_ROWS: usize = 64;
/// A pick's record, as in `sample.wgsl`.
pub const PICK_WORDS: usize = 16;
/// The token, whether the logits were finite, the logprob, and the likeliest tokens with theirs.
pub const RESULT_WORDS: usize = 3 + 2 * MAX_TOP_LOGPROBS;
const FULL_WEIGHT: f32 = (1u32 << 31) as f32;

impl Design {
    pub fn head(&mut self, head: &Head) {
        let (width, rounds) = (head.weight.rows, self.setting.rows.div_ceil(LOGIT_ROWS));
        assert!(rounds <= MAX_ROUNDS);
        let rows = LOGIT_ROWS.min(self.setting.rows);
        let logits = Operand::new(self.need(Held::Logits, rows * width), width);
        self.need(Held::Chances, rows * head.vocabulary);
        self.need(Held::Picks, self.setting.rows * PICK_WORDS);
        self.need(Held::Results, self.setting.rows * RESULT_WORDS);
        for round in 0..rounds {
            let (rows, hidden) = (Rows::Picked(round), (self.hidden(), head.weight.columns));
            let normed = self.normed(rows, hidden, (Some(&head.norm), None));
            let product = Product {
                ending: head.softcap.map_or(Ending::Of(Epilogue::Store), Ending::Softcap),
                ..Product::new(
                    rows,
                    [normed, logits],
                    self.stack(std::slice::from_ref(&head.weight)),
                )
            };
            self.multiply(product);
            let files = [include_str!("sample.wgsl"), include_str!("weigh.wgsl")];
            let call = Call::new("sample", &files, THREADS)
                .constant("PICK_WORDS", PICK_WORDS)
                .constant("RESULT_WORDS", RESULT_WORDS)
                .numbers([("width", width), ("vocabulary", head.vocabulary)])
                .numbers([("first_pick", round * LOGIT_ROWS)])
                .bind([("logits", logits.held), ("chances", Held::Chances), ("picks", Held::Picks)])
                .bind([("step_words", Held::Step), ("results", Held::Results)]);
            self.launch(call, move |load| [rows.count(load), 1, 1]);
        }
    }

    pub fn pool(&mut self, pool: &Pool, width: usize) {
        let input = match &pool.norm {
            Some(norm) => self.normed(Rows::Step, (self.hidden(), width), (Some(norm), None)),
            None => self.hidden(),
        };
        let pooling = match pool.pooling {
            Pooling::First => 0,
            Pooling::Last => 1,
            Pooling::Mean => 2,
            Pooling::Highest => 3,
        };
        let call = Call::new("pool", &[include_str!("pool.wgsl")], THREADS)
            .numbers([("entries_at", ENTRIES_AT), ("entry_words", self.layout.entry_words())])
            .numbers([("width", width), ("stride", input.stride), ("pooling", pooling)])
            .bind([("input", input.held), ("step_words", Held::Step)])
            .bind([("results", self.need(Held::Results, STEP_ENTRIES * width))]);
        self.launch(call, move |load| [load.entries, width.div_ceil(THREADS), 1]);
    }
}

/// How many of a step's `picks` fall in one round of the head.
pub fn picks_in_round(picks: usize, round: usize) -> usize {
    picks.saturating_sub(round * LOGIT_ROWS).min(LOGIT_ROWS)
}

/// A record for each pick, and then the adjustments and masks that those point to. It reads the masks.
pub fn fill_picks(step: &Step, layout: &Layout, words: &mut Vec<u32>) {
    let count = step.picks();
    words.clear();
    words.resize(count * PICK_WORDS, 0);
    let picks = step.entries_with_rows().flat_map(|(entry, rows)| {
        let token_at = layout.lookup_at(Lookup::Token) + rows.start * layout.row_words();
        let sampled_at = matches!(entry.input, Input::Sampled { .. }).then_some(token_at as u32);
        let placed = (rows.end - entry.picks().len()..).zip(entry.picks());
        placed.map(move |(row, pick)| (row, pick, sampled_at.unwrap_or(NONE)))
    });
    for (index, (row, pick, sampled_at)) in picks.enumerate() {
        let (given, draw) = match &pick.selection {
            Selection::Given(token) => (*token, [0; 12]),
            Selection::Draw(draw) => (NONE, add_draw(draw, words)),
        };
        let start =
            [row as u32, given, pick.logprobs.map_or(NONE, |count| count as u32), sampled_at];
        words[index * PICK_WORDS..][..PICK_WORDS].copy_from_slice(&[&start[..], &draw].concat());
    }
}

fn add_draw(
    Draw { sampling, uniform, adjustments, mask }: &Draw,
    words: &mut Vec<u32>,
) -> [u32; 12] {
    let adjustments_at = words.len() as u32;
    words.extend(adjustments.iter().flat_map(|own| own.words()));
    let mask_at = words.len() as u32;
    words.extend(mask.iter().flat_map(|mask| &mask.read().bits));
    let is_greedy = sampling.temperature == 0.0;
    let scale = if is_greedy { 0.0 } else { (LOG2_E / sampling.temperature).min(f32::MAX) };
    [
        scale.to_bits(),
        sampling.top_k,
        // A share of 1 saturates to `NONE`.
        (f64::from(sampling.top_p) * 2f64.powi(32)) as u32,
        (sampling.min_p * FULL_WEIGHT) as u32,
        *uniform,
        sampling.repetition_penalty.to_bits(),
        sampling.frequency_penalty.to_bits(),
        sampling.presence_penalty.to_bits(),
        adjustments_at,
        adjustments.len() as u32,
        mask_at,
        words.len() as u32 - mask_at,
    ]
}

/// `None` if the logits were not finite.
pub fn read_result(pick: &Pick, words: &[u32]) -> Option<Picked> {
    let pairs = words[3..].as_chunks().0.iter().take(pick.logprobs.unwrap_or(0));
    let listed = pairs.filter(|[token, _]| *token != NONE);
    (words[1] != 0).then(|| Picked {
        token: words[0],
        logprob: pick.logprobs.map(|_| f32::from_bits(words[2])),
        top: listed.map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect(),
    })
}
