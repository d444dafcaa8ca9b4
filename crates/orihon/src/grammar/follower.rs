//! Follows an answer through its grammar. Each mask is worked out on another thread as soon as the
//! token before it is known, while the step that needs it runs.

use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use llguidance::Matcher;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::budget::Budget;
use super::lark::gist;
use crate::lock::lock;
use crate::ops::{Allowed, Ending, Mask};
use crate::schedule::Guide;

/// A step waits for all its masks, so a request's may take only this long on average.
const TIME_EACH: Duration = Duration::from_millis(20);
/// What quick masks can save up for slow ones.
const TIME_SAVED: Duration = Duration::from_secs(2);

/// Without it, whoever needs a mask works it out.
static THREADS: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|_| "orihon-masks".into()).build().ok());

/// A point in an answer.
#[derive(Clone)]
pub struct Place {
    matcher: Option<Matcher>,
    budget: Option<Budget>,
    stop_tokens: Arc<[u32]>,
    allowed: Option<Arc<Allowed>>,
    /// Shared by all choices. `None` once it is overdrawn.
    time_left: Arc<Mutex<Option<Duration>>>,
    time_owed: Duration,
}

struct Follower {
    /// Not yet taken by `place`. Its own lock keeps the scheduler from waiting for a mask.
    pushed: Mutex<Vec<u32>>,
    place: Mutex<Place>,
}

impl Place {
    pub(super) fn new(
        matcher: Option<Matcher>,
        budget: Option<Budget>,
        stop_tokens: Arc<[u32]>,
    ) -> Self {
        Self {
            matcher,
            budget,
            stop_tokens,
            allowed: None,
            time_left: Arc::new(Some(TIME_SAVED).into()),
            time_owed: Duration::ZERO,
        }
    }

    /// For one answer that goes on from here.
    pub fn guide(&self) -> Arc<dyn Guide> {
        Arc::new(Follower { pushed: Mutex::default(), place: self.clone().into() })
    }

    pub(super) fn advance(&mut self, token: u32) {
        self.allowed = None;
        self.budget = self.budget.take().and_then(|budget| budget.after(token));
        // The matcher keeps a failure, and `allowed` reports it.
        let began = Instant::now();
        _ = self.matcher.as_mut().map(|matcher| matcher.consume_token(token));
        self.time_owed += began.elapsed();
    }

    pub(super) fn allowed(&mut self) -> Arc<Allowed> {
        let Self { matcher, budget, stop_tokens, allowed, time_left, time_owed } = self;
        let allowed = allowed.get_or_insert_with(|| {
            if lock(time_left).is_none() {
                let cause =
                    format!("its masks take over {TIME_EACH:?} each, which slows all others");
                return Allowed { bits: Vec::new(), ending: Some(Ending::Stuck(cause)) }.into();
            }
            let began = Instant::now();
            let allowed = matcher.as_mut().map(|m| by_grammar(m, stop_tokens)).unwrap_or_default();
            let (spent, mut left) = (std::mem::take(time_owed) + began.elapsed(), lock(time_left));
            *left = left.and_then(|left| (left + TIME_EACH).min(TIME_SAVED).checked_sub(spent));
            match budget.as_ref().and_then(Budget::forced).filter(|&token| allowed.has(token)) {
                Some(token) => Allowed { bits: only(&[token]), ..allowed }.into(),
                None => allowed.into(),
            }
        });
        allowed.clone()
    }
}

fn only(tokens: &[u32]) -> Vec<u32> {
    let mut bits = vec![0; tokens.iter().max().map_or(0, |last| *last as usize / 32 + 1)];
    tokens.iter().for_each(|token| bits[*token as usize / 32] |= 1 << (token % 32));
    bits
}

fn by_grammar(matcher: &mut Matcher, stop_tokens: &[u32]) -> Allowed {
    let may_end = matcher.is_accepting().unwrap_or(false);
    let mask = if may_end && matcher.is_stopped() { None } else { Some(matcher.compute_mask()) };
    match mask {
        Some(Ok(mut mask)) => {
            stop_tokens.iter().for_each(|&token| mask.set(token as usize, may_end));
            let stuck = || Ending::Stuck("only a token that ends the turn fits".into());
            match mask.is_zero() {
                true => Allowed { bits: Vec::new(), ending: Some(stuck()) },
                false => Allowed { bits: mask.as_slice().into(), ending: None },
            }
        }
        Some(Err(error)) if !may_end => {
            Allowed { bits: Vec::new(), ending: Some(Ending::Stuck(gist(&error.to_string()))) }
        }
        _ => Allowed { bits: only(stop_tokens), ending: Some(Ending::Complete) },
    }
}

impl Follower {
    fn caught_up(&self) -> MutexGuard<'_, Place> {
        let mut place = lock(&self.place);
        let pushed = std::mem::take(&mut *lock(&self.pushed));
        pushed.into_iter().for_each(|token| place.advance(token));
        place
    }
}

impl Guide for Follower {
    fn push(self: Arc<Self>, token: u32) {
        lock(&self.pushed).push(token);
        if let Some(threads) = &*THREADS {
            threads.spawn(move || drop(self.caught_up().allowed()));
        }
    }

    fn mask(self: Arc<Self>, guesses: &[u32]) -> Mask {
        let guesses = guesses.to_vec();
        Mask::new(move || {
            if guesses.is_empty() {
                return self.caught_up().allowed();
            }
            let mut supposed = self.caught_up().clone();
            guesses.into_iter().for_each(|token| supposed.advance(token));
            supposed.allowed()
        })
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Follower")
    }
}
