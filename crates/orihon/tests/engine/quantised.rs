//! Quantised checkpoints against transformers in f32 on the dequantised weights.

use orihon::{Device, ModelBuilder, Quantization};

use super::oracle::Expected;
use super::{fixture, on_cpu};

const FP8: [&str; 3] = ["fp8-static", "fp8-channel", "fp8-blocks"];
const INTEGERS: [&str; 6] = ["awq", "gptq-4", "gptq-4-desc-act", "gptq-8-v2", "w4a16", "w8a16"];

fn case(name: &'static str) -> (&'static str, ModelBuilder, Expected) {
    let folder = &format!("quantised/{name}");
    (name, on_cpu(folder), Expected::of(folder))
}

fn fp8_cases() -> impl Iterator<Item = (&'static str, ModelBuilder, Expected)> {
    let rounded = on_cpu("llama").quantize(Quantization::FP8);
    let expected = Expected::read(&fixture("llama-fp8.json"));
    FP8.into_iter().map(case).chain([("--quantize fp8", rounded, expected)])
}

fn assert_close(name: &str, builder: ModelBuilder, expected: &Expected, tolerance: f32) {
    let error = expected.error(&builder.load().unwrap());
    println!("{name}: {error} of {tolerance}");
    assert!(error < tolerance, "{name}: {error} of {tolerance}");
}

#[test]
fn fp8_on_the_cpu_is_within_twice_the_error_of_bf16() {
    for (name, builder, expected) in fp8_cases() {
        assert_close(name, builder, &expected, expected.tolerance);
    }
}

#[test]
fn integers_on_the_cpu_are_within_twice_the_error_of_rounding_the_inputs() {
    for (name, builder, expected) in INTEGERS.map(case) {
        assert_close(name, builder, &expected, expected.rounded_input_tolerance);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_runs_fp8_within_twice_the_error_of_rounding_the_inputs() {
    for (name, builder, expected) in fp8_cases() {
        let builder = builder.device(Device::Cuda(0));
        assert_close(name, builder, &expected, expected.rounded_input_tolerance);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_runs_integers_within_twice_the_error_of_bf16() {
    for (name, builder, expected) in INTEGERS.map(case) {
        assert_close(name, builder.device(Device::Cuda(0)), &expected, expected.tolerance);
    }
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_runs_fp8_and_integers_within_twice_the_error_of_bf16() {
    for (name, builder, expected) in fp8_cases().chain(INTEGERS.map(case)) {
        assert_close(name, builder.device(Device::Wgpu(0)), &expected, expected.tolerance);
    }
}
