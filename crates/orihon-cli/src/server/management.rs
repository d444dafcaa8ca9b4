//! `/health`, `/memory`, and the routes that load, unload, put to sleep and wake a model.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::body::Body;
use super::offer::Served;
use super::{Catalog, Failure, Offer, Result, apart, loading};

type Shared = State<Arc<Catalog>>;

/// Does something to the model that the body names, and replies with its state.
async fn run(
    catalog: Arc<Catalog>,
    body: Body,
    act: fn(&Catalog, &Arc<Offer>) -> Result<Value>,
) -> Result<Json<Value>> {
    apart(move || {
        let mut fields = body.fields()?;
        let offer = catalog.find(&fields.text("model")?)?;
        fields.finish();
        act(&catalog, &offer).map(Json)
    })
    .await
}

pub async fn health(State(catalog): Shared) -> Result<Json<Value>> {
    if let Some(fault) = catalog.engine.fault() {
        let message = format!("the device has failed: {fault}");
        return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    catalog
        .offers()
        .iter()
        .filter_map(|offer| offer.served())
        .try_for_each(|served| served.ensure_healthy())?;
    Ok(Json(json!({"status": "ok"})))
}

pub async fn memory(State(catalog): Shared) -> Result<Json<Value>> {
    apart(move || {
        let models =
            catalog.offers().iter().map(|offer| state(offer)).collect::<Result<Value>>()?;
        let leaving =
            catalog.leaving().into_iter().map(|served| entry(&served.name, Some(&served)));
        let unloading = leaving.collect::<Result<Value>>()?;
        let pool = catalog.engine.memory()?;
        Ok(Json(json!({
            "limit_bytes": pool.limit_bytes(),
            "committed_bytes": pool.committed_bytes(),
            "host_bytes": pool.host_bytes(),
            "models": models,
            "unloading": unloading,
        })))
    })
    .await
}

pub async fn load(State(catalog): Shared, body: Body) -> Result<Json<Value>> {
    apart(move || {
        let mut fields = body.fields()?;
        let name = fields.text("model")?;
        let offer = loading::load(&catalog, &name, fields.parse_rest()?)?;
        state(&offer).map(Json)
    })
    .await
}

pub async fn unload(State(catalog): Shared, body: Body) -> Result<Json<Value>> {
    let unload = |catalog: &Catalog, offer: &Arc<Offer>| {
        catalog.remove(offer);
        tracing::info!("unloading {:?}, once its requests have finished", offer.name);
        Ok(json!({"name": offer.name, "state": "unloaded"}))
    };
    run(catalog, body, unload).await
}

pub async fn sleep(State(catalog): Shared, body: Body) -> Result<Json<Value>> {
    let sleep = |_: &Catalog, offer: &Arc<Offer>| {
        offer.served().map(|served| served.model.sleep()).transpose()?;
        state(offer)
    };
    run(catalog, body, sleep).await
}

pub async fn wake(State(catalog): Shared, body: Body) -> Result<Json<Value>> {
    let wake = |catalog: &Catalog, offer: &Arc<Offer>| {
        offer.open(catalog)?.model.wake()?;
        state(offer)
    };
    run(catalog, body, wake).await
}

fn state(offer: &Offer) -> Result<Value> {
    let mut entry = entry(&offer.name, offer.served())?;
    entry["pinned"] = (offer.settings.pinned == Some(true)).into();
    Ok(entry)
}

fn entry(name: &str, served: Option<&Arc<Served>>) -> Result<Value> {
    let memory = served.map(|served| served.model.memory()).transpose()?;
    Ok(json!({
        "name": name,
        "state": if memory.is_some_and(|m| m.is_awake()) { "awake" } else { "asleep" },
        "weight_bytes": memory.map_or(0, |m| m.weight_bytes()),
        "cache_bytes": memory.map_or(0, |m| m.cache_bytes()),
        "host_bytes": memory.map_or(0, |m| m.host_bytes()),
    }))
}
