//! Recasts what a template would refuse or drop. A conversation that it can show stays as it is.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::habits::{CallHabits, Habits};
use crate::text::markup::{HARMONY, Syntax, spaced};
use crate::text::{Message, Role, Signature};

impl Habits {
    /// Without what fails in this conversation, though it works in a shorter one.
    pub fn within(mut self, messages: &[Message], has_tools: bool) -> Self {
        if has_tools && self.lists_tools {
            self.turns = self.turns_with_tools;
        }
        let Some(calls) = self.calls else { return self };
        let rounds = messages.iter().filter(|message| !message.calls.is_empty()).count();
        if (rounds > 1 && !calls.shows_second_round)
            || (rounds > 0 && !has_tools && !calls.shows_without_tools)
        {
            self.calls = None;
        } else if !calls.shows_system_at_result
            && messages.last().is_some_and(|last| last.role == Role::Tool)
        {
            self.turns.shows_system = false;
        }
        self
    }

    /// The template's `messages`.
    pub fn shape(&self, mut messages: Vec<Message>, tools: &[Signature], syntax: &Syntax) -> Value {
        if !self.lists_tools && !tools.is_empty() {
            if !messages.first().is_some_and(Message::instructs) {
                messages.insert(0, Message::system(""));
            }
            messages[0].append(&instructions(tools, syntax));
        }
        name_results(&mut messages);
        match self.calls {
            Some(habits) if !habits.takes_several => messages = one_call_a_turn(messages),
            Some(_) => {}
            None => messages = calls_as_text(messages, syntax),
        }
        let mut shaped: Vec<Message> = Vec::with_capacity(messages.len());
        for mut message in messages {
            let mut joins = shaped.last().is_some_and(|last| self.joins(last, &message));
            let is_shown = if shaped.is_empty() {
                self.turns.shows_system
            } else {
                self.turns.shows_later_system
            };
            if message.instructs() && !joins && !is_shown {
                message.role = Role::User;
                joins = shaped.last().is_some_and(|last| self.joins(last, &message));
            }
            if let Some(last) = shaped.last_mut().filter(|_| joins) {
                last.append(&message.content);
                last.calls.extend(message.calls);
                continue;
            }
            let stands_alone = self.calls.is_some_and(|habits| habits.content_is_none);
            if stands_alone && !message.calls.is_empty() && !message.content.is_empty() {
                shaped.push(Message::assistant(std::mem::take(&mut message.content)));
            }
            shaped.push(message);
        }
        shaped.into_iter().map(|message| self.present(message, syntax)).collect()
    }

    fn joins(&self, last: &Message, next: &Message) -> bool {
        match (last.role, next.role) {
            _ if last.instructs() && next.instructs() => !self.turns.shows_later_system,
            (Role::User, Role::User) | (Role::Assistant, Role::Assistant) => {
                !self.turns.takes_same_role_twice
            }
            (Role::Tool, Role::User) => {
                self.calls.is_some_and(|habits| !habits.takes_user_after_result)
            }
            _ => false,
        }
    }

    fn present(&self, message: Message, syntax: &Syntax) -> Value {
        let Message { role, content, name, reasoning, calls, call_id } = message;
        let role = match role {
            Role::Developer if self.knows_developer => "developer",
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        // That template refuses a call that has both reasoning and words.
        let has_thinking = *syntax == HARMONY && (content.is_empty() || calls.is_empty());
        let mut fields =
            Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
        fields.extend(name.map(|name| ("name".into(), name.into())));
        if !reasoning.is_empty() {
            fields.extend(has_thinking.then(|| ("thinking".into(), reasoning.clone().into())));
            fields.insert("reasoning_content".into(), reasoning.into());
        }
        let Some(habits) = self.calls else { return fields.into() };
        fields.extend(call_id.map(|id| ("tool_call_id".into(), habits.id(id).into())));
        if !calls.is_empty() {
            let calls = calls.into_iter().map(|call| {
                let arguments = call.object();
                let arguments =
                    if habits.arguments_as_text { spaced(&arguments).into() } else { arguments };
                let function = json!({"name": call.name, "arguments": arguments});
                json!({"id": habits.id(call.id), "type": "function", "function": function})
            });
            fields.insert("tool_calls".into(), calls.collect());
            if habits.content_is_none {
                fields["content"] = Value::Null;
            }
        }
        fields.into()
    }
}

impl CallHabits {
    /// The same for a call and its result, and in every request, so that prefixes stay cached.
    fn id(&self, id: String) -> String {
        let is_short = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if self.takes_any_id || is_short {
            id
        } else {
            blake3::hash(id.as_bytes()).to_hex()[..9].into()
        }
    }
}

fn instructions(tools: &[Signature], syntax: &Syntax) -> String {
    let list: String =
        tools.iter().map(|tool| spaced(&tool.declaration()["function"]) + "\n").collect();
    let example = syntax.write(&[("FUNCTION_NAME", json!({"ARGUMENT_NAME": "VALUE"}))]);
    format!(
        "You can call these functions:\n{list}\nTo call one, write it in exactly this form:\n\
         {example}\nIts result will come in the next turn. If you need none, just answer."
    )
}

/// Some templates show the tool's name with its result, and clients give only the call's id.
fn name_results(messages: &mut [Message]) {
    let mut names = HashMap::new();
    for message in messages {
        names.extend(message.calls.iter().map(|call| (call.id.clone(), call.name.clone())));
        if let (None, Some(id)) = (&message.name, &message.call_id) {
            message.name = names.get(id).cloned();
        }
    }
}

fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let mut results = HashMap::<_, Vec<_>>::new();
        let (calls, mut strays) = (std::mem::take(&mut message.calls), Vec::new());
        results.extend(calls.iter().map(|call| (call.id.clone(), Vec::new())));
        while let Some(result) = messages.next_if(|next| next.role == Role::Tool) {
            let own = result.call_id.as_ref().and_then(|id| results.get_mut(id));
            own.unwrap_or(&mut strays).push(result);
        }
        for call in calls {
            let own = results.remove(&call.id).unwrap_or_default();
            turns.push(std::mem::replace(&mut message, Message::assistant("")).with_call(call));
            turns.extend(own);
        }
        turns.extend(strays);
    }
    turns
}

fn calls_as_text(messages: Vec<Message>, syntax: &Syntax) -> Vec<Message> {
    let (mut turns, mut follows_result) = (Vec::<Message>::new(), false);
    for mut message in messages {
        let calls = std::mem::take(&mut message.calls);
        if !calls.is_empty() {
            let calls = Vec::from_iter(calls.iter().map(|call| (&*call.name, call.object())));
            message.append(&syntax.write(&calls));
        }
        let is_result = message.call_id.is_some();
        if is_result {
            message =
                Message::user(format!("<tool_response>\n{}\n</tool_response>", message.content));
        }
        match turns.last_mut().filter(|_| is_result && follows_result) {
            Some(last) => last.append(&message.content),
            None => turns.push(message),
        }
        follows_result = is_result;
    }
    turns
}
