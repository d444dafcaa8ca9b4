//! Holds an answer to a constraint, to the schemas of its tools and to a budget of reasoning.
//!
//! All that an answer may be becomes one Lark grammar, which llguidance turns into masks.

mod arguments;
mod budget;
mod calls;
mod constraint;
mod follower;
mod gbnf;
mod lark;
mod lexicon;
mod numbers;
mod schema;
#[cfg(test)]
mod tests;
mod unenforced;

use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::{Matcher, ParserFactory};

use crate::ops::Ending;
use crate::text::markup::{Expected, Start};
use crate::text::{Signature, Tokenizer, ToolChoice};
use crate::{Error, Result};
use budget::Budget;
pub use constraint::Constraint;
pub use follower::Place;
use lark::Lark;

/// The compiler recurses along `$ref`s and rules, as deep as a schema's size allows. Only the pages
/// that it touches cost anything.
const COMPILER_STACK_BYTES: usize = 1 << 30;

/// The grammars of one model.
pub struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    /// Made for the first constraint, since it takes up to a second.
    factory: OnceLock<Result<ParserFactory>>,
}

/// What one request asks of its answer.
pub struct Demands<'a> {
    pub constraint: Option<&'a Constraint>,
    /// `None` outside a chat.
    pub expected: Option<&'a Expected>,
    pub tool_choice: &'a ToolChoice,
    pub reasoning_budget: Option<usize>,
    pub max_tokens: usize,
    pub stop_tokens: &'a [u32],
}

impl Demands<'_> {
    fn need_grammar(&self) -> bool {
        let mut tools = self.expected.iter().flat_map(|expected| &*expected.tools);
        self.constraint.is_some() || self.need_call() || tools.any(|tool| tool.strict)
    }

    fn need_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize) -> Self {
        Self { tokenizer, vocabulary, factory: OnceLock::new() }
    }

    /// The start of the answer, unless that is free.
    pub fn start(&self, demands: &Demands) -> Result<Option<Place>> {
        let matcher = demands.need_grammar().then(|| self.matcher(demands)).transpose()?;
        let budget = self.budget(demands);
        if matcher.is_none() && budget.is_none() {
            return Ok(None);
        }
        let mut place = Place::new(matcher, budget, demands.stop_tokens.into());
        match &place.allowed().ending {
            Some(Ending::Stuck(cause)) => Err(refusal(cause)),
            _ => Ok(Some(place)),
        }
    }

    fn budget(&self, demands: &Demands) -> Option<Budget> {
        let expected = demands.expected.filter(|expected| expected.may_reason())?;
        // Whoever needs JSON or a call has no use for an answer that is all reasoning.
        let needs_answer = demands.constraint.is_some() || demands.need_call();
        let tokens = demands.reasoning_budget.or(needs_answer.then_some(demands.max_tokens / 2));
        let is_open = expected.start == Start::InThought;
        let budget = |(tokens, thought)| Budget::new(&self.tokenizer, thought, is_open, tokens);
        tokens.zip(expected.markup.thought).map(budget)
    }

    fn matcher(&self, demands: &Demands) -> Result<Matcher> {
        let factory =
            self.factory.get_or_init(|| lexicon::factory(&self.tokenizer, self.vocabulary));
        let factory = factory.as_ref().map_err(Error::clone)?;
        let compile = |demands: &Demands| {
            let grammar = Lark::new(&self.tokenizer).answer(demands)?;
            let parser =
                factory.create_parser(grammar).map_err(|error| refusal(&error.to_string()))?;
            Ok(Matcher::new(Ok(parser)))
        };
        let attempts = || match (compile(demands), demands.expected) {
            (Err(_), Some(expected)) if expected.tools.iter().any(|tool| !tool.strict) => {
                let expected = relaxed(expected, |alone| {
                    let (expected, tool_choice) = (Some(alone), &ToolChoice::Required);
                    compile(&Demands { constraint: None, expected, tool_choice, ..*demands })
                        .is_ok()
                });
                compile(&Demands { expected: Some(&expected), ..*demands })
            }
            (outcome, _) => outcome,
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
            let compiler = compiler.spawn_scoped(scope, attempts).map_err(|error| {
                Error::out_of_memory(format!("cannot start a thread for the constraint: {error}"))
            })?;
            compiler.join().unwrap_or_else(|_| Err(refusal("the compiler gave up")))
        })
    }
}

/// Lets a tool that is not strict take any object, unless it `compiles` by itself.
fn relaxed(expected: &Expected, compiles: impl Fn(&Expected) -> bool) -> Expected {
    let relax = |tool: &Signature| {
        if tool.strict || compiles(&Expected { tools: [tool.clone()].into(), ..expected.clone() }) {
            return tool.clone();
        }
        tracing::warn!(
            "the schema of the tool {:?} cannot be enforced; `strict` says why",
            tool.name
        );
        Signature { parameters: serde_json::json!({}), ..tool.clone() }
    };
    Expected { tools: expected.tools.iter().map(relax).collect(), ..expected.clone() }
}

fn refusal(cause: &str) -> Error {
    let cause = cause.replace(arguments::PATH_OF_COPY, "");
    Error::invalid(format!("the schema or grammar cannot be used: {}", lark::gist(&cause)))
}
