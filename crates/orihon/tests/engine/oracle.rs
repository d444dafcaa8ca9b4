//! Logprobs against those that transformers computes in f32.

use std::fs;
use std::path::Path;

use orihon::{Device, Engine, KvType, Model, Quantization, Request, Token};
use serde::Deserialize;

use super::{Whole, edited, exactly, fixture, named, on_cpu};

/// A GGUF file is llama.cpp's conversion of the folder of the same name.
#[rustfmt::skip]
const FAMILIES: [&str; 9] = [
    "llama", "llama_legacy", "mistral", "qwen2", "qwen3",
    "llama.gguf", "llama_legacy.gguf", "qwen2.gguf", "qwen3.gguf",
];

/// Those that need more ops than Llama.
#[rustfmt::skip]
const OTHER_FAMILIES: [&str; 31] = [
    "bloom", "gpt2", "phi3", "gemma2", "gemma3_text", "gemma3", "gemma4", "gemma4_multimodal",
    "gemma4_moe", "mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v3_plain",
    "qwen3_5_text", "qwen3_5", "qwen3_5_moe",
    "bloom.gguf", "gpt2.gguf", "phi3.gguf", "gemma2_plain.gguf", "gemma3_plain.gguf", "gemma4.gguf",
    "gemma4_moe.gguf", "mixtral.gguf", "qwen3_moe_plain.gguf", "gpt_oss.gguf", "deepseek_v3.gguf",
    "deepseek_v3_plain.gguf", "qwen3_5_text.gguf", "qwen3_5_moe.gguf",
];

const IN_MXFP4: [&str; 2] = ["gpt_oss_mxfp4", "gpt_oss_mxfp4.gguf"];

#[derive(Deserialize)]
pub struct Expected {
    /// Twice the error of transformers' own bf16.
    pub tolerance: f32,
    /// For quantised weights: the same, with each product's input rounded to eight bits as well.
    #[serde(default)]
    pub rounded_input_tolerance: f32,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    top_logprobs: Vec<Vec<(u32, f32)>>,
}

impl Expected {
    pub fn read(path: &Path) -> Self {
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    pub fn of(family: &str) -> Self {
        Self::read(&fixture(family).with_extension("").join("expected.json"))
    }

    /// The largest difference at any position, both when it is scored and when it is generated.
    pub fn error(&self, model: &Model) -> f32 {
        let errors = self.cases.iter().flat_map(|case| {
            let all = [&case.prompt_ids[..], &case.output_ids].concat();
            let scored = Whole::of(model, &Request::tokens(all).max_tokens(0).prompt_logprobs(20));
            let generated = case.generate(model);
            let pairs = scored.prompt[case.prompt_ids.len()..].iter().chain(&generated);
            pairs.zip(case.top_logprobs.iter().cycle()).map(distance).collect::<Vec<_>>()
        });
        errors.max_by(f32::total_cmp).unwrap()
    }
}

impl Case {
    /// Greedy decoding, put back on the reference's path wherever a near tie led off it.
    fn generate(&self, model: &Model) -> Vec<Token> {
        let mut tokens = Vec::new();
        while tokens.len() < self.output_ids.len() {
            let (done, rest) = self.output_ids.split_at(tokens.len());
            let request = exactly([&self.prompt_ids, done].concat(), rest.len());
            let answer = Whole::of(model, &request.temperature(0.0).logprobs(20));
            assert!(answer.tokens.iter().all(|token| token.id() == token.top_logprobs()[0].0));
            let agreeing = answer.ids().iter().zip(rest).take_while(|(a, b)| a == b).count();
            tokens.extend(answer.tokens.into_iter().take(agreeing + 1));
        }
        tokens
    }
}

fn distance((token, expected): (&Token, &Vec<(u32, f32)>)) -> f32 {
    let listed = |id| token.top_logprobs().iter().find(|(other, _)| *other == id);
    let errors = expected
        .iter()
        .map(|&(id, logprob)| listed(id).map_or(f32::INFINITY, |got| (got.1 - logprob).abs()));
    errors.max_by(f32::total_cmp).unwrap()
}

/// The error at the end of 16,000 tokens, as a share of the tolerance. Angles in bf16 would be far
/// off there.
fn long_prompt_error(device: Device) -> f32 {
    #[derive(Deserialize)]
    struct Long {
        tolerance: f32,
        top_logprobs: Vec<Vec<(u32, f32)>>,
    }
    let long: Long =
        serde_json::from_slice(&fs::read(fixture("llama-long.json")).unwrap()).unwrap();
    let folder = edited("llama", "config.json", [": 2048", ": 16384"]);
    let model = Model::builder(folder.path().to_str().unwrap()).device(device).load().unwrap();
    let prompt = Vec::from_iter((0..16_000).map(|index| 3 + (index * index / 7 + index) % 400));
    let scored = Whole::of(&model, &Request::tokens(prompt).max_tokens(0).prompt_logprobs(20));
    let errors = scored.prompt.iter().rev().zip(long.top_logprobs.iter().rev()).map(distance);
    errors.max_by(f32::total_cmp).unwrap() / long.tolerance
}

#[test]
fn the_end_of_a_long_prompt_stays_close_to_transformers() {
    let share = long_prompt_error(Device::Cpu);
    assert!(share < 0.1, "{share}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_stays_close_to_transformers_at_the_end_of_a_long_prompt() {
    let share = long_prompt_error(Device::Cuda(0));
    assert!(share < 1.0, "{share}");
}

#[test]
fn with_an_f32_cache_the_cpu_differs_only_by_rounding() {
    for family in FAMILIES.into_iter().chain(OTHER_FAMILIES) {
        let error =
            Expected::of(family).error(&on_cpu(family).kv_type(KvType::F32).load().unwrap());
        assert!(error < 2e-4, "{family}: {error}");
    }
}

/// Products with MXFP4 round their input to eight bits.
#[test]
fn experts_in_mxfp4_are_within_the_tolerance() {
    for family in IN_MXFP4 {
        let expected = Expected::of(family);
        let error = expected.error(&on_cpu(family).load().unwrap());
        assert!(error < expected.tolerance, "{family}: {error}");
    }
}

#[test]
fn with_a_16_bit_cache_the_cpu_is_closer_than_transformers_in_bf16() {
    for (kv_type, share) in [(KvType::F16, 0.1), (KvType::BF16, 0.5)] {
        for family in FAMILIES {
            let expected = Expected::of(family);
            let error = expected.error(&on_cpu(family).kv_type(kv_type).load().unwrap());
            assert!(error < share * expected.tolerance, "{family}, {kv_type}: {error}");
        }
    }
}

#[test]
fn eight_bits_cost_about_as_much_as_bf16() {
    for family in FAMILIES {
        let expected = Expected::of(family);
        let cache = expected.error(&on_cpu(family).kv_type(KvType::Q8_0).load().unwrap());
        let weights = expected.error(&on_cpu(family).quantize(Quantization::Q8_0).load().unwrap());
        assert!(cache < expected.tolerance, "{family}: {cache}");
        assert!(weights < 2.0 * expected.tolerance, "{family}: {weights}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_is_within_twice_the_error_of_transformers_in_bf16() {
    check_all_families(Device::Cuda(0), 1.0);
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_is_within_half_the_error_of_transformers_in_bf16() {
    check_all_families(Device::Wgpu(0), 0.25);
}

/// `most` is a share of each one's tolerance.
fn check_all_families(device: Device, most: f32) {
    let engine = Engine::builder().device(device).build().unwrap();
    let all = FAMILIES.into_iter().chain(OTHER_FAMILIES).chain(IN_MXFP4);
    let mut shares = Vec::from_iter(all.map(|family| {
        let (expected, model) = (Expected::of(family), engine.open(named(family)).unwrap());
        (family, expected.error(&model) / expected.tolerance)
    }));
    println!("{shares:.2?}");
    shares.retain(|(_, share)| !(..most).contains(share));
    assert_eq!(shares, []);
}

#[test]
#[ignore = "downloads a model of 270 MB"]
fn hub_model_smollm2_agrees_with_transformers() {
    let model =
        Model::builder("HuggingFaceTB/SmolLM2-135M-Instruct").device(Device::Cpu).load().unwrap();
    let error = Expected::read(&fixture("smollm2-135m.json")).error(&model);
    assert!(error < 0.05, "{error}");
}

#[test]
#[ignore = "downloads a model of 550 MB"]
fn hub_model_gpt2_agrees_with_transformers() {
    let model = Model::builder("openai-community/gpt2").device(Device::Cpu).load().unwrap();
    let error = Expected::read(&fixture("gpt2-real.json")).error(&model);
    println!("gpt2: {error}");
    assert!(error < 0.05, "{error}");
}
