//! Runs a template on messages as they are.

use std::error::Error as _;

use minijinja::{Environment, ErrorKind, Value};
use serde_json::Map;

use super::dialect::{self, Raised};
use crate::checkpoint::{Document, SpecialTokens};
use crate::{Error, Result};

const NAME: &str = "chat template";
/// About one unit for each instruction and for each 64 bytes made, so it bounds time and memory.
const FUEL: u64 = 10_000_000;

pub type Variables = Map<String, serde_json::Value>;

pub struct Jinja {
    environment: Environment<'static>,
    origin: String,
    special_tokens: Vec<(&'static str, Value)>,
}

impl Jinja {
    pub fn compile(source: &Document, special_tokens: SpecialTokens) -> Result<Self> {
        let environment = dialect::environment().and_then(|mut environment| {
            environment.set_fuel(Some(FUEL));
            environment.add_template_owned(NAME, dialect::translate(&source.text))?;
            Ok(environment)
        });
        let special_tokens =
            special_tokens.into_iter().map(|(role, token)| (role, token.text.into()));
        Ok(Self {
            environment: environment.map_err(|error| source.fault(error))?,
            special_tokens: special_tokens.collect(),
            origin: source.origin.clone(),
        })
    }

    pub fn run(&self, variables: &Variables) -> Result<String, minijinja::Error> {
        // transformers defines these, as none.
        let absent = [("tools", Value::from(())), ("documents", ().into())];
        let given = variables.iter().map(|(name, value)| (name.as_str(), convert(value)));
        let context =
            Value::from_pairs(self.special_tokens.iter().cloned().chain(absent).chain(given));
        self.environment.get_template(NAME)?.render(context)
    }

    pub fn explain(&self, error: &minijinja::Error) -> Error {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
            return Error::invalid(message);
        }
        // The origin is a path on the server, so only the log has it. The details may quote a
        // message, so only the client has those.
        tracing::warn!("{}, line {}: {}", self.origin, error.line().unwrap_or(0), error.kind());
        Error::invalid(match error.kind() {
            ErrorKind::OutOfFuel => "the chat template takes too long on these messages".into(),
            _ => format!("the chat template fails on these messages: {error}"),
        })
    }
}

fn convert(value: &serde_json::Value) -> Value {
    minijinja::value::Serde(value).into()
}
