//! Embeddings and reranking, against sentence-transformers in f32.

use std::fs;

use orihon::{Device, ErrorKind, KvType, Message, Model, Request, Speculation, Task, Texts};
use serde::Deserialize;

use super::{fixture, named, on_cpu};

#[rustfmt::skip]
const FIXTURES: [&str; 8] = [
    "bert", "xlm_roberta", "qwen3_embedding", "bert_reranker", "xlm_roberta_reranker",
    "bert.gguf", "qwen3_embedding.gguf", "xlm_roberta_reranker.gguf",
];

#[derive(Deserialize)]
struct Case {
    #[serde(alias = "document")]
    input: String,
    query: Option<String>,
    prompt_ids: Vec<u32>,
    #[serde(default)]
    embedding: Vec<f32>,
    score: Option<f32>,
}

fn expected(name: &str) -> String {
    format!("{}/expected.json", name.trim_end_matches(".gguf"))
}

fn cases(file: &str) -> Vec<Case> {
    #[derive(Deserialize)]
    struct Expected {
        cases: Vec<Case>,
    }
    serde_json::from_slice::<Expected>(&fs::read(fixture(file)).unwrap()).unwrap().cases
}

fn embed(model: &Model, texts: Texts) -> Vec<Vec<f32>> {
    model.embed(&texts).unwrap().map(Result::unwrap).collect()
}

/// The largest difference in any value or score.
fn error(model: &Model, file: &str) -> f32 {
    let errors = cases(file).into_iter().flat_map(|case| {
        let texts = Texts::new([case.input]);
        let (tokens, got, wanted) = match case.query {
            Some(query) => {
                let scores = model.rerank(&query, &texts).unwrap();
                (
                    scores.prompt_tokens(),
                    scores.map(Result::unwrap).collect(),
                    vec![case.score.unwrap()],
                )
            }
            None => (
                model.embed(&texts).unwrap().prompt_tokens(),
                embed(model, texts).remove(0),
                case.embedding,
            ),
        };
        assert_eq!((tokens, got.len()), (case.prompt_ids.len(), wanted.len()), "{file}");
        got.into_iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs())
    });
    errors.max_by(f32::total_cmp).unwrap()
}

#[test]
fn with_an_f32_cache_they_differ_only_by_rounding() {
    for name in FIXTURES {
        let error = error(&on_cpu(name).kv_type(KvType::F32).load().unwrap(), &expected(name));
        assert!(error < 2e-5, "{name}: {error}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_pools_within_twice_the_error_of_sentence_transformers_in_bf16() {
    check_against_bf16(Device::Cuda(0));
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_pools_within_twice_the_error_of_sentence_transformers_in_bf16() {
    check_against_bf16(Device::Wgpu(0));
}

fn check_against_bf16(device: Device) {
    for name in FIXTURES {
        let file = expected(name);
        let all: serde_json::Value =
            serde_json::from_slice(&fs::read(fixture(&file)).unwrap()).unwrap();
        let limit = 2.0 * all["measured_gap"]["bfloat16"].as_f64().unwrap() as f32;
        let error = error(&named(name).device(device).load().unwrap(), &file);
        assert!(error < limit, "{name}: {error}");
    }
}

#[test]
#[ignore = "downloads three models of 310 MB together"]
fn hub_models_agree_with_sentence_transformers() {
    for (source, file, limit) in [
        ("sentence-transformers/all-MiniLM-L6-v2", "all-minilm-l6-v2.json", 2e-4),
        ("intfloat/e5-small-v2", "e5-small-v2.json", 2e-4),
        // Its scores are logits, of up to 12.
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "ms-marco-minilm-l6-v2.json", 1e-2),
    ] {
        let error = error(&Model::builder(source).device(Device::Cpu).load().unwrap(), file);
        println!("{source}: {error}");
        assert!(error < limit, "{source}: {error}");
    }
}

#[test]
fn a_vector_is_the_same_alone_in_a_batch_from_tokens_and_after_sleep() {
    check_same_vectors(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA H100 or H200"]
fn cuda_gives_the_same_vector_in_any_batch_when_deterministic() {
    check_same_vectors(Device::Cuda(0));
}

fn check_same_vectors(device: Device) {
    for name in ["bert", "qwen3_embedding"] {
        let model = on_cpu(name).device(device).deterministic(true).load().unwrap();
        let cases = cases(&expected(name));
        let alone =
            Vec::from_iter(cases.iter().flat_map(|case| embed(&model, Texts::new([&case.input]))));
        model.sleep().unwrap();
        let both = cases.iter().fold(Texts::default(), |texts, case| {
            texts.with_text(&case.input).with_tokens(&case.prompt_ids[..])
        });
        assert!(
            embed(&model, both).iter().eq(alone.iter().flat_map(|vector| [vector; 2])),
            "{name}"
        );
    }
}

#[test]
fn a_long_text_is_refused_unless_it_may_be_cut_and_then_keeps_its_special_tokens() {
    let (model, text) = (on_cpu("bert").load().unwrap(), "the book ".repeat(400));
    let refusal = model.embed(&Texts::new(["a", &text])).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ContextLength);
    assert!(refusal.to_string().contains("512 tokens (at index 1)"), "{refusal}");
    let all = model.tokenize(&text, true).unwrap();
    for (asked, kept) in [(usize::MAX, 512), (9, 9)] {
        let cut = Texts::default().with_tokens([&all[..kept - 1], &all[all.len() - 1..]].concat());
        assert_eq!(embed(&model, Texts::new([&text]).truncate(asked)), embed(&model, cut));
    }
    assert!(
        model
            .embed(&Texts::new(["a"]).truncate(2))
            .unwrap_err()
            .to_string()
            .contains("more than 2")
    );

    let reranker = on_cpu("bert_reranker").load().unwrap();
    for (query, document) in [("a", &*text), (&text, "a"), (&text, &text)] {
        let texts = Texts::new([document]);
        assert_eq!(reranker.rerank(query, &texts).unwrap_err().kind(), ErrorKind::ContextLength);
        assert_eq!(
            reranker.rerank(query, &texts.truncate(usize::MAX)).unwrap().prompt_tokens(),
            512
        );
    }
}

#[test]
fn fewer_dimensions_are_normalised_again_only_if_the_model_normalises() {
    for (name, all, normalises) in [("bert", 64, true), ("xlm_roberta", 32, false)] {
        let (model, texts) = (on_cpu(name).load().unwrap(), Texts::new(["the book"]));
        assert_eq!(model.info().dimensions(), Some(all));
        let start = embed(&model, texts.clone())[0][..5].to_vec();
        let length = if normalises { start.iter().map(|x| x * x).sum::<f32>().sqrt() } else { 1.0 };
        let short = embed(&model, texts.clone().dimensions(5)).remove(0);
        assert!(
            short.len() == 5 && short.iter().zip(start).all(|(a, b)| (a - b / length).abs() < 1e-6)
        );
        assert!(
            [0, all + 1]
                .iter()
                .all(|&count| model.embed(&texts.clone().dimensions(count)).is_err())
        );
    }
}

#[test]
fn each_kind_of_model_refuses_the_work_of_the_others() {
    let texts = Texts::new(["a"]);
    for (name, task, kind) in [
        ("llama", Task::Generate, "a text generator"),
        ("qwen3_embedding", Task::Embed, "an embedding model"),
        ("bert_reranker", Task::Rerank, "a reranker"),
    ] {
        let model = on_cpu(name).load().unwrap();
        assert_eq!(model.info().task(), task);
        let outcomes = [
            (Task::Generate, model.generate(&Request::chat([Message::user("a")])).err()),
            (Task::Embed, model.embed(&texts).err()),
            (Task::Rerank, model.rerank("a", &texts).err()),
        ];
        for (asked, error) in outcomes {
            let says =
                error.map(|e| e.kind() == ErrorKind::InvalidInput && e.to_string().contains(kind));
            assert_eq!(says, (asked != task).then_some(true), "{name}: {asked:?}");
        }
    }
    for (name, cause) in [("bert", "does not generate text"), ("qwen3_5_text", "recurrent layers")]
    {
        let error = on_cpu(name).speculate(Speculation::Ngram).load().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
