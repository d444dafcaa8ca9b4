//! Reads tool calls. What does not get as far as a name is left on the tape, and becomes text.

use super::Expected;
use super::arguments::{self, json_value};
use super::tape::{Part, Tape};
use crate::text::tool::{is_in_name, is_name};

/// Whether there was at least one.
pub async fn read(tape: &Tape, expected: &Expected) -> bool {
    let (syntax, start) = (expected.markup.calls, tape.position());
    tape.eat_loosely(syntax.open).await;
    if let Some(mark) = syntax.other_open.filter(|mark| !syntax.before_name.contains(mark)) {
        tape.eat_loosely(mark).await;
    }
    tape.eat_loosely(syntax.lead).await;
    if !call(tape, expected).await {
        tape.rewind(start);
        return false;
    }
    if expected.one_call {
        return true;
    }
    loop {
        let after_call = tape.position();
        if !(tape.eat_loosely(syntax.between.unwrap_or(";")).await && call(tape, expected).await) {
            tape.rewind(after_call);
            tape.eat_loosely(syntax.close).await;
            return true;
        }
    }
}

async fn call(tape: &Tape, expected: &Expected) -> bool {
    let syntax = expected.markup.calls;
    let is_call = match syntax.is_json() {
        true => object(tape, expected).await,
        false => name_and_arguments(tape, expected).await,
    };
    if is_call && !expected.one_call {
        for word in syntax.after.split_whitespace() {
            tape.eat_loosely(word).await;
        }
    }
    is_call
}

async fn name_and_arguments(tape: &Tape, expected: &Expected) -> bool {
    let syntax = expected.markup.calls;
    if !tape.eat_loosely(syntax.before_name).await {
        return false;
    }
    tape.skip_space().await;
    let name = tape.take_while(is_in_name).await;
    // Some of Mistral's models make up an id.
    if tape.eat("[CALL_ID]").await {
        tape.take_while(is_in_name).await;
    }
    if !(is_name(&name) && tape.eat_loosely(syntax.after_name).await) {
        return false;
    }
    let tool = expected.tool(&name);
    tape.tell(Part::Call(name));
    arguments::read(tape, syntax.arguments, tool).await;
    true
}

/// `{"name": ..., "arguments": ...` with its fields in any order, up to the closing brace.
async fn object(tape: &Tape, expected: &Expected) -> bool {
    // With no mark to tell them apart, JSON that names no tool is an answer.
    let is_unmarked = expected.markup.calls.open.is_empty();
    let string = |json: &str| serde_json::from_str::<String>(json).ok();
    let (mut is_named, mut early_arguments, mut has_arguments) = (false, None, false);
    let mut separator = "{";
    while tape.eat_loosely(separator).await {
        separator = ",";
        let key = string(&json_value(tape, false).await).unwrap_or_default();
        if !tape.eat_loosely(":").await {
            break;
        }
        tape.skip_space().await;
        match key.as_str() {
            "name" if !is_named => {
                let name = string(&json_value(tape, false).await).unwrap_or_default();
                if !is_name(&name) || (is_unmarked && expected.tool(&name).is_none()) {
                    return false;
                }
                tape.tell(Part::Call(name));
                is_named = true;
            }
            "arguments" | "parameters" if !has_arguments => {
                has_arguments = true;
                let streams = is_named && tape.peek().await == Some('{');
                let json = json_value(tape, streams).await;
                early_arguments = (!streams).then(|| string(&json).unwrap_or(json));
            }
            _ if is_named || !is_unmarked || key == "type" => _ = json_value(tape, false).await,
            _ => return false,
        }
    }
    if is_named && (early_arguments.is_some() || !has_arguments) {
        let given = early_arguments.filter(|json| json.trim_start().starts_with('{'));
        tape.tell(Part::Arguments(given.unwrap_or_else(|| "{}".into())));
    }
    is_named
}
