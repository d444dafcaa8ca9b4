//! Models on two devices, of which either may keep its cache on the host while they sleep.

use super::*;
use crate::backend::{Part, Split};
use crate::ops::Keeping;

const EITHER: [[bool; 2]; 4] = [[false, false], [true, false], [false, true], [true, true]];

fn in_two(rig: &Rig, second: &Pool, parks: [bool; 2], units: [usize; 2]) -> Seat {
    let part = |((pool, units), parks)| {
        let mut stage = Fake::new(pool);
        (stage.needs.weight_bytes, stage.step_time) = (units * UNIT, Duration::from_millis(1));
        (stage.parks, stage.needs.copies_to_host) = (parks, parks);
        Part { stage: Box::new(stage), groups: vec![0], block_tokens: BLOCK_TOKENS }
    };
    let parts = [&rig.pool, second].into_iter().zip(units).zip(parks).map(part).collect();
    rig.driver.seat(Box::new(Split::new(parts, vec![Keeping::All], 1)), Terms::default()).unwrap()
}

#[test]
fn a_split_model_keeps_its_prefixes_through_sleep_and_reports_both_devices() {
    for parks in EITHER {
        let (rig, second) = (Rig::new(100), Pool::new(Device::Cpu, 100 * UNIT).unwrap());
        let seat = in_two(&rig, &second, parks, [WEIGHT_UNITS; 2]);
        assert_eq!(cached(&seat, 7, 4), 0);
        assert_eq!(seat.memory().unwrap().weight_bytes, 2 * WEIGHT_UNITS * UNIT);
        seat.sleep().unwrap();
        let (report, parked) = (seat.memory().unwrap(), parks.iter().filter(|own| **own).count());
        let expected = [2 - parked, parked].map(|parts| parts * 4 * UNIT);
        assert_eq!([report.cache_bytes, report.host_bytes], expected, "{parks:?}");
        assert_eq!(cached(&seat, 7, 4), 3, "{parks:?}");
    }
}

#[test]
fn sleepers_make_way_on_whichever_device_is_full() {
    let (tight, ample) = (WEIGHT_UNITS + 10, 100);
    for parks in EITHER {
        for [first, second] in [[tight, ample], [ample, tight]] {
            let (rig, second) = (Rig::new(first), Pool::new(Device::Cpu, second * UNIT).unwrap());
            let seats =
                [1, WEIGHT_UNITS].map(|units| in_two(&rig, &second, parks, [units, WEIGHT_UNITS]));
            for seat in seats.iter().cycle().take(4) {
                assert_eq!(finish(start(seat, 7, 8, 2)).unwrap().0, 2, "{parks:?} {first}");
            }
            drop(seats);
            assert_eq!([rig.units(), second.statistics().committed_bytes()], [0; 2]);
        }
    }
}

#[test]
fn a_job_that_does_not_end_is_preempted_for_a_model_that_starves_on_the_second_device() {
    let rig = Rig::with(1 << 16, |commons| commons.patience = Duration::from_millis(200));
    let second = Pool::new(Device::Cpu, 1999 * UNIT).unwrap();
    let [a, b] = [(); 2].map(|()| in_two(&rig, &second, [true, false], [1, 1000]));
    let mut endless = start(&a, 0, 1, 100_000);
    next(&mut endless).unwrap();
    assert_eq!(finish(start(&b, 0, 1, 1)).unwrap().0, 1);
    assert!(a.memory().unwrap().activity.preemptions > 0);
}
