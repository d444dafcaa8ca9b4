//! What a template can show, found by giving it small conversations.

use serde_json::{Value, json};

use super::jinja::{Jinja, Variables};
use crate::text::markup::Syntax;

/// As long as Mistral's templates demand.
const IDS: [&str; 2] = ["probe0001", "probe0002"];
const TOOL: &str = "probe_tool";

#[derive(Debug, Clone, Copy)]
pub struct Habits {
    pub knows_developer: bool,
    pub turns: TurnHabits,
    /// With tools it may be another template altogether.
    pub turns_with_tools: TurnHabits,
    pub lists_tools: bool,
    /// `None` if it leaves out calls or their results.
    pub calls: Option<CallHabits>,
}

#[derive(Debug, Clone, Copy)]
pub struct TurnHabits {
    pub shows_system: bool,
    pub shows_later_system: bool,
    pub takes_same_role_twice: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct CallHabits {
    pub syntax: Option<&'static Syntax>,
    pub arguments_as_text: bool,
    /// Whether it shows calls only in a message whose content is none.
    pub content_is_none: bool,
    pub takes_any_id: bool,
    pub takes_several: bool,
    pub takes_user_after_result: bool,
    pub shows_system_at_result: bool,
    pub shows_second_round: bool,
    pub shows_without_tools: bool,
}

struct Probe<'a>(&'a Jinja);

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

impl Habits {
    pub fn of(jinja: &Jinja, source: &str) -> Self {
        let (probe, user) = (Probe(jinja), turn("user", "first_word"));
        let [system, reply, second] =
            [("system", "rule_word"), ("assistant", "b"), ("user", "second_word")]
                .map(|(role, content)| turn(role, content));
        let [turns, turns_with_tools] = [false, true].map(|with_tools| {
            // Nothing can be learnt of one that shows no messages at all.
            let is_opaque = !probe.shows(&[&user], with_tools, &["first_word"]);
            let shows =
                |messages: &[&Value], word| is_opaque || probe.shows(messages, with_tools, &[word]);
            TurnHabits {
                shows_system: shows(&[&system, &user], "rule_word"),
                shows_later_system: shows(&[&user, &reply, &system, &second], "rule_word"),
                takes_same_role_twice: shows(&[&user, &second], "second_word"),
            }
        });
        Self {
            knows_developer: ["'developer'", "\"developer\""].iter().any(|s| source.contains(s)),
            turns,
            turns_with_tools,
            lists_tools: probe.shows(&[&user], true, &["purpose_word"]),
            calls: [(false, false), (true, false), (false, true), (true, true)]
                .into_iter()
                .find_map(|(as_text, is_none)| probe.calls(as_text, is_none)),
        }
    }
}

impl Probe<'_> {
    fn prompt(&self, messages: &[&Value], with_tools: bool) -> Option<String> {
        let mut variables = Variables::new();
        variables.insert("messages".into(), json!(messages));
        variables.insert("add_generation_prompt".into(), true.into());
        if with_tools {
            let key = json!({"type": "string", "description": "d"});
            let parameters =
                json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
            let function =
                json!({"name": TOOL, "description": "purpose_word", "parameters": parameters});
            variables.insert("tools".into(), json!([{"type": "function", "function": function}]));
        }
        self.0.run(&variables).ok()
    }

    fn shows(&self, messages: &[&Value], with_tools: bool, words: &[&str]) -> bool {
        let prompt = self.prompt(messages, with_tools);
        prompt.is_some_and(|prompt| words.iter().all(|word| prompt.contains(word)))
    }

    fn calls(&self, arguments_as_text: bool, content_is_none: bool) -> Option<CallHabits> {
        let calling = |ids: &[&str]| {
            let call = |id| {
                let arguments = json!({"key": format!("value_of_{id}")});
                let arguments =
                    if arguments_as_text { arguments.to_string().into() } else { arguments };
                json!({"id": id, "type": "function", "function": {"name": TOOL, "arguments": arguments}})
            };
            let (content, calls) =
                ((!content_is_none).then_some(""), Value::from_iter(ids.iter().map(call)));
            json!({"role": "assistant", "content": content, "tool_calls": calls})
        };
        let result = |id| json!({"role": "tool", "content": "result_word", "tool_call_id": id, "name": TOOL});
        let (user, [first, second]) = (turn("user", "a"), IDS.map(result));
        let prompt = self.prompt(&[&user, &calling(&IDS[..1]), &first], true)?;
        let shows = |messages: &[&Value], word| self.shows(messages, true, &[word]);
        let rounds =
            self.prompt(&[&user, &calling(&IDS[..1]), &first, &calling(&IDS[1..]), &second], true);
        let later = rounds
            .and_then(|text| Some(text.split_once("result_word")?.1.to_owned()))
            .unwrap_or_default();
        (prompt.contains("value_of_probe0001") && prompt.contains("result_word")).then(|| {
            CallHabits {
                syntax: Syntax::detect(&prompt, TOOL),
                arguments_as_text,
                content_is_none,
                takes_any_id: shows(
                    &[&user, &calling(&["a_longer_id"]), &result("a_longer_id")],
                    "result_word",
                ),
                takes_several: shows(
                    &[&user, &calling(&IDS), &first, &second],
                    "value_of_probe0002",
                ),
                shows_system_at_result: shows(
                    &[&turn("system", "rule_word"), &user, &calling(&IDS[..1]), &first],
                    "rule_word",
                ),
                shows_second_round: Syntax::detect(&later, TOOL) == Syntax::detect(&prompt, TOOL),
                shows_without_tools: self.shows(
                    &[&user, &calling(&IDS[..1]), &first],
                    false,
                    &["value_of_probe0001"],
                ),
                takes_user_after_result: shows(
                    &[&user, &calling(&IDS[..1]), &first, &user],
                    "result_word",
                ),
            }
        })
    }
}
