//! One job's progress. Counts advance when a step is made, ahead of its result.

mod guesses;
mod snapshots;

use super::adjustments::Adjustments;
use super::blocks::{Cache, Grow, Lease};
use super::guesser::Guesser;
use super::prefix::Prefixes;
use super::{Finish, Job, JobId, Update};
use crate::ops::{
    Draw, Ending, Entry, Input, Keeping, Mask, Outcome, Output, Pick, Selection, random,
};

pub struct Sequence {
    id: JobId,
    job: Job,
    /// The prompt, then the draws whose results have arrived.
    tokens: Vec<u32>,
    /// Positions that are in the cache, or will be once the steps in flight have run.
    computed: usize,
    /// Leading positions that need no more scoring: a preempted prompt is not scored twice.
    scored: usize,
    draws_in_flight: usize,
    /// The step and entry in which it last took part.
    place: (u64, usize),
    /// Whether the step that ends it at `max_tokens` has been made.
    exhausted: bool,
    cached_tokens: Option<usize>,
    /// The positions in its prompt at which a recurrent state is kept.
    marks: Vec<usize>,
    adjustments: Adjustments,
    prefixes: Prefixes,
    guesser: Guesser,
    /// What its next entry puts to the test. They never count as computed before they hold.
    pub guesses: Vec<u32>,
    pub lease: Lease,
}

/// What an entry was for.
pub struct Ticket {
    pub id: JobId,
    draws: bool,
    is_last: bool,
    pub guesses: Vec<u32>,
    /// Those of its draws.
    masks: Vec<Mask>,
    /// How many positions were scored before it.
    scored: usize,
}

impl Sequence {
    pub fn new(id: JobId, job: Job) -> Self {
        Self {
            id,
            tokens: job.prompt.to_vec(),
            computed: 0,
            scored: if job.prompt_logprobs.is_some() { 0 } else { job.prompt.len() - 1 },
            draws_in_flight: 0,
            place: (0, 0),
            exhausted: false,
            cached_tokens: None,
            marks: Vec::new(),
            adjustments: Adjustments::default(),
            prefixes: Prefixes::new(&job.cache_salt, job.manner.long_rope),
            guesser: Guesser::new(),
            guesses: Vec::new(),
            lease: Lease::default(),
            job,
        }
    }

    pub fn id(&self) -> JobId {
        self.id
    }

    /// Whether the next step can take its one missing token. Only if that has a `step` number may
    /// the token still be being drawn.
    pub fn is_streaming(&self, step: Option<u64>) -> bool {
        let lacks_one = self.computed + 1 == self.tokens.len() + self.draws_in_flight;
        let reachable = match self.draws_in_flight {
            0 => true,
            1 => Some(self.place.0 + 1) == step,
            _ => false,
        };
        lacks_one && reachable && !self.exhausted
    }

    /// Whether several known tokens wait to be computed.
    pub fn is_reading(&self) -> bool {
        self.computed + 1 < self.tokens.len()
    }

    /// Takes blocks for all known tokens, and skips the positions that the prefix cache has.
    pub fn admit(&mut self, room: usize, cache: &mut Cache, grow: Grow) -> bool {
        let fewest_rows = if cache.has(Keeping::Nothing) { self.tokens.len() } else { 1 };
        if self.draws_in_flight > 0 || self.exhausted || room < fewest_rows {
            return false;
        }
        // A position whose logits are needed has to be computed, cached or not.
        let still_scoring = self.scored + 1 < self.job.prompt.len();
        let skippable = if still_scoring { self.scored } else { self.tokens.len() - 1 };
        let prefixes = self.prefixes.of(&self.tokens[..skippable], cache.block_tokens);
        let Some((lease, hit)) = cache.lease(prefixes, self.tokens.len(), grow) else {
            return false;
        };
        (self.lease, self.computed) = (lease, hit.usable);
        self.place_marks(hit.common, cache);
        if self.cached_tokens.is_none() {
            // Not made sooner, since thousands of jobs may be waiting.
            (self.cached_tokens, self.adjustments) =
                (Some(hit.usable), Adjustments::new(&self.job));
        }
        true
    }

    pub fn trim(&mut self, cache: &mut Cache) {
        cache.trim(&mut self.lease, self.computed);
    }

    /// Makes room for up to `rows` more known positions, or for the one that is being drawn.
    pub fn grow(&mut self, rows: usize, cache: &mut Cache, grow: Grow) -> bool {
        let end = self.tokens.len().clamp(self.computed + 1, self.computed + rows);
        cache.extend(&mut self.lease, end, grow)
    }

    pub fn give_up_blocks(&mut self, cache: &mut Cache) {
        cache.release(std::mem::take(&mut self.lease));
        self.computed = 0;
        self.guesses.clear();
    }

    /// The entry for its next positions, `room` at most.
    pub fn advance(
        &mut self,
        room: usize,
        place: (u64, usize),
        cache: &mut Cache,
    ) -> (Entry, Ticket) {
        let length = self.tokens.len() + self.draws_in_flight;
        let left = self.job.max_tokens - (length - self.job.prompt.len());
        // Picks belong to an entry's last positions, and nothing is picked after a final token.
        let target =
            if left == 0 && !self.job.pools { (length - 1).max(self.computed + 1) } else { length };
        let (start, end) = (self.computed, target.min(self.computed + room).min(self.next_mark()));
        let mut guesses = std::mem::take(&mut self.guesses);
        guesses.truncate(room - (end - start));
        let input = match self.draws_in_flight {
            0 => Input::Tokens([&self.tokens[start..end], &guesses].concat()),
            _ => Input::Sampled { entry: self.place.1 },
        };
        let (draws, is_last) = (end == target && left > 0, end == target && left <= 1);
        let scored = self.scored;
        let mut picks = self.score(end);
        picks.extend(draws.then(|| self.draw(length, &self.adjustments, Some(&[]))));
        picks.extend(self.draws_after(&guesses));
        let masks = picks.iter().filter_map(Pick::mask).cloned().collect();

        self.computed = end;
        self.draws_in_flight += usize::from(draws);
        (self.place, self.exhausted) = (place, is_last);
        // Published before the step runs, so that jobs admitted into the same step share it.
        self.publish(cache);
        let blocks = self.lease.tables(end + guesses.len(), cache.block_tokens);
        let output = if is_last && self.job.pools { Output::Pooled } else { Output::Picks(picks) };
        let entry = Entry { position: start, input, blocks, manner: self.job.manner, output };
        (entry, Ticket { id: self.id, draws, is_last, guesses, masks, scored })
    }

    /// For an entry whose result will never come, newest first.
    pub fn take_back(&mut self, ticket: &Ticket) {
        self.draws_in_flight -= usize::from(ticket.draws);
        (self.scored, self.exhausted) = (ticket.scored, false);
    }

    /// A draw counts only if all guesses before it were what was drawn in their places.
    pub fn complete(
        &mut self,
        ticket: &Ticket,
        outcome: Outcome,
        cache: &mut Cache,
    ) -> Vec<Update> {
        let blank = Update { cached_tokens: self.cached_tokens.unwrap_or(0), ..Update::default() };
        let guesses = &ticket.guesses;
        self.draws_in_flight -= usize::from(ticket.draws);
        let mut scored = match outcome {
            Outcome::Picks(picks) => picks,
            Outcome::Pooled(pooled) => {
                return vec![Update { pooled, finish: Some(Finish::Length), ..blank }];
            }
            Outcome::Failed(cause) => {
                return vec![Update { finish: Some(Finish::Failed(cause)), ..blank }];
            }
            _ if guesses.is_empty() => {
                return vec![Update { finish: Some(Finish::NotFinite), ..blank }];
            }
            // A wrong guess may be to blame, so the position is computed again by itself.
            _ => {
                self.computed = self.computed.saturating_sub(1);
                self.guesser.learn(guesses.len(), 0, self.tokens.len() + 1);
                return Vec::new();
            }
        };
        if !ticket.draws {
            return vec![Update {
                scored,
                finish: ticket.is_last.then_some(Finish::Length),
                ..blank
            }];
        }
        let mut updates = Vec::new();
        for (index, picked) in
            scored.split_off(scored.len() - 1 - guesses.len()).into_iter().enumerate()
        {
            let finish = self.push(picked.token, ticket.masks.get(index));
            let was_guessed = guesses.get(index) == Some(&picked.token);
            let goes_on = was_guessed && finish.is_none();
            let (scored, generated) = (std::mem::take(&mut scored), Some(picked));
            updates.push(Update { scored, generated, was_guessed, finish, ..blank.clone() });
            if !goes_on {
                break;
            }
            // Unless it was preempted meanwhile.
            self.computed += usize::from(self.computed > 0);
        }
        if !guesses.is_empty() {
            self.guesser.learn(guesses.len(), updates.len() - 1, self.tokens.len());
        }
        self.publish(cache);
        updates
    }

    fn push(&mut self, token: u32, mask: Option<&Mask>) -> Option<Finish> {
        self.tokens.push(token);
        self.adjustments.count_generated(token);
        let is_full = self.tokens.len() - self.job.prompt.len() == self.job.max_tokens;
        match mask.and_then(|mask| mask.read().ending.as_ref()) {
            Some(Ending::Stuck(cause)) => Some(Finish::Stuck(cause.clone())),
            Some(Ending::Complete) => Some(Finish::StopToken),
            None if self.job.stop_tokens.contains(&token) => Some(Finish::StopToken),
            None if is_full => Some(Finish::Length),
            None => {
                self.job.guide.iter().for_each(|guide| guide.clone().push(token));
                None
            }
        }
    }

    /// A pick for each position before `end` that predicts a prompt token not scored yet.
    fn score(&mut self, end: usize) -> Vec<Pick> {
        let wanted = self.scored..end.min(self.job.prompt.len() - 1).max(self.scored);
        self.scored = wanted.end;
        let logprobs = self.job.prompt_logprobs;
        let given = |at: usize| Pick { selection: Selection::Given(self.tokens[at + 1]), logprobs };
        wanted.map(given).collect()
    }

    /// It has a mask only if the `guesses` before it are known.
    fn draw(&self, position: usize, adjustments: &Adjustments, guesses: Option<&[u32]>) -> Pick {
        let draw = Draw {
            sampling: self.job.sampling,
            uniform: (random::bits(self.job.seed, position as u64) >> 32) as u32,
            adjustments: adjustments.list().to_vec(),
            mask: guesses.and_then(|guesses| Some(self.job.guide.clone()?.mask(guesses))),
        };
        Pick { selection: Selection::Draw(draw), logprobs: self.job.logprobs }
    }

    fn publish(&mut self, cache: &mut Cache) {
        let filled = &self.tokens[..self.computed.min(self.tokens.len())];
        cache.publish(&mut self.lease, self.prefixes.of(filled, cache.block_tokens));
        self.offer_snapshot(cache);
    }
}
