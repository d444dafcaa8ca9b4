"""Anthropic's Messages API, through the official client."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest
from common import (
    CITY,
    ECHO,
    ECHOED,
    FUNCTIONS,
    MODEL,
    RESULT,
    STORY,
    TIME,
    TOOLS,
    anthropic_client,
    assert_fits,
    assert_valid_call,
    assistant,
    chat,
    input_tokens,
    messages_request,
    send,
    text_of,
    tool_exchange,
    turns,
    uncached,
    user,
    validated,
)

ANTHROPIC_TOOLS = [
    {"name": name, "description": function["description"], "input_schema": function["parameters"]}
    for name, function in FUNCTIONS.items()
]
ONE_CALL = {
    "tools": ANTHROPIC_TOOLS,
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
}
CITY_FORMAT = {"format": {"type": "json_schema", "schema": CITY}}
SHORT_THINKING = {"type": "enabled", "budget_tokens": 6}
BLOCK = ["content_block_start", "content_block_delta", "content_block_stop"]


class Place(pydantic.BaseModel):
    city: Literal["Rome", "Lima"]


@pytest.fixture(scope="module")
def thinker(thinking_url):
    with anthropic_client(thinking_url) as connected:
        yield connected


def message_events(client, prompt, **options):
    request = messages_request(prompt, **options)
    return [validated(event) for event in client.messages.create(**request, stream=True)]


def stages(events):
    return [kind for kind, _ in groupby(event.type for event in events)]


def count(client, prompt, **options):
    counted = client.messages.count_tokens(model=MODEL, messages=turns(prompt), **options)
    return validated(counted).input_tokens


def text_block(text):
    return {"type": "text", "text": text}


def test_a_message_is_what_a_chat_gives(client, messages_client, stream):
    message, usage = send(messages_client, ECHO, stream), chat(client, ECHO).usage
    assert (text_of(message), message.model) == (ECHOED, MODEL)
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    assert input_tokens(message) == usage.prompt_tokens
    assert message.usage.output_tokens == usage.completion_tokens


def test_strings_and_blocks_make_the_prompt_of_a_chat(client, messages_client):
    history = [user("Hello."), assistant("Hi."), user(ECHO)]
    as_chat = chat(client, [{"role": "system", "content": "Be terse."}, *history], max_tokens=1)
    blocks = [turn | {"content": [text_block(turn["content"])]} for turn in history]
    marked = [text_block("Be terse.") | {"cache_control": {"type": "ephemeral"}}]
    for messages, system in (history, "Be terse."), (blocks, marked):
        used = input_tokens(send(messages_client, messages, system=system, max_tokens=1))
        assert used == count(messages_client, messages, system=system)
        assert used == as_chat.usage.prompt_tokens


def test_the_token_limit_is_the_stop_reason(messages_client, stream):
    message = send(messages_client, STORY, stream, max_tokens=5)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)


def test_the_stop_sequence_that_matched_is_named(messages_client, stream):
    message = send(messages_client, ECHO, stream, stop_sequences=["green", "y is"])
    assert text_of(message) == "The sk"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "y is")


def test_text_streams_inside_its_block(messages_client):
    events = message_events(messages_client, ECHO)
    assert stages(events) == ["message_start", *BLOCK, "message_delta", "message_stop"]
    assert events[0].message.content == []
    assert "".join(event.delta.text for event in events[2:-3]) == ECHOED


def test_a_final_assistant_message_is_continued(messages_client, stream):
    message = send(messages_client, [user(ECHO), assistant("The sky")], stream)
    assert "The sky" + text_of(message) == ECHOED


def test_an_answer_fits_the_output_format(messages_client, stream):
    message = send(messages_client, STORY, stream, output_config=CITY_FORMAT)
    assert_fits(text_of(message), CITY)
    assert message.stop_reason == "end_turn"


def test_the_client_parses_an_answer_to_a_schema(messages_client):
    message = messages_client.messages.parse(**messages_request(TIME, output_format=Place))
    assert isinstance(message.parsed_output, Place)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_named_tool_is_used(messages_client, name, stream):
    choice = {"type": "tool", "name": name, "disable_parallel_tool_use": True}
    message = send(messages_client, TIME, stream, tools=ANTHROPIC_TOOLS, tool_choice=choice)
    (use,) = message.content
    assert (use.type, use.name, message.stop_reason) == ("tool_use", name, "tool_use")
    assert_valid_call(name, json.dumps(use.input))


def test_tool_input_streams_inside_its_block(messages_client):
    events = message_events(messages_client, TIME, **ONE_CALL)
    assert stages(events) == ["message_start", *BLOCK, "message_delta", "message_stop"]
    use = events[1].content_block
    assert (use.type, use.input) == ("tool_use", {})
    assert_valid_call(use.name, "".join(event.delta.partial_json for event in events[2:-3]))


def test_tool_choice_none_gives_text(messages_client):
    options = {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "none"}}
    message = send(messages_client, TIME, max_tokens=6, **options)
    assert [block.type for block in message.content] == ["text"]


def test_a_result_as_a_string_or_blocks_makes_the_prompt_of_a_chat(client, messages_client):
    expected = chat(client, tool_exchange(), tools=TOOLS, max_tokens=1).usage.prompt_tokens
    use = {"type": "tool_use", "id": "call12345", "name": "get_time", "input": {"city": "Rome"}}
    for content in RESULT, [text_block(RESULT)]:
        result = {"type": "tool_result", "tool_use_id": "call12345", "content": content}
        history = [user(TIME), assistant([use]), user([result])]
        assert count(messages_client, history, tools=ANTHROPIC_TOOLS) == expected


def test_the_clients_own_blocks_can_be_sent_back_with_text_after_the_result(messages_client):
    asked = send(messages_client, TIME, **ONE_CALL)
    result = {"type": "tool_result", "tool_use_id": asked.content[0].id, "content": RESULT}

    def size(*blocks):
        history = [user(TIME), assistant(asked.content), user(list(blocks))]
        return input_tokens(send(messages_client, history, tools=ANTHROPIC_TOOLS, max_tokens=1))

    assert input_tokens(asked) + len(RESULT.split()) < size(result) < size(result, text_block(ECHO))


@pytest.mark.parametrize("thinking", [SHORT_THINKING, {"type": "adaptive"}])
def test_thinking_is_a_block_before_the_answer(thinker, thinking, stream):
    message = send(thinker, STORY, stream, thinking=thinking, output_config=CITY_FORMAT)
    thought, answer = message.content
    assert thought.thinking.strip()
    assert_fits(answer.text, CITY)
    history = [user(STORY), assistant(message.content), user("Why?")]
    assert count(thinker, history) > input_tokens(message)


def test_thinking_streams_within_its_budget(thinker):
    events = message_events(thinker, STORY, thinking=SHORT_THINKING, output_config=CITY_FORMAT)
    assert stages(events) == ["message_start", *BLOCK, *BLOCK, "message_delta", "message_stop"]
    starts = [event for event in events if event.type == "content_block_start"]
    blocks = [(start.index, start.content_block.type) for start in starts]
    assert blocks == [(0, "thinking"), (1, "text")]
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    thought = "".join(delta.thinking for delta in deltas if delta.type == "thinking_delta")
    assert 0 < len(thought.split()) <= 10


@pytest.mark.parametrize("options", [{}, {"thinking": {"type": "disabled"}}])
def test_thinking_is_hidden_unless_it_is_asked_for(thinker, options, stream):
    (answer,) = send(thinker, STORY, stream, output_config=CITY_FORMAT, **options).content
    assert_fits(answer.text, CITY)


@pytest.mark.parametrize(
    ("options", "status", "kind"),
    [
        ({"model": "absent"}, 404, "not_found_error"),
        ({"messages": []}, 400, "invalid_request_error"),
        ({"messages": [{"role": "narrator", "content": ECHO}]}, 400, "invalid_request_error"),
        ({"max_tokens": -1}, 400, "invalid_request_error"),
        (ONE_CALL | {"tool_choice": {"type": "tool", "name": "fly"}}, 400, "invalid_request_error"),
    ],
)
def test_refusals_have_anthropics_shape(messages_client, options, status, kind, stream):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        send(messages_client, ECHO, stream, **options)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert (refusal.value.status_code, error.type) == (status, kind)


def test_no_tokens_only_fill_the_cache(messages_client):
    prompt = uncached(12)
    warming = send(messages_client, prompt, max_tokens=0)
    assert (warming.content, warming.usage.output_tokens) == ([], 0)
    assert send(messages_client, prompt, max_tokens=1).usage.cache_read_input_tokens > 0


def test_a_full_context_is_told_apart_from_max_tokens(serve):
    with serve(MODEL, "--max-context=64") as url:
        options = {"max_tokens": 500, "extra_body": {"ignore_eos": True}}
        message = send(anthropic_client(url), STORY, **options)
    assert message.stop_reason == "model_context_window_exceeded"


def test_examples_of_a_tool_reach_the_prompt(messages_client):
    tool = ANTHROPIC_TOOLS[0]
    plain, shown = (
        input_tokens(send(messages_client, TIME, tools=[own], max_tokens=1))
        for own in (tool, tool | {"input_examples": [{"city": "Lima"}]})
    )
    assert shown > plain


def test_the_models_are_listed(messages_client):
    assert MODEL in [validated(card).display_name for card in messages_client.models.list()]
