//! Stages that fail.

use super::*;

#[test]
fn a_failed_wake_fails_its_jobs_and_leaves_the_accounts() {
    let (rig, error) = (Rig::new(100), Error::checkpoint("the file is cut"));
    let (seat, faults) =
        rig.custom(Terms { floor_bytes: 9 * UNIT, ..Terms::default() }, Duration::ZERO);
    faults.lock().unwrap().push((Call::Wake, error.clone()));
    assert_eq!(finish(start(&seat, 0, 2, 1)), Err(error));
    assert_eq!((rig.units(), cached(&seat, 0, 2)), (0, 0));
}

#[test]
fn a_job_waits_out_memory_that_another_process_has_taken() {
    let rig = Rig::new(100);
    let (seat, faults) = rig.custom(Terms::default(), Duration::ZERO);
    let taken = |call| (call, Error::out_of_memory("taken"));
    faults.lock().unwrap().extend([Call::Claim, Call::Grow, Call::Wake].map(taken));
    assert_eq!(finish(start(&seat, 0, 5, 3)), Ok((3, 0)));
    assert_eq!(*faults.lock().unwrap(), []);
}

#[test]
fn the_engine_outlives_a_step_without_memory_and_trusts_none_of_its_blocks() {
    let (rig, error) = (Rig::new(100), Error::out_of_memory("taken"));
    let (seat, faults) = rig.custom(Terms::default(), Duration::ZERO);
    faults.lock().unwrap().push((Call::Submit, error.clone()));
    assert_eq!(finish(start(&seat, 0, 5, 1)), Err(error));
    assert_eq!(cached(&seat, 0, 5), 0);
}

#[test]
fn a_fault_of_the_device_fails_the_running_requests_of_all_models_and_all_later_ones() {
    for call in [Call::Claim, Call::Wake, Call::Grow, Call::Submit, Call::Wait] {
        let (rig, error) = (Rig::new(1 << 16), Error::device("illegal address"));
        let [(other, _), (seat, faults)] =
            [(); 2].map(|()| rig.custom(Terms::default(), Duration::from_millis(1)));
        let mut endless = start(&other, 0, 1, 100_000);
        next(&mut endless).unwrap();
        faults.lock().unwrap().push((call, error.clone()));
        assert_eq!(finish(start(&seat, 0, 5, 1)), Err(error.clone()), "{call:?}");
        assert_eq!(finish(endless), Err(error.clone()));
        assert_eq!((rig.driver.fault(), other.fault()), (Some(error.clone()), Some(error)));
        assert_eq!((seat.wake(), rig.driver.memory()), (Err(stopped()), Err(stopped())));
    }
}

#[test]
fn a_fault_on_the_way_to_sleep_answers_whoever_waits_for_it() {
    for sleeps_slowly in [false, true] {
        let (rig, error) = (Rig { sleeps_slowly, ..Rig::new(100) }, Error::device("lost"));
        let (seat, faults) = rig.custom(Terms::default(), Duration::ZERO);
        faults.lock().unwrap().push((Call::Sleep, error.clone()));
        assert_eq!(seat.wake().and_then(|()| seat.sleep()), Err(error));
    }
}
