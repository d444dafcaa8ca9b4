//! `/metrics`, in the OpenMetrics text that Prometheus reads.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use orihon::internal::activity;
use orihon::{EngineMemory, ModelMemory};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::offer::Served;
use super::{Catalog, Failure, Result, apart};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the requests of one model add to.
pub struct Meters {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub finished: Counter,
    pub cancelled: Counter,
    pub failed: Counter,
    pub refused: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
}

impl Default for Meters {
    fn default() -> Self {
        let [finished, cancelled, failed, refused, prompt_tokens, cached_tokens, generated_tokens] =
            Default::default();
        Self {
            first_token: Histogram::new(exponential_buckets(0.005, 2.0, 17)),
            between_tokens: Histogram::new(exponential_buckets(0.001, 2.0, 14)),
            finished,
            cancelled,
            failed,
            refused,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
        }
    }
}

struct Snapshot {
    pool: EngineMemory,
    models: Vec<(Arc<Served>, ModelMemory)>,
}

pub async fn report(State(catalog): State<Arc<Catalog>>) -> Result<impl IntoResponse> {
    apart(move || {
        let opened = catalog.offers().into_iter().filter_map(|offer| offer.served().cloned());
        let models = opened.map(|served| served.model.memory().map(|memory| (served, memory)));
        let snapshot = Snapshot {
            pool: catalog.engine.memory()?,
            models: models.collect::<orihon::Result<_>>()?,
        };
        let (mut registry, mut report) = (Registry::with_prefix("orihon"), String::new());
        registry.register_collector(Box::new(snapshot));
        text::encode(&mut report, &registry).map_err(|_| Failure::bug())?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], report))
    })
    .await
}

impl Snapshot {
    fn by_model<M: EncodeMetric + TypedMetric>(
        &self,
        encoder: &mut DescriptorEncoder,
        (name, help): (&str, &str),
        read: impl Fn(&Meters, &ModelMemory) -> M,
    ) -> fmt::Result {
        let mut family = encoder.encode_descriptor(name, help, None, M::TYPE)?;
        self.models.iter().try_for_each(|(served, memory)| {
            read(&served.meters, memory).encode(family.encode_family(&[("model", &*served.name)])?)
        })
    }
}

type Reading<T> = (&'static str, &'static str, fn(&Meters, &ModelMemory) -> T);

const HISTOGRAMS: [Reading<Histogram>; 2] = [
    ("time_to_first_token_seconds", "From queueing a sequence to its first token", |m, _| {
        m.first_token.clone()
    }),
    ("time_between_tokens_seconds", "From a token to the next", |m, _| m.between_tokens.clone()),
];

const COUNTERS: [Reading<u64>; 8] = [
    ("requests_finished", "Requests for generation that ran to their end", |m, _| m.finished.get()),
    ("requests_cancelled", "Those whose client left", |m, _| m.cancelled.get()),
    ("requests_failed", "Those that failed after they were queued", |m, _| m.failed.get()),
    ("requests_refused", "Requests that found the queue full", |m, _| m.refused.get()),
    ("prompt_tokens", "Prompt tokens of finished sequences", |m, _| m.prompt_tokens.get()),
    ("cached_prompt_tokens", "Those that came from the prefix cache", |m, _| m.cached_tokens.get()),
    ("generated_tokens", "Tokens generated", |m, _| m.generated_tokens.get()),
    ("preemptions", "Times that a sequence gave its cache back", |_, now| {
        activity(now).preemptions
    }),
];

const GAUGES: [Reading<usize>; 6] = [
    ("sequences_running", "Sequences that hold cache", |_, now| activity(now).running),
    ("sequences_waiting", "Sequences that wait for their turn", |_, now| activity(now).waiting),
    ("model_awake", "1 if the model is awake", |_, now| now.is_awake().into()),
    ("model_weight_bytes", "Its weights on the device", |_, now| now.weight_bytes()),
    ("model_cache_bytes", "Its cache on the device", |_, now| now.cache_bytes()),
    ("model_host_bytes", "Its copies beside a GPU", |_, now| now.host_bytes()),
];

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let gauge = |value: usize| ConstGauge::new(value as u64);
        for (name, help, read) in HISTOGRAMS {
            self.by_model(&mut encoder, (name, help), read)?;
        }
        for (name, help, read) in COUNTERS {
            self.by_model(&mut encoder, (name, help), |m, now| ConstCounter::new(read(m, now)))?;
        }
        for (name, help, read) in GAUGES {
            self.by_model(&mut encoder, (name, help), |m, now| gauge(read(m, now)))?;
        }
        for (name, help, bytes) in [
            ("pool_limit_bytes", "The most that all models may take", self.pool.limit_bytes()),
            ("pool_committed_bytes", "What they take now", self.pool.committed_bytes()),
        ] {
            let gauge = gauge(bytes);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Snapshot")
    }
}
