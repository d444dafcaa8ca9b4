//! How many guesses a step has. That none changes a result is a property test.

use super::*;

const DRAFT: Option<Guessing> = Some(Guessing { has_draft: true, rows: 8 });

pub fn whole_sequence(groups: &[Keeping], job: &Job) -> Vec<u32> {
    let generated = alone_in(groups, job).generated.into_iter().map(|picked| picked.token);
    job.prompt.iter().copied().chain(generated).collect()
}

fn foreseeing(limits: Limits, jobs: &[Job]) -> Rig {
    let mut rig = Rig::guessing(limits, DRAFT);
    rig.foresight = jobs.iter().map(|job| whole_sequence(PLAIN, job)).collect();
    rig.scheduler.grow(rig.stage.limits.blocks);
    jobs.iter().for_each(|job| _ = rig.scheduler.add(job.clone()));
    rig
}

#[test]
fn right_guesses_grow_longer_and_fill_the_prefix_cache_as_plain_decoding_does() {
    for steps_in_flight in [1, 2] {
        let mut rig = foreseeing(Limits { steps_in_flight, ..ROOMY }, &[job(0..3, 22)]);
        rig.finish();
        assert_eq!(rig.rows_by_step().concat(), [3, 3, 5, 8, 5]);
        let next = rig.run(job(rig.foresight[0].clone(), 5));
        assert_eq!(rig.cached[&next], 24);
        assert_eq!(rig.transcripts[&next], alone(&job(rig.foresight[0].clone(), 5)));
    }
}

#[test]
fn wrong_guesses_become_rare_and_steps_overlap_again() {
    let mut rig = foreseeing(Limits { steps_in_flight: 2, ..ROOMY }, &[job(0..3, 200)]);
    let right = rig.foresight.remove(0);
    let wrong = |length| [&right[..length], &[9; 8]].concat();
    rig.foresight = (3..right.len()).map(wrong).collect();
    rig.finish();
    let entries = || rig.stage.steps[1..].iter().map(|step| &step.entries[0]);
    assert_eq!(entries().filter(|entry| entry.rows() > 1).count(), 9);
    assert_eq!(entries().filter(|e| matches!(e.input, Input::Sampled { .. })).count(), 182);
}

#[test]
fn guesses_take_the_place_of_a_prefix_once_the_cache_was_refused_memory() {
    let mut rig = Rig::guessing(ROOMY, DRAFT);
    rig.run(job(10..34, 1));
    rig.scheduler.add(job(0..3, 20));
    rig.stage.submit(rig.scheduler.next_step(true, &mut |_, _| Grant::Refused).unwrap());
    let outcomes = rig.stage.results.pop_front().unwrap();
    rig.deliver(outcomes);
    rig.turn();
    assert_eq!(rig.rows_by_step().concat(), [24, 3, 3]);
}

#[test]
fn a_larger_batch_guesses_less_and_then_not_at_all() {
    for (streams, most_rows) in [(2, 4), (4, 2), (5, 1)] {
        let jobs = Vec::from_iter((0..streams).map(|first| job([first], 30)));
        let mut rig = foreseeing(ROOMY, &jobs);
        rig.finish();
        assert_eq!(rig.rows_by_step().concat().into_iter().max(), Some(most_rows));
    }
}

#[test]
fn guesses_in_flight_outlive_preemption_and_logits_that_are_not_finite() {
    for (preempts, spoils) in [(true, false), (false, true), (true, true)] {
        let mut rig = foreseeing(ROOMY, &[job(0..3, 20)]);
        rig.turn();
        let guesses = rig.foresight[0][4..6].to_vec();
        rig.scheduler.guess(|_| Ok(vec![guesses])).unwrap();
        rig.stage.submit(rig.scheduler.next_step(true, &mut |_, _| Grant::Refused).unwrap());
        assert!(!preempts || rig.scheduler.preempt_youngest());
        if spoils {
            rig.stage.results[0][0] = Outcome::NotFinite;
        }
        rig.finish();
        assert_eq!(rig.transcripts.into_values().next(), Some(alone(&job(0..3, 20))));
    }
}
