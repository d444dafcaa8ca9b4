"""OpenAI's Responses API, through the official client."""

from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from common import (
    CITY,
    ECHO,
    ECHOED,
    FUNCTIONS,
    RESULT,
    STORY,
    TIME,
    TOOLS,
    assert_fits,
    assert_valid_call,
    assistant,
    chat,
    openai_client,
    respond,
    response_events,
    responses_request,
    tool_exchange,
    user,
    validated,
)

FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS.values()]
ONE_CALL = {"tools": FLAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
SHELL = {"type": "custom", "name": "shell", "description": "Runs a command"}
HOUSE = {"type": "namespace", "name": "house", "description": "Devices", "tools": FLAT_TOOLS[1:]}
CITY_FORMAT = {"format": {"type": "json_schema", "name": "place", "schema": CITY}}


class Place(pydantic.BaseModel):
    city: Literal["Rome", "Lima"]


def stages(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


def joined(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def size(client, prompt, **options):
    return respond(client, prompt, max_output_tokens=1, **options).usage.input_tokens


def chat_size(client, prompt, **options):
    return chat(client, prompt, max_tokens=1, **options).usage.prompt_tokens


def function_exchange(output):
    call = {"name": "get_time", "arguments": '{"city": "Rome"}'}
    return [
        user(TIME),
        {"type": "function_call", "call_id": "call12345", **call},
        {"type": "function_call_output", "call_id": "call12345", "output": output},
    ]


def test_a_response_is_what_a_chat_gives(client, model, stream):
    response, usage = respond(client, ECHO, stream), chat(client, ECHO).usage
    (message,) = response.output
    assert (response.output_text, response.model) == (ECHOED, model)
    assert response.status == message.status == "completed"
    assert response.usage.input_tokens == usage.prompt_tokens
    assert response.usage.output_tokens == usage.completion_tokens
    assert response.usage.total_tokens == usage.total_tokens


def test_instructions_and_content_parts_make_the_prompt_of_a_chat(client):
    history = [user("Hello."), assistant("Hi."), user(ECHO)]
    expected = chat_size(client, [{"role": "system", "content": "Be terse."}, *history])
    assert size(client, history, instructions="Be terse.") == expected
    parts = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be terse."}]},
        user([{"type": "input_text", "text": "Hello."}]),
        assistant([{"type": "output_text", "text": "Hi."}]),
        user([{"type": "input_text", "text": ECHO}]),
    ]
    assert size(client, [{"type": "message", **item} for item in parts]) == expected


def test_the_token_limit_leaves_a_response_incomplete(client, stream):
    response = respond(client, STORY, stream, max_output_tokens=16)
    assert (response.status, response.usage.output_tokens) == ("incomplete", 16)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_text_streams_inside_its_item_and_part(client):
    events = response_events(client, ECHO)
    opening = ["created", "in_progress", "output_item.added", "content_part.added"]
    closing = ["output_text.done", "content_part.done", "output_item.done", "completed"]
    assert stages(events) == [*opening, "output_text.delta", *closing]
    text_done, part_done, item_done, completed = events[-4:]
    assert joined(events, "output_text") == text_done.text == part_done.part.text == ECHOED
    assert completed.response.output == [item_done.item]
    assert completed.response.id == events[0].response.id
    assert {event.item_id for event in events if hasattr(event, "item_id")} == {item_done.item.id}


def test_the_client_parses_an_answer_to_a_schema(client):
    request = responses_request(TIME, text_format=Place)
    assert isinstance(client.responses.parse(**request).output_parsed, Place)
    with client.responses.stream(**request) as events:
        assert isinstance(events.get_final_response().output_parsed, Place)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_named_function_is_called(client, name, stream):
    options = ONE_CALL | {"tool_choice": {"type": "function", "name": name}}
    response = respond(client, TIME, stream, **options)
    (call,) = response.output
    assert (call.type, call.name, response.status) == ("function_call", name, "completed")
    assert_valid_call(name, call.arguments)


def test_arguments_stream_inside_their_item(client):
    events = response_events(client, TIME, **ONE_CALL)
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert stages(events)[2:] == ["output_item.added", *arguments, "output_item.done", "completed"]
    added = next(event.item for event in events if event.type == "response.output_item.added")
    (call,) = events[-1].response.output
    assert (added.call_id, added.name, added.arguments) == (call.call_id, call.name, "")
    assert joined(events, "function_call_arguments") == events[-3].arguments == call.arguments


def test_a_result_as_a_string_or_a_list_makes_the_prompt_of_a_chat(client):
    expected = chat_size(client, tool_exchange(), tools=TOOLS)
    for output in RESULT, [{"type": "input_text", "text": RESULT}]:
        assert size(client, function_exchange(output), tools=FLAT_TOOLS) == expected


def test_a_call_can_be_sent_back_or_referred_to(client):
    asked = respond(client, TIME, store=True, **ONE_CALL)
    (call,) = asked.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    spelled_out = size(client, [user(TIME), call.to_dict(), result], tools=FLAT_TOOLS)
    assert spelled_out > asked.usage.total_tokens + len(RESULT.split())
    reference = {"type": "item_reference", "id": call.id}
    assert size(client, [user(TIME), reference, result], tools=FLAT_TOOLS) == spelled_out
    assert size(client, [result], previous_response_id=asked.id, tools=FLAT_TOOLS) == spelled_out


def test_a_custom_tool_is_called_with_plain_text(client):
    options = ONE_CALL | {"tools": [*FLAT_TOOLS, SHELL]}
    options["tool_choice"] = {"type": "custom", "name": "shell"}
    events = response_events(client, 'Run the command "ls".', **options)
    (call,) = events[-1].response.output
    assert (call.type, call.name) == ("custom_tool_call", "shell")
    assert call.input == joined(events, "custom_tool_call_input")
    assert call.input == respond(client, 'Run the command "ls".', **options).output[0].input


def test_a_custom_call_and_its_result_reach_the_model(client):
    def exchange(command="ls", output="none"):
        call = {"type": "custom_tool_call", "call_id": "c1", "name": "shell", "input": command}
        result = {"type": "custom_tool_call_output", "call_id": "c1", "output": output}
        return size(client, [user("List the files."), call, result], tools=[SHELL])

    listed = exchange(output=[{"type": "input_text", "text": RESULT}])
    assert exchange() < exchange(command=RESULT)
    assert exchange() < exchange(output=RESULT) == listed


def test_a_call_names_its_namespace_and_can_be_sent_back(client, stream):
    asked = respond(client, "Lock the door.", stream, **ONE_CALL | {"tools": [HOUSE]})
    (call,) = asked.output
    assert (call.type, call.namespace, call.name) == ("function_call", "house", "set_door")
    assert_valid_call(call.name, call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    history = [user("Lock the door."), call.to_dict(), result]
    assert size(client, history, tools=[HOUSE]) > asked.usage.total_tokens


def test_hosted_tools_are_skipped(client):
    hosted = [{"type": "web_search"}, {"type": "image_generation"}]
    assert respond(client, ECHO, tools=hosted).output_text == ECHOED
    assert size(client, TIME, tools=hosted + FLAT_TOOLS) == size(client, TIME, tools=FLAT_TOOLS)


def test_reasoning_is_an_item_before_the_answer(thinking_url):
    with openai_client(thinking_url) as thinker:
        whole = respond(thinker, STORY, text=CITY_FORMAT)
        events = response_events(thinker, STORY, text=CITY_FORMAT)
        history = [user(STORY), *(item.to_dict() for item in whole.output), user("Why?")]
        assert size(thinker, history) > size(thinker, [user(STORY)])
    thought = joined(events, "reasoning_text")
    assert thought.strip()
    for response in whole, events[-1].response:
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert [part.text for part in response.output[0].content] == [thought]
        assert_fits(response.output_text, CITY)
    added = [event for event in events if event.type == "response.output_item.added"]
    assert [event.output_index for event in added] == [0, 1]


def test_no_effort_means_no_reasoning_item(thinking_url):
    with openai_client(thinking_url) as thinker:
        response = respond(thinker, STORY, text=CITY_FORMAT, reasoning={"effort": "none"})
    assert [item.type for item in response.output] == ["message"]


def test_a_chain_carries_its_turns_but_not_its_instructions(client):
    first = respond(client, ECHO, instructions="Be terse.", max_output_tokens=16)
    second = respond(client, ECHO, previous_response_id=first.id, max_output_tokens=16)
    assert second.previous_response_id == first.id
    history = [user(ECHO), assistant(first.output_text), user(ECHO), assistant(second.output_text)]
    chained = size(client, "Why?", previous_response_id=second.id)
    assert chained == size(client, [*history, user("Why?")])


def test_a_stored_response_can_be_read_until_it_is_deleted(client, stream):
    response = respond(client, ECHO, stream, store=True)
    assert validated(client.responses.retrieve(response.id)).to_dict() == response.to_dict()
    client.responses.delete(response.id)
    for action in client.responses.retrieve, client.responses.delete:
        with pytest.raises(openai.NotFoundError):
            action(response.id)


def test_an_unstored_response_is_forgotten(client):
    response = respond(client, ECHO, store=False)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=response.id):
        respond(client, ECHO, previous_response_id=response.id)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"model": "absent"}, openai.NotFoundError),
        ({"input": 7}, openai.BadRequestError),
        ({"input": [{"role": "narrator", "content": ECHO}]}, openai.BadRequestError),
        ({"max_output_tokens": -1}, openai.BadRequestError),
        (ONE_CALL | {"tool_choice": {"type": "function", "name": "fly"}}, openai.BadRequestError),
    ],
)
def test_refusals_become_the_clients_exceptions(client, options, kind, stream):
    with pytest.raises(kind):
        respond(client, ECHO, stream, **options)


def test_a_stored_response_goes_on_without_input_but_is_not_streamed_again(client):
    first = respond(client, ECHO)
    second = client.responses.create(
        model=first.model, previous_response_id=first.id, max_output_tokens=1
    )
    assert second.usage.input_tokens > first.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(first.id, stream=True)
