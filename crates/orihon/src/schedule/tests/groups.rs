//! Groups that do not keep every block: windows, recurrent states and encoders.

use super::*;

const HYBRID: &[Keeping] = &[Keeping::State, Keeping::All];

pub fn any_groups() -> impl Strategy<Value = Vec<Keeping>> {
    let kinds = [
        Just(Keeping::All).boxed(),
        (1..12usize).prop_map(Keeping::Window).boxed(),
        Just(Keeping::State).boxed(),
    ];
    vec(proptest::strategy::Union::new(kinds), 1..4)
}

fn cached(rig: &Rig) -> Vec<usize> {
    rig.cached.values().copied().collect()
}

#[test]
fn a_window_holds_few_blocks_however_long_the_sequence() {
    let groups = &[Keeping::Window(6)];
    let mut rig = Rig::of(groups, Limits { step_rows: 8, blocks: both(5), ..ROOMY }, None);
    let id = rig.run(job(0..100, 100));
    assert_eq!(rig.transcripts[&id], alone_in(groups, &job(0..100, 100)));
    assert_eq!(rig.stage.steps.iter().map(Step::rows).sum::<usize>(), 199);
}

#[test]
fn a_prefix_needs_only_the_end_of_its_window() {
    let mut rig =
        Rig::of(&[Keeping::Window(6), Keeping::All], Limits { step_rows: 8, ..ROOMY }, None);
    rig.run(job(0..41, 1));
    rig.scheduler.forget_down_to([3, 10].into_iter().collect());
    rig.run(job(0..45, 1));
    rig.run(job(0..20, 1));
    assert_eq!(cached(&rig), [0, 40, 0]);
}

#[test]
fn the_next_turn_finds_a_state_whether_or_not_the_template_keeps_the_answer() {
    for steps_in_flight in [1, 2] {
        let mut rig = Rig::of(HYBRID, Limits { steps_in_flight, ..ROOMY }, None);
        let first = rig.run(job(0..30, 21));
        // One in the prompt, and only the last of the answer.
        assert_eq!(rig.scheduler.usage().filled[0], 2);
        let answer = Vec::from_iter(rig.transcripts[&first].generated.iter().map(|p| p.token));
        rig.run(job((0..30).chain(answer).chain(0..3), 1));
        rig.run(job((0..27).chain(50..60), 1));
        assert_eq!(cached(&rig), [0, 48, 20]);
    }
}

#[test]
fn prompts_that_part_leave_a_state_there_for_the_third() {
    let mut rig = Rig::of(HYBRID, ROOMY, None);
    for question in [100, 200, 300] {
        rig.run(job((0..17).chain(question..question + 30), 1));
    }
    assert_eq!(cached(&rig), [0, 0, 16]);
}

#[test]
fn choices_wait_a_step_for_the_state_of_their_prompt() {
    let mut rig = Rig::of(HYBRID, ROOMY, None);
    (0..3).for_each(|_| _ = rig.scheduler.add(job(0..29, 1)));
    rig.finish();
    assert_eq!(rig.rows_by_step(), [vec![20], vec![9, 9, 9]]);
}

#[test]
fn a_snapshot_is_given_up_before_a_job_is_preempted() {
    let mut rig = Rig::of(&[Keeping::State], Limits { blocks: both(2), ..ROOMY }, None);
    (0..2).for_each(|first| _ = rig.scheduler.add(job(first..first + 20, 20)));
    rig.finish();
    assert_eq!(rig.stage.steps.iter().map(Step::rows).sum::<usize>(), 2 * 39);
}

#[test]
fn an_encoder_reads_each_text_whole_and_remembers_none() {
    let mut rig = Rig::of(&[Keeping::Nothing], Limits { step_rows: 20, ..ROOMY }, None);
    for length in [9, 9, 9, 20] {
        rig.scheduler.add(Job { pools: true, ..job(0..length, 0) });
    }
    rig.finish();
    assert_eq!(rig.rows_by_step(), [vec![9, 9], vec![9], vec![20]]);
    assert!(
        rig.stage.steps.iter().flat_map(|step| &step.entries).all(|e| e.output == Output::Pooled)
    );
    assert_eq!(rig.scheduler.usage().filled, Counts::NONE);
}

#[test]
fn the_same_tokens_under_other_rope_factors_share_nothing() {
    let mut rig = Rig::new(ROOMY);
    for long_rope in [false, true, true] {
        rig.run(Job { manner: Manner { long_rope, second_text: None }, ..job(0..9, 1) });
    }
    assert_eq!(cached(&rig), [0, 0, 8]);
}
