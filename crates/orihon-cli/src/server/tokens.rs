//! vLLM's `/tokenize` and `/detokenize`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

use super::addressed::Addressed;
use super::openai::{messages, token_name};
use super::{Failure, Result, aside};

/// Tokenizing takes up to 400 bytes of memory for each byte of text.
const MAX_TEXT_BYTES: usize = 2 << 20;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

/// For where no context bounds what is tokenized.
pub fn ensure_countable(field: &str, bytes: usize) -> Result<()> {
    match bytes <= MAX_TEXT_BYTES {
        true => Ok(()),
        false => {
            Err(Failure::invalid(field, format!("may have at most {MAX_TEXT_BYTES} bytes of text")))
        }
    }
}

pub async fn tokenize(body: Addressed) -> Result<Response> {
    aside(move || {
        let mut fields = body.fields()?;
        let model = &body.served.model;
        let add_special = fields.optional("add_special_tokens")?;
        let tokens = match (fields.take("prompt"), fields.take("messages")) {
            (Some(prompt), None) => {
                let text: String = prompt.parse()?;
                ensure_countable("prompt", text.len())?;
                model.tokenize(&text, add_special.unwrap_or(true))?
            }
            (None, Some(list)) => {
                ensure_countable("messages", body.len())?;
                let tokens = model.prompt_ids(&messages::read(&list, &mut fields)?)?;
                let start = model.tokenize("", add_special.unwrap_or(false))?;
                if tokens.starts_with(&start) { tokens } else { [start, tokens].concat() }
            }
            _ => return Err(Failure::invalid("prompt", "or messages is required, but not both")),
        };
        let with_names = fields.flag("return_token_strs")?;
        fields.finish();

        let names = || tokens.iter().map(|&id| token_name(model.token_bytes(id))).collect();
        let token_strs = with_names.then(names);
        let (count, max_model_len) = (tokens.len(), model.info().context());
        Ok(Json(Tokenized { count, max_model_len, tokens, token_strs }).into_response())
    })
    .await
}

pub async fn detokenize(body: Addressed) -> Result<Response> {
    aside(move || {
        let mut fields = body.fields()?;
        let model = &body.served.model;
        let tokens: Vec<u32> = fields.require("tokens")?.parse()?;
        fields.finish();
        let text = model.detokenize(&tokens).map_err(|e| Failure::from(e).in_field("tokens"))?;
        Ok(Json(json!({"prompt": text})).into_response())
    })
    .await
}
