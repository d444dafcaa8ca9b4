//! Keeps plans for the adapters, whose frameworks call attention with nowhere to keep one.

use super::{Attention, Backward, Batch, Context, Plan, Slots};
use crate::Result;

/// More than the kinds of layer in any model.
const KEPT: usize = 8;

/// The plans that were used last on one context. Another batch reuses a plan's memory.
pub struct Plans {
    context: Context,
    forward: Vec<Kept<Plan>>,
    backward: Vec<Kept<Backward>>,
    slots: Option<(Vec<i64>, Slots)>,
}

type Kept<T> = (Attention, Batch, T);

impl Plans {
    /// None yet.
    pub fn new(context: Context) -> Self {
        Self { context, forward: Vec::new(), backward: Vec::new(), slots: None }
    }

    /// Where they run.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// A plan that is ready to run.
    pub fn forward(&mut self, attention: &Attention, batch: &Batch) -> Result<&mut Plan> {
        find(&mut self.forward, (attention, batch), |old| match old {
            Some(mut plan) => plan.update(batch).map(|_| plan),
            None => Plan::new(&self.context, attention, batch),
        })
    }

    /// The same for a backward pass.
    pub fn backward(&mut self, attention: &Attention, batch: &Batch) -> Result<&mut Backward> {
        find(&mut self.backward, (attention, batch), |old| match old {
            Some(mut backward) => backward.update(batch).map(|()| backward),
            None => Backward::new(&self.context, attention, batch),
        })
    }

    /// The same for a list of slots.
    pub fn slots(&mut self, list: &[i64]) -> Result<&Slots> {
        let slots = match self.slots.take() {
            Some((old, slots)) if old == list => slots,
            Some((_, mut slots)) => slots.update(list).map(|_| slots)?,
            None => Slots::new(&self.context, list)?,
        };
        Ok(&self.slots.insert((list.into(), slots)).1)
    }
}

/// `plan` gets the one that was made for another batch, if there is any.
fn find<'a, T>(
    kept: &'a mut Vec<Kept<T>>,
    (attention, batch): (&Attention, &Batch),
    plan: impl FnOnce(Option<T>) -> Result<T>,
) -> Result<&'a mut T> {
    let suits = |own: &Kept<T>| own.0 == *attention && own.1.page_keys() == batch.page_keys();
    let latest = match kept.iter().position(suits).map(|index| kept.remove(index)) {
        Some(own) if own.1 == *batch => own,
        old => (attention.clone(), batch.clone(), plan(old.map(|own| own.2))?),
    };
    kept.truncate(KEPT - 1);
    kept.insert(0, latest);
    Ok(&mut kept[0].2)
}
