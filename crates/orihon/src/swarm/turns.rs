//! The order in which workers that start together choose their layers.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::directory::Known;
use super::node::Node;
use super::wire::{Card, Identity};

/// For the list of workers to stop growing.
const SETTLING: Duration = Duration::from_secs(3);
/// The longest that a worker waits for others to choose first.
const TURN: Duration = Duration::from_secs(60);

impl Node {
    /// The layers that others have taken. Workers that start together choose in the order of their
    /// identities, so that they do not all take the same.
    pub fn take_turn(&self, identity: &Identity) -> Vec<Range<usize>> {
        self.announce(Card { identity: identity.clone(), layers: None, offer: None });
        let (began, mut news) = (Instant::now(), (0, Instant::now()));
        loop {
            let mut workers = self.shared.directory.workers();
            if workers.len() != news.0 {
                news = (workers.len(), Instant::now());
            }
            workers
                .retain(|known| known.card.as_ref().is_none_or(|card| card.identity == *identity));
            let layers = |known: &Known| known.card.as_ref()?.layers.clone();
            let is_behind =
                workers.iter().any(|known| known.peer < self.id && layers(known).is_none());
            if (news.1.elapsed() >= SETTLING && !is_behind) || began.elapsed() >= TURN {
                if self.has_peers && news.0 == 0 {
                    tracing::warn!(
                        "no peer answers, so the layers are chosen as if there were none"
                    );
                }
                return workers.iter().filter_map(layers).collect();
            }
            sleep(Duration::from_millis(50));
        }
    }
}
