//! The models on offer, by name, and the engine that they share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::Context;
use axum::http::StatusCode;
use orihon::{Engine, Swarm, internal};
use tokio::sync::Notify;

use super::offer::{Offer, Served};
use super::{Failure, Result, apart};
use crate::settings::ModelSettings;

pub struct Catalog {
    pub engine: Engine,
    pub rules: Rules,
    /// Fails the running requests, when the server can wait for them no longer.
    pub cut_off: Arc<Notify>,
    /// What the server started with. An unloaded model can come back from here.
    configured: Vec<Offer>,
    /// Never locked while anything slow is done.
    offers: Mutex<Vec<Arc<Offer>>>,
    /// Unloaded models, which requests may still hold.
    leaving: Mutex<Vec<Weak<Served>>>,
}

/// What holds for all models, also those that are loaded later.
pub struct Rules {
    pub defaults: ModelSettings,
    pub allow_load: bool,
    pub offline: bool,
    /// Where the layers are, if they are not here.
    pub swarm: Option<Swarm>,
    /// The most sequences of one model that may be waiting, running or unread.
    pub max_queue: u32,
    pub heartbeat: Duration,
}

impl Catalog {
    /// Opens no model yet.
    pub fn new(engine: Engine, rules: Rules, offers: Vec<Offer>) -> Result<Self> {
        let offers: Vec<_> = offers.into_iter().map(Arc::new).collect();
        ensure_distinct_names(&offers)?;
        let configured =
            offers.iter().map(|o| Offer::new(o.name.clone(), o.settings.clone())).collect();
        Ok(Self {
            engine,
            rules,
            cut_off: Arc::default(),
            configured,
            offers: offers.into(),
            leaving: Mutex::default(),
        })
    }

    /// Checks every model, and then loads as many as fit. Pinned ones take their room first.
    pub fn fill(&self) -> anyhow::Result<()> {
        let mut offers = self.offers();
        offers.sort_by_key(|offer| offer.settings.pinned != Some(true));
        let cannot_load = |name: &str| format!("cannot load {name}");
        let opened =
            offers.iter().map(|offer| offer.open(self).with_context(|| cannot_load(&offer.name)));
        let opened = opened.collect::<anyhow::Result<Vec<_>>>()?;
        // Workers may come at any time.
        if self.rules.swarm.is_some() {
            return Ok(());
        }
        for Served { name, model, .. } in opened.into_iter().map(Arc::as_ref) {
            if !internal::wake_if_room(model).with_context(|| cannot_load(name))? {
                tracing::info!("{name} does not fit yet, and sleeps until it is used");
            }
        }
        Ok(())
    }

    pub fn offers(&self) -> Vec<Arc<Offer>> {
        self.lock().clone()
    }

    pub fn get(&self, name: &str) -> Option<Arc<Offer>> {
        self.lock().iter().find(|offer| offer.names().any(|own| own == name)).cloned()
    }

    /// A model that the server started with, by its name or an alias.
    pub fn configured(&self, name: &str) -> Option<&Offer> {
        self.configured.iter().find(|offer| offer.names().any(|own| own == name))
    }

    pub fn find(&self, name: &str) -> Result<Arc<Offer>> {
        self.get(name).ok_or_else(|| {
            not_found(if self.configured(name).is_some() {
                format!("the model {name:?} was unloaded: /models/load brings it back")
            } else {
                format!("there is no model {name:?}: {}", self.choice())
            })
        })
    }

    /// The model that a body asks for. It need not ask when there is only one.
    pub fn requested(&self, name: Option<&str>) -> Result<Arc<Offer>> {
        if let Some(name) = name {
            return self.find(name);
        }
        match &self.offers()[..] {
            [only] => Ok(Arc::clone(only)),
            _ => Err(Failure::invalid("model", format!("is required: {}", self.choice()))),
        }
    }

    /// Opens a model if this is its first use.
    pub async fn served(self: &Arc<Self>, offer: Arc<Offer>) -> Result<Arc<Served>> {
        if let Some(served) = offer.served() {
            return Ok(Arc::clone(served));
        }
        let turn = Arc::clone(&offer.opening).lock_owned().await;
        let catalog = Arc::clone(self);
        apart(move || {
            let _turn = turn;
            Ok(Arc::clone(offer.open(&catalog)?))
        })
        .await
    }

    /// Whether [`add`](Self::add) would take it now.
    pub fn check(&self, offer: &Arc<Offer>, stale: Option<&Arc<Offer>>) -> Result<()> {
        ensure_distinct_names(&with(self.offers(), offer, stale))
    }

    /// It takes the place of `stale`, or of an unopened offer of the same name.
    pub fn add(&self, offer: &Arc<Offer>, stale: Option<&Arc<Offer>>) -> Result<()> {
        let mut offers = self.lock();
        let changed = with(offers.clone(), offer, stale);
        ensure_distinct_names(&changed)?;
        *offers = changed;
        Ok(())
    }

    pub fn remove(&self, offer: &Arc<Offer>) {
        self.lock().retain(|other| !Arc::ptr_eq(other, offer));
        let mut leaving = self.leaving.lock().unwrap_or_else(PoisonError::into_inner);
        leaving.retain(|served| served.strong_count() > 0);
        leaving.extend(offer.served().map(Arc::downgrade));
    }

    /// The unloaded models that are finishing their requests.
    pub fn leaving(&self) -> Vec<Arc<Served>> {
        let leaving = self.leaving.lock().unwrap_or_else(PoisonError::into_inner);
        leaving.iter().filter_map(Weak::upgrade).collect()
    }

    fn choice(&self) -> String {
        let names: Vec<_> = self.lock().iter().map(|offer| format!("{:?}", offer.name)).collect();
        format!(
            "this server has {}",
            if names.is_empty() { "none".into() } else { names.join(", ") }
        )
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Offer>>> {
        self.offers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn not_found(message: String) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, message).in_field("model").with_code("model_not_found")
}

fn with(
    mut offers: Vec<Arc<Offer>>,
    new: &Arc<Offer>,
    stale: Option<&Arc<Offer>>,
) -> Vec<Arc<Offer>> {
    offers.retain(|offer| stale.is_none_or(|stale| !Arc::ptr_eq(offer, stale)));
    offers.retain(|offer| offer.name != new.name || offer.served().is_some());
    offers.push(Arc::clone(new));
    offers
}

fn ensure_distinct_names(offers: &[Arc<Offer>]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for name in offers.iter().flat_map(|offer| offer.names()) {
        if name.is_empty() {
            return Err(Failure::invalid("model", "names and aliases may not be empty"));
        }
        if !seen.insert(name) {
            let message = format!("two models are named {name:?}: names and aliases must differ");
            return Err(Failure::new(StatusCode::CONFLICT, message));
        }
    }
    Ok(())
}

#[cfg(test)]
impl Catalog {
    pub fn on_cpu(offers: Vec<Offer>) -> Self {
        let engine = Engine::builder().device(orihon::Device::Cpu).threads(1).build().unwrap();
        let rules = Rules {
            defaults: ModelSettings::default(),
            allow_load: false,
            offline: true,
            swarm: None,
            max_queue: 128,
            heartbeat: Duration::from_secs(2),
        };
        Self::new(engine, rules, offers).unwrap()
    }
}
