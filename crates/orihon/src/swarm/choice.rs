//! Which workers a front takes, and what they can do together.

use std::time::Duration;

use super::directory::{Directory, Known};
use super::routes;
use super::wire::{BLOCK_TOKENS, Card, Identity, Offer};
use crate::backend::Needs;
use crate::ops::{Counts, Entry, Limits, Outcome, Output};
use crate::{Error, Result};

/// More would keep a link busy for long, and make the workers' shares of the time uneven.
const MAX_STEP_ROWS: usize = 512;
const MAX_STEPS_IN_FLIGHT: usize = 16;
/// Moving loses the prefixes, so it has to save a third of a token's time, and more than jitter.
const LEAST_SAVING: Duration = Duration::from_millis(5);

/// What a front asks of its workers.
#[derive(Clone)]
pub struct Wanted {
    pub identity: Identity,
    pub layers: usize,
    pub groups: usize,
    pub hidden_size: usize,
    /// An encoder's step has to hold a whole text.
    pub least_rows: usize,
}

/// Workers that cover the model, in the order of their layers.
pub struct Route {
    pub workers: Vec<(Known, Offer)>,
    least_rows: usize,
}

impl Wanted {
    /// The fastest.
    pub fn route(&self, directory: &Directory) -> Result<Route> {
        let (mut workers, mut spans) = (Vec::new(), Vec::new());
        for known in directory.welcome_workers() {
            if let Some(Card { identity, layers: Some(layers), offer: Some(offer) }) =
                known.card.clone()
                && identity == self.identity
                && offer.step_rows.min(offer.step_entries) > 0
            {
                spans.push((layers, known.token_time()));
                workers.push((known, offer));
            }
        }
        let chain = routes::cheapest(&spans, self.layers).map_err(|lack| {
            Error::unavailable([vec![lack], directory.complaints()].concat().join("; "))
        })?;
        let workers = chain.into_iter().map(|index| workers[index].clone()).collect();
        Ok(Route { workers, least_rows: self.least_rows })
    }

    /// Whether a worker's result has the shape that the next one, or the scheduler, relies on.
    pub fn fits(&self, entry: &Entry, is_last: bool, outcome: &Outcome) -> bool {
        match (outcome, is_last.then_some(&entry.output)) {
            (Outcome::Hidden(rows), None) => {
                rows.len() == entry.rows() && rows.iter().all(|row| row.len() == self.hidden_size)
            }
            (Outcome::Picks(picked), Some(Output::Picks(picks))) => {
                picked.len() == picks.len()
                    && picked.iter().all(|own| (own.token as usize) < self.identity.vocabulary)
            }
            (Outcome::Pooled(values), Some(Output::Pooled)) => values.len() == self.hidden_size,
            (outcome, output) => *outcome == Outcome::NotFinite && output.is_some(),
        }
    }
}

impl Route {
    /// There are enough steps in flight to keep each worker busy while others are on the wire.
    pub fn limits(&self, limits: Limits) -> Limits {
        let slowest =
            self.workers.iter().map(|(_, offer)| offer.step_time).max().unwrap_or_default();
        let on_the_wire: Duration = self.workers.iter().map(|(known, _)| known.round_trip).sum();
        let more =
            on_the_wire.div_duration_f64(slowest).min(MAX_STEPS_IN_FLIGHT as f64).round() as usize;
        let step_rows = self.least(|offer| offer.step_rows).min(MAX_STEP_ROWS).max(self.least_rows);
        let step_entries = self.least(|offer| offer.step_entries).min(step_rows);
        let steps_in_flight = (self.workers.len() + more).min(MAX_STEPS_IN_FLIGHT);
        Limits { step_rows, step_entries, steps_in_flight, ..limits }
    }

    /// The bytes of cache that it can hold.
    pub fn room(&self, needs: &Needs, limits: Limits) -> usize {
        let context = match self.least(|offer| offer.context) {
            // A worker's own blocks may be smaller, and the last of ours then does not fit.
            context if context < limits.context => context - context % BLOCK_TOKENS,
            _ => limits.context,
        };
        let shared = blocks_for(needs, self.least(|offer| offer.cache_tokens));
        needs.cache_bytes(needs.for_sequence(context, self.limits(limits)).max(shared))
    }

    /// Whether it is much faster than the `present` workers, and has as much free as they hold.
    pub fn is_better_than(&self, present: &[Known], needs: &Needs, held: Counts) -> bool {
        let time = |sum: Duration, known: &Known| sum.saturating_add(known.token_time());
        let now = present.iter().fold(Duration::ZERO, time);
        let then = self.workers.iter().map(|(known, _)| known).fold(Duration::ZERO, time);
        // A worker that stays gets these blocks back first.
        let has_blocks = |(known, offer): &(Known, Offer)| {
            present.iter().any(|own| own.peer == known.peer)
                || needs.cache_bytes(blocks_for(needs, offer.free_tokens))
                    >= needs.cache_bytes(held)
        };
        now.saturating_sub(then) > LEAST_SAVING.max(now / 3) && self.workers.iter().all(has_blocks)
    }

    fn least(&self, of: fn(&Offer) -> usize) -> usize {
        self.workers.iter().map(|(_, offer)| of(offer)).min().unwrap_or(1)
    }
}

fn blocks_for(needs: &Needs, tokens: usize) -> Counts {
    needs.evenly(tokens.min(u32::MAX as usize) / BLOCK_TOKENS)
}

#[test]
fn a_faster_worker_is_better_only_if_it_has_the_blocks_free() {
    let needs = Needs {
        weight_bytes: 0,
        buffer_bytes: 0,
        layouts: vec![crate::memory::BlockLayout { stride: 1, slab_blocks: 1 }],
        keepings: vec![crate::ops::Keeping::All],
        copies_to_host: false,
    };
    let worker = |milliseconds, free_blocks: usize| {
        let (digest, quantization, pooling, vocabulary) = Default::default();
        let identity = Identity { digest, quantization, pooling, vocabulary };
        let offer = Offer {
            step_time: Duration::from_millis(milliseconds),
            free_tokens: free_blocks * BLOCK_TOKENS,
            ..Offer::default()
        };
        let known = Known {
            peer: libp2p::PeerId::random(),
            address: String::new(),
            card: Some(Card { identity, layers: None, offer: Some(offer) }),
            round_trip: Duration::ZERO,
            alive: tokio::sync::watch::channel(()).1,
        };
        (known, offer)
    };
    let (full, slow) = (worker(10, 0), worker(80, 0));
    let is_better = |other| {
        let route = Route { workers: vec![full.clone(), other], least_rows: 1 };
        route.is_better_than(&[full.0.clone(), slow.0.clone()], &needs, needs.evenly(4))
    };
    assert_eq!([worker(10, 4), worker(10, 3), worker(60, 4)].map(is_better), [true, false, false]);
}
