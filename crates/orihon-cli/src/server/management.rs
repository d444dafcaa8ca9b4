//! `/memory`, and the routes that load, unload, put to sleep and wake a model.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, Request, State};
use axum::http::{StatusCode, header};
use serde_json::{Value, json};

use super::body::Body;
use super::offer::Served;
use super::{Catalog, Failure, Offer, Result, apart, loading};

type Shared = State<Arc<Catalog>>;

/// The body of a request that changes the pool.
pub struct Command(Body);

impl<S: Sync> FromRequest<S> for Command {
    type Rejection = Failure;

    /// Any page can make its visitor's browser post here, but the browser then adds `Origin`.
    /// An origin that equals `Host` is no safer: a page can point its own name at this machine.
    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let from_page = request.headers().contains_key(header::ORIGIN);
        let body = Body::from_request(request, state).await?;
        if from_page {
            let message = "a web page may not use this route: the request has an Origin header";
            return Err(Failure::new(StatusCode::FORBIDDEN, message));
        }
        Ok(Self(body))
    }
}

impl Command {
    /// Does something to the model that the body names, and replies with its state.
    async fn run(
        self,
        catalog: Arc<Catalog>,
        act: fn(&Catalog, &Arc<Offer>) -> Result<Value>,
    ) -> Result<Json<Value>> {
        apart(move || {
            let mut fields = self.0.fields()?;
            let offer = catalog.find(&fields.require("model")?.parse::<String>()?)?;
            fields.finish();
            act(&catalog, &offer).map(Json)
        })
        .await
    }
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

pub async fn load(State(catalog): Shared, Command(body): Command) -> Result<Json<Value>> {
    apart(move || {
        let mut fields = body.fields()?;
        let name: String = fields.require("model")?.parse()?;
        let offer = loading::load(&catalog, &name, fields.parse_rest()?)?;
        state(&offer).map(Json)
    })
    .await
}

pub async fn unload(State(catalog): Shared, command: Command) -> Result<Json<Value>> {
    let unload = |catalog: &Catalog, offer: &Arc<Offer>| {
        catalog.remove(offer);
        tracing::info!("unloading {:?}, once its requests have finished", offer.name);
        Ok(json!({"name": offer.name, "state": "unloaded"}))
    };
    command.run(catalog, unload).await
}

pub async fn sleep(State(catalog): Shared, command: Command) -> Result<Json<Value>> {
    let sleep = |_: &Catalog, offer: &Arc<Offer>| {
        offer.served().map(|served| served.model.sleep()).transpose()?;
        state(offer)
    };
    command.run(catalog, sleep).await
}

pub async fn wake(State(catalog): Shared, command: Command) -> Result<Json<Value>> {
    let wake = |catalog: &Catalog, offer: &Arc<Offer>| {
        offer.open(&catalog.engine, catalog.rules.offline)?.model.wake()?;
        state(offer)
    };
    command.run(catalog, wake).await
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
