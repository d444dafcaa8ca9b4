//! What a node knows of the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libp2p::{PeerId, Stream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::frames::{self, Broken};
use super::wire::Card;
use crate::lock::lock;

const ASKING_PERIOD: Duration = Duration::from_millis(500);
/// A worker that has not answered for this long is taken for dead.
pub const SILENCE: Duration = Duration::from_secs(6);
const MAX_COMPLAINTS: usize = 256;

#[derive(Clone, Default)]
pub struct Directory(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    workers: BTreeMap<PeerId, Known>,
    /// Why an address is of no use, as last logged.
    complaints: BTreeMap<String, String>,
    /// Workers that answer but are not to be used, each until when.
    shunned: BTreeMap<PeerId, Instant>,
}

/// A worker that answers.
#[derive(Clone)]
pub struct Known {
    pub peer: PeerId,
    pub address: String,
    /// `None` while it opens its checkpoint.
    pub card: Option<Card>,
    /// The shortest of late, since a busy link queues the question.
    pub round_trip: Duration,
    /// Closes when it stops answering.
    pub alive: watch::Receiver<()>,
}

impl Known {
    /// What it adds to each token of one stream.
    pub fn token_time(&self) -> Duration {
        let offer = self.card.as_ref().and_then(|card| card.offer);
        offer.map_or(Duration::MAX, |offer| offer.step_time.saturating_add(self.round_trip))
    }
}

impl Directory {
    pub fn workers(&self) -> Vec<Known> {
        lock(&self.0).workers.values().cloned().collect()
    }

    /// Those that are not shunned.
    pub fn welcome_workers(&self) -> Vec<Known> {
        let Entries { workers, shunned, .. } = &mut *lock(&self.0);
        shunned.retain(|_, until| Instant::now() < *until);
        workers.values().filter(|known| !shunned.contains_key(&known.peer)).cloned().collect()
    }

    pub fn shun(&self, peer: PeerId, time: Duration) {
        lock(&self.0).shunned.insert(peer, Instant::now() + time);
    }

    /// Each as an address and its problem.
    pub fn complaints(&self) -> Vec<String> {
        lock(&self.0)
            .complaints
            .iter()
            .map(|(address, problem)| format!("{address} {problem}"))
            .collect()
    }

    /// Logs it, unless it is no news.
    pub fn complain(&self, address: &str, problem: String) {
        let complaints = &mut lock(&self.0).complaints;
        if complaints.len() == MAX_COMPLAINTS {
            complaints.pop_first();
        }
        if complaints.insert(address.into(), problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{address} {problem}");
        }
    }

    pub fn forgive(&self, address: &str) {
        lock(&self.0).complaints.remove(address);
    }

    /// Keeps a worker listed for as long as it answers. `judge` may object to its card.
    pub async fn watch(
        &self,
        peer: PeerId,
        address: String,
        mut stream: Stream,
        judge: impl Fn(&Card) -> Option<String>,
    ) {
        let (_living, alive) = watch::channel(());
        let mut known = Known { peer, address, card: None, round_trip: Duration::MAX, alive };
        let broken: Broken = loop {
            let asked = Instant::now();
            let answer = async {
                frames::write(&mut stream, frames::EMPTY, SILENCE).await?;
                frames::read::<Card>(&mut stream, SILENCE).await
            };
            let card = match answer.await {
                Ok(card) => card,
                Err(broken) => break broken,
            };
            let progress = |card: &Card| (card.layers.is_some(), card.offer.is_some());
            match card.as_ref().and_then(&judge) {
                Some(objection) => self.complain(&known.address, objection),
                None if card.as_ref().map(progress) == known.card.as_ref().map(progress) => {}
                None => {
                    self.forgive(&known.address);
                    if let Some(Card { layers: Some(layers), offer: Some(_), .. }) = &card {
                        tracing::info!("{} has layers {layers:?}", known.address);
                    }
                }
            }
            let aged = known.round_trip.saturating_add(known.round_trip / 16);
            (known.card, known.round_trip) = (card, asked.elapsed().min(aged));
            lock(&self.0).workers.insert(peer, known.clone());
            sleep(ASKING_PERIOD).await;
        };
        lock(&self.0).workers.remove(&peer);
        self.complain(&known.address, format!("is gone: {}", broken.cause()));
    }
}
