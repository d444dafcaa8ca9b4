//! Speculative decoding: its setting, and opening a draft model.

mod draft;
mod paired;

use super::placing::Placed;
use super::{Engine, ModelBuilder};
use crate::backend::StageOptions;
use crate::checkpoint::Checkpoint;
use crate::error::require;
use crate::model::{self, Architecture};
use crate::ops::{Keeping, Limits, Op, Program};
use crate::schedule::Guessing;
use crate::text::Tokenizer;
use crate::{Error, Result};
use paired::Paired;

/// Where the guesses of [`ModelBuilder::speculate`] come from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// What followed the last few tokens earlier in the prompt or the answer.
    Ngram,
    /// A smaller model with the same vocabulary, named as for [`Model::load`](crate::Model::load).
    Draft(String),
}

impl Speculation {
    /// Steps are sized by what the device computes in a while: 16 rows on a CPU, 64 on a GPU.
    pub(super) fn guessing(&self, limits: Limits) -> Guessing {
        Guessing { has_draft: *self != Self::Ngram, rows: (limits.step_rows / 12).min(64) }
    }
}

/// A wrong guess has to be taken back.
pub(super) fn check_reversible(program: &Program) -> Result<()> {
    require!(program.head().is_some(), "it does not generate text");
    let is_recurrent = program.keepings().contains(&Keeping::State);
    require!(!is_recurrent, "its recurrent layers cannot take back a wrong guess");
    Ok(())
}

impl ModelBuilder {
    /// Joins the draft model, if there is one, to the model that it guesses for. It runs on the
    /// first device.
    pub(super) fn place_with_draft(
        &self,
        engine: &Engine,
        program: &Program,
        options: &StageOptions,
        tokenizer: &Tokenizer,
        vocabulary: usize,
    ) -> Result<Placed> {
        let Some(Speculation::Draft(source)) = &self.speculation else {
            return engine.place(program, options, None);
        };
        let prepare = || {
            let checkpoint = Checkpoint::fetching(source, self.fetch(false), &*self.on_download)?;
            let Architecture { context, mut program, .. } = model::build(&checkpoint)?;
            check_reversible(&program)?;
            let own = Tokenizer::load(&checkpoint)?;
            let Some(Op::Head(head)) = program.ops.last_mut() else {
                return Err(Error::checkpoint("it cannot generate text"));
            };
            head.vocabulary = head.vocabulary.min(own.len());
            let size = head.vocabulary;
            require!(size == vocabulary, "its vocabulary has {size} tokens, and not {vocabulary}");
            let differs = |&id: &u32| own.token_bytes(id) != tokenizer.token_bytes(id);
            if let Some(id) = (0..size as u32).find(differs) {
                return Err(Error::invalid(format!("its vocabulary differs at token {id}")));
            }
            // The default cache needs no calibration.
            let context = context.min(options.context);
            let own_options = StageOptions { kv_type: None, context, ..options.clone() };
            engine.backend.prepare(&program, &own_options)
        };
        let is_misspelt = source.len() < 8 && source.to_lowercase().contains("gram");
        let hint = if is_misspelt { "; did you mean `ngram`?" } else { "" };
        let blame = |error: Error| {
            error
                .reworded(|error| format!("{source} cannot draft for {}: {error}{hint}", self.name))
        };
        let draft = prepare().map_err(blame)?;
        let placed = engine.place(program, options, Some(&*draft))?;
        let stage = Box::new(Paired::new(placed.stage, draft, options).map_err(blame)?);
        Ok(Placed { stage, ..placed })
    }
}
