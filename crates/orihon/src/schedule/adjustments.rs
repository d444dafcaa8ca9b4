//! The tokens whose logits a sequence's biases and penalties change.

use std::collections::HashMap;

use super::Job;
use crate::ops::Adjustment;

#[derive(Clone, Default)]
pub struct Adjustments {
    list: Vec<Adjustment>,
    index_of: HashMap<u32, usize>,
    has_penalties: bool,
}

impl Adjustments {
    pub fn new(job: &Job) -> Self {
        let mut all = Self { has_penalties: job.sampling.has_penalties(), ..Self::default() };
        for &(token, bias) in job.logit_bias.iter() {
            all.entry(token).bias = bias;
        }
        if job.sampling.repetition_penalty != 1.0 {
            job.prompt.iter().for_each(|&token| all.entry(token).seen = true);
        }
        all
    }

    pub fn count_generated(&mut self, token: u32) {
        if self.has_penalties {
            let adjustment = self.entry(token);
            adjustment.seen = true;
            adjustment.generated += 1;
        }
    }

    pub fn list(&self) -> &[Adjustment] {
        &self.list
    }

    fn entry(&mut self, token: u32) -> &mut Adjustment {
        let index = *self.index_of.entry(token).or_insert_with(|| {
            self.list.push(Adjustment { token, ..Adjustment::default() });
            self.list.len() - 1
        });
        &mut self.list[index]
    }
}
