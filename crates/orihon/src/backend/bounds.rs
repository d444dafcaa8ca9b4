//! The check that stands between a step and the kernels, which trust their indices.

use crate::ops::{
    Entry, Input, Keeping, Limits, Lookup, MAX_TOP_LOGPROBS, Op, Output, Pick, Program, Selection,
    Step,
};
use crate::{Error, Result};

/// The sizes that a stage's steps must keep to.
pub struct Bounds {
    pub limits: Limits,
    hidden_size: usize,
    groups: Vec<Keeping>,
    embedding_rows: Option<usize>,
    vocabulary: Option<usize>,
    pools: bool,
    /// For each entry of the last step admitted, whether it picks a token.
    picking: Vec<bool>,
}

impl Bounds {
    pub fn new(program: &Program, limits: Limits) -> Self {
        let positions = program.ops.iter().filter_map(|op| match op {
            Op::Embed(op) if op.by == Lookup::Position => Some(op.table.rows),
            _ => None,
        });
        Self {
            limits: Limits { context: positions.fold(limits.context, usize::min), ..limits },
            hidden_size: program.hidden_size,
            groups: program.keepings(),
            embedding_rows: program.embedding().map(|table| table.rows),
            vocabulary: program.head().map(|head| head.vocabulary),
            pools: program.pool().is_some(),
            picking: Vec::new(),
        }
    }

    /// Succeeds if every index in `step` is in range, and takes it as the next step to run.
    pub fn admit(&mut self, step: &Step) -> Result<()> {
        self.check(step).map_err(|fault| Error::invalid(format!("invalid step: {fault}")))?;
        self.picking.clear();
        self.picking.extend(step.entries.iter().map(|entry| !entry.picks().is_empty()));
        Ok(())
    }

    fn check(&self, step: &Step) -> Result<(), &'static str> {
        require((1..=self.limits.step_entries).contains(&step.entries.len()), "entry count")?;
        require(step.rows() <= self.limits.step_rows, "too many rows")?;
        step.entries.iter().try_for_each(|entry| {
            require(entry.rows() > 0, "an entry has no input")?;
            require(entry.end() <= self.limits.context, "a position is beyond the context")?;
            self.check_input(&entry.input)?;
            self.check_blocks(entry)?;
            self.check_output(entry)
        })
    }

    fn check_input(&self, input: &Input) -> Result<(), &'static str> {
        match (input, self.embedding_rows) {
            (Input::Tokens(tokens), Some(rows)) => {
                require(tokens.iter().all(|&token| (token as usize) < rows), "unknown token")
            }
            (Input::Sampled { entry }, Some(_)) => {
                require(self.picking.get(*entry) == Some(&true), "no such sampled token")
            }
            (Input::Hidden(rows), None) => {
                require(rows.iter().all(|row| row.len() == self.hidden_size), "hidden size")
            }
            _ => Err("the program takes another kind of input"),
        }
    }

    fn check_blocks(&self, entry: &Entry) -> Result<(), &'static str> {
        let needed = entry.end().div_ceil(self.limits.block_tokens);
        require(
            entry.blocks.len() == self.groups.len(),
            "one block table is needed for each group",
        )?;
        let mut tables = entry.blocks.iter().zip(&self.groups).zip(self.limits.blocks.iter());
        tables.try_for_each(|((table, &keeping), blocks)| {
            require(keeping != Keeping::Nothing || entry.position == 0, "a sequence is in parts")?;
            let needed = if keeping == Keeping::State { 2 } else { needed };
            require(table.len() == needed, "a block table has the wrong length")?;
            require(table.iter().all(|&b| (b as usize) < blocks), "unknown block")
        })
    }

    fn check_output(&self, entry: &Entry) -> Result<(), &'static str> {
        match (&entry.output, self.vocabulary) {
            (Output::Picks(picks), Some(vocabulary)) => {
                require(picks.len() <= entry.rows(), "more picks than positions")?;
                picks.iter().try_for_each(|pick| check_pick(pick, vocabulary))
            }
            (Output::Picks(picks), None) if picks.is_empty() => Ok(()),
            (Output::Hidden, None) if !self.pools => Ok(()),
            (Output::Pooled, None) if self.pools => Ok(()),
            _ => Err("the program gives another kind of output"),
        }
    }
}

fn check_pick(pick: &Pick, vocabulary: usize) -> Result<(), &'static str> {
    let known = |token: u32| (token as usize) < vocabulary;
    require(pick.logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "too many logprobs")?;
    let in_range = match &pick.selection {
        Selection::Given(token) => known(*token),
        Selection::Draw(draw) => {
            draw.adjustments.len() <= vocabulary && draw.adjustments.iter().all(|a| known(a.token))
        }
    };
    require(in_range, "a pick names an unknown token")
}

fn require(holds: bool, fault: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(fault) }
}
