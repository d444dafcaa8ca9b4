//! The ways in which models write tool calls.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::{Error, Result};

/// Calls are `open`, `lead`, one or more with `between` between them, and `close`. One call is
/// `before_name`, the name, `after_name`, the arguments, and `after`.
///
/// A grammar and a prompt get these texts as they are. The reader takes any white space.
#[derive(Debug, PartialEq, Eq)]
pub struct Syntax {
    pub name: &'static str,
    /// If it is empty, only the start of an answer can be a call.
    pub open: &'static str,
    pub lead: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub arguments: Arguments,
    pub after: &'static str,
    /// `None` if the model makes one call in a turn.
    pub between: Option<&'static str>,
    pub close: &'static str,
    /// What an answer that is no call begins with.
    pub before_text: &'static str,
    /// What models write in place of `open`.
    pub other_open: Option<&'static str>,
    /// Marks that only the reader needs.
    pub other_marks: &'static [&'static str],
    pub ends_turn: &'static [&'static str],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arguments {
    Json,
    /// `<parameter=KEY>`, the value on lines of its own, and `</parameter>`. Strings are bare.
    Tags,
    /// Like JSON, with bare keys, and bare strings between two of this mark.
    Marked(&'static str),
}

const PLAIN: Syntax = Syntax {
    name: "",
    open: "",
    lead: "",
    before_name: "",
    after_name: "",
    arguments: Arguments::Json,
    after: "",
    between: None,
    close: "",
    before_text: "",
    other_open: None,
    other_marks: &[],
    ends_turn: &[],
};

pub const HERMES: Syntax = Syntax {
    name: "hermes",
    open: "<tool_call>",
    before_name: "\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    after: "}\n</tool_call>",
    between: Some("\n<tool_call>"),
    ..PLAIN
};

pub const HARMONY: Syntax = Syntax {
    name: "harmony",
    open: "<|channel|>commentary",
    before_name: " to=functions.",
    after_name: " <|constrain|>json<|message|>",
    before_text: "<|channel|>final<|message|>",
    ends_turn: &["<|call|>", "<|return|>"],
    ..PLAIN
};

static ALL: [Syntax; 10] = [
    HERMES,
    Syntax {
        name: "qwen-xml",
        before_name: "\n<function=",
        after_name: ">\n",
        arguments: Arguments::Tags,
        after: "</function>\n</tool_call>",
        other_open: Some("<function="),
        ..HERMES
    },
    Syntax {
        name: "mistral",
        open: "[TOOL_CALLS]",
        after_name: "[ARGS]",
        between: Some("[TOOL_CALLS]"),
        other_marks: &["[CALL_ID]"],
        ..PLAIN
    },
    Syntax {
        name: "mistral-json",
        open: "[TOOL_CALLS]",
        lead: "[",
        before_name: "{\"name\": \"",
        after: "}",
        between: Some(", "),
        close: "]",
        ..HERMES
    },
    Syntax {
        name: "gemma",
        open: "<|tool_call>",
        before_name: "call:",
        arguments: Arguments::Marked("<|\"|>"),
        after: "<tool_call|>",
        between: Some("<|tool_call>"),
        ends_turn: &["<|tool_response>"],
        ..PLAIN
    },
    Syntax {
        name: "function-gemma",
        open: "<start_function_call>",
        before_name: "call:",
        arguments: Arguments::Marked("<escape>"),
        after: "<end_function_call>",
        between: Some("<start_function_call>"),
        ends_turn: &["<start_function_response>"],
        ..PLAIN
    },
    Syntax {
        name: "deepseek",
        open: "<｜tool▁calls▁begin｜>",
        before_name: "<｜tool▁call▁begin｜>",
        after_name: "<｜tool▁sep｜>",
        after: "<｜tool▁call▁end｜>",
        between: Some(""),
        close: "<｜tool▁calls▁end｜>",
        ..PLAIN
    },
    Syntax {
        name: "deepseek-v3",
        open: "<｜tool▁calls▁begin｜>",
        before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name: "\n```json\n",
        after: "\n```<｜tool▁call▁end｜>",
        between: Some("\n"),
        close: "<｜tool▁calls▁end｜>",
        ..PLAIN
    },
    HARMONY,
    Syntax {
        name: "llama3",
        before_name: "{\"name\": \"",
        after_name: "\", \"parameters\": ",
        after: "}",
        other_open: Some("<|python_tag|>"),
        ends_turn: &["<|eom_id|>"],
        ..PLAIN
    },
];

impl Syntax {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL.iter()
    }

    /// The syntax in which a template wrote a call of the tool `name`.
    pub fn detect(prompt: &str, name: &str) -> Option<&'static Self> {
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        let prompt = squeezed(prompt);
        Self::all().find(|syntax| {
            let Self { open, lead, before_name, after_name, other_marks, .. } = syntax;
            let head = squeezed(&[open, lead, before_name, name].concat());
            let mut endings = other_marks.iter().chain([after_name]);
            match **syntax == HARMONY {
                // Templates put the recipient before the channel, and models after it.
                true => prompt.contains(&format!("to=functions.{name}<|channel|>")),
                false => endings.any(|ending| prompt.contains(&(head.clone() + &squeezed(ending)))),
            }
        })
    }

    /// Whether the name and the arguments are fields of one JSON object.
    pub fn is_json(&self) -> bool {
        self.before_name.trim_start().starts_with('{')
    }

    pub fn marks(&self) -> impl Iterator<Item = &'static str> {
        let Self { open, before_name, after_name, after, close, before_text, .. } = *self;
        let quote = if let Arguments::Marked(quote) = self.arguments { quote } else { "" };
        let marks = [open, before_name, after_name, after, close, before_text, quote];
        marks.into_iter().chain(self.other_open).chain(self.other_marks.iter().copied())
    }

    /// Names, each with the object of its arguments.
    pub fn write(&self, calls: &[(&str, Value)]) -> String {
        let call = |(name, arguments): &(&str, Value)| {
            let arguments = self.arguments.write(arguments);
            [self.before_name, name, self.after_name, &arguments, self.after].concat()
        };
        let calls = Vec::from_iter(calls.iter().map(call)).join(self.between.unwrap_or("; "));
        [self.open, self.lead, &calls, self.close].concat()
    }
}

/// How a model writes its tool calls.
///
/// It parses from `hermes`, `qwen-xml`, `llama3`, `mistral`, `mistral-json`, `gemma`,
/// `function-gemma`, `deepseek`, `deepseek-v3` or `harmony`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ToolFormat(pub(crate) &'static Syntax);

impl FromStr for ToolFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Syntax::all().find(|syntax| syntax.name == name).map(Self).ok_or_else(|| {
            let known = Vec::from_iter(Syntax::all().map(|syntax| syntax.name)).join(", ");
            Error::invalid(format!("there is no tool format {name:?}, only {known}"))
        })
    }
}

impl fmt::Display for ToolFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name)
    }
}

impl fmt::Debug for ToolFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
