//! Reads the fields that make the prompt.

use orihon::{Constraint, Effort, LastTurn, Message, Request, Role, Tool, ToolCall, ToolChoice};

use crate::server::constraints::Strictness;
use crate::server::conversation::{self, DECORATIONS, Transcript};
use crate::server::fields::{Field, Fields};
use crate::server::{Result, constraints, tools, unsupported};

pub struct Asked {
    pub request: Request,
    pub format: Option<Constraint>,
    pub shows_thinking: bool,
}

impl Asked {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        fields.refuse(unsupported::MESSAGES)?;
        fields.skip(unsupported::ANTHROPIC_BOOKKEEPING);
        let tools = fields.list("tools")?.iter().map(tool).collect::<Result<Vec<_>>>()?;
        let request = chat(fields)?.tools(tools.into_iter().flatten());
        let mut request = fields.take("tool_choice").iter().try_fold(request, choose_tools)?;
        let (mut format, mut effort) = (fields.take("output_format"), None);
        if let Some(config) = fields.take("output_config") {
            let mut config = config.object()?;
            (format, effort) =
                (config.take("format").or(format), conversation::effort(config.take("effort"))?);
            config.finish();
        }
        let mut shows_thinking = false;
        if let Some(thinking) = fields.take("thinking") {
            let (kind, mut thinking) = thinking.tagged()?;
            shows_thinking = match &*kind.name {
                "enabled" | "adaptive" | "between_tools" => true,
                "disabled" => false,
                _ => return Err(kind.unknown("enabled, adaptive, between_tools or disabled")),
            };
            request = thinking
                .optional("budget_tokens")?
                .into_iter()
                .fold(request, Request::reasoning_budget);
            thinking.finish();
        }
        // Reasoning that nobody asked for would eat a small `max_tokens` unseen.
        let effort = if shows_thinking { effort.unwrap_or(Effort::Medium) } else { Effort::None };
        let request = conversation::tune(fields, request.reasoning_effort(effort))?;
        // This API has no `strict` for a format, and refuses a schema that it cannot enforce.
        let format = constraints::format(format, Strictness::Strict)?;
        Ok(Self { request, format, shows_thinking })
    }
}

fn chat(fields: &mut Fields) -> Result<Request> {
    let mut transcript = Transcript::default();
    let system = fields.take("system").as_ref().map(conversation::text).transpose()?;
    system
        .filter(|text| !text.is_empty())
        .into_iter()
        .for_each(|text| transcript.push(Message::system(text)));
    let list = fields.require("messages")?;
    for item in list.filled_items()? {
        let mut message = item.object()?;
        let (role, content) =
            (conversation::role(&message.require("role")?)?, message.require("content")?);
        message.finish();
        match role {
            Role::Assistant if content.is_string() => transcript.add_text(content.parse()?),
            _ if content.is_string() => {
                transcript.push(Message::new(role, content.parse::<String>()?))
            }
            _ => blocks(&content, role, &mut transcript)?,
        }
    }
    let last_turn = if transcript.ends_with_text() { LastTurn::Continued } else { LastTurn::New };
    Ok(transcript.into_request().last_turn(last_turn))
}

fn blocks(content: &Field, role: Role, transcript: &mut Transcript) -> Result<()> {
    let mut texts = Vec::new();
    for block in content.items()? {
        let (kind, mut fields) = block.tagged()?;
        match (&*kind.name, role) {
            ("text", Role::Assistant) => transcript.add_text(fields.text("text")?),
            ("text", _) => texts.push(fields.text("text")?),
            ("thinking", Role::Assistant) => transcript.add_reasoning(&fields.text("thinking")?),
            // Only its maker can read it.
            ("redacted_thinking", Role::Assistant) => continue,
            ("tool_use", Role::Assistant) => {
                let input = fields.require("input")?.json().get();
                transcript.add_call(ToolCall::new(fields.text("id")?, fields.text("name")?, input));
            }
            ("tool_result", Role::User) => {
                let verdict = if fields.flag("is_error")? { "The tool failed: " } else { "" };
                let text = conversation::result_text(fields.take("content"))?;
                transcript.push(Message::tool_result(
                    fields.text("tool_use_id")?,
                    verdict.to_owned() + &text,
                ));
            }
            (hosted, Role::Assistant)
                if ["_tool_use", "_tool_result"].iter().any(|end| hosted.ends_with(end)) =>
            {
                tools::skip_hosted(hosted);
                continue;
            }
            (_, Role::Assistant) => return Err(kind.unknown("text, thinking or tool_use")),
            _ => return Err(kind.unknown("text or tool_result")),
        }
        fields.skip(&[DECORATIONS, &["caller", "signature"]].concat());
        fields.finish();
    }
    if !texts.is_empty() {
        transcript.push(Message::new(role, texts.join("\n")));
    }
    Ok(())
}

fn tool(item: &Field) -> Result<Option<Tool>> {
    let mut fields = item.object()?;
    if let Some(kind) = fields.optional::<String>("type")?.filter(|kind| kind != "custom") {
        tools::skip_hosted(&kind);
        return Ok(None);
    }
    tools::function(&fields.text("name")?, fields, "input_schema").map(Some)
}

fn choose_tools(request: Request, field: &Field) -> Result<Request> {
    let (kind, mut fields) = field.tagged()?;
    let choice = match &*kind.name {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(fields.text("name")?),
        _ => return Err(kind.unknown("auto, none, any or tool")),
    };
    let request =
        request.tool_choice(choice).parallel_tool_calls(!fields.flag("disable_parallel_tool_use")?);
    fields.finish();
    Ok(request)
}
