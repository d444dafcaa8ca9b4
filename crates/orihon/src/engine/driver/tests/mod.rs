//! Who gets memory and time, among stages that compute nothing.

mod fake;
mod faults;
mod pinned;
mod split;

use std::thread;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::{Device, ErrorKind};
use fake::{BLOCK_TOKENS, Call, Fake, Faults, UNIT, WEIGHT_UNITS};

const NEVER: Duration = Duration::MAX;

struct Rig {
    driver: Arc<Driver>,
    pool: Pool,
    /// Whether its models fall asleep on another thread, as on a GPU.
    sleeps_slowly: bool,
}

impl Rig {
    fn new(units: usize) -> Self {
        Self::with(units, |_| {})
    }

    fn with(units: usize, change: impl FnOnce(&mut Commons)) -> Self {
        let pool = Pool::new(Device::Cpu, units * UNIT).unwrap();
        let mut commons = Commons {
            pool: pool.clone(),
            host_pool: Pool::new(Device::Cpu, 0).unwrap(),
            ceiling: Ceiling::fixed(units * UNIT).into(),
            further: Vec::new(),
            shares_the_host: false,
            prefix_cost: 100.0,
            cache_idle: NEVER,
            sleep_idle: NEVER,
            patience: Duration::from_secs(1000),
        };
        change(&mut commons);
        Self { driver: Driver::start(commons).unwrap(), pool, sleeps_slowly: false }
    }

    fn model(&self) -> Seat {
        self.custom(Terms::default(), Duration::ZERO).0
    }

    fn custom(&self, terms: Terms, step_time: Duration) -> (Seat, Faults) {
        let mut stage = Fake::new(&self.pool);
        let faults = stage.faults.clone();
        (stage.step_time, stage.needs.copies_to_host) = (step_time, self.sleeps_slowly);
        (self.driver.seat(Box::new(stage), terms).unwrap(), faults)
    }

    fn units(&self) -> usize {
        self.driver.memory().unwrap().committed_bytes / UNIT
    }
}

/// A prompt of `blocks` whole blocks, of its own for each `name`.
fn start(seat: &Seat, name: u32, blocks: usize, max_tokens: usize) -> Updates {
    let job =
        Job { prompt: vec![name; blocks * BLOCK_TOKENS].into(), max_tokens, ..Job::default() };
    seat.submit([job].into_iter()).unwrap().remove(0)
}

fn next(updates: &mut Updates) -> Result<Update> {
    pollster::block_on(updates.recv()).map_err(|_| stopped())?.map(|(update, _)| update)
}

/// The number of tokens that were generated, and of blocks that were cached.
fn finish(mut updates: Updates) -> Result<(usize, usize)> {
    let mut generated = 0;
    loop {
        let update = next(&mut updates)?;
        generated += usize::from(update.generated.is_some());
        if update.finish.is_some() {
            return Ok((generated, update.cached_tokens / BLOCK_TOKENS));
        }
    }
}

fn cached(seat: &Seat, name: u32, blocks: usize) -> usize {
    finish(start(seat, name, blocks, 1)).unwrap().1
}

fn awake<const N: usize>(seats: [&Seat; N]) -> [bool; N] {
    seats.map(|seat| seat.memory().unwrap().awake)
}

#[test]
fn the_coldest_weights_go_before_any_recent_prefix() {
    let rig = Rig::new(2 * WEIGHT_UNITS + 12);
    let [a, b, c] = [(); 3].map(|()| rig.model());
    assert_eq!([&a, &b, &c].map(|seat| cached(seat, 7, 4)), [0; 3]);
    assert_eq!(awake([&a, &b, &c]), [false, true, true]);
    assert_eq!([&a, &b, &c].map(|seat| cached(seat, 7, 4)), [3; 3]);
}

#[test]
fn prefixes_go_first_where_they_are_cheap() {
    let rig = Rig::with(2 * WEIGHT_UNITS + 12, |commons| commons.prefix_cost = 0.001);
    let [a, b] = [(); 2].map(|()| rig.model());
    assert_eq!([&a, &b].map(|seat| cached(seat, 7, 8)), [0; 2]);
    assert_eq!(awake([&a, &b]), [true; 2]);
    assert_eq!(cached(&a, 7, 8), 4);
}

#[test]
fn with_room_for_one_a_model_is_served_while_requests_to_another_keep_coming() {
    let rig = Rig::with(WEIGHT_UNITS + 8, |commons| commons.patience = Duration::from_secs(1));
    let [a, b] = [(); 2].map(|()| rig.custom(Terms::default(), Duration::from_millis(1)).0);
    let mut stream = Vec::from_iter((0..4).map(|name| start(&a, name, 1, 4)));
    let mut other = start(&b, 0, 1, 1);
    while other.try_recv().map(Result::unwrap).is_err() {
        stream.push(start(&a, 0, 1, 4));
        assert_eq!(finish(stream.remove(0)).unwrap().0, 4);
    }
    assert!(stream.into_iter().all(|updates| finish(updates).is_ok()));
}

#[test]
fn a_job_that_does_not_end_is_preempted_for_a_starving_model_and_then_goes_on() {
    let rig =
        Rig::with(2 * WEIGHT_UNITS - 1, |commons| commons.patience = Duration::from_millis(200));
    let [a, b] = [(); 2].map(|()| rig.custom(Terms::default(), Duration::from_millis(40)).0);
    let mut long = start(&a, 0, 1, 30);
    next(&mut long).unwrap();
    let (_, served_at) = pollster::block_on(start(&b, 0, 1, 1).recv()).unwrap().unwrap();
    let times = std::iter::from_fn(|| Some(pollster::block_on(long.recv()).ok()?.unwrap().1));
    let (before, after): (Vec<_>, Vec<_>) = times.partition(|at| *at < served_at);
    assert!(before.len() + after.len() == 29 && !after.is_empty());
}

#[test]
fn models_that_race_for_the_last_pages_both_finish_and_give_all_back() {
    let rig = Rig::new(2 * WEIGHT_UNITS + 3);
    let seats = [(); 2].map(|()| rig.model());
    let jobs = Vec::from_iter((0..20).map(|name| start(&seats[name as usize % 2], name, 1, 40)));
    assert!(jobs.into_iter().all(|updates| finish(updates).unwrap().0 == 40));
    drop(seats);
    assert_eq!(rig.units(), 0);
}

#[test]
fn busy_models_share_the_time_and_not_the_steps() {
    let rig = Rig::new(1 << 16);
    let [slow, quick] = [60, 0].map(|ms| rig.custom(Terms::default(), Duration::from_millis(ms)).0);
    let mut endless = start(&slow, 0, 1, 10_000);
    next(&mut endless).unwrap();
    assert_eq!(finish(start(&quick, 0, 1, 300)).unwrap().0, 300);
    assert!(std::iter::from_fn(|| endless.try_recv().ok()).count() < 100);
}

#[test]
fn models_that_can_only_trade_places_give_up_in_the_end() {
    let rig = Rig::with(3 * WEIGHT_UNITS, |commons| commons.patience = Duration::from_millis(30));
    let _taken =
        rig.pool.client(0, usize::MAX).unwrap().charge((2 * WEIGHT_UNITS - 2) * UNIT).unwrap();
    let seats = [(); 2].map(|()| rig.model());
    for updates in seats.each_ref().map(|seat| start(seat, 0, 5, 1)) {
        assert_eq!(finish(updates).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn waking_if_there_is_room_displaces_nobody() {
    let rig = Rig::new(2 * WEIGHT_UNITS);
    let [a, b] = [(); 2].map(|()| rig.model());
    assert_eq!([a.wake_if_room(), b.wake_if_room()], [Ok(true), Ok(false)]);
    b.wake().unwrap();
    assert_eq!(awake([&a, &b]), [false, true]);
}

#[test]
fn sleep_waits_for_running_jobs_and_keeps_their_prefixes() {
    let rig = Rig::new(100);
    let seat = rig.custom(Terms::default(), Duration::from_millis(1)).0;
    let mut running = start(&seat, 7, 3, 20);
    next(&mut running).unwrap();
    seat.sleep().unwrap();
    assert_eq!(std::iter::from_fn(|| running.try_recv().ok()).count(), 19);
    assert_eq!((awake([&seat]), rig.units()), ([false], 7));
    assert_eq!(cached(&seat, 7, 3), 2);
}

#[test]
fn an_idle_model_gives_back_its_prefixes_down_to_its_floor_or_its_weights() {
    let now = Duration::ZERO;
    for (cache_idle, sleep_idle, left) in [(now, NEVER, WEIGHT_UNITS + 2), (NEVER, now, 9)] {
        let rig = Rig::with(100, |c| (c.cache_idle, c.sleep_idle) = (cache_idle, sleep_idle));
        let seat = rig.custom(Terms { floor_bytes: 2 * UNIT, ..Terms::default() }, now).0;
        cached(&seat, 7, 9);
        while rig.units() == WEIGHT_UNITS + 9 {
            thread::sleep(chores::TICK / 5);
        }
        assert_eq!(rig.units(), left);
    }
}

#[test]
fn waking_a_model_that_is_awake_starts_its_idle_time_anew() {
    let rig = Rig::with(100, |commons| commons.sleep_idle = 3 * chores::TICK);
    let seat = rig.model();
    seat.wake().unwrap();
    for _ in 0..25 {
        thread::sleep(chores::TICK / 5);
        assert_eq!(awake([&seat]), [true]);
        seat.wake().unwrap();
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(40))]

    #[test]
    fn whatever_is_asked_every_job_ends_within_the_limit_and_nothing_leaks(
        units in WEIGHT_UNITS + 12..4 * WEIGHT_UNITS,
        orders in vec((0..4usize, 0..12u32, 1..6usize, 1..24usize), 1..40),
        (failing, of_kind) in select(
            &[(Call::Wake, ErrorKind::Checkpoint), (Call::Submit, ErrorKind::OutOfMemory)][..]
        ),
        sleeps_slowly: bool,
    ) {
        let rig = Rig::with(units, |commons| commons.patience = Duration::from_secs(20));
        let rig = Rig { sleeps_slowly, ..rig };
        let models = [(); 4].map(|()| rig.custom(Terms::default(), Duration::from_micros(50)));
        let mut jobs = Vec::new();
        for (model, kind, blocks, tokens) in orders {
            let (seat, faults) = &models[model];
            match kind {
                0 => seat.sleep().unwrap(),
                1 => drop(jobs.pop()),
                2 => faults.lock().unwrap().push((failing, Error::new(of_kind, "injected"))),
                _ => jobs.push((start(seat, kind, blocks, tokens), tokens)),
            }
            prop_assert!(rig.units() <= units);
        }
        for (updates, tokens) in jobs {
            match finish(updates) {
                Ok((generated, _)) => prop_assert_eq!(generated, tokens),
                Err(error) => prop_assert_eq!(error.to_string(), "injected"),
            }
        }
        models.iter().for_each(|(seat, _)| seat.sleep().unwrap());
        drop(models);
        prop_assert_eq!(rig.units(), 0);
    }
}
