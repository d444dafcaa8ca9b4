//! The protocol, from the side of a peer that does not keep to it. What users do is tested in
//! `tests/engine/swarm.rs`.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::Duration;

use futures_util::AsyncWriteExt;
use proptest::prelude::*;

use super::directory::Known;
use super::host::Order;
use super::link::Link;
use super::wire::{Frame, Reply, Request};
use super::*;
use crate::ops::{
    Adjustment, Allowed, Draw, Entry, Input, Mask, Move, Outcome, Output, Pick, Picked, Sampling,
    Selection, Step,
};
use crate::testing::seeded;
use crate::{Device, ErrorKind, Event, Model, ModelBuilder, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

fn tiny(swarm: Swarm) -> ModelBuilder {
    Model::builder("random:tiny").device(Device::Cpu).threads(1).swarm(swarm)
}

/// One with all layers, and the way to it.
fn worker() -> (Worker, Swarm) {
    let swarm = Swarm::new(SwarmKey::generate().unwrap());
    let worker =
        Worker::start(tiny(swarm.clone()), Some(0..2), ([127, 0, 0, 1], 0).into()).unwrap();
    let swarm = swarm.peer(worker.address().to_string());
    (worker, swarm)
}

#[track_caller]
fn eventually<T>(mut find: impl FnMut() -> Option<T>) -> T {
    let tries = (0..PATIENCE.as_millis() / 10).inspect(|_| sleep(Duration::from_millis(10)));
    tries.into_iter().find_map(|_| find()).expect("it never came")
}

fn caller(swarm: &Swarm) -> (Node, Known) {
    let node = Node::worker(swarm, ([127, 0, 0, 1], 0).into(), orders().0).unwrap();
    let known = eventually(|| {
        node.shared.directory.workers().into_iter().find(|known| known.card.is_some())
    });
    (node, known)
}

/// A worker whose frames the test answers, and the way to it.
fn stand_in(card: Card) -> (Node, Swarm, Receiver<Order>) {
    let (swarm, (orders, inbox)) = (Swarm::new(SwarmKey::generate().unwrap()), orders());
    let node = Node::worker(&swarm, ([127, 0, 0, 1], 0).into(), orders).unwrap();
    node.announce(card);
    let swarm = swarm.peer(node.address.unwrap().to_string());
    (node, swarm, inbox)
}

/// Opens a session, and gives the way to ask in it.
fn session(node: &Node, known: &Known) -> impl FnMut(Request) -> Reply + use<> {
    let (sender, news) = mpsc::channel();
    let mut link = Link::open(node, known.clone(), (1, 1), (0, sender));
    move |request| link.send(request).and_then(|()| news.recv_timeout(PATIENCE).unwrap().1).unwrap()
}

fn step(change: impl FnOnce(&mut Entry, &mut Draw)) -> Request {
    let mask = Some(Mask::new(|| Allowed { bits: vec![1 << 7], ending: None }.into()));
    let mut draw = Draw {
        sampling: Sampling::default(),
        uniform: 9,
        adjustments: vec![Adjustment::default()],
        mask,
    };
    let mut entry = Entry::new(0, Input::Tokens(vec![1, 2]), vec![vec![0]], Output::Hidden);
    change(&mut entry, &mut draw);
    entry.output = Output::Picks(vec![Pick { selection: Selection::Draw(draw), logprobs: None }]);
    Request::Step(Step { entries: vec![entry] })
}

fn resize(blocks: usize) -> Request {
    Request::Resize { blocks: vec![blocks], moves: Vec::new() }
}

fn done() -> Reply {
    Reply::Done(vec![Outcome::Picks(vec![Picked { token: 7, logprob: None, top: Vec::new() }])])
}

#[test]
fn the_bytes_of_this_version_do_not_change() {
    let frame = Frame { session: 1, epoch: 2, position: 3, request: step(|_, _| {}) };
    let (digest, quantization, pooling, vocabulary) = Default::default();
    let identity = Identity { digest, quantization, pooling, vocabulary };
    let card = Card { identity, layers: Some(0..2), offer: Some(wire::Offer::default()) };
    let bytes = [wire::encode(&frame), wire::encode(&done()), wire::encode(&card)];
    let bytes = bytes.map(Result::unwrap).concat();
    assert_eq!((wire::VERSION, &blake3::hash(&bytes).to_hex()[..8]), (3, "4fa56218"));
}

#[test]
fn an_unsound_request_ends_its_own_session_only() {
    let (worker, swarm) = worker();
    let (node, known) = caller(&swarm);
    let session = || {
        let mut ask = session(&node, &known);
        assert_eq!(ask(resize(1)), Reply::Resized);
        ask
    };
    let mut sound = session();
    for request in [
        step(|entry, _| entry.blocks[0][0] = 1),
        step(|entry, _| entry.blocks.clear()),
        step(|entry, _| entry.position = usize::MAX),
        step(|entry, _| entry.input = Input::Tokens(vec![u32::MAX])),
        step(|entry, _| entry.input = Input::Sampled { entry: 0 }),
        step(|_, draw| draw.sampling.top_p = f32::NAN),
        step(|_, draw| draw.adjustments[0].bias = f32::INFINITY),
        step(|_, draw| {
            draw.mask = Some(Mask::new(|| Allowed { bits: vec![0], ending: None }.into()))
        }),
        Request::Resize { blocks: vec![1; 9], moves: Vec::new() },
        Request::Resize { blocks: vec![1], moves: vec![Move { group: 0, from: 5, to: 0 }] },
    ] {
        let mut ask = session();
        assert!(matches!(ask(request), Reply::Failed(_)));
        assert_eq!(ask(step(|_, _| {})), Reply::Missing);
        assert_eq!(sound(step(|_, _| {})), done());
    }
    assert_eq!(sound(resize(usize::MAX)), Reply::Full);
    drop(sound);
    eventually(|| (worker.cache_bytes() == 0).then_some(()));
}

#[test]
fn a_frame_out_of_its_place_is_missing_and_a_malformed_one_closes_its_connection_only() {
    let (_worker, swarm) = worker();
    let model = tiny(swarm.clone()).load().unwrap();
    for garbage in [&[3, 0, 0, 0, 255, 255, 255][..], &[255; 4]] {
        let (node, mut known) = caller(&swarm);
        node.runtime.block_on(async {
            let mut stream =
                frames::open(&mut node.shared.control.clone(), known.peer, node::SESSIONS)
                    .await
                    .unwrap();
            for ((session, epoch, position), expected) in [
                ((1, 1, 1), Reply::Missing),
                ((1, 1, 0), Reply::Resized),
                ((2, 1, 1), Reply::Missing),
                ((1, 2, 1), Reply::Missing),
                ((1, 1, 2), Reply::Missing),
                ((1, 1, 1), Reply::Resized),
            ] {
                let frame =
                    wire::encode(&Frame { session, epoch, position, request: resize(1) }).unwrap();
                frames::write(&mut stream, &frame, PATIENCE).await.unwrap();
                assert_eq!(frames::read(&mut stream, PATIENCE).await.unwrap(), Some(expected));
            }
            stream.write_all(garbage).await.unwrap();
            assert!(tokio::time::timeout(PATIENCE, known.alive.changed()).await.unwrap().is_err());
        });
        let answer = model.generate(&crate::Request::tokens([1]).max_tokens(2)).unwrap();
        assert!(answer.into_iter().all(|event| event.is_ok()));
    }
}

#[test]
fn another_version_is_refused_by_name_and_waking_gives_up() {
    let (_worker, swarm) = worker();
    let error = tiny(Swarm { version: 99, ..swarm }).load().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("no worker has layers 0..2; 127.0.0.1:"), "{error}");
    assert!(error.to_string().contains(r#"version "orihon/3", and not "orihon/99""#), "{error}");
}

#[test]
fn with_no_spare_a_request_ends_in_an_error_that_names_the_layers() {
    let (worker, swarm) = worker();
    let model = tiny(swarm).load().unwrap();
    let mut answer =
        model.generate(&crate::Request::tokens([1]).max_tokens(4000).ignore_eos(true)).unwrap();
    answer.next().unwrap().unwrap();
    drop(worker);
    let error = answer.last().unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("layers 0..2"),
        "{error}"
    );
}

#[test]
fn an_idle_front_moves_to_a_much_faster_worker_that_joins() {
    let (_original, elsewhere) = worker();
    let mut card = caller(&elsewhere).1.card.unwrap();
    let offer = card.offer.as_mut().unwrap();
    (offer.step_time, offer.cache_tokens) = (PATIENCE, offer.context);
    let (_slow, swarm, inbox) = stand_in(card);
    let until_left = std::thread::spawn(move || {
        while let Order::Frame(_, _, reply) = inbox.recv_timeout(PATIENCE).unwrap() {
            reply.send(Reply::Resized).unwrap();
        }
    });
    let model = tiny(swarm.clone()).load().unwrap();
    let fast = Worker::start(tiny(swarm), Some(0..2), ([127, 0, 0, 1], 0).into()).unwrap();
    until_left.join().unwrap();
    let answer = model.generate(&crate::Request::tokens([1]).max_tokens(2)).unwrap();
    assert!(answer.into_iter().all(|event| event.is_ok()) && fast.cache_bytes() > 0);
}

#[test]
fn a_card_says_how_much_of_the_cache_is_free() {
    let (_worker, swarm) = worker();
    let (node, known) = caller(&swarm);
    let offer = || node.shared.directory.workers().pop()?.card?.offer;
    let mut ask = session(&node, &known);
    assert_eq!(ask(resize(1)), Reply::Resized);
    eventually(|| offer().filter(|own| (1..own.cache_tokens).contains(&own.free_tokens)));
    drop(ask);
    eventually(|| offer().filter(|own| own.free_tokens == own.cache_tokens));
}

#[test]
fn an_answer_goes_on_unchanged_after_a_live_worker_drops_its_stream() {
    let (_worker, direct) = worker();
    let (node, known) = caller(&direct);
    let (flaky, swarm, inbox) = stand_in(known.card.clone().unwrap());
    let forwarding = std::thread::spawn(move || {
        let mut sessions = BTreeMap::new();
        for order in inbox {
            // A frame whose reply is dropped ends its stream, and leaves the connection.
            if let Order::Frame(key, frame, reply) = order
                && (sessions.len(), frame.position) != (1, 5)
            {
                let ask = sessions.entry(key).or_insert_with(|| session(&node, &known));
                _ = reply.send(ask(frame.request));
            }
        }
        sessions.len()
    });
    let tokens = |swarm| {
        let request = crate::Request::tokens([1]).max_tokens(10).ignore_eos(true).seed(1);
        let answer = tiny(swarm).load().unwrap().generate(&request).unwrap();
        Vec::from_iter(answer.filter_map(|event| match event.unwrap() {
            Event::Token(token) => Some(token),
            _ => None,
        }))
    };
    let (broken, unbroken) = (tokens(swarm), tokens(direct));
    drop(flaky);
    assert_eq!((broken.len(), forwarding.join().unwrap()), (10, 2));
    assert_eq!(broken, unbroken);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_frame_is_refused_or_encodes_again(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = wire::encode(&Frame { session: 1, epoch: 2, position: 3, request: step(|_, _| {}) }).unwrap().split_off(4);
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(frame) = wire::decode::<Frame>(&bytes) {
            prop_assert!(wire::encode(&frame).unwrap().len() <= bytes.len() + 4);
        }
        prop_assert!(wire::decode::<Frame>(&[&bytes[..], &[0; 4096]].concat()).is_err());
    }
}
