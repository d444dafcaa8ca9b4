//! `/v1/embeddings`, and vLLM's `/v1/rerank`.

use std::future::poll_fn;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use orihon::{Results, Texts};
use serde::Serialize;
use serde_json::{Value, json};

use crate::server::addressed::Addressed;
use crate::server::fields::{Field, Fields, Sequence};
use crate::server::generation::blame;
use crate::server::{Failure, Result, aside, fresh_id};

/// As many as OpenAI takes.
const MAX_TEXTS: usize = 2048;
const TRUNCATE: &str = "truncate_prompt_tokens";

#[derive(Serialize)]
struct Embeddings {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    usage: Usage,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Ranking {
    id: String,
    model: String,
    results: Vec<Ranked>,
    usage: Usage,
}

#[derive(Serialize)]
struct Ranked {
    index: usize,
    document: Option<Value>,
    relevance_score: f32,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

pub async fn embeddings(body: Addressed) -> Result<Response> {
    let model = body.served.name.clone();
    let (results, in_base64, _places) = aside(move || {
        let mut fields = body.fields()?;
        let items = fields.require("input")?.sequences(MAX_TEXTS)?;
        let count = items.len() as u32;
        let texts = items.into_iter().fold(Texts::default(), |texts, item| match item {
            Sequence::Text(text) => texts.with_text(text),
            Sequence::Tokens(tokens) => texts.with_tokens(tokens),
        });
        let texts = fields.optional("dimensions")?.into_iter().fold(texts, Texts::dimensions);
        let in_base64 = match fields.optional::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(Failure::invalid("encoding_format", "must be float or base64")),
        };
        fields.refuse(&[
            ("add_special_tokens", &["true"]),
            ("normalize", &[]),
            ("embed_dtype", &["\"float32\""]),
            ("endianness", &["\"little\"", "\"native\""]),
        ])?;
        let (texts, places) = (with_settings(texts, fields)?, body.served.admit(count)?);
        let results = body.served.model.embed(&texts);
        let results = results.map_err(|error| advise(blame(error, "input", None)))?;
        Ok((results, in_base64, places))
    })
    .await?;
    let (vectors, usage) = gather(results).await?;
    aside(move || {
        let entry = |(index, values): (usize, Vec<f32>)| {
            let bytes = || Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            let embedding = if in_base64 {
                Vector::Base64(BASE64_STANDARD.encode(bytes()))
            } else {
                Vector::Floats(values)
            };
            Embedding { object: "embedding", index, embedding }
        };
        let data = vectors.into_iter().enumerate().map(entry).collect();
        Ok(Json(Embeddings { object: "list", model, data, usage }).into_response())
    })
    .await
}

pub async fn rerank(body: Addressed) -> Result<Response> {
    let model = body.served.name.clone();
    let (results, documents, top, _places) = aside(move || {
        let mut fields = body.fields()?;
        let query = fields.text("query")?;
        let documents = fields.require("documents")?.some_items(MAX_TEXTS)?;
        let documents = documents.iter().map(document_text).collect::<Result<Vec<_>>>()?;
        let top = fields.optional("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
        let returned = fields.optional("return_documents")?.unwrap_or(true);
        fields.refuse(&[("use_activation", &["true"]), ("activation", &["true"])])?;
        let texts = with_settings(Texts::new(&documents), fields)?;
        let places = body.served.admit(documents.len() as u32)?;
        let results =
            body.served.model.rerank(&query, &texts).map_err(|error| advise(error.into()))?;
        Ok((results, returned.then_some(documents), top, places))
    })
    .await?;
    let (scores, usage) = gather(results).await?;
    aside(move || {
        let mut order = Vec::from_iter(0..scores.len());
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let entry = |index: usize| {
            let document = documents.as_ref().map(|all| json!({"text": all[index]}));
            Ranked { index, document, relevance_score: scores[index] }
        };
        let (id, results) =
            (fresh_id("rerank-"), Vec::from_iter(order.into_iter().take(top).map(entry)));
        Ok(Json(Ranking { id, model, results, usage }).into_response())
    })
    .await
}

fn document_text(document: &Field) -> Result<String> {
    if document.is_string() {
        return document.parse();
    }
    let mut fields = document.object()?;
    let text = fields.text("text");
    fields.finish();
    text
}

/// Takes the fields that both routes have, which are the last.
fn with_settings(texts: Texts, mut fields: Fields) -> Result<Texts> {
    let texts = match fields.optional::<isize>(TRUNCATE)? {
        None => texts,
        Some(-1) => texts.truncate(usize::MAX),
        Some(tokens @ 1..) => texts.truncate(tokens.unsigned_abs()),
        Some(_) => {
            return Err(Failure::invalid(
                TRUNCATE,
                "must be positive, or -1 for the model's limit",
            ));
        }
    };
    let texts = fields.optional::<String>("cache_salt")?.into_iter().fold(texts, Texts::cache_salt);
    fields.refuse(&[("truncation_side", &["\"right\""])])?;
    fields.skip(&["user"]);
    fields.finish();
    Ok(texts)
}

fn advise(mut failure: Failure) -> Failure {
    if failure.overflow.is_some() {
        failure.message += &format!("; \"{TRUNCATE}\": -1 cuts it to fit");
    }
    failure
}

async fn gather<T>(mut results: Results<T>) -> Result<(Vec<T>, Usage)> {
    let mut all = Vec::new();
    while let Some(result) = poll_fn(|context| results.poll_next(context)).await {
        all.push(result?);
    }
    Ok((
        all,
        Usage { prompt_tokens: results.prompt_tokens(), total_tokens: results.prompt_tokens() },
    ))
}
