//! The scheduler against a fake stage.

mod fake;
mod groups;
mod guessing;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::ops::{
    Adjustment, Entry, Input, Manner, Output, Pick, Picked, Sampling, Selection, random,
};
use crate::testing::seeded;
use fake::{FakeGuide, FakeStage};

#[derive(Debug, Default, PartialEq)]
struct Transcript {
    scored: Vec<Picked>,
    generated: Vec<Picked>,
    finish: Option<Finish>,
}

struct Rig {
    scheduler: Scheduler,
    stage: FakeStage,
    transcripts: BTreeMap<JobId, Transcript>,
    cached: BTreeMap<JobId, usize>,
    /// What the draft knows: whole sequences. It answers from the first that fits.
    foresight: Vec<Vec<u32>>,
}

impl Rig {
    fn new(limits: Limits) -> Self {
        Self::guessing(limits, None)
    }

    fn guessing(limits: Limits, guessing: Option<Guessing>) -> Self {
        Self::of(PLAIN, limits, guessing)
    }

    /// Each group may have as many blocks as the first of `limits`, or else a hundred.
    fn of(groups: &[Keeping], limits: Limits, guessing: Option<Guessing>) -> Self {
        let most = Some(limits.blocks[0]).filter(|&blocks| blocks > 0).unwrap_or(100);
        let limits = Limits { blocks: Counts::same(groups.len(), most), ..limits };
        let (slots, last_picks, held, results, steps) = Default::default();
        let stage =
            FakeStage { limits, groups: groups.into(), slots, last_picks, held, results, steps };
        let (transcripts, cached, foresight) = Default::default();
        Self {
            scheduler: Scheduler::new(limits, groups, guessing),
            stage,
            transcripts,
            cached,
            foresight,
        }
    }

    /// One turn of the engine's loop. False when there was nothing to do.
    fn turn(&mut self) -> bool {
        let answer = |question: &Question| {
            let known = self.foresight.iter().find_map(|all| all.strip_prefix(question.tokens));
            known
                .unwrap_or_default()
                .iter()
                .chain([0].iter().cycle())
                .take(question.picks.len())
                .copied()
                .collect()
        };
        self.scheduler.guess(|questions| Ok(questions.iter().map(answer).collect())).unwrap();
        // Guesses take only blocks that a slab has to spare.
        let slab = if self.scheduler.guessing.is_some() { 3 } else { 1 };
        let mut grow = |want: Want, _| {
            Grant::Blocks(want.blocks.iter().map(|n| n.next_multiple_of(slab)).collect())
        };
        while let Some(step) = self.scheduler.next_step(true, &mut grow) {
            self.stage.submit(step);
        }
        self.stage.wait().map(|outcomes| self.deliver(outcomes)).is_some()
    }

    fn deliver(&mut self, outcomes: Vec<Outcome>) {
        self.scheduler.complete(outcomes, |id, update| {
            let transcript = self.transcripts.entry(id).or_default();
            assert_eq!(transcript.finish, None, "an update came after the end");
            transcript.scored.extend(update.scored);
            transcript.generated.extend(update.generated);
            transcript.finish = update.finish;
            self.cached.insert(id, update.cached_tokens);
        });
    }

    /// Takes memory away as another model would: that of prefixes, and of `preempted` jobs.
    fn squeeze(&mut self, preempted: usize, kept: usize) {
        while let Some(outcomes) = self.stage.wait() {
            self.deliver(outcomes);
        }
        (0..preempted).for_each(|_| _ = self.scheduler.preempt_youngest());
        self.scheduler.forget_down_to(Counts::same(self.stage.groups.len(), kept));
        let (capacity, slots) = (self.scheduler.usage().filled, &mut self.stage.slots);
        for Move { group, from, to } in self.scheduler.shrink(capacity) {
            for offset in 0..self.stage.limits.block_tokens {
                let slot = slots.remove(&(group, from, offset));
                slots.extend(slot.map(|state| ((group, to, offset), state)));
            }
        }
        slots.retain(|(group, block, _), _| (*block as usize) < capacity[*group]);
    }

    fn finish(&mut self) {
        assert!((0..100_000).any(|_| !self.turn()), "no end in sight");
        assert!(self.scheduler.sequences.is_empty(), "a job is stuck");
        assert!(self.scheduler.usage().held == Counts::NONE, "a block leaked");
    }

    fn run(&mut self, job: Job) -> JobId {
        let id = self.scheduler.add(job);
        self.finish();
        id
    }

    fn rows_by_step(&self) -> Vec<Vec<usize>> {
        self.stage.steps.iter().map(|step| step.entries.iter().map(Entry::rows).collect()).collect()
    }
}

const ROOMY: Limits = Limits::unbounded(64, 8, 4, 64);
const PLAIN: &[Keeping] = &[Keeping::All; 2];

fn both(blocks: usize) -> Counts {
    Counts::same(2, blocks)
}

fn job(prompt: impl IntoIterator<Item = u32>, max_tokens: usize) -> Job {
    Job { prompt: prompt.into_iter().collect(), max_tokens, ..Job::default() }
}

fn alone(job: &Job) -> Transcript {
    alone_in(PLAIN, job)
}

fn alone_in(groups: &[Keeping], job: &Job) -> Transcript {
    let mut rig = Rig::of(groups, ROOMY, None);
    let guide = job.guide.as_ref().map(|_| Arc::new(FakeGuide::default()) as _);
    let id = rig.run(Job { guide, ..job.clone() });
    rig.transcripts.remove(&id).unwrap()
}

#[test]
fn a_stream_goes_on_while_a_long_prompt_is_read_in_chunks() {
    let mut rig = Rig::new(Limits { step_rows: 8, ..ROOMY });
    rig.scheduler.add(job(0..2, 4));
    rig.scheduler.add(job(10..30, 1));
    rig.finish();
    assert_eq!(rig.rows_by_step(), [vec![2, 6], vec![1, 7], vec![1, 7], vec![1]]);
}

#[test]
fn a_prefix_is_reused_in_whole_blocks_and_only_under_the_same_salt() {
    let mut rig = Rig::new(ROOMY);
    let salted = Job { cache_salt: "other".into(), ..job(0..12, 1) };
    for job in [job(0..12, 1), job(0..14, 1), job(0..12, 1), job(1..13, 1), salted] {
        rig.run(job);
    }
    assert_eq!(rig.cached.into_values().collect::<Vec<_>>(), [0, 12, 8, 0, 0]);
}

#[test]
fn the_next_turn_of_a_chat_finds_the_answer_cached() {
    let mut rig = Rig::new(Limits { steps_in_flight: 2, ..ROOMY });
    let first = rig.run(job(0..3, 10));
    let answer: Vec<_> = rig.transcripts[&first].generated.iter().map(|p| p.token).collect();
    let second = rig.run(job((0..3).chain(answer).chain(0..3), 1));
    assert_eq!(rig.cached[&second], 12);
}

#[test]
fn choices_that_start_together_read_their_prompt_once() {
    let mut rig = Rig::new(ROOMY);
    for _ in 0..3 {
        rig.scheduler.add(job(0..21, 1));
    }
    rig.finish();
    assert_eq!(rig.rows_by_step(), [[21, 1, 1]]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut rig = Rig::new(Limits { blocks: both(5), ..ROOMY });
    for prompt in [0..9, 10..19, 0..9, 20..29, 0..9, 10..19] {
        rig.run(job(prompt, 1));
    }
    assert_eq!(rig.cached.into_values().collect::<Vec<_>>(), [0, 0, 8, 0, 8, 0]);
}

#[test]
fn the_cache_asks_to_grow_before_it_gives_up_a_prefix_and_says_which() {
    let (mut rig, mut wants, used_at) = (Rig::new(ROOMY), Vec::new(), Duration::from_secs(7));
    rig.scheduler.set_time(used_at);
    rig.run(job(0..8, 1));
    rig.scheduler.add(job(10..22, 1));
    assert_eq!(
        rig.scheduler.next_step(true, &mut |want, _| {
            wants.push(want);
            Grant::Refused
        }),
        None
    );
    let expected = [(5, Some(used_at)), (3, None)];
    assert_eq!(
        wants,
        expected.map(|(blocks, instead_of)| Want { blocks: both(blocks), instead_of })
    );
    assert_eq!(rig.scheduler.usage().filled, both(2));
}

#[test]
fn streams_wait_for_memory_that_is_coming_and_preempt_only_for_what_is_not() {
    for (grant, running) in [(Grant::Soon, 2), (Grant::Refused, 1)] {
        let mut rig = Rig::new(ROOMY);
        rig.scheduler.add(job(0..4, 9));
        rig.scheduler.add(job(4..8, 9));
        rig.turn();
        rig.scheduler.next_step(true, &mut |_, _| grant);
        assert_eq!(rig.scheduler.running(), running);
    }
}

#[test]
fn the_next_step_is_made_before_the_last_token_is_known() {
    let mut rig = Rig::new(Limits { steps_in_flight: 2, ..ROOMY });
    rig.run(job(0..3, 3));
    let inputs: Vec<_> = rig.stage.steps.iter().map(|s| s.entries[0].input.clone()).collect();
    let sampled = Input::Sampled { entry: 0 };
    assert_eq!(inputs, [Input::Tokens(vec![0, 1, 2]), sampled.clone(), sampled]);
}

#[test]
fn a_pipeline_shares_the_streams_out_among_its_steps() {
    let mut rig = Rig::new(Limits { steps_in_flight: 3, pipelined: true, ..ROOMY });
    (0..6).for_each(|first| _ = rig.scheduler.add(job([first], 3)));
    rig.finish();
    assert_eq!(Vec::from_iter(rig.stage.steps.iter().map(Step::rows))[..5], [6, 2, 2, 2, 2]);
    let mut entries = rig.stage.steps.iter().flat_map(|step| &step.entries);
    assert!(entries.all(|entry| matches!(entry.input, Input::Tokens(_))));
}

#[test]
fn a_draw_carries_the_biases_and_what_came_before() {
    let sampling = Sampling { repetition_penalty: 1.1, ..Sampling::default() };
    let mut rig = Rig::new(ROOMY);
    let id = rig.run(Job { sampling, logit_bias: [(30, -2.0)].into(), ..job([20, 20], 2) });
    let Selection::Draw(draw) = &rig.stage.steps[1].entries[0].picks()[0].selection else {
        panic!()
    };
    let first = rig.transcripts[&id].generated[0].token;
    let expected = [(30, -2.0, 0, false), (20, 0.0, 0, true), (first, 0.0, 1, true)]
        .map(|(token, bias, generated, seen)| Adjustment { token, bias, generated, seen });
    assert_eq!(draw.adjustments, expected);
}

#[test]
fn logits_that_are_not_finite_end_their_own_job_only() {
    let mut rig = Rig::new(ROOMY);
    let (broken, sound) = (rig.scheduler.add(job(0..3, 5)), rig.scheduler.add(job(4..7, 5)));
    rig.stage
        .submit(rig.scheduler.next_step(true, &mut |want, _| Grant::Blocks(want.blocks)).unwrap());
    rig.stage.results[0][0] = Outcome::NotFinite;
    rig.finish();
    assert_eq!(rig.transcripts[&broken].finish, Some(Finish::NotFinite));
    assert_eq!(rig.transcripts[&sound], alone(&job(4..7, 5)));
}

#[test]
fn thirty_jobs_in_a_pool_for_two_give_what_they_give_alone() {
    let mut rig = Rig::new(Limits { blocks: both(16), steps_in_flight: 2, ..ROOMY });
    let jobs: Vec<_> = (0..30).map(|first| job(first..first + 4, 28)).collect();
    let ids: Vec<_> = jobs.iter().map(|job| rig.scheduler.add(job.clone())).collect();
    rig.finish();
    assert!(rig.stage.steps.iter().map(Step::rows).sum::<usize>() > 30 * 31, "none was preempted");
    for (job, id) in jobs.iter().zip(ids) {
        assert_eq!(rig.transcripts[&id], alone(job));
    }
}

prop_compose! {
    /// Prompts are mostly zeros, so that many share a prefix.
    fn any_job()(
        prompt in vec(prop_oneof![12 => Just(0), 1 => 0..7u32], 1..24),
        max_tokens in 0..16usize,
        seed in 0..3u64,
        [scores, stops, penalises, guided] in any::<[bool; 4]>(),
    ) -> Job {
        Job {
            seed,
            guide: guided.then(|| Arc::new(FakeGuide::default()) as _),
            prompt_logprobs: scores.then_some(0),
            stop_tokens: if stops { vec![3] } else { Vec::new() },
            sampling: Sampling { frequency_penalty: f32::from(penalises), ..Sampling::default() },
            ..job(prompt, max_tokens)
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn no_crowd_guess_preemption_compaction_cancellation_or_loss_changes_a_result(
        arrivals in vec((any_job(), 0..4usize, any::<u8>(), 0..3usize, 0..20usize), 1..12),
        (step_rows, step_entries, steps_in_flight) in (1..20usize, 1..8usize, 1..4usize),
        (blocks, pipelined) in (10..20usize, any::<bool>()),
        groups in groups::any_groups(),
        guessing in proptest::option::weighted(0.7, (any::<bool>(), 2..24usize)),
    ) {
        let blocks = both(blocks);
        let limits = Limits { step_rows, step_entries, steps_in_flight, pipelined, blocks, ..ROOMY };
        let guessing = guessing.map(|(has_draft, rows)| Guessing { has_draft, rows });
        let guessing = guessing.filter(|_| !groups.contains(&Keeping::State));
        let mut rig = Rig::of(&groups, limits, guessing);
        let mut jobs = Vec::new();
        for (job, turns, victim, preempted, kept) in arrivals {
            // Right but for one token, somewhere.
            let mut foreseen = guessing::whole_sequence(&groups, &job);
            foreseen.iter_mut().skip(job.prompt.len() + kept).take(1).for_each(|token| *token ^= 1);
            rig.foresight.push(foreseen);
            jobs.push((rig.scheduler.add(job.clone()), job));
            (0..turns).for_each(|_| _ = rig.turn());
            if usize::from(victim / 8) < jobs.len() {
                rig.scheduler.remove(jobs.remove(usize::from(victim / 8)).0);
            }
            if kept < 10 {
                rig.squeeze(preempted, kept);
            } else if kept == 10 {
                rig.scheduler.start_over();
                (rig.stage.slots, rig.stage.held, rig.stage.results) = Default::default();
            }
        }
        rig.finish();
        for (id, job) in jobs {
            let got = &rig.transcripts[&id];
            prop_assert_eq!(got, &alone_in(&groups, &job));
            let scored: Vec<_> = got.scored.iter().map(|picked| picked.token).collect();
            prop_assert_eq!(&scored[..], job.prompt_logprobs.map_or(&[][..], |_| &job.prompt[1..]));
            let stopped = got.finish == Some(Finish::StopToken);
            prop_assert!(stopped || got.generated.len() == job.max_tokens);
            let answer: Vec<_> = got.generated.iter().map(|picked| picked.token).collect();
            let keeps_to_guide = |at| at <= 9 && FakeGuide::allowed_after(&answer[..at]).has(answer[at]);
            prop_assert!(job.guide.is_none() || (0..answer.len()).all(keeps_to_guide));
        }
    }
}
