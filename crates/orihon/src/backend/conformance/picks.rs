//! The cases for the head: logprobs, draws, and tokens that pass from one step to the next.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::programs::Maker;
use super::reference::{self, Matrix};
use super::rig::Rig;
use super::{Failure, Run, Verdict, within, worst};
use crate::backend::Backend;
use crate::ops::{
    Adjustment, Allowed, Draw, Element, Embed, Entry, Head, Input, Lookup, Mask, Norm, Op, Outcome,
    Output, Pick, Picked, Sampling, Selection, Step, random,
};

/// A row with a single value normalises to exactly 8, so logits are exact in every format, and what
/// is left to differ is the sampler alone. They have many ties, too.
const WIDTH: usize = 64;

pub fn check(backend: &dyn Backend, run: Run) {
    for vocabulary in [403, 50_021] {
        run(format!("logprobs, {vocabulary} tokens"), &|| logprobs(backend, vocabulary));
        run(format!("draws, {vocabulary} tokens"), &|| draws(backend, vocabulary));
    }
    run("logits that are not finite".into(), &|| not_finite(backend));
    run("a sampled token as the next input".into(), &|| chained(backend));
    run("masks that follow from the step before".into(), &|| late_masks(backend));
}

fn head(maker: &mut Maker, vocabulary: usize) -> Head {
    let weight = maker.tensor(vocabulary + vocabulary / 8, WIDTH, 0.3);
    Head { norm: Norm::rms(vec![1.0; WIDTH], 0.0), weight, softcap: None, vocabulary }
}

/// A stage that is only a head, and the logits of each of its [`unit`] rows.
fn bare_head(backend: &dyn Backend, vocabulary: usize) -> Result<(Rig, Matrix), Failure> {
    let mut maker = Maker::new(Element::Bf16, WIDTH);
    let head = head(&mut maker, vocabulary);
    let weight = reference::matrix(&head.weight)?;
    let logits = (0..WIDTH).map(|column| weight.iter().map(|row| 8.0 * row[column]).collect());
    maker.program.ops.push(Op::Head(head));
    Ok((Rig::new(backend, &maker.program, None)?, logits.collect()))
}

/// A stage that is only an embedding, and a head with the same weights.
fn tied_head(backend: &dyn Backend) -> Result<(Rig, Head), Failure> {
    let mut maker = Maker::new(Element::F16, WIDTH);
    let head = head(&mut maker, 403);
    let embed = Embed::new(head.weight.clone(), Lookup::Token);
    maker.program.ops = vec![Op::Embed(embed), Op::Head(head.clone())];
    Ok((Rig::new(backend, &maker.program, None)?, head))
}

fn unit(index: usize) -> Vec<f32> {
    (0..WIDTH).map(|column| f32::from(column == index % WIDTH)).collect()
}

fn entry(input: Input, picks: Vec<Pick>) -> Entry {
    Entry::new(0, input, Vec::new(), Output::Picks(picks))
}

fn picked(outcomes: Vec<Outcome>, count: usize) -> Result<Vec<Picked>, Failure> {
    let picks = |outcome| if let Outcome::Picks(picks) = outcome { picks } else { Vec::new() };
    let all: Vec<_> = outcomes.into_iter().flat_map(picks).collect();
    if all.len() == count {
        Ok(all)
    } else {
        Err(Failure(format!("{} of {count} picks", all.len())))
    }
}

fn logprobs(backend: &dyn Backend, vocabulary: usize) -> Verdict {
    const SKIPPED: usize = 3;
    const PICKS: usize = 150;
    let (mut rig, logits) = bare_head(backend, vocabulary)?;
    let token = |index: usize| index * 7919 % vocabulary;
    let pick = |i| Pick { selection: Selection::Given(token(i) as u32), logprobs: Some(i % 21) };
    let rows = Input::Hidden((0..SKIPPED + PICKS).map(unit).collect());
    let results = picked(rig.step(vec![entry(rows, (0..PICKS).map(pick).collect())])?, PICKS)?;
    let mut errors = Vec::new();
    for (index, got) in results.iter().enumerate() {
        let expected = reference::log_softmax(&logits[(SKIPPED + index) % WIDTH]);
        let mut ranked: Vec<_> = (0..vocabulary).collect();
        ranked.select_nth_unstable_by(21, |&a, &b| {
            expected[b].total_cmp(&expected[a]).then(a.cmp(&b))
        });
        ranked[..21].sort_by(|&a, &b| expected[b].total_cmp(&expected[a]).then(a.cmp(&b)));
        let listed: Vec<_> = got.top.iter().map(|(token, _)| *token as usize).collect();
        if got.token as usize != token(index) || listed != ranked[..index % 21] {
            return Err(Failure(format!("pick {index} is {got:?}")));
        }
        let all = got.top.iter().copied().chain([(got.token, got.logprob.unwrap_or(f32::NAN))]);
        errors.extend(
            all.map(|(token, logprob)| (f64::from(logprob) - expected[token as usize]).abs()),
        );
    }
    within(worst(errors), 1e-5)
}

/// Every setting in turn takes some value, or the one that switches it off.
fn random_draw(seed: u64, logits: &[f64]) -> Draw {
    let one_of = |slot, values: &[f32]| values[random::bits(seed, slot) as usize % values.len()];
    let sampling = Sampling {
        temperature: one_of(0, &[0.0, 1e-30, 0.3, 0.7, 1.0, 1.0, 1.9]),
        top_k: one_of(1, &[0.0, 0.0, 0.0, 1.0, 5.0, 40.0, 1e6]) as u32,
        top_p: one_of(2, &[1.0, 1.0, 1.0, 0.0, 0.51, 0.9]),
        min_p: one_of(3, &[0.0, 0.0, 0.0, 0.05, 0.3]),
        repetition_penalty: one_of(4, &[1.0, 2.0, 0.5]),
        frequency_penalty: one_of(5, &[0.0, 0.5, -0.25]),
        presence_penalty: one_of(6, &[0.0, 1.5]),
    };
    // The likeliest tokens, since adjusting any others would rarely show.
    let highest = logits.iter().copied().fold(0.0, f64::max);
    let likely = (0..).zip(logits).filter(|(_, logit)| **logit > highest - 2.0);
    let adjust = |(token, _): (u32, _)| {
        let generated = one_of(10 + u64::from(token), &[0.0, 0.0, 1.0, 3.0]) as u32;
        let bias = one_of(1 << 20 | u64::from(token), &[0.0, 0.0, 1.0, -100.0]);
        Adjustment { token, bias, generated, seen: generated > 0 || token % 2 == 0 }
    };
    let adjustments =
        likely.map(adjust).take(if seed.is_multiple_of(2) { 2000 } else { 0 }).collect();
    // Half of the tokens, or as few as one.
    let words = logits.len() as u64 / 32;
    let bits = match seed % 6 {
        0 | 1 => (0..words).map(|word| random::bits(seed, 1 << 30 | word) as u32).collect(),
        2 => {
            (0..=seed % words).map(|word| u32::from(word == seed % words) << (seed % 32)).collect()
        }
        _ => Vec::new(),
    };
    let mask = (seed % 6 < 4).then(|| Mask::new(|| Allowed { bits, ending: None }.into()));
    Draw { sampling, uniform: random::bits(seed, 7) as u32, adjustments, mask }
}

/// How far the draw's random number lies outside the interval that belongs to `token`.
fn miss(draw: &Draw, logits: &[f64], token: u32) -> f64 {
    let (shares, token) = (reference::distribution(draw, logits), token as usize);
    let Some(share) = shares.get(token).filter(|&&share| share > 0.0) else { return f64::INFINITY };
    let past_start = f64::from(draw.uniform) / 2f64.powi(32) - shares[..token].iter().sum::<f64>();
    worst([-past_start, past_start - share])
}

fn draws(backend: &dyn Backend, vocabulary: usize) -> Verdict {
    let (mut rig, logits) = bare_head(backend, vocabulary)?;
    let mut misses = Vec::new();
    for round in 0..if vocabulary < 1000 { 16 } else { 2 } {
        let logits = |row: usize| &logits[row][..vocabulary];
        let draw = |row| random_draw((round * WIDTH + row) as u64, logits(row));
        let entries = (0..WIDTH).map(|row| {
            let pick = Pick { selection: Selection::Draw(draw(row)), logprobs: None };
            entry(Input::Hidden(vec![unit(row)]), vec![pick])
        });
        let results = picked(rig.step(entries.collect())?, WIDTH)?;
        misses.extend((0..WIDTH).map(|row| miss(&draw(row), logits(row), results[row].token)));
    }
    within(worst(misses), 2e-5)
}

fn greedy(adjustments: Vec<Adjustment>, frequency_penalty: f32) -> Vec<Pick> {
    let sampling = Sampling { temperature: 0.0, frequency_penalty, ..Sampling::default() };
    let selection = Selection::Draw(Draw { sampling, uniform: 0, adjustments, mask: None });
    vec![Pick { selection, logprobs: Some(0) }]
}

fn not_finite(backend: &dyn Backend) -> Verdict {
    let (mut rig, _) = bare_head(backend, 403)?;
    let rows = [unit(0), vec![f32::NAN; WIDTH], unit(1)];
    let entries = rows.map(|row| entry(Input::Hidden(vec![row]), greedy(Vec::new(), 0.0)));
    match &rig.step(entries.into())?[..] {
        [Outcome::Picks(_), Outcome::NotFinite, Outcome::Picks(_)] => Ok("reported".into()),
        other => Err(Failure(format!("{other:?}"))),
    }
}

/// With a tied head each token predicts itself by far, unless the penalty counts it.
fn chained(backend: &dyn Backend) -> Verdict {
    let (mut rig, head) = tied_head(backend)?;
    let logits = reference::logits(&head, &reference::matrix(&head.weight)?)?;
    let start = |tokens: &[u32]| entry(Input::Tokens(tokens.into()), greedy(Vec::new(), 0.0));
    let follow = |from, picks| entry(Input::Sampled { entry: from }, picks);
    let listed = vec![Adjustment { token: 30, ..Adjustment::default() }];
    let first = vec![start(&[1, 10]), start(&[20]), start(&[2, 3, 30])];
    let second = vec![
        follow(2, greedy(listed, 100.0)),
        follow(0, greedy(Vec::new(), 0.0)),
        follow(1, greedy(Vec::new(), 100.0)),
    ];
    rig.stage.submit(&Step { entries: first })?;
    rig.stage.submit(&Step { entries: second })?;
    let results = [picked(rig.stage.wait()?, 3)?, picked(rig.stage.wait()?, 3)?].concat();
    let inputs = [(10, true), (20, true), (30, true), (30, false), (10, true), (20, false)];
    let mut errors = Vec::new();
    for (got, (input, repeats)) in results.iter().zip(inputs) {
        if (got.token as usize == input) != repeats {
            return Err(Failure(format!("token {input} was followed by {}", got.token)));
        }
        let expected = reference::log_softmax(&logits[input])[got.token as usize];
        errors.push((got.logprob.map_or(f64::NAN, f64::from) - expected).abs());
    }
    // Logits reach 20, and the tolerance is relative.
    within(worst(errors), 20.0 * rig.tolerance())
}

/// Each step allows only the token after the last one that was waited for, with the queue full.
fn late_masks(backend: &dyn Backend) -> Verdict {
    const STEPS: u32 = 40;
    let (mut rig, last) = (tied_head(backend)?.0, Arc::new(AtomicU32::new(0)));
    let (depth, mut submitted) = (rig.stage.limits().steps_in_flight as u32, 0);
    for expected in 1..=STEPS {
        while submitted < STEPS.min(expected - 1 + depth) {
            let last = last.clone();
            let mask = Some(Mask::new(move || {
                let next = last.load(Ordering::Relaxed) + 1;
                let bits = (0..=next / 32).map(|word| u32::from(word == next / 32) << (next % 32));
                Allowed { bits: bits.collect(), ending: None }.into()
            }));
            let draw =
                Draw { sampling: Sampling::default(), uniform: 0, adjustments: Vec::new(), mask };
            let input =
                if submitted == 0 { Input::Tokens(vec![0]) } else { Input::Sampled { entry: 0 } };
            let pick = Pick { selection: Selection::Draw(draw), logprobs: None };
            rig.stage.submit(&Step { entries: vec![entry(input, vec![pick])] })?;
            submitted += 1;
        }
        let token = picked(rig.stage.wait()?, 1)?[0].token;
        if token != expected {
            return Err(Failure(format!("step {expected} gave {token}")));
        }
        last.store(token, Ordering::Relaxed);
    }
    Ok("followed".into())
}
