//! Floors, and what pinned models leave to the others.

use super::*;

#[test]
fn a_pinned_model_stays_and_what_cannot_fit_beside_it_is_told_both_sizes() {
    let rig = Rig::new(2 * WEIGHT_UNITS + 8);
    let terms = Terms { pinned: true, floor_bytes: 4 * UNIT, ..Terms::default() };
    let (pinned, other) = (rig.custom(terms, Duration::ZERO).0, rig.model());
    pinned.wake().unwrap();
    assert_eq!(pinned.sleep().unwrap_err().kind(), ErrorKind::InvalidInput);
    let refusal = finish(start(&other, 0, 22, 1)).unwrap_err().to_string();
    assert!(refusal.contains("needs 2.0 MiB") && refusal.contains("896.0 KiB"), "{refusal}");
    assert_eq!(cached(&other, 0, 4), 0);
    assert_eq!(pinned.memory().unwrap().cache_bytes, 4 * UNIT);
    let greedy = Terms { floor_bytes: 5 * UNIT, ..Terms::default() };
    let refusal = rig.driver.seat(Box::new(Fake::new(&rig.pool)), greedy).err().unwrap();
    assert!(refusal.to_string().contains("beside the pinned models"), "{refusal}");
}

#[test]
fn a_model_is_pinned_only_if_the_others_still_fit_and_their_allowance_follows() {
    let rig = Rig::new(2 * WEIGHT_UNITS + 8);
    let other = rig.custom(Terms { name: "b".into(), ..Terms::default() }, Duration::ZERO).0;
    let pin = |units: usize| {
        let (name, floor_bytes) = ("a".into(), units * UNIT);
        let terms = Terms { name, pinned: true, floor_bytes, ..Terms::default() };
        rig.driver.seat(Box::new(Fake::new(&rig.pool)), terms)
    };
    let refusal = pin(8).err().unwrap().to_string();
    assert!(refusal.starts_with("a cannot be pinned: then b needs 704.0 KiB"), "{refusal}");
    assert_eq!(other.allowance().bytes() / UNIT, WEIGHT_UNITS + 8);
    let pinned = pin(5).unwrap();
    pinned.wake().unwrap();
    assert_eq!((other.allowance().bytes() / UNIT, cached(&other, 0, 3)), (3, 0));
    drop(pinned);
    rig.units();
    assert_eq!(other.allowance().bytes() / UNIT, WEIGHT_UNITS + 8);
}

#[test]
fn a_floor_is_rounded_up() {
    for (floor_bytes, units) in [(0, 1), (UNIT, 1), (UNIT + 1, 2), (3 * UNIT, 3)] {
        let rig = Rig::new(100);
        let seat = rig.custom(Terms { floor_bytes, ..Terms::default() }, Duration::ZERO).0;
        seat.wake().unwrap();
        assert_eq!(rig.units(), WEIGHT_UNITS + units);
    }
}

#[test]
fn there_is_always_room_for_a_pinned_model() {
    let rig = Rig::new(3 * WEIGHT_UNITS);
    let pinned = rig.custom(Terms { pinned: true, ..Terms::default() }, Duration::ZERO).0;
    let others = [(); 3].map(|()| rig.model());
    assert_eq!(others.each_ref().map(Seat::wake_if_room), [Ok(true), Ok(true), Ok(false)]);
    assert_eq!(pinned.wake_if_room(), Ok(true));
}
