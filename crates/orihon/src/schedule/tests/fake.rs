//! A stage whose "model" is a hash of all that it finds in the cache.

use std::sync::{Arc, Mutex};

use super::*;
use crate::ops::{Allowed, Ending, Mask};

const VOCABULARY: u64 = 7;

/// Any wrong block, position, random number or penalty changes its picks.
pub struct FakeStage {
    pub limits: Limits,
    pub groups: Vec<Keeping>,
    /// By group, block and offset: the hash of the prefix that ends there.
    pub slots: HashMap<(usize, u32, usize), u64>,
    pub last_picks: Vec<Option<u32>>,
    /// Steps that have not run. One with masks runs only when those before it have been waited for.
    pub held: VecDeque<Step>,
    pub results: VecDeque<Vec<Outcome>>,
    pub steps: Vec<Step>,
}

impl FakeStage {
    pub fn submit(&mut self, step: Step) {
        assert!(step.rows() <= self.limits.step_rows);
        assert!(step.entries.len() <= self.limits.step_entries);
        self.check_states(&step);
        let mut picks = step.entries.iter().flat_map(Entry::picks);
        let waits = !self.held.is_empty() || picks.any(|pick| pick.mask().is_some());
        if waits { self.held.push_back(step) } else { self.run_step(step) }
    }

    pub fn wait(&mut self) -> Option<Vec<Outcome>> {
        if self.results.is_empty() {
            let step = self.held.pop_front()?;
            self.run_step(step);
        }
        self.results.pop_front()
    }

    fn run_step(&mut self, step: Step) {
        let outcomes: Vec<_> = step.entries.iter().map(|entry| self.run(entry)).collect();
        self.last_picks = outcomes.iter().map(|picks| picks.last().map(|p| p.token)).collect();
        self.results.push_back(outcomes.into_iter().map(Outcome::Picks).collect());
        self.steps.push(step);
    }

    /// Entries run at once on a real stage, so none may touch a state that another writes.
    fn check_states(&self, step: &Step) {
        for group in (0..self.groups.len()).filter(|&group| self.groups[group] == Keeping::State) {
            let tables = step.entries.iter().map(|entry| &entry.blocks[group]);
            let users = |block| tables.clone().filter(|table| table.contains(&block)).count();
            assert!(tables.clone().all(|table| users(table[1]) == 1), "{step:?}");
        }
    }

    pub fn run(&mut self, entry: &Entry) -> Vec<Picked> {
        let (tokens, sampled) = match entry.input {
            Input::Tokens(ref tokens) => (tokens.clone(), None),
            Input::Sampled { entry } => {
                (vec![self.last_picks[entry].unwrap()], self.last_picks[entry])
            }
            Input::Hidden(_) => unreachable!(),
        };
        let (size, mut states) = (self.limits.block_tokens, Vec::new());
        for (at, token) in (entry.position..).zip(tokens) {
            let (mut read, mut written) = (Vec::new(), Vec::new());
            for (group, (keeping, table)) in self.groups.iter().zip(&entry.blocks).enumerate() {
                let slot = |at: usize| (group, table[at / size], at % size);
                let state = |moved: bool| (group, table[usize::from(moved)], 0);
                match *keeping {
                    Keeping::State => read.extend((at > 0).then(|| state(at > entry.position))),
                    Keeping::Window(keys) => {
                        read.extend(((at + 1).saturating_sub(keys)..at).map(slot))
                    }
                    Keeping::All | Keeping::Nothing => read.extend((0..at).map(slot)),
                }
                written.push(if *keeping == Keeping::State { state(true) } else { slot(at) });
                assert!(table.iter().all(|&block| (block as usize) < self.limits.blocks[group]));
                assert!(*keeping != Keeping::Nothing || entry.position == 0);
            }
            let state = read.iter().map(|slot| self.slots[slot]).fold(token.into(), random::bits);
            self.slots.extend(written.into_iter().map(|slot| (slot, state)));
            states.push(state);
        }
        let states = &states[states.len() - entry.picks().len()..];
        entry
            .picks()
            .iter()
            .zip(states)
            .map(|(pick, &state)| choose(pick, state, sampled))
            .collect()
    }
}

/// Allows two tokens that depend on all before them, and ends the answer after nine.
#[derive(Debug, Default)]
pub struct FakeGuide(Mutex<Vec<u32>>);

impl FakeGuide {
    pub fn allowed_after(answer: &[u32]) -> Allowed {
        let hash = answer.iter().map(|&token| u64::from(token)).fold(1, random::bits);
        let ending = (answer.len() == 9).then_some(Ending::Complete);
        Allowed { bits: vec![0b11 << (hash % (VOCABULARY - 1))], ending }
    }
}

impl Guide for FakeGuide {
    fn push(self: Arc<Self>, token: u32) {
        self.0.lock().unwrap().push(token);
    }

    fn mask(self: Arc<Self>, guesses: &[u32]) -> Mask {
        let guesses = guesses.to_vec();
        Mask::new(move || {
            Self::allowed_after(&[&self.0.lock().unwrap()[..], &guesses].concat()).into()
        })
    }
}

fn choose(pick: &Pick, state: u64, sampled: Option<u32>) -> Picked {
    let token = match &pick.selection {
        Selection::Given(token) => *token,
        Selection::Draw(draw) => {
            let counted = draw.adjustments.iter().map(|a| a.generated * (a.token + 1));
            let pending = sampled.filter(|_| draw.sampling.has_penalties()).map(|token| token + 1);
            let penalty: u32 = counted.chain(pending).sum();
            let first = random::bits(state ^ u64::from(draw.uniform), penalty.into()) % VOCABULARY;
            let mut tokens = (first..).map(|token| (token % VOCABULARY) as u32);
            tokens.find(|&token| pick.mask().is_none_or(|mask| mask.read().has(token))).unwrap()
        }
    };
    Picked { token, logprob: Some((state >> 40) as f32), top: Vec::new() }
}
