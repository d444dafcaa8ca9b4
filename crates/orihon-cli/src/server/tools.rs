//! The tools that a request offers, and its choice among them.

use orihon::{Request, Tool, ToolChoice};

use super::Result;
use super::fields::{Field, Fields, warn_once};

/// From the fields that all APIs give a function, but for the name of its schema.
pub fn function(name: &str, mut fields: Fields, schema: &str) -> Result<Tool> {
    let mut description = fields.optional::<String>("description")?.unwrap_or_default();
    for example in fields.list("input_examples")? {
        description += &format!("\nAn example of its arguments: {}", example.json().get());
    }
    let tool = Tool::new(name).description(description).strict(fields.flag("strict")?);
    let tool = fields
        .take(schema)
        .map(|schema| schema.json().get())
        .into_iter()
        .fold(tool, Tool::parameters);
    fields.skip(&["cache_control", "defer_loading", "eager_input_streaming"]);
    fields.finish();
    Ok(tool)
}

pub fn skip_hosted(kind: &str) {
    warn_once("this server runs no tools, so it skips those of the type", kind);
}

/// OpenAI's `tool_choice` and `parallel_tool_calls`.
pub fn offer(fields: &mut Fields, request: Request, mut tools: Vec<Tool>) -> Result<Request> {
    let choice = fields.take("tool_choice").map(|field| tool_choice(&field, &mut tools));
    let choice = choice.transpose()?;
    let request = request
        .tools(tools)
        .parallel_tool_calls(fields.optional("parallel_tool_calls")?.unwrap_or(true));
    Ok(choice.into_iter().fold(request, Request::tool_choice))
}

/// With `allowed_tools` it drops the other `tools`.
fn tool_choice(field: &Field, tools: &mut Vec<Tool>) -> Result<ToolChoice> {
    if field.is_string() {
        return mode(field);
    }
    let (kind, choice) = field.tagged()?;
    let mut choice = unnested(&kind.name, choice)?;
    match &*kind.name {
        "function" | "custom" => Ok(ToolChoice::Named(qualified_name(&mut choice)?)),
        "allowed_tools" => {
            let mut allowed = Vec::new();
            for item in choice.require("tools")?.items()? {
                let (kind, tool) = item.tagged()?;
                if !["function", "custom"].contains(&&*kind.name) {
                    skip_hosted(&kind.name);
                    continue;
                }
                let name = qualified_name(&mut unnested(&kind.name, tool)?)?;
                if tools.iter().all(|tool| tool.name() != name) {
                    return Err(item.invalid(format!("is {name:?}, which is not among the tools")));
                }
                allowed.push(name);
            }
            tools.retain(|tool| allowed.iter().any(|name| name == tool.name()));
            mode(&choice.require("mode")?)
        }
        _ => Err(kind.unknown("function, custom or allowed_tools")),
    }
}

fn mode(field: &Field) -> Result<ToolChoice> {
    match &*field.parse::<String>()? {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        other => {
            Err(field.invalid(format!("must be auto, none, required or a tool, not {other:?}")))
        }
    }
}

/// Chat nests under the name of its type what Responses has beside it.
fn unnested<'a>(kind: &str, mut fields: Fields<'a>) -> Result<Fields<'a>> {
    fields.take(kind).map_or(Ok(fields), |inner| inner.object())
}

/// What the model calls the tool that has this `name` and `namespace`.
pub fn qualified_name(fields: &mut Fields) -> Result<String> {
    let namespace = fields.optional::<String>("namespace")?;
    Ok(qualified(namespace.as_deref(), &fields.text("name")?))
}

pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}
