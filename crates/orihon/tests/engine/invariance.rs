//! On the CPU a token's bits depend on nothing but the tokens before it.

use orihon::{Device, KvType, Model, Request, Token};

use super::{Whole, exactly, named, on_cpu, prompt};

fn probe(seed: u32) -> Request {
    exactly(prompt(seed, 20 + 37 * (seed % 8)), 60)
        .seed(seed.into())
        .logprobs(5)
        .frequency_penalty(0.3)
}

fn scores(token: &Token) -> (u32, Option<f32>, &[(u32, f32)]) {
    (token.id(), token.logprob(), token.top_logprobs())
}

#[test]
fn generated_tokens_score_the_same_as_an_uncached_prompt() {
    for family in ["llama", "mistral", "deepseek_v3", "qwen3_5_moe"] {
        let model = on_cpu(family).load().unwrap();
        let answer = Whole::of(&model, &exactly(prompt(1, 250), 300).logprobs(5));
        let all = [prompt(1, 250), answer.ids()].concat();
        let scored = Whole::of(&model, &exactly(all, 0).prompt_logprobs(5));
        assert_eq!(scored.summary.cached_tokens(), 0);
        assert!(answer.tokens.iter().map(scores).eq(scored.prompt[250..].iter().map(scores)));
    }
}

#[test]
fn neither_threads_nor_the_prefix_cache_change_a_bit() {
    let alone = Whole::of(&on_cpu("qwen3").threads(1).load().unwrap(), &probe(7));
    let model = on_cpu("qwen3").threads(5).load().unwrap();
    let [cold, warm] = [(); 2].map(|()| Whole::of(&model, &probe(7)));
    assert_eq!([&cold, &warm].map(|answer| answer.summary.cached_tokens()), [0, 272]);
    assert!(cold.tokens == alone.tokens && warm.tokens == alone.tokens);
}

#[test]
fn mixtures_hybrids_and_windows_give_the_same_alone_in_a_crowd_and_from_the_cache() {
    check_alone_in_a_crowd_and_cached(Device::Cpu, 16);
}

#[test]
#[ignore = "needs an NVIDIA H100 or H200"]
fn cuda_mixtures_hybrids_and_windows_give_the_same_in_any_batch_when_deterministic() {
    check_alone_in_a_crowd_and_cached(Device::Cuda(0), 64);
}

/// A snapshot lies at the last whole block that ends 8 tokens or more before its prompt.
fn check_alone_in_a_crowd_and_cached(device: Device, block_tokens: usize) {
    for family in ["gpt_oss", "gemma4", "qwen3_5_moe"] {
        let load =
            |threads| named(family).device(device).deterministic(true).threads(threads).load();
        let single = load(1).unwrap();
        let alone = Vec::from_iter((0..8).map(|seed| Whole::of(&single, &probe(seed))));
        let model = load(3).unwrap();
        for is_warm in [false, true] {
            let answers = Vec::from_iter((0..8).map(|seed| model.generate(&probe(seed)).unwrap()));
            for (answer, alone) in answers.into_iter().map(Whole::read).zip(&alone) {
                assert_eq!(answer.tokens, alone.tokens, "{family}");
                let (length, cached) =
                    (answer.summary.prompt_tokens(), answer.summary.cached_tokens());
                assert!(
                    if is_warm { cached + block_tokens + 8 > length } else { cached == 0 },
                    "{family}: {cached} of {length}"
                );
            }
            model.sleep().unwrap();
        }
    }
}

/// First short requests fill the cap with states or windows, and then a long one needs it for keys.
#[test]
fn groups_of_layers_take_memory_from_each_other() {
    for family in ["qwen3_5_text", "gemma2"] {
        let load = |mebibytes: usize| {
            on_cpu(family).kv_type(KvType::F32).cache_cap(mebibytes << 20).load().ok()
        };
        let roomy = load(1000).unwrap();
        let crowded =
            (1..100).filter_map(load).find(|model| model.info().context() == 2048).unwrap();
        let crowd = Vec::from_iter((0..30).map(|seed| probe(seed).max_tokens(20)));
        for requests in [&crowd[..], &[exactly(prompt(9, 2040), 8).seed(0).logprobs(5)], &crowd] {
            let answers = Vec::from_iter(requests.iter().map(|own| crowded.generate(own).unwrap()));
            for (answer, request) in answers.into_iter().zip(requests) {
                assert_eq!(
                    Whole::read(answer).tokens,
                    Whole::of(&roomy, request).tokens,
                    "{family}"
                );
            }
        }
    }
}

#[test]
fn the_floor_of_several_groups_stays_within_the_cap() {
    let builder = on_cpu("gemma3_text").kv_type(KvType::F32);
    let model = builder.cache_floor(7 << 20).cache_cap(7 << 20).load().unwrap();
    assert!((1..=7 << 20).contains(&model.memory().unwrap().cache_bytes()));
}

#[test]
fn longrope_keeps_the_keys_of_short_and_long_prompts_apart() {
    let (model, long) =
        (on_cpu("phi3").load().unwrap(), exactly(prompt(1, 129), 5).seed(0).logprobs(5));
    let cached =
        |length| Whole::of(&model, &exactly(prompt(1, length), 40)).summary.cached_tokens();
    assert_eq!([cached(100), cached(128)], [0, 96]);
    let after = Whole::of(&model, &long);
    assert_eq!(after.tokens, Whole::of(&on_cpu("phi3").load().unwrap(), &long).tokens);
    assert_eq!([after.summary.cached_tokens(), cached(140)], [0, 128]);
}

/// The smallest memory limit, to the MiB, under which the cache holds `tokens`.
fn tight(device: Device, tokens: usize) -> Model {
    let load =
        |mebibytes: usize| on_cpu("qwen3").device(device).memory_limit(mebibytes << 20).load().ok();
    (1..1000).filter_map(load).find(|model| model.info().cache_tokens() >= tokens).unwrap()
}

#[test]
fn thirty_requests_in_a_small_pool_give_what_they_give_alone() {
    let (roomy, crowded) = (on_cpu("qwen3").load().unwrap(), tight(Device::Cpu, 1));
    assert!(crowded.info().cache_tokens() <= 1024);
    let answers: Vec<_> = (0..30).map(|seed| crowded.generate(&probe(seed)).unwrap()).collect();
    for (seed, answer) in (0..).zip(answers) {
        assert_eq!(Whole::read(answer).tokens, Whole::of(&roomy, &probe(seed)).tokens);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_stays_close_to_the_cpu_in_a_crowd_that_outgrows_its_pool() {
    let (cpu, gpu) = (on_cpu("qwen3").load().unwrap(), tight(Device::Cuda(0), 1));
    let answers: Vec<_> =
        (0..300).map(|seed| gpu.generate(&probe(seed).max_tokens(150)).unwrap()).collect();
    assert!(gpu.info().cache_tokens() < 256 * 150);
    for answer in answers {
        let prompt = answer.prompt_ids().to_vec();
        let answer = Whole::read(answer);
        let scored =
            Whole::of(&cpu, &exactly([&prompt[..], &answer.ids()].concat(), 0).prompt_logprobs(0));
        for (got, wanted) in answer.tokens.iter().zip(&scored.prompt[prompt.len()..]) {
            // The tolerance of this checkpoint's reference.
            assert!((got.logprob().unwrap() - wanted.logprob().unwrap()).abs() < 0.15);
        }
    }
}
