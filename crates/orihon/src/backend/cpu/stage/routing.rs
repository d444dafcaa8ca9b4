//! Chooses the experts of each row, and sorts the rows by expert.

use crate::ops::{Routing, sigmoid};

#[derive(Default)]
pub struct Router {
    /// The rows that each expert takes.
    pub counts: Vec<usize>,
    /// The row of the step for each gathered one.
    pub sources: Vec<usize>,
    choices: Vec<Choice>,
    per_row: usize,
    weights: Vec<f32>,
    ranks: Vec<f32>,
    group_ranks: Vec<f32>,
}

pub struct Choice {
    expert: usize,
    pub weight: f32,
    /// Among the gathered rows.
    pub place: usize,
}

impl Router {
    /// `shared` says whether the shared expert, if there is one, has a gate.
    pub fn route<'a>(
        &mut self,
        routing: &Routing,
        shared: Option<bool>,
        scores: impl Iterator<Item = &'a [f32]>,
    ) {
        let experts = routing.scales.len();
        self.per_row = routing.chosen + shared.iter().len();
        self.choices.clear();
        for scores in scores {
            self.choose(routing, &scores[..experts]);
            let weight = shared.map(|gated| if gated { sigmoid(scores[experts]) } else { 1.0 });
            self.choices.extend(weight.map(|weight| Choice { expert: experts, weight, place: 0 }));
        }
        self.counts.clear();
        self.counts.resize(experts + 1, 0);
        self.sources.clear();
        self.sources.extend(0..self.choices.len());
        self.sources.sort_unstable_by_key(|&index| (self.choices[index].expert, index));
        for (place, source) in self.sources.iter_mut().enumerate() {
            self.choices[*source].place = place;
            self.counts[self.choices[*source].expert] += 1;
            *source /= self.per_row;
        }
    }

    /// Best first, and the shared expert last.
    pub fn of(&self, row: usize) -> &[Choice] {
        &self.choices[row * self.per_row..][..self.per_row]
    }

    fn choose(&mut self, routing: &Routing, scores: &[f32]) {
        let Self { weights, ranks, group_ranks, choices, .. } = self;
        weights.clear();
        if routing.sigmoid {
            weights.extend(scores.iter().copied().map(sigmoid));
        } else {
            let highest = scores.iter().copied().fold(f32::MIN, f32::max);
            weights.extend(scores.iter().map(|score| (score - highest).exp()));
            let total: f32 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= total);
        }
        ranks.clone_from(weights);
        ranks.iter_mut().zip(routing.corrections.iter().flatten()).for_each(|(a, b)| *a += b);
        let [groups, kept] = routing.groups;
        if kept < groups {
            let size = ranks.len() / groups;
            group_ranks.clear();
            group_ranks.extend(ranks.chunks(size).map(two_highest));
            (0..kept).for_each(|_| _ = take_highest(group_ranks));
            let left =
                ranks.chunks_mut(size).zip(&*group_ranks).filter(|(_, rank)| rank.is_finite());
            left.for_each(|(group, _)| group.fill(f32::NEG_INFINITY));
        }
        let first = choices.len();
        let taken = (0..routing.chosen).map(|_| take_highest(ranks));
        choices.extend(taken.map(|expert| Choice { expert, weight: weights[expert], place: 0 }));
        let total: f32 = choices[first..].iter().map(|choice| choice.weight).sum();
        let divisor = if routing.renormalises { total + 1e-20 } else { 1.0 };
        for choice in &mut choices[first..] {
            choice.weight = choice.weight / divisor * routing.scales[choice.expert];
        }
    }
}

fn two_highest(ranks: &[f32]) -> f32 {
    let [a, b] = ranks.iter().fold([f32::MIN; 2], |[a, b], &x| [a.max(x), b.max(a.min(x))]);
    a + b
}

/// Even among NaNs it gives some index, whose weight then spoils the row.
fn take_highest(ranks: &mut [f32]) -> usize {
    let best = (1..ranks.len()).fold(0, |best, at| if ranks[at] > ranks[best] { at } else { best });
    ranks[best] = f32::NEG_INFINITY;
    best
}
