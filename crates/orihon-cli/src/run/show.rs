//! Streams an answer to stdout, and its reasoning and how it ended to stderr.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use orihon::{Event, FinishReason, Model, Summary};

use crate::terminal::{inert, note, print};

/// Returns the text so far, also when the events stop short. A pipe gets the model's exact text,
/// and with `raw` not even a final newline.
pub fn answer(
    model: &Model,
    events: impl Iterator<Item = orihon::Result<Event>>,
    raw: bool,
) -> Result<String> {
    let on_terminal = io::stdout().is_terminal();
    let mut text = String::new();
    let (mut ending, mut is_reasoning) = (Ok(None), false);
    for event in events {
        let ends_reasoning = match &event {
            Ok(Event::Reasoning(_)) => false,
            Ok(Event::Token(token)) => !token.text().is_empty(),
            _ => true,
        };
        if ends_reasoning && std::mem::take(&mut is_reasoning) {
            note("\n[end of reasoning]");
        }
        match event {
            Ok(Event::Token(token)) => {
                text += token.text();
                if on_terminal { print(inert(token.text())) } else { print(token.text()) }?;
            }
            Ok(Event::Reasoning(thought)) => {
                is_reasoning = true;
                _ = write!(io::stderr(), "{}", inert(&thought));
            }
            Ok(Event::Done(summary)) => ending = Ok(Some(summary)),
            Ok(_) => {}
            Err(error) => ending = Err(error),
        }
    }
    if (on_terminal || !raw) && !text.ends_with('\n') {
        print("\n")?;
    }
    match ending? {
        Some(summary) => report(&summary, model.info().context()),
        None => note("[stopped]"),
    }
    Ok(text)
}

fn report(summary: &Summary, context: usize) {
    let (prompt, generated) = (summary.prompt_tokens(), summary.generated_tokens());
    if *summary.finish_reason() == FinishReason::ContextFull {
        note(format_args!("[the answer was cut short: the context of {context} tokens is full]"));
    }
    let waited = summary.time_to_first_token().as_secs_f64();
    let rate = summary.tokens_per_second().map(|rate| format!(" at {rate:.1} tokens/s"));
    let guessed = Some(summary.guessed_tokens()).filter(|&count| count > 0);
    note(format_args!(
        "[prompt: {} in {waited:.2} s; answer: {}{}{}]",
        tokens(prompt),
        tokens(generated),
        rate.unwrap_or_default(),
        guessed.map(|count| format!(", {count} guessed")).unwrap_or_default()
    ));
}

fn tokens(count: usize) -> String {
    format!("{count} token{}", if count == 1 { "" } else { "s" })
}
