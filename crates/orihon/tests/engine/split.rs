//! A model's layers over several devices.

use std::thread;

use orihon::{Device, Model, ModelBuilder, Request, Speculation, Token};

use crate::{Whole, exactly, named, on_cpu, prompt};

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
                    assert_eq!(split.memory().unwrap().cache_bytes(), 0);
                    assert_eq!(crowd(&split), expected, "{name}");
                }
            });
        }
    });
}

#[test]
fn a_split_that_cannot_be_is_refused() {
    for (builder, cause) in [
        (named("llama").devices([Device::Cpu; 9]), "there are 9 devices"),
        (named("llama").devices([Device::Auto, Device::Cpu]), "`auto`"),
        (named("llama").devices([Device::Cpu, Device::Cuda(0)]), "after the GPUs"),
        (in_two("llama").speculate(Speculation::Draft("random:tiny".into())), "draft"),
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

fn check_against_the_cpu(families: &[&str], gpu: Device) {
    let request = Request::tokens(prompt(1, 250)).max_tokens(0).prompt_logprobs(0);
    let mean = |model: Model| {
        Whole::of(&model, &request).prompt.iter().filter_map(Token::logprob).sum::<f32>() / 249.0
    };
    for name in families {
        let expected = mean(on_cpu(name).load().unwrap());
        for second in [Device::Cpu, gpu] {
            let model = named(name).devices([gpu, second]).load().unwrap();
            assert_eq!(crowd(&model).len(), 6);
            model.sleep().unwrap();
            let got = mean(model);
            assert!((got - expected).abs() < 0.02, "{name} with {second}: {got} for {expected}");
        }
    }
}
