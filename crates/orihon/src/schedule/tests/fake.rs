//! A stage whose "model" is a hash of all that it finds in the cache.

use super::*;

pub const GROUPS: usize = 2;
const VOCABULARY: u64 = 7;

/// Any wrong block, position, random number or penalty changes its picks.
pub struct FakeStage {
    pub limits: Limits,
    /// By group, block and offset: the hash of the prefix that ends there.
    pub slots: HashMap<(usize, u32, usize), u64>,
    pub last_picks: Vec<Option<u32>>,
    pub results: VecDeque<Vec<Outcome>>,
    pub steps: Vec<Step>,
}

impl FakeStage {
    pub fn submit(&mut self, step: Step) {
        assert!(step.rows() <= self.limits.step_rows);
        assert!(step.entries.len() <= self.limits.step_entries);
        let outcomes: Vec<_> = step.entries.iter().map(|entry| self.run(entry)).collect();
        self.last_picks = outcomes.iter().map(|picks| picks.last().map(|p| p.token)).collect();
        self.results.push_back(outcomes.into_iter().map(Outcome::Picks).collect());
        self.steps.push(step);
    }

    pub fn run(&mut self, entry: &Entry) -> Vec<Picked> {
        let (tokens, sampled) = match entry.input {
            Input::Tokens(ref tokens) => (tokens.clone(), None),
            Input::Sampled { entry } => {
                (vec![self.last_picks[entry].unwrap()], self.last_picks[entry])
            }
            Input::Hidden(_) => unreachable!(),
        };
        let size = self.limits.block_tokens;
        let slots =
            |at: usize| (0..GROUPS).map(move |g| (g, entry.blocks[g][at / size], at % size));
        let mut states = Vec::new();
        for (at, token) in (entry.position..).zip(tokens) {
            let cached = (0..at).flat_map(slots).map(|slot| self.slots[&slot]);
            let state = cached.fold(token.into(), random::bits);
            assert!(slots(at).all(|(_, block, _)| (block as usize) < self.limits.blocks));
            self.slots.extend(slots(at).map(|slot| (slot, state)));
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

fn choose(pick: &Pick, state: u64, sampled: Option<u32>) -> Picked {
    let token = match &pick.selection {
        Selection::Given(token) => *token,
        Selection::Draw(draw) => {
            let counted = draw.adjustments.iter().map(|a| a.generated * (a.token + 1));
            let pending = sampled.filter(|_| draw.sampling.has_penalties()).map(|token| token + 1);
            let penalty: u32 = counted.chain(pending).sum();
            (random::bits(state ^ u64::from(draw.uniform), penalty.into()) % VOCABULARY) as u32
        }
    };
    Picked { token, logprob: Some((state >> 40) as f32), top: Vec::new() }
}
