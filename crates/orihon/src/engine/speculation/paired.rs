//! A model and its draft as one stage, so that they share blocks, accounts and sleep.

use super::draft::Draft;
use crate::Result;
use crate::backend::{Footprint, Kept, Needs, Stage, StageOptions};
use crate::ops::{Counts, Keeping, Limits, Move, Outcome, Question, Step};

/// The draft's cache groups follow the target's.
pub struct Paired {
    target: Box<dyn Stage>,
    draft: Draft,
    needs: Needs,
    limits: Limits,
    is_claimed: bool,
}

impl Paired {
    pub fn new(
        target: Box<dyn Stage>,
        draft: Box<dyn Stage>,
        options: &StageOptions,
    ) -> Result<Self> {
        let (own, other, limits) = (target.needs(), draft.needs(), target.limits());
        let needs = Needs {
            weight_bytes: own.weight_bytes + other.weight_bytes,
            buffer_bytes: own.buffer_bytes + other.buffer_bytes,
            layouts: [&own.layouts[..], &other.layouts].concat(),
            // A draft lags behind, and may have to catch up from any position.
            keepings: [&own.keepings[..], &vec![Keeping::All; other.keepings.len()]].concat(),
            copies_to_host: own.copies_to_host,
        };
        // Other devices, or the size of a buffer, may allow fewer blocks than this memory does.
        let most = limits.blocks.iter().take(own.layouts.len());
        let most = most.chain(draft.limits().blocks.iter().take(other.layouts.len())).collect();
        let limits = needs.within(needs.fit(limits, options)?, most);
        let draft = Draft::new(draft, own.layouts.len());
        Ok(Self { target, draft, needs, limits, is_claimed: false })
    }

    /// On a GPU only the target's cache is kept through sleep: either it is on the host or it is
    /// not, which the driver could not be told of two.
    fn draft_has_cache(&self) -> bool {
        self.is_claimed || !self.needs.copies_to_host
    }

    fn release(&mut self) -> Result<()> {
        self.is_claimed = false;
        if self.draft_has_cache() { Ok(()) } else { self.draft.resize_cache(Counts::NONE, &[]) }
    }
}

impl Stage for Paired {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn needs(&self) -> &Needs {
        &self.needs
    }

    fn footprint(&self) -> Footprint {
        let (own, other) = (self.target.footprint(), self.draft.stage.footprint());
        Footprint {
            weight_sets: [own.weight_sets[0], other.weight_sets[0]],
            weight_bytes: own.weight_bytes + other.weight_bytes,
            cache_bytes: own.cache_bytes + other.cache_bytes,
            awake_bytes: own.awake_bytes + other.awake_bytes,
            missing_bytes: own.missing_bytes + other.missing_bytes,
            host_bytes: own.host_bytes + other.host_bytes,
            uncopied_bytes: own.uncopied_bytes
                + other.uncopied_bytes.saturating_sub(other.cache_bytes),
            ..own
        }
    }

    fn calibrates(&self) -> bool {
        self.target.calibrates()
    }

    fn claim(&mut self, blocks: Counts) -> Result<()> {
        let ([blocks, drafted], before) =
            (blocks.split_at(self.draft.first_group), self.draft.blocks);
        self.draft.claim(drafted)?;
        if let Err(error) = self.target.claim(blocks) {
            self.draft.stage.give_up();
            return self.draft.resize_cache(before, &[]).and(Err(error));
        }
        self.is_claimed = true;
        Ok(())
    }

    fn wake(&mut self, hurried: bool) -> Result<()> {
        self.draft.stage.wake(false)?;
        self.target.wake(hurried)
    }

    fn give_up(&mut self) {
        self.target.give_up();
        self.draft.stage.give_up();
        if let Err(error) = self.release() {
            tracing::warn!("{error}");
        }
    }

    fn sleep(&mut self) -> Result<()> {
        self.release()?;
        self.target.sleep()?;
        self.draft.stage.sleep()
    }

    fn drop_copy(&mut self, kept: Kept) {
        self.target.drop_copy(kept);
        self.draft.stage.drop_copy(kept);
    }

    fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let (own, other) =
            moves.split_at(moves.partition_point(|m| m.group < self.draft.first_group));
        let ([blocks, drafted], before) =
            (blocks.split_at(self.draft.first_group), self.draft.blocks);
        if self.draft_has_cache() {
            self.draft.resize_cache(drafted, other)?;
        }
        let resized = self.target.resize_cache(blocks, own);
        if resized.is_err() && !self.draft.blocks.within(before) {
            self.draft.resize_cache(before, &[])?;
        }
        resized
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        let mut own = step.clone();
        own.entries.iter_mut().for_each(|entry| entry.blocks.truncate(self.draft.first_group));
        self.target.submit(&own)
    }

    fn wait(&mut self) -> Result<Vec<Outcome>> {
        self.target.wait()
    }

    fn guess(&mut self, questions: &[Question]) -> Result<Vec<Vec<u32>>> {
        self.draft.guess(questions)
    }
}
