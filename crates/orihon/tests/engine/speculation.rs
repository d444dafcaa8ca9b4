//! Guesses change how many steps an answer takes, and nothing else.

use std::fs;
use std::path::Path;

use orihon::{Device, Engine, ErrorKind, Model, ModelBuilder, Request, Speculation};
use serde_json::Value;
use tempfile::TempDir;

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

fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

fn check_against_plain_decoding(device: Device) {
    let target = || named("qwen3").device(device).threads(2).deterministic(true);
    let plain = target().load().unwrap();
    let expected = Vec::from_iter((0..12).map(|seed| Whole::of(&plain, &request(seed))));
    for speculation in [Speculation::Ngram, draft("qwen3"), draft("mistral")] {
        let builder = || target().speculate(speculation.clone());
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

#[test]
fn answers_are_those_of_plain_decoding_alone_and_in_a_crowd() {
    check_against_plain_decoding(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA H100 or H200"]
fn cuda_answers_are_those_of_plain_decoding_when_deterministic() {
    check_against_plain_decoding(Device::Cuda(0));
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
fn a_draft_that_is_also_served_counts_once() {
    let both = |engine: Engine| {
        let pinned = engine.open(named("llama").speculate(draft("mistral")).pinned(true)).unwrap();
        let other = engine.open(named("mistral")).unwrap();
        other.wake().unwrap();
        (engine.memory().unwrap().committed_bytes(), pinned, other)
    };
    let builder = || Engine::builder().device(Device::Cpu);
    let (bytes, ..) = both(builder().build().unwrap());
    assert_eq!(both(builder().memory_limit(bytes).build().unwrap()).0, bytes);
}

/// Without any guess there would be no miss, and steps would wait for the draft for ever.
#[test]
fn beyond_its_context_a_draft_repeats_the_last_token() {
    let folder = copy_of("llama");
    edit(&folder.path().join("config.json"), |json| json["max_position_embeddings"] = 64.into());
    let short = Speculation::Draft(folder.path().to_str().unwrap().into());
    let model = on_cpu("llama").speculate(short).load().unwrap();
    let request = exactly(prompt(0, 100), 21).logit_bias([(7, 100.0)]);
    assert_eq!(Whole::of(&model, &request).summary.guessed_tokens(), 10);
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let folder = copy_of("qwen3");
    edit(&folder.path().join("tokenizer.json"), |json| {
        let ids = &mut json["model"]["vocab"];
        (ids["a"], ids["b"]) = (ids["b"].clone(), ids["a"].clone());
    });
    for (source, cause) in [
        (folder.path().to_str().unwrap(), "its vocabulary differs at token"),
        ("random:smollm2-135m", "its vocabulary has"),
        ("N-grams", "did you mean `ngram`?"),
    ] {
        let error =
            on_cpu("llama").speculate(Speculation::Draft(source.into())).load().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
