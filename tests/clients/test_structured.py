"""Answers under a constraint, and the reasoning before them, on chat and completions."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pydantic_core
import pytest
from common import (
    CITY,
    DOOR,
    END_TOKEN,
    MODEL,
    STORY,
    TIME,
    TOOLS,
    assert_fits,
    assert_valid_call,
    chat,
    chat_request,
    closed,
    openai_client,
    schema_format,
)

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PLATE = r"[A-C]{2}-[0-9]{3}"
DOOR_TEXT = r'\{\s*"locked"\s*:\s*(true|false)\s*\}'
LARK = 'start: SIDE "/" SIDE\nSIDE: "port" | "starboard"'
GBNF = 'root ::= side "/" side\nside ::= "port" | "starboard"'
SIDES = r"(port|starboard)/(port|starboard)"
# Each spelling of a constraint, and the answers that it admits.
CONSTRAINTS = {
    "response_format": ({"response_format": schema_format(DOOR)}, DOOR_TEXT),
    "json": ({"structured_outputs": {"json": DOOR}}, DOOR_TEXT),
    "regex": ({"structured_outputs": {"regex": PLATE}}, PLATE),
    "choice": ({"structured_outputs": {"choice": ["a.b", "(c|d)"]}}, r"a\.b|\(c\|d\)"),
    "split characters": ({"structured_outputs": {"choice": ["🦀猫"]}}, "🦀猫"),
    "lark": ({"structured_outputs": {"grammar": LARK}}, SIDES),
    "gbnf": ({"structured_outputs": {"grammar": GBNF}}, SIDES),
    "guided_json": ({"guided_json": DOOR}, DOOR_TEXT),
    "guided_regex": ({"guided_regex": PLATE}, PLATE),
    "guided_choice": ({"guided_choice": ["ebb", "flood"]}, "ebb|flood"),
    "guided_grammar": ({"guided_grammar": LARK}, SIDES),
    "json_schema": ({"json_schema": DOOR}, DOOR_TEXT),
    "grammar": ({"grammar": GBNF}, SIDES),
}
BROKEN = {
    "unknown type": {"response_format": schema_format(closed(size={"type": "large"}))},
    "dangling reference": {"response_format": schema_format({"$ref": "#/$defs/absent"})},
    "empty range": {"json_schema": {"type": "integer", "minimum": 5, "maximum": 4}},
    "no schema": {"response_format": {"type": "json_schema"}},
    "unknown format": {"response_format": {"type": "sonnet"}},
    "open group": {"structured_outputs": {"regex": "(ab"}},
    "no choices": {"structured_outputs": {"choice": []}},
    "lark without a rule": {"structured_outputs": {"grammar": "start: absent"}},
    "gbnf without a rule": {"grammar": "root ::= absent"},
}
ENDLESS = {str(END_TOKEN): -100}


class Harbour(pydantic.BaseModel):
    name: Literal["Genoa", "Callao"]


class Voyage(pydantic.BaseModel):
    origin: Harbour
    call: Harbour | None
    weeks: int = pydantic.Field(ge=2, le=9)


@pytest.fixture(scope="module")
def thinker(thinking_url):
    with openai_client(thinking_url) as connected:
        yield connected


def reasoning_of(choice):
    return getattr(choice.message, "reasoning_content", None) or ""


@pytest.mark.parametrize("spelling", CONSTRAINTS)
def test_a_constraint_holds_on_chat_and_completions(client, spelling):
    fields, pattern = CONSTRAINTS[spelling]
    (turn,) = chat(client, STORY, extra_body=fields).choices
    (continuation,) = client.completions.create(
        model=MODEL, prompt="Once upon a time", temperature=0, max_tokens=64, extra_body=fields
    ).choices
    assert re.fullmatch(pattern, turn.message.content.strip())
    assert re.fullmatch(pattern, continuation.text.strip())
    assert turn.finish_reason == continuation.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_mode_gives_an_object(client, fields):
    (choice,) = chat(client, STORY, max_tokens=16, extra_body=fields).choices
    cut_short = choice.finish_reason == "length"
    value = pydantic_core.from_json(choice.message.content, allow_partial=cut_short)
    assert isinstance(value, dict)


def test_every_sampled_choice_fits_the_schema(client, stream):
    sampling = {"n": 6, "temperature": 2, "seed": 5}
    reply = chat(client, STORY, stream, response_format=schema_format(CITY), **sampling)
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 6
    for choice in reply.choices:
        assert_fits(choice.message.content, CITY)


def test_the_client_parses_a_nested_model(client):
    request = chat_request("Plan a voyage from Genoa.", response_format=Voyage, max_tokens=128)
    assert isinstance(client.chat.completions.parse(**request).choices[0].message.parsed, Voyage)


def test_a_bias_cannot_end_the_answer_early(client):
    options = {"logit_bias": {str(END_TOKEN): 100}, "extra_body": {"guided_regex": PLATE}}
    assert re.fullmatch(PLATE, chat(client, STORY, **options).choices[0].message.content)


def test_an_unfinished_answer_says_so(client):
    reply = chat(client, STORY, max_tokens=5, extra_body={"guided_regex": "[0-9]{50}"})
    assert reply.choices[0].finish_reason == "length"
    assert re.fullmatch("[0-9]{5}", reply.choices[0].message.content)


def test_requests_in_one_batch_keep_their_own_constraints(client):
    def answer(fields):
        return chat(client, STORY, max_tokens=12, extra_body=fields).choices[0].message.content

    cases = [{}, {"guided_regex": PLATE}, {"grammar": GBNF}, {"guided_json": CITY}]
    alone = [answer(fields) for fields in cases]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, cases * 2)) == alone * 2
    assert len(set(alone)) == len(cases)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_constraint_is_refused(client, fault, stream):
    with pytest.raises(openai.BadRequestError):
        chat(client, STORY, stream, extra_body=BROKEN[fault])


def test_reasoning_is_kept_out_of_the_content(thinker, stream):
    (choice,) = chat(thinker, STORY, stream, max_tokens=8, logit_bias=ENDLESS).choices
    assert reasoning_of(choice).strip()
    assert not choice.message.content
    assert choice.finish_reason == "length"


def test_a_budget_closes_the_reasoning(thinker, stream):
    options = {"logit_bias": ENDLESS, "extra_body": {"thinking_token_budget": 6}}
    (choice,) = chat(thinker, STORY, stream, max_tokens=32, **options).choices
    assert 0 < len(reasoning_of(choice).split()) <= 10
    assert choice.message.content.strip()
    assert "</think>" not in reasoning_of(choice) + choice.message.content


def test_no_effort_means_no_reasoning(thinker, stream):
    options = {"reasoning_effort": "none", "logit_bias": ENDLESS}
    (choice,) = chat(thinker, STORY, stream, max_tokens=16, **options).choices
    assert not reasoning_of(choice).strip()
    assert choice.message.content.strip()


def test_json_follows_the_reasoning_in_the_content(thinker, stream):
    (choice,) = chat(thinker, STORY, stream, response_format=schema_format(CITY)).choices
    assert_fits(choice.message.content, CITY)
    assert reasoning_of(choice).strip()
    assert choice.finish_reason == "stop"


def test_a_required_call_follows_the_reasoning(thinker, stream):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    budget = {"thinking_token_budget": 6}
    (choice,) = chat(thinker, TIME, stream, extra_body=budget, **options).choices
    (call,) = choice.message.tool_calls
    assert_valid_call(call.function.name, call.function.arguments)
    assert not choice.message.content
