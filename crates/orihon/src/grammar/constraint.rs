//! What the text of an answer has to be.

use llguidance::api::GrammarWithLexer;

use super::{gbnf, lark, schema};
use crate::Result;
use crate::error::require;
use crate::text::{MAX_SCHEMA_BYTES, read_schema};

/// The form of an answer. Only tokens that keep to it can be drawn, and the answer ends once it is
/// complete. Reasoning may come before it.
///
/// Its text may have 1 MiB. [`Model::generate`](crate::Model::generate) checks it.
///
/// ```
/// use orihon::{Constraint, Event, Message, Request};
///
/// # let model = orihon::Model::load("../../fixtures/llama")?;
/// let request = Request::chat([Message::user("Is the sky blue?")]);
/// let mut text = String::new();
/// for event in model.generate(&request.constraint(Constraint::choice(["yes", "no"])))? {
///     if let Event::Token(token) = event? {
///         text += token.text();
///     }
/// }
/// assert!(text == "yes" || text == "no");
/// # Ok::<(), orihon::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Constraint(Form);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Form {
    Schema { json: String, strict: bool },
    Regex(String),
    Choice(Vec<String>),
    Grammar(String),
}

impl Constraint {
    /// Any JSON object.
    pub fn json_object() -> Self {
        Self::json_schema(r#"{"type": "object"}"#)
    }

    /// JSON that fits this schema. A keyword that cannot be enforced is refused.
    pub fn json_schema(schema: impl Into<String>) -> Self {
        Self(Form::Schema { json: schema.into(), strict: true })
    }

    /// The same, but such a keyword is passed over.
    pub fn lenient_json_schema(schema: impl Into<String>) -> Self {
        Self(Form::Schema { json: schema.into(), strict: false })
    }

    /// Text that matches as a whole, in the syntax of the `regex` crate.
    pub fn regex(pattern: impl Into<String>) -> Self {
        Self(Form::Regex(pattern.into()))
    }

    /// One of these texts.
    pub fn choice(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(Form::Choice(texts.into_iter().map(Into::into).collect()))
    }

    /// A Lark grammar with the rule `start`, or a GBNF one with the rule `root`.
    pub fn grammar(grammar: impl Into<String>) -> Self {
        Self(Form::Grammar(grammar.into()))
    }

    /// It stays a grammar of its own, so that its names and white space do not mix with ours.
    pub(super) fn to_grammar(&self) -> Result<GrammarWithLexer> {
        let bytes = match &self.0 {
            Form::Schema { json: text, .. } | Form::Regex(text) | Form::Grammar(text) => text.len(),
            Form::Choice(texts) => texts.iter().map(|text| text.len() + 1).sum(),
        };
        require!(
            bytes <= MAX_SCHEMA_BYTES,
            "a schema or grammar may have at most {MAX_SCHEMA_BYTES} bytes"
        );
        Ok(match &self.0 {
            Form::Schema { json, strict } => {
                schema::to_grammar(read_schema("the schema", json)?, *strict)?
            }
            Form::Regex(pattern) => GrammarWithLexer::from_regex(pattern),
            Form::Choice(texts) => {
                require!(!texts.is_empty(), "a choice needs at least one text");
                let texts = Vec::from_iter(texts.iter().map(|text| lark::quoted(text)));
                GrammarWithLexer::from_lark(format!("start: CHOICE\nCHOICE: {}", texts.join(" | ")))
            }
            Form::Grammar(text) if gbnf::is_gbnf(text) => {
                GrammarWithLexer::from_lark(gbnf::to_lark(text)?)
            }
            Form::Grammar(text) => GrammarWithLexer::from_lark(text.clone()),
        })
    }
}
