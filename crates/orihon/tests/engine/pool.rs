//! Several models in one engine, on the CPU and on a GPU.

use std::fs;

use orihon::{Device, Engine, EngineBuilder, ErrorKind, KvType, Model, Request};

use super::{Whole, exactly, fixture, named, prompt};

const FAMILIES: [&str; 3] = ["llama", "qwen2", "qwen3"];

fn on(device: Device) -> EngineBuilder {
    Engine::builder().device(device).threads(2)
}

fn request(seed: u32, length: u32) -> Request {
    exactly(prompt(seed, length), 12).temperature(0.0).logprobs(3)
}

fn committed(engine: &Engine) -> usize {
    engine.memory().unwrap().committed_bytes()
}

/// Three models take turns where only one has room for its weights and buffers.
fn check_turns(device: Device, host_memory: usize) {
    let alone = FAMILIES.map(|family| {
        let engine = on(device).build().unwrap();
        let model = engine.open(named(family)).unwrap();
        let answers = [0, 1].map(|seed| Whole::of(&model, &request(seed, 50)).tokens);
        (answers, committed(&engine))
    });
    let limit = alone.iter().map(|(_, bytes)| *bytes).max().unwrap();
    let engine = on(device).memory_limit(limit).host_memory(host_memory).build().unwrap();
    let models = FAMILIES.map(|family| engine.open(named(family)).unwrap());
    for seed in 0..2 {
        let answers = models.each_ref().map(|model| model.generate(&request(seed, 50)).unwrap());
        for (answer, (expected, _)) in answers.into_iter().zip(&alone) {
            assert_eq!(Whole::read(answer).tokens, expected[seed as usize]);
            let memory = engine.memory().unwrap();
            assert!(memory.committed_bytes() <= limit && memory.host_bytes() <= host_memory);
        }
    }
    // wgpu's slabs shrink with the limit, which leaves room for a second model.
    let most = if matches!(device, Device::Wgpu(_)) { 2 } else { 1 };
    let awake = models.iter().filter(|model| model.memory().unwrap().is_awake()).count();
    assert!((1..=most).contains(&awake), "{awake}");
}

/// The prefix that is asked for lies at the cache's end, behind blocks that sleep squeezes out.
fn check_sleep(device: Device, kv_type: KvType) {
    let engine = on(device).build().unwrap();
    let model = engine.open(named("llama").kv_type(kv_type)).unwrap();
    let twins = model.generate_choices(&request(5, 3), 128).unwrap();
    Whole::of(&model, &request(1, 1000));
    twins.into_iter().for_each(|answer| drop(Whole::read(answer)));
    let second = Whole::of(&model, &request(1, 1000));
    assert!(second.summary.cached_tokens() > 900);
    for wakes in [true, false] {
        model.sleep().unwrap();
        let asleep = model.memory().unwrap();
        assert_eq!((asleep.is_awake(), asleep.weight_bytes()), (false, 0));
        assert_eq!(committed(&engine), asleep.cache_bytes());
        assert_eq!(asleep.cache_bytes() == 0, matches!(device, Device::Cuda(_)));
        if wakes {
            model.wake().unwrap();
        }
        let third = Whole::of(&model, &request(1, 1000));
        assert_eq!(third.summary.cached_tokens(), second.summary.cached_tokens());
        assert_eq!(third.tokens, second.tokens);
    }
    drop(model);
    let memory = engine.memory().unwrap();
    assert_eq!((memory.committed_bytes(), memory.host_bytes()), (0, 0));
}

fn check_sharing(device: Device) {
    let engine = on(device).build().unwrap();
    let open = |kv_type| engine.open(named("llama").kv_type(kv_type)).unwrap();
    let (first, second) = (open(KvType::F16), open(KvType::BF16));
    first.wake().unwrap();
    let one = committed(&engine);
    let expected = Whole::of(&second, &request(0, 9)).tokens;
    assert_eq!(committed(&engine), 2 * one - first.info().weight_bytes());
    first.sleep().unwrap();
    assert_eq!(Whole::of(&second, &request(0, 9)).tokens, expected);
    second.sleep().unwrap();
    assert_eq!(Whole::of(&second, &request(0, 9)).tokens, expected);
}

#[test]
fn models_that_do_not_fit_together_answer_as_they_do_alone() {
    check_turns(Device::Cpu, 0);
}

#[test]
fn a_prefix_survives_sleep_and_compaction() {
    check_sleep(Device::Cpu, KvType::F32);
}

#[test]
fn two_models_of_one_source_share_their_weights() {
    check_sharing(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_models_that_do_not_fit_together_answer_as_they_do_alone() {
    for host_memory in [0, 40 << 20, 1 << 30] {
        check_turns(Device::Cuda(0), host_memory);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_prefixes_survive_sleep() {
    check_sleep(Device::Cuda(0), KvType::BF16);
    check_sleep(Device::Cuda(0), KvType::FP8);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_models_of_one_source_share_their_weights() {
    check_sharing(Device::Cuda(0));
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_models_take_turns_sleep_with_their_prefixes_and_share_their_weights() {
    check_turns(Device::Wgpu(0), 0);
    check_sleep(Device::Wgpu(0), KvType::F16);
    check_sharing(Device::Wgpu(0));
}

#[test]
fn a_model_whose_file_was_written_while_it_slept_does_not_wake() {
    let (engine, folder) = (on(Device::Cpu).build().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.gguf");
    fs::write(&path, fs::read(fixture("llama.gguf")).unwrap()).unwrap();
    let model = engine.open(Model::builder(path.to_str().unwrap())).unwrap();
    model.wake().and_then(|()| model.sleep()).unwrap();
    fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert!(model.wake().unwrap_err().to_string().contains("files have changed"));
    fs::write(&path, "cut short").unwrap();
    assert!(model.wake().unwrap_err().to_string().contains("files have changed"));
    assert_eq!(committed(&engine), 0);
}

#[test]
fn settings_that_cannot_hold_are_refused_by_name() {
    let engine = on(Device::Cpu).memory_limit(64 << 20).build().unwrap();
    let refusals = [
        (named("llama").threads(1), "those of its engine"),
        (named("llama").cache_floor(1 << 30), "and the limit is 64.0 MiB"),
        (named("llama").cache_cap(1), "is below its floor"),
        (named("llama").default_top_p(1.5), "top_p"),
        (Model::builder("no-such-org/no-such-model").offline(true), "orihon pull"),
    ];
    for (builder, cause) in refusals {
        let error = engine.open(builder).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(committed(&engine), 0);
}

#[test]
fn a_request_beyond_the_cap_is_told_the_bytes() {
    let engine = on(Device::Cpu).memory_limit(20 << 30).build().unwrap();
    let model = engine.open(Model::builder("random:llama-3-8b").cache_cap(2 << 20)).unwrap();
    let error = model.generate(&Request::tokens(vec![5; 17])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContextLength);
    let sizes = "18 tokens would need 4.0 MiB of cache, and 2.0 MiB are available";
    assert!(error.to_string().ends_with(sizes), "{error}");
}

#[test]
fn a_pinned_model_cuts_the_context_of_another_while_it_is_there() {
    let engine = on(Device::Cpu).memory_limit(20 << 30).build().unwrap();
    let large = engine.open(Model::builder("random:llama-3-8b").max_context(4096)).unwrap();
    let spare_bytes = large.info().cache_tokens() * (128 << 10);
    drop((large, engine));

    let engine = on(Device::Cpu).memory_limit((20 << 30) - spare_bytes + (32 << 20));
    let engine = engine.build().unwrap();
    let large = engine.open(Model::builder("random:llama-3-8b").name("large")).unwrap();
    assert_eq!(large.info().context(), 256);
    let error = engine.open(named("llama").pinned(true).cache_floor(32 << 20)).unwrap_err();
    assert!(error.to_string().contains("cannot be pinned: then large needs"), "{error}");
    let pinned = engine.open(named("llama").pinned(true).cache_floor(16 << 20)).unwrap();
    assert!((16..128).contains(&large.info().context()));
    let error = large.generate(&Request::tokens(vec![5; 127])).unwrap_err();
    assert!(error.to_string().contains("128 tokens would need 16.0 MiB"), "{error}");
    drop(pinned);
    assert_eq!((committed(&engine), large.info().context()), (0, 256));
}

#[test]
fn weights_that_a_pinned_model_has_count_once() {
    let both = |engine: &Engine| {
        let models =
            [true, false].map(|pinned| engine.open(named("llama").pinned(pinned)).unwrap());
        models[1].wake().unwrap();
        committed(engine)
    };
    let limit = both(&on(Device::Cpu).build().unwrap());
    assert_eq!(both(&on(Device::Cpu).memory_limit(limit).build().unwrap()), limit);
}
