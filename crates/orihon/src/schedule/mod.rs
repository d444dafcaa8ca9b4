//! Decides what each step computes. It has no phases, does no I/O and knows no model.
//!
//! A sequence has tokens that are known and tokens that are computed. A step spends its rows on
//! closing that difference: first for the streams that lack one token, then for the rest by age.
//! A stream may add guesses at its next tokens, which change when it gets them but never which.

mod adjustments;
mod blocks;
mod guesser;
mod job;
mod prefix;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use blocks::{Grant, Usage, Want};
pub use guesser::Guessing;
pub use job::{Finish, Guide, Job, JobId, Update};

use crate::Result;
use crate::ops::{Counts, Keeping, Limits, Move, Outcome, Question, Step};
use blocks::{Cache, Grow};
use sequence::{Sequence, Ticket};

pub struct Scheduler {
    limits: Limits,
    guessing: Option<Guessing>,
    cache: Cache,
    /// Oldest first. The first `running` of them hold blocks.
    sequences: VecDeque<Sequence>,
    running: usize,
    /// For each step that has no result yet, what its entries were for.
    in_flight: VecDeque<Vec<Ticket>>,
    steps_made: u64,
    jobs_added: u64,
    preemptions: u64,
}

/// A step being filled.
#[derive(Default)]
struct Plan {
    step: Step,
    tickets: Vec<Ticket>,
    rows: usize,
}

impl Scheduler {
    pub fn new(limits: Limits, groups: &[Keeping], guessing: Option<Guessing>) -> Self {
        Self {
            limits,
            guessing,
            cache: Cache::new(groups, limits),
            sequences: VecDeque::new(),
            running: 0,
            in_flight: VecDeque::new(),
            steps_made: 0,
            jobs_added: 0,
            preemptions: 0,
        }
    }

    /// The job's prompt is not empty, and fits the context together with its `max_tokens`.
    pub fn add(&mut self, job: Job) -> JobId {
        self.jobs_added += 1;
        let id = JobId(self.jobs_added);
        self.sequences.push_back(Sequence::new(id, job));
        id
    }

    /// Forgets a job. Its blocks are free at once, since steps run in order.
    pub fn remove(&mut self, id: JobId) {
        let Some(index) = self.index_of(id) else { return };
        self.running -= usize::from(index < self.running);
        if let Some(mut sequence) = self.sequences.remove(index) {
            sequence.give_up_blocks(&mut self.cache);
        }
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// The jobs that hold blocks.
    pub fn running(&self) -> usize {
        self.running
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    pub fn usage(&self) -> Usage {
        self.cache.usage()
    }

    /// The time on any clock that does not go back. It only dates the cached prefixes.
    pub fn set_time(&mut self, now: Duration) {
        self.cache.now = now;
    }

    /// Tells it that this many blocks have memory.
    pub fn grow(&mut self, capacity: Counts) {
        self.cache.grow(capacity);
    }

    /// Forgets the oldest prefixes, until no more than this many blocks are filled if it can.
    pub fn forget_down_to(&mut self, filled: Counts) {
        self.cache.forget_down_to(filled);
    }

    /// Forgets up to this many cached blocks, in the group that has the oldest.
    pub fn forget_oldest(&mut self, counts: Counts) {
        self.cache.forget_oldest(counts);
    }

    /// Gives up the blocks from `capacity` on, which is at least the number that are filled. The
    /// stage has to make the moves. No step is in flight.
    pub fn shrink(&mut self, capacity: Counts) -> Vec<Move> {
        let moves = self.cache.shrink(capacity);
        self.sequences.iter_mut().take(self.running).for_each(|s| s.lease.follow(&moves));
        moves
    }

    /// Takes the blocks from the youngest running job, which is computed again later.
    pub fn preempt_youngest(&mut self) -> bool {
        let Some(youngest) = self.running.checked_sub(1) else { return false };
        self.running = youngest;
        self.preemptions += 1;
        self.sequences[youngest].give_up_blocks(&mut self.cache);
        true
    }

    /// Gives up the steps in flight and the whole cache. Every job is computed again from its tokens.
    pub fn start_over(&mut self) {
        for ticket in std::mem::take(&mut self.in_flight).iter().flatten().rev() {
            if let Some(index) = self.index_of(ticket.id) {
                self.sequences[index].take_back(ticket);
            }
        }
        self.sequences
            .iter_mut()
            .take(self.running)
            .for_each(|s| s.give_up_blocks(&mut self.cache));
        self.running = 0;
        self.cache.forget_down_to(Counts::NONE);
        self.cache.shrink(Counts::NONE);
    }

    /// Takes other sizes of steps, while no job runs.
    pub fn set_limits(&mut self, limits: Limits) {
        (self.limits, self.cache.step_rows) = (limits, limits.step_rows);
    }

    /// Gives the streams guesses for the next step, if the batch is small and none is in flight.
    /// `ask` answers for the draft model.
    pub fn guess(&mut self, ask: impl FnOnce(&[Question]) -> Result<Vec<Vec<u32>>>) -> Result<()> {
        let Some((guessing, most)) = self.guesses_each().filter(|_| self.in_flight.is_empty())
        else {
            return Ok(());
        };
        let mut asking = Vec::new();
        for (index, sequence) in self.sequences.iter_mut().take(self.running).enumerate() {
            let count = sequence.prepare_guesses(guessing, most, &mut self.cache);
            asking.extend((guessing.has_draft && count > 0).then_some((index, count)));
        }
        let question = |&(index, count): &(usize, usize)| {
            self.sequences[index].question(count, self.limits.block_tokens)
        };
        let answers = ask(&Vec::from_iter(asking.iter().map(question)))?;
        for ((index, _), guesses) in asking.into_iter().zip(answers) {
            self.sequences[index].guesses = guesses;
        }
        Ok(())
    }

    /// The next step to submit, unless there is nothing to do before a result or memory arrives.
    /// Waiting jobs start only if it `admits` them.
    pub fn next_step(&mut self, admits: bool, grow: Grow) -> Option<Step> {
        if self.in_flight.len() == self.limits.steps_in_flight || self.waits_to_guess() {
            return None;
        }
        let mut plan = Plan::default();
        self.cache.begin_step();
        self.sequences.iter_mut().take(self.running).for_each(|s| s.trim(&mut self.cache));
        let mut readers = Vec::new();
        let admits = !self.continue_streams(&mut plan, &mut readers, grow) && admits;
        readers.into_iter().for_each(|index| self.schedule(index, &mut plan));
        while admits && self.admit_next(self.limits.step_rows - plan.rows, grow) {
            self.schedule(self.running - 1, &mut plan);
        }
        if plan.tickets.is_empty() {
            return None;
        }
        self.steps_made += 1;
        self.in_flight.push_back(plan.tickets);
        Some(plan.step)
    }

    /// Takes the outcomes of the oldest step in flight, and tells each job what is new.
    pub fn complete(&mut self, outcomes: Vec<Outcome>, mut emit: impl FnMut(JobId, Update)) {
        let tickets = self.in_flight.pop_front().expect("a step is in flight");
        for (ticket, outcome) in tickets.into_iter().zip(outcomes) {
            let Some(index) = self.index_of(ticket.id) else { continue };
            for update in self.sequences[index].complete(&ticket, outcome, &mut self.cache) {
                if update.finish.is_some() {
                    self.remove(ticket.id);
                }
                emit(ticket.id, update);
            }
        }
    }

    /// The most guesses for each stream, unless the batch leaves no room for one.
    fn guesses_each(&self) -> Option<(Guessing, usize)> {
        let guessing = self.guessing?;
        let rows = guessing.rows.checked_div(self.running).filter(|&rows| rows > 1)?;
        Some((guessing, rows - 1))
    }

    /// Guesses follow known tokens, so steps do not overlap while guessing pays.
    fn waits_to_guess(&mut self) -> bool {
        let Some(guessing) = self.guessing else { return false };
        let has_room = self.guesses_each().is_some();
        let mut running = self.sequences.iter_mut().take(self.running);
        self.in_flight.iter().flatten().any(|ticket| !ticket.guesses.is_empty())
            || (has_room && running.any(|sequence| sequence.hopes_to_guess(guessing)))
    }

    /// Gives each running stream its next position, and lists the `readers` that have blocks for
    /// theirs, at the cost of the youngest sequences if need be. The oldest is never preempted, so
    /// this cannot loop. Returns whether memory was short.
    fn continue_streams(&mut self, plan: &mut Plan, readers: &mut Vec<usize>, grow: Grow) -> bool {
        let mut memory_is_short = false;
        let Limits { pipelined, steps_in_flight, .. } = self.limits;
        let most = self.running.div_ceil(if pipelined { steps_in_flight } else { 1 });
        let step = (!pipelined).then_some(self.steps_made);
        for index in 0..self.running {
            let is_streaming =
                plan.tickets.len() < most && self.sequences[index].is_streaming(step);
            while index < self.running && (is_streaming || self.sequences[index].is_reading()) {
                if self.sequences[index].grow(self.limits.step_rows, &mut self.cache, grow) {
                    if is_streaming {
                        self.schedule(index, plan)
                    } else {
                        readers.push(index)
                    }
                    break;
                }
                memory_is_short = true;
                if index == self.running - 1 || self.cache.expects_more {
                    break;
                }
                self.preempt_youngest();
            }
        }
        memory_is_short
    }

    /// Starts the oldest waiting sequence, if the step has `room` and its blocks can be had.
    fn admit_next(&mut self, room: usize, grow: Grow) -> bool {
        let next = self.sequences.get_mut(self.running);
        let admitted = self.running < self.limits.step_entries
            && next.is_some_and(|next| next.admit(room, &mut self.cache, grow));
        self.running += usize::from(admitted);
        admitted
    }

    fn schedule(&mut self, index: usize, plan: &mut Plan) {
        let room = self.limits.step_rows - plan.rows;
        if room > 0 {
            let place = (self.steps_made, plan.tickets.len());
            let (entry, ticket) = self.sequences[index].advance(room, place, &mut self.cache);
            plan.rows += entry.rows();
            plan.step.entries.push(entry);
            plan.tickets.push(ticket);
        }
    }

    fn index_of(&self, id: JobId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id, Sequence::id).ok()
    }
}
