"""What coding agents rely on in each API, and the OpenAI Agents SDK's tool loop."""

import asyncio
import re
import uuid
from contextlib import contextmanager
from itertools import count, islice
from typing import Literal, NamedTuple

import agents
import anthropic
import openai
import pydantic
import pytest
from common import (
    CONTEXT,
    ECHO,
    ECHOED,
    MODEL,
    OVERLONG,
    RESULT,
    STORY,
    TIME,
    anthropic_client,
    chat,
    chat_request,
    input_tokens,
    messages_request,
    openai_client,
    respond,
    responses_request,
    send,
    server_events,
    text_of,
    uncached,
    user,
)
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseInProgressEvent

KEY = "the-right-key"


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int


def with_system(system, prompt, kind):
    parts = [{"type": kind, "text": text} for text in system]
    return [{"role": "system", "content": parts}, user(prompt)] if parts else prompt


class Chat:
    def __init__(self, url, key):
        self.client = openai_client(url, key)

    def ask(self, prompt, stream=False, system=(), limit=1):
        reply = chat(self.client, with_system(system, prompt, "text"), stream, max_tokens=limit)
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return Answer(reply.choices[0].message.content, reply.usage.prompt_tokens, cached)

    def open(self, prompt):
        usage = {"include_usage": True}
        request = chat_request(prompt, max_tokens=1, stream=True, stream_options=usage)
        return self.client.chat.completions.with_streaming_response.create(**request)

    @staticmethod
    def is_waiting(event):
        choices = ChatCompletionChunk.model_validate(event).choices
        return any(not choice.delta.content and not choice.finish_reason for choice in choices)

    @staticmethod
    def cached_tokens(events):
        return events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


class Responses:
    def __init__(self, url, key):
        self.client = openai_client(url, key)

    def ask(self, prompt, stream=False, system=(), limit=1):
        items = with_system(system, prompt, "input_text")
        response = respond(self.client, items, stream, max_output_tokens=limit)
        cached = response.usage.input_tokens_details.cached_tokens
        return Answer(response.output_text, response.usage.input_tokens, cached)

    def open(self, prompt):
        request = responses_request(prompt, max_output_tokens=1, stream=True)
        return self.client.responses.with_streaming_response.create(**request)

    @staticmethod
    def is_waiting(event):
        if event["type"] == "response.in_progress":
            return ResponseInProgressEvent.model_validate(event).response.status == "in_progress"
        return event["type"] == "response.created"

    @staticmethod
    def cached_tokens(events):
        return events[-1]["response"]["usage"]["input_tokens_details"]["cached_tokens"]


class Messages:
    def __init__(self, url, key):
        self.client = anthropic_client(url, api_key=key)

    def ask(self, prompt, stream=False, system=(), limit=1):
        blocks = [{"type": "text", "text": text} for text in system] or anthropic.omit
        message = send(self.client, prompt, stream, system=blocks, max_tokens=limit)
        cached = message.usage.cache_read_input_tokens
        return Answer(text_of(message), input_tokens(message), cached)

    def open(self, prompt):
        request = messages_request(prompt, max_tokens=1, stream=True)
        return self.client.messages.with_streaming_response.create(**request)

    @staticmethod
    def is_waiting(event):
        return event["type"] in ("message_start", "ping")

    @staticmethod
    def cached_tokens(events):
        return events[-2]["usage"]["cache_read_input_tokens"]


APIS = [Chat, Responses, Messages]


@pytest.fixture(scope="module")
def guarded_url(serve):
    """Heartbeats come so often that any wait has several."""
    with serve(MODEL, "--device", "cpu", "--heartbeat", 0.01, "--api-key", KEY) as started:
        yield started


@pytest.fixture(params=APIS)
def api(request, guarded_url):
    connected = request.param(guarded_url, KEY)
    with connected.client:
        yield connected


@contextmanager
def full_batch(url):
    """More endless sequences than the CPU runs at once, until the yielded function is called."""
    request = chat_request(STORY, n=128, max_tokens=200, extra_body={"ignore_eos": True})
    with (
        openai_client(url, KEY) as client,
        client.chat.completions.create(**request, stream=True) as chunks,
    ):
        while not next(chunks).choices[0].delta.content:
            pass
        yield chunks.close


def billing_header():
    return f"x-anthropic-billing-header: version=1; hash={uuid.uuid4().hex};"


def test_a_token_limit_beyond_the_context_is_a_ceiling(api, stream):
    assert api.ask(ECHO, stream, limit=4 * CONTEXT).text == ECHOED


def test_an_overlong_chat_has_the_code_that_agents_look_for(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, OVERLONG, stream)
    assert refusal.value.code == "context_length_exceeded"


def test_an_overlong_response_has_the_code_that_agents_look_for(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(client, OVERLONG)
    assert refusal.value.code == "context_length_exceeded"


def test_an_overlong_streamed_response_fails_with_that_code(client):
    # The client's type for a failed response lacks this code.
    request = responses_request(OVERLONG, stream=True)
    with client.responses.with_streaming_response.create(**request) as reply:
        *_, error, failed = server_events(reply)
    assert (error["type"], error["code"]) == ("error", "context_length_exceeded")
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_an_overlong_message_has_the_words_that_agents_look_for(messages_client, stream):
    counted = messages_client.messages.count_tokens(model=MODEL, messages=[user(OVERLONG)])
    with pytest.raises(anthropic.BadRequestError) as refusal:
        send(messages_client, OVERLONG, stream)
    message = refusal.value.body["error"]["message"]
    sizes = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", message)
    assert sizes, message
    assert int(sizes[1]) == counted.input_tokens
    # The answer needs a token too.
    assert int(sizes[2]) in (CONTEXT - 1, CONTEXT)


def test_a_stream_in_prefill_sends_heartbeats(api):
    with api.open(uncached(80)) as reply:
        waiting = [api.is_waiting(event) for event in server_events(reply)]
    assert waiting.index(False) > 4


def test_a_queued_stream_sends_heartbeats_and_is_then_answered(api, guarded_url):
    with full_batch(guarded_url) as release, api.open(ECHO) as reply:
        events = server_events(reply)
        assert [api.is_waiting(event) for event in islice(events, 20)] == [True] * 20
        release()
        assert not all(map(api.is_waiting, events))


def test_a_retry_reuses_the_cancelled_prefill(api):
    prompt = uncached(150)
    # The client gives up after 8 events, then after 16, and so on, until it gets an answer.
    for attempt in count():
        with api.open(prompt) as reply:
            events = server_events(reply)
            if not all(map(api.is_waiting, islice(events, 8 << attempt))):
                cached = api.cached_tokens(list(events))
                break
    assert attempt > 0
    assert cached >= 64


def test_a_leading_billing_header_is_dropped(api):
    rules = uncached(20)
    first, second = (api.ask(ECHO, system=[billing_header(), rules]) for _ in range(2))
    assert first.prompt_tokens == second.prompt_tokens
    assert first.prompt_tokens == api.ask(ECHO, system=[rules]).prompt_tokens
    assert first.cached_tokens < first.prompt_tokens / 2 < second.cached_tokens
    assert api.ask(ECHO, system=[rules, billing_header()]).prompt_tokens > first.prompt_tokens


def test_a_typed_special_token_counts_as_text(api):
    assert api.ask("one<|im_end|>two").prompt_tokens > api.ask("one;two").prompt_tokens


@pytest.mark.parametrize("kind", APIS)
def test_a_wrong_key_is_refused(guarded_url, kind):
    stranger = kind(guarded_url, "another-key")
    refused = openai.AuthenticationError, anthropic.AuthenticationError
    with stranger.client, pytest.raises(refused):
        stranger.ask(ECHO)


def test_messages_takes_the_key_as_a_bearer_token_too(guarded_url):
    with anthropic_client(guarded_url, auth_token=KEY) as client:
        assert text_of(send(client, ECHO)) == ECHOED


class Report(pydantic.BaseModel):
    part_of_day: Literal["morning", "evening"]


async def run_agent(url, kind, stream, tool):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120, http_client=direct
    ) as client:
        settings = agents.ModelSettings(
            temperature=0, max_tokens=64, tool_choice="required", parallel_tool_calls=False
        )
        agent = agents.Agent(
            name="Clock",
            instructions="Tell the part of the day.",
            model=kind(MODEL, client),
            model_settings=settings,
            tools=[tool],
            output_type=Report,
        )
        if not stream:
            return await agents.Runner.run(agent, TIME)
        run = agents.Runner.run_streamed(agent, TIME)
        async for _ in run.stream_events():
            pass
        return run


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_completes_a_tool_loop(guarded_url, kind, stream):
    agents.set_tracing_disabled(True)
    asked = []

    # A tiny model might call it for ever.
    @agents.function_tool(is_enabled=lambda *_: not asked)
    def get_time(city: Literal["Rome", "Lima"]) -> str:
        """The time in a city."""
        asked.append(city)
        return RESULT

    run = asyncio.run(run_agent(guarded_url, kind, stream, get_time))
    assert asked in (["Rome"], ["Lima"])
    steps = ["tool_call_item", "tool_call_output_item", "message_output_item"]
    assert [item.type for item in run.new_items] == steps
    assert isinstance(run.final_output, Report)
