//! Guesses change how many steps an answer takes, and nothing else.

use orihon::{Device, Engine, ErrorKind, Model, ModelBuilder, Request, Speculation};

use super::{Whole, exactly, fixture, on_cpu, prompt};

fn named(name: &str) -> ModelBuilder {
    Model::builder(fixture(name).to_str().unwrap())
}

fn draft(name: &str) -> Speculation {
    Speculation::Draft(fixture(name).to_str().unwrap().into())
}

/// Biased to a few tokens, so that it repeats itself and any draft is sometimes right.
fn request(seed: u32) -> Request {
    let request = exactly(prompt(seed % 3, 20 + 97 * (seed % 6)), 90).seed(seed.into()).logprobs(3);
    let request = request.logit_bias([(7, 40.0), (8, 40.0)]);
    match seed % 3 {
        0 => request.temperature(0.0),
        1 => request.frequency_penalty(0.3).repetition_penalty(1.05),
        _ => request.prompt_logprobs(1),
    }
}

#[test]
fn answers_are_those_of_plain_decoding_alone_and_in_a_crowd() {
    let plain = on_cpu("qwen3").load().unwrap();
    let expected = Vec::from_iter((0..12).map(|seed| Whole::of(&plain, &request(seed))));
    for speculation in [Speculation::Ngram, draft("qwen3"), draft("mistral")] {
        let builder = || on_cpu("qwen3").speculate(speculation.clone());
        let (roomy, mut guessed) = (builder().load().unwrap(), 0);
        for (seed, expected) in (0..).zip(&expected) {
            let got = Whole::of(&roomy, &request(seed));
            assert_eq!((&got.prompt, &got.tokens), (&expected.prompt, &expected.tokens));
            assert_eq!(got.summary.cached_tokens(), expected.summary.cached_tokens());
            guessed += got.summary.guessed_tokens();
        }
        assert!(guessed > 100, "{speculation:?} guessed {guessed}");

        let tight =
            (1..).find_map(|cap: usize| builder().cache_cap(cap << 20).load().ok()).unwrap();
        let answers = Vec::from_iter((0..12).map(|seed| tight.generate(&request(seed)).unwrap()));
        for (answer, expected) in answers.into_iter().zip(&expected) {
            assert_eq!(Whole::read(answer).tokens, expected.tokens);
        }
    }
}

/// A model is its own best draft, so a miss shows that the draft's cache was wrong.
fn check_own_draft(device: Device, least_guessed: usize) {
    let engine = Engine::builder().device(device).threads(2).build().unwrap();
    let model = engine.open(named("llama").speculate(draft("llama"))).unwrap();
    let request = |seed| exactly(prompt(seed, 500), 200).temperature(0.0);
    let check = |seeds: &[u32]| {
        let answers = Vec::from_iter(seeds.iter().map(|&s| model.generate(&request(s)).unwrap()));
        for summary in answers.into_iter().map(|answer| Whole::read(answer).summary) {
            assert!(summary.guessed_tokens() >= least_guessed, "{summary:?}");
        }
    };
    let twins = model.generate_choices(&exactly(prompt(5, 3), 12), 128).unwrap();
    twins.into_iter().for_each(|answer| drop(Whole::read(answer)));
    check(&[1, 1]);
    model.sleep().unwrap();
    let asleep = model.memory().unwrap();
    assert_eq!(asleep.weight_bytes(), 0);
    assert_eq!(engine.memory().unwrap().committed_bytes(), asleep.cache_bytes());
    check(&[1, 2]);
    drop(model);
    let memory = engine.memory().unwrap();
    assert_eq!((memory.committed_bytes(), memory.host_bytes()), (0, 0));
}

#[test]
fn a_draft_keeps_up_and_sleeps_with_its_model() {
    check_own_draft(Device::Cpu, 165);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_drafts_keep_up_and_sleep_with_their_model() {
    check_own_draft(Device::Cuda(0), 120);
}

#[test]
fn a_draft_counts_against_the_limit() {
    let engine = Engine::builder().device(Device::Cpu).build().unwrap();
    let _awake = engine.open(named("llama").pinned(true)).unwrap();
    let builder = on_cpu("llama").memory_limit(engine.memory().unwrap().committed_bytes());
    let error = builder.speculate(draft("mistral")).load().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for file in fixture("qwen3").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("tokenizer.json");
    let mut json: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let ids = &mut json["model"]["vocab"];
    (ids["a"], ids["b"]) = (ids["b"].clone(), ids["a"].clone());
    std::fs::write(path, json.to_string()).unwrap();
    for (source, cause) in [
        (folder.path().to_str().unwrap(), "its vocabulary differs at token"),
        ("random:smollm2-135m", "its vocabulary has"),
    ] {
        let error =
            on_cpu("llama").speculate(Speculation::Draft(source.into())).load().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
