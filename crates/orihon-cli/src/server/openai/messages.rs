//! Reads the fields of a chat that make its prompt.

use orihon::{LastTurn, Message, Request, Role, Tool, ToolCall};

use crate::server::conversation::{self, Transcript};
use crate::server::fields::{Field, Fields};
use crate::server::{Failure, Result, tools, unsupported};

pub fn read(list: &Field, fields: &mut Fields) -> Result<Request> {
    fields.refuse(unsupported::FUNCTIONS)?;
    let mut transcript = Transcript::default();
    for item in list.filled_items()? {
        transcript.push(message(&item)?);
    }
    let functions = fields.list("tools")?.iter().map(tool).collect::<Result<Vec<_>>>()?;
    let request = transcript.into_request().last_turn(last_turn(fields)?);
    let effort = conversation::effort(fields.take("reasoning_effort"))?;
    let request = effort.into_iter().fold(request, Request::reasoning_effort);
    let request = tools::offer(fields, request, functions)?;
    conversation::tune(fields, request)
}

fn last_turn(fields: &mut Fields) -> Result<LastTurn> {
    match (fields.flag("continue_final_message")?, fields.optional("add_generation_prompt")?) {
        (true, Some(true)) => Err(Failure::invalid(
            "continue_final_message",
            "needs add_generation_prompt to be false",
        )),
        (true, _) => Ok(LastTurn::Continued),
        (false, Some(false)) => Ok(LastTurn::Closed),
        (false, _) => Ok(LastTurn::New),
    }
}

fn message(item: &Field) -> Result<Message> {
    let mut fields = item.object()?;
    fields.refuse(unsupported::CHAT_MESSAGE)?;
    let message = match conversation::role(&fields.require("role")?)? {
        Role::Assistant => assistant(&mut fields)?,
        Role::Tool => {
            let content = conversation::result_text(Some(fields.require("content")?))?;
            Message::tool_result(
                fields.optional::<String>("tool_call_id")?.unwrap_or_default(),
                content,
            )
        }
        role => Message::new(role, conversation::text(&fields.require("content")?)?),
    };
    let name: Option<String> = fields.optional("name")?;
    // Clients send these back with the replies that they were given.
    fields.skip(&["annotations", "parsed", "refusal"]);
    fields.finish();
    Ok(name.into_iter().fold(message, Message::with_name))
}

fn assistant(fields: &mut Fields) -> Result<Message> {
    let text = fields.take("content").as_ref().map(conversation::text).transpose()?;
    let reasoning =
        fields.optional::<String>("reasoning_content")?.or(fields.optional("reasoning")?);
    let message =
        Message::assistant(text.unwrap_or_default()).with_reasoning(reasoning.unwrap_or_default());
    fields
        .list("tool_calls")?
        .iter()
        .try_fold(message, |message, item| Ok(message.with_call(call(item)?)))
}

fn call(item: &Field) -> Result<ToolCall> {
    let mut fields = item.object()?;
    let mut function = fields.require("function")?.object()?;
    let arguments = match function.take("arguments") {
        Some(text) if text.is_string() => text.parse()?,
        other => other.map_or_else(String::new, |object| object.json().get().into()),
    };
    let id = fields.optional::<String>("id")?.unwrap_or_default();
    let call = ToolCall::new(id, function.text("name")?, arguments);
    // Clients send these back with the calls that they were given.
    fields.skip(&["index", "type"]);
    function.skip(&["parsed_arguments"]);
    fields.finish();
    function.finish();
    Ok(call)
}

fn tool(item: &Field) -> Result<Tool> {
    let (kind, mut fields) = item.tagged()?;
    if kind.name != "function" {
        return Err(kind.unknown("function"));
    }
    let mut function = fields.require("function")?.object()?;
    fields.finish();
    tools::function(&function.text("name")?, function, "parameters")
}
