//! Running a draft model. It computes only when it is asked, and first catches up.

use crate::backend::Stage;
use crate::ops::{
    Counts, Entry, Input, Limits, Move, Outcome, Output, Pick, Question, Step, random,
};
use crate::{ErrorKind, Result};

pub struct Draft {
    pub stage: Box<dyn Stage>,
    /// Where its cache groups start among the scheduler's.
    pub first_group: usize,
    limits: Limits,
    pub blocks: Counts,
    /// For each position of each block of its first group, a hash of the prefix that it was
    /// computed from. A collision could only spoil a guess.
    marks: Vec<u64>,
}

/// A sequence as far as the draft has computed it.
struct Cursor<'a> {
    question: &'a Question<'a>,
    position: usize,
    /// Of the tokens before `position`.
    mark: u64,
}

impl Draft {
    pub fn new(stage: Box<dyn Stage>, first_group: usize) -> Self {
        Self { limits: stage.limits(), stage, first_group, blocks: Counts::NONE, marks: Vec::new() }
    }

    pub fn claim(&mut self, blocks: Counts) -> Result<()> {
        self.stage.claim(blocks).map(|()| self.note(blocks))
    }

    pub fn resize_cache(&mut self, blocks: Counts, moves: &[Move]) -> Result<()> {
        let own = |m: &Move| Move { group: m.group - self.first_group, ..*m };
        let (moves, size) = (Vec::from_iter(moves.iter().map(own)), self.limits.block_tokens);
        self.stage.resize_cache(blocks, &moves)?;
        for Move { from, to, .. } in moves.into_iter().filter(|m| m.group == 0) {
            let from = from as usize * size;
            self.marks.copy_within(from..from + size, to as usize * size);
        }
        self.note(blocks);
        Ok(())
    }

    fn note(&mut self, blocks: Counts) {
        self.blocks = blocks;
        self.marks.resize(blocks[0] * self.limits.block_tokens, 0);
    }

    /// A step that finds no memory only costs the guesses.
    pub fn guess(&mut self, questions: &[Question]) -> Result<Vec<Vec<u32>>> {
        let mut answers = vec![Vec::new(); questions.len()];
        match self.answer(questions, &mut answers) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => self.marks.fill(0),
            other => other?,
        }
        Ok(answers)
    }

    /// Each step guesses one more token of all the sequences that want one. Where it will never be
    /// of use it makes a wild guess, since only misses make a stream back off.
    fn answer(&mut self, questions: &[Question], answers: &mut [Vec<u32>]) -> Result<()> {
        let mut open = Vec::new();
        for (question, answer) in questions.iter().zip(answers) {
            if question.tokens.len() + question.picks.len() > self.limits.context {
                answer.extend(question.tokens.last());
                continue;
            }
            let cursor = self.catch_up(question, self.limits.step_rows / questions.len())?;
            open.extend(cursor.map(|cursor| (cursor, answer)));
        }
        while !open.is_empty() {
            let entries = open.iter_mut().map(|(cursor, answer)| {
                let Question { tokens, picks, .. } = cursor.question;
                let input =
                    answer.last().map_or_else(|| tokens[cursor.position..].to_vec(), |&t| vec![t]);
                self.entry(cursor, input, Some(&picks[answer.len()]))
            });
            let entries = entries.collect();
            let mut outcomes = self.run(entries)?.into_iter();
            open.retain_mut(|(cursor, answer)| {
                let Some(Outcome::Picks(picked)) = outcomes.next() else {
                    answer.extend(cursor.question.tokens.last());
                    return false;
                };
                answer.push(picked[0].token);
                answer.len() < cursor.question.picks.len()
            });
        }
        Ok(())
    }

    /// Computes what is missing but for a tail of at most `rows`, which lies in a block that no
    /// other sequence has. It spends one step at most, so a long prompt keeps no stream waiting.
    fn catch_up<'a>(
        &mut self,
        question: &'a Question<'a>,
        rows: usize,
    ) -> Result<Option<Cursor<'a>>> {
        let (tokens, Limits { block_tokens, step_rows, .. }) = (question.tokens, self.limits);
        let (last, mut cursor) = (tokens.len() - 1, Cursor { question, position: 0, mark: 1 });
        while cursor.position < last {
            let mark = random::bits(cursor.mark, tokens[cursor.position].into());
            if self.marks[self.slot(&cursor)] != mark {
                break;
            }
            (cursor.position, cursor.mark) = (cursor.position + 1, mark);
        }
        let tail = (last - last % block_tokens).max(tokens.len().saturating_sub(rows));
        if cursor.position < tail {
            let input = tokens[cursor.position..tail.min(cursor.position + step_rows)].to_vec();
            let entry = self.entry(&mut cursor, input, None);
            self.run(vec![entry])?;
        }
        Ok((cursor.position >= tail).then_some(cursor))
    }

    /// Moves the cursor past `tokens`, and marks them as computed.
    fn entry(&mut self, cursor: &mut Cursor, tokens: Vec<u32>, pick: Option<&Pick>) -> Entry {
        let position = cursor.position;
        for &token in &tokens {
            let (slot, mark) = (self.slot(cursor), random::bits(cursor.mark, token.into()));
            (self.marks[slot], cursor.mark, cursor.position) = (mark, mark, cursor.position + 1);
        }
        let count = cursor.position.div_ceil(self.limits.block_tokens);
        let tables = cursor.question.blocks[self.first_group..].iter();
        let blocks = tables.map(|table| table[..count].to_vec()).collect();
        let output = Output::Picks(pick.into_iter().cloned().collect());
        Entry::new(position, Input::Tokens(tokens), blocks, output)
    }

    fn slot(&self, cursor: &Cursor) -> usize {
        let (table, size) = (&cursor.question.blocks[self.first_group], self.limits.block_tokens);
        table[cursor.position / size] as usize * size + cursor.position % size
    }

    fn run(&mut self, entries: Vec<Entry>) -> Result<Vec<Outcome>> {
        self.stage.submit(&Step { entries })?;
        self.stage.wait()
    }
}
