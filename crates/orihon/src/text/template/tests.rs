use chrono::Datelike;
use serde::Deserialize;

use super::*;
use crate::ErrorKind::InvalidInput;
use crate::checkpoint::scratch::{Scratch, assert_refused, open, references};
use crate::text::{Message, Role, Tool, ToolCall, ToolChoice};

const FILE: &str = "chat_template.jinja";

fn load(source: &str) -> Result<ChatTemplate> {
    ChatTemplate::load(&Scratch::of("qwen3").write(FILE, source).open()?, None).map(Option::unwrap)
}

fn render(source: &str, messages: &[Message]) -> Result<String> {
    render_chat(source, Chat::of(messages, LastTurn::New))
}

fn render_chat(source: &str, chat: Chat) -> Result<String> {
    load(source).unwrap().render(chat).map(|(prompt, _)| prompt)
}

#[test]
fn prompts_match_transformers() {
    #[derive(Deserialize)]
    struct Case {
        name: String,
        source: String,
        messages: Vec<Turn>,
        prompt: String,
    }
    #[derive(Deserialize)]
    struct Turn {
        role: String,
        content: String,
        name: Option<String>,
    }
    for Case { name, source, messages, prompt } in references("templates") {
        let messages = messages.into_iter().map(|turn| {
            let message = match turn.role.as_str() {
                "system" => Message::system(turn.content),
                "user" => Message::user(turn.content),
                "assistant" => Message::assistant(turn.content),
                _ => Message::new(Role::Tool, turn.content),
            };
            turn.name.into_iter().fold(message, Message::with_name)
        });
        assert_eq!(render(&source, &Vec::from_iter(messages)), Ok(prompt), "{name}");
    }
}

#[test]
fn the_last_turn_is_closed_followed_or_continued() {
    let template = ChatTemplate::load(&open("random:tiny").unwrap(), None).unwrap().unwrap();
    let prompts = [LastTurn::Closed, LastTurn::New, LastTurn::Continued]
        .map(|last| template.render(Chat::of([Message::user("Hi")], last)).unwrap().0);
    assert_eq!(prompts, ["user: Hi\n", "user: Hi\nassistant: ", "user: Hi"]);
}

#[test]
fn no_template_is_guessed() {
    let scratch = Scratch::of("qwen3");
    assert!(
        ChatTemplate::load(&scratch.write(FILE, "\r\n").open().unwrap(), None).unwrap().is_none()
    );
    let checkpoint = scratch.remove(FILE).open().unwrap();
    assert!(ChatTemplate::load(&checkpoint, None).unwrap().is_none());
}

#[test]
fn developer_is_system_unless_the_template_knows_it() {
    let messages = [Message::new(Role::Developer, "")];
    assert_eq!(render("{{ messages[0].role }}", &messages).unwrap(), "system");
    assert_eq!(render("{{ messages[0].role == 'developer' }}", &messages).unwrap(), "True");
}

#[test]
fn a_raised_exception_is_invalid_input_with_its_own_words() {
    let source = "{% macro no() %}{{ raise_exception('No ' + 'way') }}{% endmacro %}{{ no() }}";
    assert_eq!(render(source, &[]), Err(Error::invalid("No way")));
}

#[test]
fn the_date_is_available() {
    let before = chrono::Local::now().year();
    let year: i32 = render("{{ strftime_now('%Y') }}", &[]).unwrap().parse().unwrap();
    assert!((before..=chrono::Local::now().year()).contains(&year));
    assert_refused(render("{{ strftime_now('%') }}", &[]), &["invalid time format"]);
}

#[test]
fn a_broken_or_endless_template_is_an_error() {
    assert_refused(load("\n{% for %}"), &[FILE, "syntax error", ":2"]);
    for (source, words) in [
        ("{{ messages[0].role }}", "fails on these messages"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "too long",
        ),
    ] {
        let error = render(source, &[]).unwrap_err();
        assert!(error.kind() == InvalidInput && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_very_long_chat_is_within_the_fuel() {
    let template = ChatTemplate::load(&Scratch::of("qwen3").open().unwrap(), None);
    let messages = vec![Message::user("a".repeat(1000)); 20_000];
    assert!(
        template.unwrap().unwrap().render(Chat::of(messages, LastTurn::New)).unwrap().0.len()
            > 20_000_000
    );
}

/// Shows calls as Mistral's does, and is as particular as several templates together.
const FUSSY: &str = r#"
{%- for tool in tools or [] %}{{ tool.function.description }};{% endfor %}
{%- for m in messages %}
  {%- set before = messages[loop.index0 - 1].role if not loop.first %}
  {%- if m.role == 'system' and not loop.first or m.role == 'user' and before in ['user', 'tool']
      or m.tool_calls|default([])|length > 1 %}{{ raise_exception('no') }}{% endif %}
  {%- set id = m.tool_calls[0].id if m.tool_calls else m.tool_call_id %}
  {%- if id and id|length != 9 %}{{ raise_exception('nine') }}{% endif %}
  {{- m.role }}({{ id }}):{{ m.content }}
  {%- for call in m.tool_calls|default([]) -%}
    [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ '' + call.function.arguments }}
  {%- endfor %}|
{%- endfor %}"#;

fn tool_loop() -> Chat {
    let call = |id, arguments| ToolCall::new(id, "add", arguments);
    let messages = [
        Message::system("Rule."),
        Message::new(Role::Developer, "More."),
        Message::user("Add."),
        Message::assistant("Yes.")
            .with_call(call("call_number_1", r#"{"a":1}"#))
            .with_call(call("b", "")),
        Message::tool_result("b", "Zero."),
        Message::tool_result("call_number_1", "One."),
        Message::system("Late."),
    ];
    let tools = Signature::offered(&[Tool::new("add").description("Sums")], &ToolChoice::Auto);
    Chat { tools: tools.unwrap(), ..Chat::of(messages, LastTurn::New) }
}

#[test]
fn a_tool_loop_is_recast_for_a_particular_template() {
    assert_eq!(load(FUSSY).unwrap().markup.calls.name, "mistral");
    let [one, two] =
        ["call_number_1", "b"].map(|id| blake3::hash(id.as_bytes()).to_hex()[..9].to_owned());
    assert_eq!(
        render_chat(FUSSY, tool_loop()).unwrap(),
        format!(
            "Sums;system():Rule.\n\nMore.|user():Add.|\
             assistant({one}):Yes.[TOOL_CALLS]add[ARGS]{{\"a\": 1}}|tool({one}):One.|\
             assistant({two}):[TOOL_CALLS]add[ARGS]{{}}|tool({two}):Zero.\n\nLate.|"
        )
    );
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}";
    let prompt = render_chat(source, tool_loop()).unwrap();
    for text in [
        "system: Rule.\n\nYou can call these functions:\n{\"name\": \"add\", \"description\": \"Sums\"",
        "assistant: Yes.\n\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>\n<tool_call>",
        "user: <tool_response>\nZero.\n</tool_response>\n\n<tool_response>\nOne.",
    ] {
        assert!(prompt.contains(text), "{prompt}");
    }
}

#[test]
fn an_effort_becomes_the_nearest_word_that_the_template_takes_unless_a_variable_is_set() {
    let source = "{% if reasoning_effort in ['low', 'medium'] %}{{ raise_exception('no') }}{% endif %}\
                  {{ reasoning_effort }} {{ enable_thinking }}";
    let chat = |effort| Chat { effort: Some(effort), ..Chat::default() };
    assert_eq!(render_chat(source, chat(Effort::Low)).unwrap(), "high True");
    assert_eq!(render_chat(source, chat(Effort::None)).unwrap(), "none False");
    let set = |name: &str| Chat {
        variables: Variables::from_iter([(name.into(), 7.into())]),
        ..chat(Effort::None)
    };
    assert_eq!(render_chat(source, set("enable_thinking")).unwrap(), "none 7");
    assert_eq!(render_chat(source, set("reasoning_effort")).unwrap(), "7 False");
    assert!(render_chat(source, set("messages")).is_err());
}

#[test]
fn a_template_named_tool_use_serves_the_chats_with_tools() {
    let plain = "\n plain {{ messages|map(attribute='content')|join }}\n";
    let named = [("default", plain), ("tool_use", FUSSY)];
    let named =
        named.map(|(name, template)| serde_json::json!({"name": name, "template": template}));
    let scratch = Scratch::of("qwen3");
    scratch.remove(FILE).set("tokenizer_config.json", serde_json::json!({"chat_template": named}));
    let template = ChatTemplate::load(&scratch.open().unwrap(), None).unwrap().unwrap();
    assert_eq!(template.render(Chat::default()).unwrap().0, "\n plain ");
    assert!(template.render(tool_loop()).unwrap().0.starts_with("Sums;system():Rule."));
}

#[test]
fn what_a_template_loses_only_in_some_conversations_is_kept() {
    let mut two_rounds = tool_loop();
    two_rounds.messages.truncate(6);
    two_rounds.messages.extend([
        Message::assistant("").with_call(ToolCall::new("c", "add", "")),
        Message::tool_result("c", "Two."),
    ]);
    for (part, flawed, expected) in [
        (
            "{{ tool.function.description }}",
            "{{ tool.function.parameters.required[0] }}{{ tool.function.description }}",
            "You can call",
        ),
        (
            "{{ m.content }}",
            "{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}",
            "user():Rule.",
        ),
        (
            "[TOOL_CALLS]",
            "{{ '[TOOL_CALLS]' if before == 'user' }}",
            "assistant():[TOOL_CALLS]add[ARGS]{}|user():<tool_response>\nTwo.",
        ),
    ] {
        let prompt = render_chat(&FUSSY.replace(part, flawed), two_rounds.clone()).unwrap();
        assert!(prompt.contains(expected), "{prompt}");
    }
}
