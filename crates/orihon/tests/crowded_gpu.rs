//! A GPU whose memory somebody else takes. No other test may run beside this one.

use std::time::Duration;
use std::{iter, thread};

use orihon::memory::{Pool, Region};
use orihon::{Device, Engine, ErrorKind, Event, Model, Request, Result};

const GPU: Device = Device::Cuda(0);

/// To an engine, another pool is as foreign as another process.
fn take_all() -> Vec<Region> {
    let other = &Pool::new(GPU, usize::MAX).unwrap().client(0, usize::MAX).unwrap();
    let take = move |bytes| {
        let mut region = other.reserve(bytes, bytes).unwrap();
        region.commit(0..bytes).ok().map(|()| region)
    };
    [1 << 30, 2 << 20].into_iter().flat_map(|bytes| iter::from_fn(move || take(bytes))).collect()
}

#[test]
#[ignore = "needs an NVIDIA GPU, and takes all its memory for a while"]
fn cuda_requests_wait_for_memory_that_another_has_or_fail_cleanly() {
    let engine = Engine::builder().device(GPU).build().unwrap();
    let model = engine.open(Model::builder("random:tiny")).unwrap();
    let request = Request::text("Hello").temperature(0.0).max_tokens(20);
    let ask = || -> Result<Vec<u32>> {
        let token = |event| if let Event::Token(token) = event { Some(token.id()) } else { None };
        model.generate(&request)?.filter_map(|event| event.map(token).transpose()).collect()
    };
    let expected = ask().unwrap();
    model.sleep().unwrap();

    let taken = take_all();
    let refusal = ask().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{refusal}");
    assert_eq!(engine.memory().unwrap().committed_bytes(), 0);

    thread::scope(|scope| {
        let waiting = scope.spawn(ask);
        thread::sleep(Duration::from_secs(1));
        assert!(!waiting.is_finished());
        drop(taken);
        assert_eq!(waiting.join().unwrap().unwrap(), expected);
    });
}
