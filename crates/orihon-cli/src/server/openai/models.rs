//! `/v1/models`.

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
    Json(json!({"object": "list", "data": cards}))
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
    })
}
