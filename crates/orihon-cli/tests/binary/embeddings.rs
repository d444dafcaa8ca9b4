//! `orihon embed`, `/v1/embeddings` and `/v1/rerank`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use orihon::{Device, Model, Texts};
use serde_json::{Value, json};

use crate::server::{Server, merged};
use crate::support::{LLAMA, fails, finish, on_cpu, succeeds};

const BERT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/bert");
const RERANKER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/bert_reranker");

fn library(source: &str) -> Model {
    Model::builder(source).device(Device::Cpu).threads(1).load().unwrap()
}

fn vectors(texts: Texts) -> Vec<Vec<f32>> {
    library(BERT).embed(&texts).unwrap().map(Result::unwrap).collect()
}

fn printed(stdout: &str) -> Vec<Vec<f32>> {
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn server() -> Server {
    Server::start(&[&format!("e={BERT}"), &format!("r={RERANKER}"), &format!("g={LLAMA}")])
}

#[test]
fn the_log_names_a_cache_only_for_a_model_that_keeps_one() {
    for (args, keeps_one) in [(["embed", BERT, "a"], false), (["run", LLAMA, "a"], true)] {
        let options: &[&str] = if keeps_one { &["--max-tokens", "1"] } else { &[] };
        let log = succeeds(on_cpu(&args).args(options).env("ORIHON_LOG", "info")).stderr;
        assert_eq!(log.contains("cache for up to"), keeps_one, "{log}");
    }
}

#[test]
fn embed_prints_a_vector_for_each_argument_or_line() {
    let given = succeeds(&mut on_cpu(&["embed", BERT, "a book", "folds", "--dimensions", "4"]));
    assert_eq!(printed(&given.stdout), vectors(Texts::new(["a book", "folds"]).dimensions(4)));
    let piped = finish(&mut on_cpu(&["embed", BERT]), "\u{feff}a book\r\n\nfolds".as_bytes());
    assert_eq!(printed(&piped.stdout), vectors(Texts::new(["a book", "", "folds"])));
    fails(&mut on_cpu(&["embed", LLAMA, "a"]), "is a text generator");
    fails(&mut on_cpu(&["run", BERT, "a"]), "is an embedding model");
}

#[test]
fn embed_prints_the_lines_before_one_that_is_too_long_and_names_it() {
    let lines = format!("a\nb\n{}\nc\n", "the book ".repeat(400));
    let ended = finish(&mut on_cpu(&["embed", BERT]), lines.as_bytes());
    assert_eq!((ended.code, printed(&ended.stdout).len()), (Some(1), 2));
    assert!(ended.stderr.contains("line 3: the input has"), "{ended:?}");
    assert!(ended.stderr.contains("--truncate"), "{ended:?}");
    let binary = finish(&mut on_cpu(&["embed", BERT]), b"a\nb\n\xff\nc\n");
    assert_eq!((binary.code, printed(&binary.stdout).len()), (Some(1), 2));
    let cut = finish(&mut on_cpu(&["embed", BERT, "--truncate"]), lines.as_bytes());
    assert_eq!((cut.code, printed(&cut.stdout).len()), (Some(0), 4));
    // It ends inside a character, just where the reading stops.
    let lines = format!("a\nb{}", "猫".repeat(350_000)).into_bytes();
    let huge = finish(&mut on_cpu(&["embed", BERT, "--truncate"]), &lines[..(1 << 20) + 10]);
    assert_eq!((huge.code, printed(&huge.stdout).len()), (Some(1), 1));
    assert!(huge.stderr.contains("line 2 has more than 1048576 bytes"), "{huge:?}");
}

#[test]
fn embeddings_take_texts_or_tokens_and_give_floats_or_base64() {
    let (server, expected) = (server(), vectors(Texts::new(["a book", "folds"])));
    let tokens = ["a book", "folds"].map(|text| library(BERT).tokenize(text, true).unwrap());
    let ask = |fields| server.post("/v1/embeddings", &merged(json!({"model": "e"}), fields)).json();
    let floats =
        |entry: &Value| serde_json::from_value::<Vec<f32>>(entry["embedding"].clone()).unwrap();
    for input in [json!("a book"), json!(tokens[0]), json!(["a book", "folds"]), json!(tokens)] {
        let reply = ask(json!({"input": input}));
        let data = reply["data"].as_array().unwrap();
        assert_eq!(Vec::from_iter(data.iter().map(floats)), expected[..data.len()]);
        assert_eq!(data[data.len() - 1]["index"], data.len() - 1);
        assert_eq!(reply["usage"]["prompt_tokens"], tokens[..data.len()].concat().len());
    }
    let reply = ask(json!({"input": "folds", "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(bytes, Vec::from_iter(expected[1].iter().flat_map(|value| value.to_le_bytes())));
    let short = ask(
        json!({"input": "the book ".repeat(400), "truncate_prompt_tokens": -1, "dimensions": 3}),
    );
    assert_eq!(
        (floats(&short["data"][0]).len(), &short["usage"]["total_tokens"]),
        (3, &json!(512))
    );
}

#[test]
fn rerank_sorts_the_documents_by_their_scores() {
    let documents = ["a book", "it folds", "the printer"];
    let scores = library(RERANKER).rerank("how", &Texts::new(documents)).unwrap();
    let mut expected = Vec::from_iter(scores.map(Result::unwrap).zip(0..));
    expected.sort_by(|a, b| b.0.total_cmp(&a.0));
    let listed = json!([documents[0], {"text": documents[1]}, documents[2]]);
    let reply = server()
        .post("/v1/rerank", &json!({"model": "r", "query": "how", "documents": listed, "top_n": 2}))
        .json();
    let entry = |&(score, index): &(f32, usize)| {
        let (document, score) =
            (json!({"text": documents[index]}), score.to_string().parse::<f64>().unwrap());
        json!({"index": index, "document": document, "relevance_score": score})
    };
    assert_eq!(reply["results"], Value::from_iter(expected[..2].iter().map(entry)));
}

#[test]
fn an_unknown_field_of_a_document_is_logged() {
    let (server, documents) = (server(), json!([{"text": "a book", "title": "folds"}]));
    server.post("/v1/rerank", &json!({"model": "r", "query": "a", "documents": documents})).json();
    assert!(server.log_until("unknown").contains("\"title\""));
}

#[test]
fn bad_requests_name_their_cause() {
    let server = server();
    let embedding = json!({"model": "e", "input": "a"});
    let ranking = json!({"model": "r", "query": "a", "documents": ["b"]});
    for (path, usual, fields, cause) in [
        ("embeddings", &embedding, json!({"model": "g"}), "is a text generator"),
        ("embeddings", &embedding, json!({"input": []}), "the input is empty"),
        ("embeddings", &embedding, json!({"input": [403]}), "a token id"),
        ("embeddings", &embedding, json!({"input": ["a", 1]}), "input[1] is not valid"),
        ("embeddings", &embedding, json!({"input": vec!["a"; 2049]}), "from 1 to 2048"),
        ("embeddings", &embedding, json!({"input": "a ".repeat(600)}), "truncation was not asked"),
        ("embeddings", &embedding, json!({"input": "a ".repeat(600)}), "truncate_prompt_tokens"),
        ("embeddings", &embedding, json!({"dimensions": 65}), "dimensions"),
        ("embeddings", &embedding, json!({"encoding_format": "hex"}), "float or base64"),
        ("embeddings", &embedding, json!({"truncate_prompt_tokens": 0}), "must be positive"),
        ("embeddings", &embedding, json!({"normalize": false}), "normalize is not supported"),
        ("rerank", &ranking, json!({"model": "e"}), "is an embedding model"),
        ("rerank", &ranking, json!({"documents": []}), "from 1 to 2048"),
        ("rerank", &ranking, json!({"query": "a ".repeat(900)}), "the query has 900 tokens"),
        (
            "rerank",
            &ranking,
            json!({"documents": ["a", "a ".repeat(900)]}),
            "truncate_prompt_tokens",
        ),
        ("rerank", &ranking, json!({"query": null}), "query is required"),
    ] {
        server.post(&format!("/v1/{path}"), &merged(usual.clone(), fields)).error(400, cause);
    }
    server.chat(json!({"model": "e"})).error(400, "is an embedding model");
    server.complete(json!({"model": "r"})).error(400, "is a reranker");
}
