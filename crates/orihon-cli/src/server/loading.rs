//! What a client may load, and with which settings.

use std::sync::Arc;

use axum::http::StatusCode;
use orihon::ErrorKind;

use super::catalog::not_found;
use super::{Catalog, Failure, Offer, Result};
use crate::settings::ModelSettings;

/// Blocks until the model is awake. It is on offer only from then, so a failure changes nothing.
pub fn load(catalog: &Catalog, name: &str, asked: ModelSettings) -> Result<Arc<Offer>> {
    let present = catalog.get(name);
    let is_meant =
        |known: &&Offer| asked.clone().without_paths_of(&known.settings).source.is_none();
    let known = present.as_deref().or(catalog.configured(name)).filter(is_meant);
    if known.is_none() && asked.source.is_none() {
        return Err(not_found(format!("there is no model {name:?}: give its source")));
    }
    let name = present.as_deref().or(known).map_or(name, |offer| &offer.name);
    let defaults = known.map_or(&catalog.rules.defaults, |known| &known.settings);
    let asked = asked.without_paths_of(defaults);
    let new_source = known.is_none().then_some("source");
    if let Some(key) = new_source.or(asked.replaced_file()).filter(|_| !catalog.rules.allow_load) {
        let message = format!("a new {key} needs a server that was started with --allow-load");
        return Err(Failure::new(StatusCode::FORBIDDEN, message).in_field(key));
    }
    let offer = Arc::new(Offer::new(name.into(), asked.or(defaults)));
    match &present {
        Some(old) if old.settings.means_the_same(&offer.settings) => match wake(catalog, old) {
            // Its files were written while it slept.
            Err(error) if error.kind() == ErrorKind::Checkpoint && old.served().is_some() => {
                add(catalog, offer, Some(old))
            }
            woken => woken.map(|()| Arc::clone(old)).map_err(failure),
        },
        Some(old) if old.served().is_some() => {
            let message = format!("{name:?} is loaded with other settings: unload it first");
            Err(Failure::new(StatusCode::CONFLICT, message).in_field("model"))
        }
        _ => add(catalog, offer, None),
    }
}

fn add(catalog: &Catalog, offer: Arc<Offer>, stale: Option<&Arc<Offer>>) -> Result<Arc<Offer>> {
    let added = catalog.check(&offer, stale).and_then(|()| {
        wake(catalog, &offer).map_err(failure)?;
        catalog.add(&offer, stale)
    });
    let Err(refusal) = added else { return Ok(offer) };
    // Another client may have loaded the very same meanwhile.
    let is_twin = |other: &Arc<Offer>| {
        refusal.status == StatusCode::CONFLICT && other.settings.means_the_same(&offer.settings)
    };
    catalog.get(&offer.name).filter(is_twin).ok_or(refusal)
}

fn wake(catalog: &Catalog, offer: &Offer) -> orihon::Result<()> {
    offer.open(catalog)?.model.wake()
}

fn failure(error: orihon::Error) -> Failure {
    match error.kind() {
        ErrorKind::Checkpoint => Failure::new(StatusCode::BAD_REQUEST, error.to_string()),
        _ => error.into(),
    }
}
