//! Reads a conversation from a request's items, and from the stored ones that it names.

use orihon::{Message, Role, ToolCall};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::roster::custom_arguments;
use super::store::{Item, Store, WHY_ABSENT};
use crate::server::body::MAX_BYTES;
use crate::server::conversation::{self, Transcript};
use crate::server::fields::{Field, Fields};
use crate::server::tools::{qualified_name, skip_hosted};
use crate::server::{Failure, Result};

/// Also returns all items, for a later response to follow on from. Those lack the instructions.
pub fn read(fields: &mut Fields, store: &Store) -> Result<(Transcript, Vec<Item>)> {
    let (mut transcript, mut items) = (Transcript::default(), Vec::new());
    if let Some(text) = fields.optional::<String>("instructions")?.filter(|text| !text.is_empty()) {
        transcript.push(Message::system(text));
    }
    if let Some(field) = fields.take("previous_response_id") {
        let id: String = field.parse()?;
        let absent = || field.invalid(format!("{id:?} is not known: {WHY_ABSENT}"));
        let previous =
            store.get(&id).ok_or_else(|| absent().with_code("previous_response_not_found"))?;
        items.extend(previous.items().cloned());
    }
    let earlier = items.len();
    match if earlier > 0 { fields.take("input") } else { Some(fields.require("input")?) } {
        Some(text) if text.is_string() => {
            items.push(item(&json!({"role": "user", "content": text.parse::<String>()?})))
        }
        Some(list) => list
            .items()?
            .try_for_each(|field| resolve(&field, store).map(|item| items.push(item)))?,
        None => {}
    }
    if items.iter().map(|item| item.get().len()).sum::<usize>() > 2 * MAX_BYTES {
        return Err(Failure::invalid(
            "input",
            format!("and what it refers to may have at most {} bytes", 2 * MAX_BYTES),
        ));
    }
    for (index, item) in items.iter().enumerate() {
        let path = index
            .checked_sub(earlier)
            .map_or("previous_response_id".into(), |own| format!("input[{own}]"));
        add(&Field::new(path, item), &mut transcript)?;
    }
    Ok((transcript, items))
}

pub fn item(value: &Value) -> Item {
    to_raw_value(value).expect("a value is JSON").into()
}

fn kind(fields: &mut Fields) -> Result<String> {
    let is_message = fields.has("role");
    Ok(fields
        .optional("type")?
        .unwrap_or_else(|| if is_message { "message" } else { "item_reference" }.into()))
}

fn resolve(field: &Field, store: &Store) -> Result<Item> {
    let mut fields = field.object()?;
    if kind(&mut fields)? != "item_reference" {
        return Ok(field.json().to_owned().into());
    }
    let id = fields.text("id")?;
    store
        .item(&id)
        .ok_or_else(|| field.invalid(format!("refers to {id:?}, which is not known: {WHY_ABSENT}")))
}

fn add(field: &Field, transcript: &mut Transcript) -> Result<()> {
    let mut fields = field.object()?;
    match &*kind(&mut fields)? {
        "message" => {
            let role = conversation::role(&fields.require("role")?)?;
            match (role, conversation::text(&fields.require("content")?)?) {
                (Role::Assistant, text) => transcript.add_text(text),
                (role, text) => transcript.push(Message::new(role, text)),
            }
        }
        "reasoning" => {
            let [content, summary] = ["content", "summary"].map(|name| fields.take(name));
            let text = content.or(summary).as_ref().map(conversation::text).transpose()?;
            text.iter()
                .filter(|text| !text.is_empty())
                .for_each(|text| transcript.add_reasoning(text));
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => fields.text("arguments")?,
                _ => custom_arguments(&fields.text("input")?),
            };
            transcript.add_call(ToolCall::new(
                fields.text("call_id")?,
                qualified_name(&mut fields)?,
                arguments,
            ));
        }
        "function_call_output" | "custom_tool_call_output" => {
            let text = conversation::result_text(Some(fields.require("output")?))?;
            transcript.push(Message::tool_result(fields.text("call_id")?, text));
        }
        hosted if ["_call", "_output"].iter().any(|end| hosted.ends_with(end)) => {
            skip_hosted(hosted);
            return Ok(());
        }
        other => {
            return Err(field.invalid(format!("has the type {other:?}, which is not supported")));
        }
    }
    fields.skip(&["encrypted_content", "id", "parsed_arguments", "phase", "status"]);
    fields.finish();
    Ok(())
}
