//! `/v1/models`. Anthropic's clients ask there too, so a card has their fields as well.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use orihon::{ModelInfo, Task};
use serde_json::{Value, json};

use crate::server::{Catalog, Offer, Result};

pub async fn list(State(catalog): State<Arc<Catalog>>) -> Json<Value> {
    let mut cards = Vec::new();
    for offer in catalog.offers() {
        cards.extend(offer.names().map(|name| card(name, &offer)));
    }
    Json(json!({"object": "list", "data": cards, "has_more": false}))
}

pub async fn retrieve(
    State(catalog): State<Arc<Catalog>>,
    name: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(name) = name?;
    Ok(Json(card(&name, &*catalog.find(&name)?)))
}

fn card(name: &str, offer: &Offer) -> Value {
    let info = offer.served().map(|served| served.model.info());
    let task = info.map(|info| match info.task() {
        Task::Embed => "embed",
        Task::Rerank => "rerank",
        _ => "generate",
    });
    json!({
        "id": name,
        "object": "model",
        "created": offer.created,
        "owned_by": "orihon",
        "max_model_len": info.map(ModelInfo::context),
        "root": offer.name,
        "task": task,
        "type": "model",
        "display_name": name,
        // It stands for a date of release that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": info.map(ModelInfo::context),
    })
}
