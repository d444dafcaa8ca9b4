//! A model's layers over several devices.

use std::thread;

use orihon::{Device, Engine, Model, ModelBuilder, Request, Speculation, Token};

use crate::{Whole, exactly, fixture, named, on_cpu, prompt};

/// A family for each kind of cache and of layer.
pub const FAMILIES: [&str; 9] = [
    "llama",
    "gpt2",
    "bloom",
    "gemma3_text",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_moe",
    "qwen3_5_moe",
    "mixtral.gguf",
];

/// Scored prompts of several steps, and sampled answers, all at once.
pub fn crowd(model: &Model) -> Vec<[Vec<Token>; 2]> {
    let request = |seed: u32| {
        let request = exactly(prompt(seed % 3, 20 + 41 * seed), 12)
            .seed(seed.into())
            .logprobs(2)
            .frequency_penalty(0.5);
        if seed == 5 { request.prompt_logprobs(1) } else { request }
    };
    let answers = Vec::from_iter((0..6).map(|seed| model.generate(&request(seed)).unwrap()));
    answers.into_iter().map(Whole::read).map(|whole| [whole.prompt, whole.tokens]).collect()
}

/// Of one of the crowd's prompts.
pub fn cached_tokens(model: &Model) -> usize {
    Whole::of(model, &exactly(prompt(1, 184), 1)).summary.cached_tokens()
}

fn in_two(name: &str) -> ModelBuilder {
    named(name).devices([Device::Cpu; 2]).threads(1)
}

#[test]
fn two_devices_give_the_bits_of_one_before_and_after_sleep() {
    thread::scope(|scope| {
        for names in FAMILIES.chunks(5) {
            scope.spawn(move || {
                for name in names {
                    let (expected, split) = (
                        crowd(&on_cpu(name).threads(1).load().unwrap()),
                        in_two(name).load().unwrap(),
                    );
                    assert!(split.info().device().contains("for layers 0.."));
                    assert_eq!(crowd(&split), expected, "{name}");
                    split.sleep().unwrap();
                    assert!(cached_tokens(&split) >= 128, "{name}");
                    assert_eq!(crowd(&split), expected, "{name}");
                }
            });
        }
    });
}

#[test]
fn a_draft_guesses_for_a_split_model() {
    let (draft, request) = (fixture("llama").to_str().unwrap().into(), exactly(prompt(1, 30), 40));
    let (split, request) =
        (in_two("llama").speculate(Speculation::Draft(draft)).load().unwrap(), request.seed(1));
    let expected = Whole::of(&on_cpu("llama").load().unwrap(), &request).tokens;
    for _ in 0..2 {
        let guessed = Whole::of(&split, &request);
        assert!(guessed.summary.guessed_tokens() > 20 && guessed.tokens == expected);
        split.sleep().unwrap();
    }
}

#[test]
fn devices_that_share_the_host_have_one_limit_and_the_reports_cover_both() {
    let limited = Engine::builder().devices([Device::Cpu; 2]).threads(1).memory_limit(64 << 20);
    let engine = limited.build().unwrap();
    let model = engine.open(named("llama")).unwrap();
    crowd(&model);
    let (own, all) = (model.memory().unwrap(), engine.memory().unwrap());
    assert_eq!([all.limit_bytes(), own.weight_bytes()], [64 << 20, model.info().weight_bytes()]);
    assert!(all.committed_bytes() > own.weight_bytes() + own.cache_bytes());
    let refusal = engine.open(Model::builder("random:llama-3-8b")).unwrap_err().to_string();
    assert!(refusal.contains("the limit is 64.0 MiB"), "{refusal}");
}

#[test]
fn unequal_models_that_fit_only_in_turn_take_turns() {
    let open =
        |limit| Engine::builder().devices([Device::Cpu; 2]).threads(1).memory_limit(limit).build();
    let (ample, request) = (open(1 << 30).unwrap(), exactly(prompt(1, 300), 4).seed(1).logprobs(1));
    let expected = ["llama", "mistral"].map(|name| {
        let model = ample.open(named(name)).unwrap();
        (Whole::of(&model, &request).tokens, ample.memory().unwrap().committed_bytes())
    });
    let tight = open(expected[0].1.max(expected[1].1) * 5 / 4).unwrap();
    let models = ["llama", "mistral"].map(|name| tight.open(named(name)).unwrap());
    for turn in 0..4 {
        assert_eq!(Whole::of(&models[turn % 2], &request).tokens, expected[turn % 2].0);
        let report = tight.memory().unwrap();
        assert!(report.committed_bytes() <= report.limit_bytes());
        if turn == 0 {
            models[0].sleep().unwrap();
        }
    }
}

#[test]
fn a_split_that_cannot_be_is_refused() {
    for (builder, cause) in [
        (named("llama").devices([Device::Cpu; 9]), "there are 9 devices"),
        (named("llama").devices([Device::Auto, Device::Cpu]), "`auto`"),
        (named("llama").devices([Device::Cpu, Device::Cuda(0)]), "after the GPUs"),
    ] {
        let error = builder.load().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_shares_layers_with_the_cpu_and_with_a_gpu() {
    check_against_the_cpu(&FAMILIES, Device::Cuda(0));
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_shares_layers_with_the_cpu_and_with_a_gpu() {
    check_against_the_cpu(&["gemma3_text", "qwen3_5_moe"], Device::Wgpu(0));
}

/// Of a prompt's tokens.
fn mean_logprob(model: &Model) -> f32 {
    let request = Request::tokens(prompt(1, 250)).max_tokens(0).prompt_logprobs(0);
    Whole::of(model, &request).prompt.iter().filter_map(Token::logprob).sum::<f32>() / 249.0
}

fn check_against_the_cpu(families: &[&str], gpu: Device) {
    let again = exactly(prompt(1, 184), 8).temperature(0.0).logprobs(1);
    for name in families {
        let expected = mean_logprob(&on_cpu(name).load().unwrap());
        for second in [Device::Cpu, gpu] {
            let model = named(name).devices([gpu, second]).load().unwrap();
            assert_eq!(crowd(&model).len(), 6);
            let before = Whole::of(&model, &again);
            model.sleep().unwrap();
            let after = Whole::of(&model, &again);
            assert!(after.summary.cached_tokens() >= 128, "{name} with {second}");
            assert_eq!(after.tokens, before.tokens, "{name} with {second}");
            let got = mean_logprob(&model);
            assert!((got - expected).abs() < 0.02, "{name} with {second}: {got} for {expected}");
        }
    }
}
