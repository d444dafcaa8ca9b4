//! Turns a call's arguments into JSON as they come, and back. If the answer is cut short in a
//! value, so is the JSON.

use serde_json::Value;

use super::Arguments;
use super::tape::{Part, Space, Tape};
use crate::text::{Signature, kinds};

const END_OF_TAG: [&str; 2] = ["\n</parameter>", "</parameter>"];

pub async fn read(tape: &Tape, style: Arguments, tool: Option<&Signature>) {
    tape.skip_space().await;
    match style {
        Arguments::Tags => tags(tape, tool).await,
        _ if tape.peek().await != Some('{') => tell(tape, "{}"),
        Arguments::Json => _ = json_value(tape, true).await,
        Arguments::Marked(quote) => marked(tape, quote).await,
    }
}

fn tell(tape: &Tape, json: impl Into<String>) {
    tape.tell(Part::Arguments(json.into()));
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn escaped(text: &str) -> String {
    let json = quoted(text);
    json[1..json.len() - 1].into()
}

/// One value, which is also told as arguments if it `streams`. It ends early at what can only be
/// the next mark.
pub async fn json_value(tape: &Tape, streams: bool) -> String {
    let (mut json, mut depth, mut in_string, mut is_escaped) = (String::new(), 0, false, false);
    tape.skip_space().await;
    loop {
        let belongs = |c| in_string || !("<`".contains(c) || (depth == 0 && ",:}]".contains(c)));
        let Some(next) = tape.next_if(belongs).await else { return json };
        let told = json.len();
        match next {
            // Models write line breaks as they are, which JSON forbids.
            ..' ' if in_string && !is_escaped => json += &escaped(&next.to_string()),
            _ => json.push(next),
        }
        if streams {
            tell(tape, &json[told..]);
        }
        match next {
            _ if is_escaped => is_escaped = false,
            '\\' if in_string => is_escaped = true,
            '"' => in_string = !in_string,
            '{' | '[' if !in_string => depth += 1,
            '}' | ']' if !in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 && !in_string && "\"}]".contains(next) {
            return json;
        }
    }
}

/// Whether it ended before the answer did.
async fn bare_string(tape: &Tape, ends: &[&str]) -> bool {
    tell(tape, "\"");
    let end =
        tape.pass_until(ends, Space::Passed, |text| Some(Part::Arguments(escaped(text)))).await;
    if let Some(end) = end {
        tape.eat(end).await;
        tell(tape, "\"");
    }
    end.is_some()
}

/// Whether a value of this schema is written without quotes, and so can only be a string.
pub fn is_bare_string(schema: &Value) -> bool {
    match kinds::constants(schema) {
        Some(listed) => listed.into_iter().all(Value::is_string),
        None => schema["type"] == "string",
    }
}

async fn tags(tape: &Tape, tool: Option<&Signature>) {
    tell(tape, "{");
    let mut separator = "";
    while tape.eat_loosely("<parameter=").await {
        let (key, _) = tape.take_until(&[">"]).await;
        tape.eat("\n").await;
        tell(tape, format!("{separator}{}: ", quoted(&key)));
        separator = ", ";
        let options = tool.map(|tool| tool.options(&tool.object()["properties"][&key], drop));
        let options = options.unwrap_or_else(|| vec![Value::Null]);
        if options.iter().all(is_bare_string) {
            if !bare_string(tape, &END_OF_TAG).await {
                return;
            }
            continue;
        }
        let (text, true) = tape.take_until(&END_OF_TAG).await else { return };
        tell(tape, bare_value(&text, &options));
    }
    tell(tape, "}");
}

/// As JSON. Where it may be a string, it is one if it is listed as such or suits no other option.
fn bare_value(text: &str, options: &[Value]) -> String {
    let is_listed = options.iter().filter_map(kinds::constants).flatten().any(|own| own == text);
    let (strings, others): (Vec<_>, Vec<_>) = options.iter().partition(|own| is_bare_string(own));
    // If the strings are all listed, this one is wrong, so a near miss of another type is better.
    let takes_unlisted = strings.iter().any(|own| kinds::constants(own).is_none());
    let suits = if takes_unlisted { Literal::fits } else { Literal::resembles };
    let is_meant = |literal: &Literal| {
        !is_listed && (strings.is_empty() || others.iter().any(|own| suits(literal, own)))
    };
    Literal::read(text).filter(is_meant).map_or_else(|| quoted(text), |own| own.json)
}

struct Literal {
    /// As it was written, since `value` rounds long numbers.
    json: String,
    value: Value,
}

impl Literal {
    /// JSON, or one of Python's three words.
    fn read(text: &str) -> Option<Self> {
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            json => json,
        };
        Some(Self { json: json.into(), value: serde_json::from_str(json).ok()? })
    }

    /// By its type alone, with all numbers alike.
    fn resembles(&self, schema: &Value) -> bool {
        let kind = if self.value.is_number() { "integer" } else { kinds::of(&self.value) };
        let possible = kinds::possible(schema);
        possible.is_empty() || kinds::allows(&possible, kind)
    }

    /// By its list of values, or else by its type and range.
    fn fits(&self, schema: &Value) -> bool {
        if let Some(listed) = kinds::constants(schema) {
            return listed.iter().any(|own| kinds::spells(own, &self.value));
        }
        let is_whole = self.json.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit());
        let kind = if is_whole { "integer" } else { kinds::of(&self.value) };
        let named = kinds::named(schema);
        (named.is_empty() || kinds::allows(&named, kind))
            && self.value.as_f64().is_none_or(|number| kinds::is_in_range(schema, number))
    }
}

async fn marked(tape: &Tape, quote: &str) {
    let (mut brackets, mut last) = (Vec::new(), ' ');
    loop {
        tape.skip_space().await;
        if let Some(sign) = tape.next_if(|c| "{[]},:".contains(c)).await {
            tell(tape, sign);
            last = sign;
            match sign {
                '{' | '[' => brackets.push(sign),
                '}' | ']' => _ = brackets.pop(),
                _ => {}
            }
            if brackets.is_empty() {
                return;
            }
        } else if tape.eat(quote).await {
            bare_string(tape, &[quote]).await;
        } else if tape.peek().await == Some('"') {
            json_value(tape, true).await;
        } else {
            let is_key = brackets.last() == Some(&'{') && last != ':';
            let word =
                tape.take_while(|c| !(if is_key { ":}<" } else { ",]}<" }).contains(c)).await;
            if word.is_empty() {
                return;
            }
            let literal = Literal::read(&word).filter(|_| !is_key);
            tell(tape, literal.map_or_else(|| quoted(word.trim()), |own| own.json));
        }
    }
}

/// JSON on one line, with the spaces that models are used to.
pub fn spaced(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", list(items.iter().map(spaced).collect())),
        Value::Object(fields) => {
            let field = |(key, value): (&String, _)| format!("{}: {}", quoted(key), spaced(value));
            format!("{{{}}}", list(fields.iter().map(field).collect()))
        }
        _ => value.to_string(),
    }
}

impl Arguments {
    pub fn write(self, value: &Value) -> String {
        match (self, value) {
            (Self::Tags, Value::Object(fields)) => {
                let tag = |(key, value): (_, &Value)| {
                    let text = value.as_str().map_or_else(|| spaced(value), String::from);
                    format!("<parameter={key}>\n{text}\n</parameter>\n")
                };
                fields.iter().map(tag).collect()
            }
            (Self::Marked(quote), Value::String(text)) => [quote, text, quote].concat(),
            (Self::Marked(_), Value::Array(items)) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.write(item))).join(","))
            }
            (Self::Marked(_), Value::Object(fields)) => {
                let fields =
                    fields.iter().map(|(key, value)| format!("{key}:{}", self.write(value)));
                format!("{{{}}}", Vec::from_iter(fields).join(","))
            }
            _ => spaced(value),
        }
    }
}
