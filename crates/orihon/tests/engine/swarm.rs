//! A model's layers on workers, over loopback.

use std::ops::Range;
use std::thread::{self, sleep};
use std::time::Duration;

use orihon::{
    Constraint, Device, Engine, Event, Model, ModelBuilder, Request, Speculation, Swarm, SwarmKey,
    Texts, Worker, internal,
};

use crate::split::{FAMILIES, cached_tokens, crowd};
use crate::{Whole, edited, exactly, named, on_cpu, prompt};

/// Each worker knows only the one before it, and a front only the last.
struct Rig {
    name: String,
    key: SwarmKey,
    workers: Vec<Worker>,
}

impl Rig {
    fn new(name: &str, spans: &[Range<usize>]) -> Self {
        let key = SwarmKey::generate().unwrap();
        let mut rig = Self { name: name.into(), key, workers: Vec::new() };
        spans.iter().for_each(|span| rig.add(Some(span.clone()), |model| model));
        rig
    }

    /// Cut after the first layer.
    fn halves(name: &str) -> Self {
        Self::new(name, &[0..1, 1..internal::describe(&named(name)).unwrap().layers])
    }

    fn swarm(&self) -> Swarm {
        self.workers.last().iter().fold(Swarm::new(self.key.clone()), |swarm, last| {
            swarm.peer(last.address().to_string())
        })
    }

    fn add(
        &mut self,
        layers: Option<Range<usize>>,
        change: impl FnOnce(ModelBuilder) -> ModelBuilder,
    ) {
        let model = change(on_cpu(&self.name).threads(1).swarm(self.swarm()));
        self.workers.push(Worker::start(model, layers, ([127, 0, 0, 1], 0).into()).unwrap());
    }

    fn front(&self) -> ModelBuilder {
        on_cpu(&self.name).swarm(self.swarm())
    }

    fn alone(&self) -> Model {
        on_cpu(&self.name).threads(1).load().unwrap()
    }
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    assert!(
        (0..6000).inspect(|_| sleep(Duration::from_millis(10))).any(|_| holds()),
        "never: {what}"
    );
}

#[test]
fn a_chain_gives_the_bits_of_one_process_to_two_fronts_at_once_and_from_its_cache() {
    for name in FAMILIES {
        let rig = Rig::halves(name);
        let expected = crowd(&rig.alone());
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    let front = rig.front().load().unwrap();
                    assert_eq!(
                        [crowd(&front), crowd(&front)],
                        [expected.clone(), expected.clone()],
                        "{name}"
                    );
                    assert!(cached_tokens(&front) >= 128, "{name}");
                });
            }
        });
        eventually("the fronts' memory is free", || {
            rig.workers.iter().all(|worker| worker.cache_bytes() == 0)
        });
    }
}

#[test]
fn constraints_guesses_and_embeddings_pass_through_a_chain() {
    let rig = Rig::halves("llama");
    let request =
        Request::text("abab").constraint(Constraint::regex("(ab){40}c?")).seed(1).logprobs(1);
    let guessed = Whole::of(&rig.front().speculate(Speculation::Ngram).load().unwrap(), &request);
    assert!(guessed.summary.guessed_tokens() > 0 && guessed.text().starts_with("ababab"));
    assert_eq!(guessed.tokens, Whole::of(&rig.alone(), &request).tokens);
    let drafted = rig.front().speculate(Speculation::Draft("random:tiny".into())).load();
    assert!(drafted.unwrap_err().to_string().contains("a front holds no layers"));
    let rig = Rig::halves("bert");
    let embed = |model: Model| {
        Vec::from_iter(model.embed(&Texts::new(["a cat", "the dog"])).unwrap().map(Result::unwrap))
    };
    assert_eq!(embed(rig.front().load().unwrap()), embed(rig.alone()));
}

#[test]
fn answers_outlive_the_death_of_each_worker() {
    for name in ["llama", "qwen3_5_text"] {
        let mut rig = Rig::halves(name);
        let requests = [0.0, 1.0]
            .map(|heat| exactly(prompt(2, 90), 1500).temperature(heat).seed(3).logprobs(1));
        let (front, alone) = (rig.front().load().unwrap(), rig.alone());
        let mut answers = requests.each_ref().map(|request| front.generate(request).unwrap());
        let mut early = Vec::new();
        for _ in 0..2 {
            early.extend(answers[0].by_ref().take(10).map(Result::unwrap));
            let dead = rig.workers.remove(0);
            let layers = dead.layers();
            drop(dead);
            rig.add(Some(layers), |model| model);
        }
        let [first, second] = answers.map(|answer| Whole::read(answer).tokens);
        let early = early
            .into_iter()
            .filter_map(|event| if let Event::Token(token) = event { Some(token) } else { None });
        assert_eq!(
            Vec::from_iter(early.chain(first)),
            Whole::of(&alone, &requests[0]).tokens,
            "{name}"
        );
        assert_eq!(second, Whole::of(&alone, &requests[1]).tokens, "{name}");
        assert!(rig.workers.iter().all(|worker| worker.cache_bytes() > 0));
    }
}

#[test]
fn a_failed_step_fails_its_request_and_nothing_else() {
    let (rig, request) = (Rig::halves("llama"), exactly(prompt(1, 9), 5).seed(1));
    let engine = Engine::builder().device(Device::Cpu).threads(1).build().unwrap();
    let [front, other] = [named("llama").swarm(rig.swarm()), named("llama")]
        .map(|model| engine.open(model).unwrap());
    for worker in &rig.workers {
        internal::fail_next_step(worker);
        let error = front.generate(&request).unwrap().last().unwrap().unwrap_err().to_string();
        assert!(
            error.contains(&format!("{} failed: a simulated failure", worker.address())),
            "{error}"
        );
        assert_eq!(Whole::of(&front, &request).tokens, Whole::of(&other, &request).tokens);
    }
}

#[test]
fn fronts_that_outgrow_a_worker_together_all_finish_with_their_own_tokens() {
    let mut rig = Rig::new("llama", &[]);
    rig.add(None, |model| model.cache_cap(4 << 20));
    let (alone, request) = (rig.alone(), |seed| exactly(prompt(seed, 900), 30).seed(1));
    thread::scope(|scope| {
        for first in [0, 20] {
            let (rig, alone) = (&rig, &alone);
            scope.spawn(move || {
                let front = rig.front().load().unwrap();
                let answers = Vec::from_iter(
                    (first..first + 12).map(|seed| (seed, front.generate(&request(seed)).unwrap())),
                );
                for (seed, answer) in answers {
                    assert_eq!(Whole::read(answer).tokens, Whole::of(alone, &request(seed)).tokens);
                    assert!(rig.workers[0].cache_bytes() <= 4 << 20);
                }
            });
        }
    });
}

/// `llama` keeps 512 bytes for a token, and a worker's cache comes in slabs of 2 MiB.
fn long_llama() -> (tempfile::TempDir, Rig) {
    let folder = edited("llama", "config.json", [": 2048", ": 16384"]);
    let rig = Rig::new(folder.path().to_str().unwrap(), &[]);
    (folder, rig)
}

#[test]
fn fronts_whose_answers_each_need_most_of_a_worker_take_turns() {
    let (_folder, mut rig) = long_llama();
    rig.add(None, |model| model.cache_cap(4 << 20));
    let fronts = [(); 2].map(|()| rig.front().load().unwrap());
    let request = exactly(prompt(1, 4000), 200).seed(1);
    assert_eq!(fronts[0].info().cache_tokens(), 8192);
    let answers = fronts.each_ref().map(|front| front.generate(&request).unwrap());
    let expected = Whole::of(&rig.alone(), &request).tokens;
    assert_eq!(answers.map(|answer| Whole::read(answer).tokens), [expected.clone(), expected]);
}

#[test]
fn the_context_follows_the_workers_and_a_job_that_no_longer_fits_is_told_so() {
    let (_folder, mut rig) = long_llama();
    // It is in no chain, and only keeps the front in touch.
    rig.add(Some(0..1), |model| model);
    let engine = Engine::builder().device(Device::Cpu).build().unwrap();
    let front = engine.open(named(&rig.name).swarm(rig.swarm()).pinned(true)).unwrap();
    rig.add(Some(0..2), |model| model.cache_cap(4 << 20));
    eventually("it knows the room before it wakes", || front.info().context() == 8192);
    let mut answer = front.generate(&exactly(prompt(1, 4100), 4000)).unwrap();
    answer.next().unwrap().unwrap();
    for cap in [2 << 20, 6 << 20] {
        rig.workers.pop();
        rig.add(Some(0..2), |model| model.cache_cap(cap));
        if let Some(last) = answer.by_ref().last() {
            let error = last.unwrap_err().to_string();
            assert!(error.contains("a worker has room for 2.0 MiB"), "{error}");
        }
        eventually("it follows", || front.info().context() == cap / 512);
    }
}

#[test]
fn a_worker_that_pools_in_another_way_is_refused() {
    let rig = Rig::halves("bert");
    let folder = edited("bert", "1_Pooling/config.json", ["mean", "cls"]);
    let model = named(folder.path().to_str().unwrap()).swarm(rig.swarm());
    let front = Engine::builder().device(Device::Cpu).build().unwrap().open(model).unwrap();
    eventually("it says why", || front.fault().unwrap().to_string().contains("has the pooling"));
}

#[test]
fn workers_that_do_not_belong_are_refused_with_the_reason() {
    let rig = Rig::halves("llama");
    let engine = Engine::builder().device(Device::Cpu).build().unwrap();
    let stranger =
        Swarm::new(SwarmKey::generate().unwrap()).peer(rig.workers[0].address().to_string());
    for (front, reason) in [
        (named("llama_legacy").swarm(rig.swarm()), "has other weights"),
        (named("llama").quantize("q8_0".parse().unwrap()).swarm(rig.swarm()), "quantisation"),
        (named("llama").swarm(stranger), "another swarm key"),
    ] {
        let front = engine.open(front).unwrap();
        eventually(reason, || front.fault().unwrap().to_string().contains(reason));
    }
}

#[test]
fn a_worker_takes_the_layers_that_are_missing() {
    let mut rig = Rig::new("gemma3_text", &[]);
    let layers = internal::describe(&named(&rig.name)).unwrap().layers;
    rig.add(Some(0..1), |model| model);
    let front = Engine::builder()
        .device(Device::Cpu)
        .build()
        .unwrap()
        .open(named(&rig.name).swarm(rig.swarm()))
        .unwrap();
    let lack = format!("no worker has layers 1..{layers}");
    eventually(&lack, || front.fault().unwrap().to_string().starts_with(&lack));
    rig.add(None, |model| model);
    assert_eq!(rig.workers[1].layers(), 1..layers);
    eventually("the chain is whole", || front.fault().is_none());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_workers_give_the_bits_of_one_process_and_outlive_a_death() {
    check_workers_on(&FAMILIES, Device::Cuda(0));
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_workers_give_the_bits_of_one_process_and_outlive_a_death() {
    check_workers_on(&["qwen3_5_moe"], Device::Wgpu(0));
}

fn check_workers_on(families: &[&str], gpu: Device) {
    let on_gpu = |model: ModelBuilder| model.device(gpu).deterministic(true);
    let request = exactly(prompt(2, 90), 150).seed(3).logprobs(1);
    for name in families {
        let (mut rig, layers) =
            (Rig::new(name, &[]), internal::describe(&named(name)).unwrap().layers);
        [0..1, 1..layers].into_iter().for_each(|span| rig.add(Some(span), on_gpu));
        let front = rig.front().load().unwrap();
        let unbroken = Whole::of(&on_gpu(named(name)).load().unwrap(), &request).tokens;
        assert_eq!(Whole::of(&front, &request).tokens, unbroken, "{name}");
        rig.add(Some(0..1), on_gpu);
        let mut answer = front.generate(&request).unwrap();
        answer.nth(9).unwrap().unwrap();
        rig.workers.remove(0);
        assert_eq!(Whole::read(answer).tokens, unbroken[10..], "{name}");
    }
}
