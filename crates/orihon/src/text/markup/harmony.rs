//! gpt-oss answers in several messages, each with a header that names its channel or recipient.

use super::tape::{Part, Space, Tape};
use super::{Arguments, Expected, Start, arguments};
use crate::text::tool::is_in_name;

const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];

pub async fn read(tape: &Tape, expected: &Expected) {
    let mut given = match expected.start {
        Start::InThought => Some("<|channel|>analysis"),
        Start::InAnswer => Some(""),
        _ => None,
    };
    while tape.peek().await.is_some() {
        let header = match given.take() {
            Some(header) => header.into(),
            None => header(tape).await,
        };
        let recipient = header.split_once("to=").map(|(_, rest)| {
            let name = rest.split(|c| !is_in_name(c)).next().unwrap_or_default();
            name.strip_prefix("functions.").unwrap_or(name)
        });
        let recipient = recipient.filter(|name| !name.is_empty() && *name != "assistant");
        if let Some(name) = recipient.filter(|_| !expected.tools.is_empty()) {
            tape.tell(Part::Call(name.into()));
            arguments::read(tape, Arguments::Json, None).await;
            if expected.one_call {
                return tape.tell(Part::Enough);
            }
        } else {
            let part =
                if header.contains("<|channel|>analysis") { Part::Reasoning } else { Part::Text };
            tape.pass_until(&ENDS, Space::Passed, |text| Some(part(text.into()))).await;
        }
        tape.take_until(&ENDS).await;
    }
}

/// Empty if the model writes none.
async fn header(tape: &Tape) -> String {
    let start = tape.position();
    let has_one = tape.eat_loosely("<|").await || tape.eat_loosely("to=").await;
    tape.rewind(start);
    if has_one { tape.take_until(&["<|message|>"]).await.0 } else { String::new() }
}
