"""Which requests count as one conversation. This needs no cluster."""

import json

import pytest
from orihon.ray._affinity import _MAX_REMEMBERED, Affinity
from orihon.ray._conversation import conversation_of
from orihon.ray._messages import Request

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"


def conversation(path, body):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return conversation_of(Request("POST", path, "", [], encoded))


def chat(*contents, **fields):
    return {"messages": [{"role": "user", "content": each} for each in contents], **fields}


def billed(number):
    return [{"type": "text", "text": f"x-anthropic-billing-header: {number}\nBe brief."}]


MARKED = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
STORY, TOKENS = "Once upon a time. " * 4, list(range(100, 120))


@pytest.mark.parametrize(
    ("path", "first", "second", "is_same"),
    [
        (CHAT, chat("system", "a"), chat("system", "a", "b", "c"), True),
        (CHAT, chat("system", "a"), chat("system", "ab"), False),
        (CHAT, chat("example", "answer", "a"), chat("example", "answer", "b"), False),
        (CHAT, chat("a", cache_salt="1"), chat("a", "b", cache_salt="2"), False),
        (CHAT, chat("a", model="1"), chat("a", "b", model="2"), False),
        (MESSAGES, chat(MARKED, system=billed(1)), chat("a", "b", system=billed(2)), True),
        ("/v1/responses", {"input": "a"}, {"input": chat("a", "b")["messages"]}, True),
        (COMPLETIONS, {"prompt": STORY}, {"prompt": STORY + "One"}, True),
        (COMPLETIONS, {"prompt": STORY + "One"}, {"prompt": STORY + "Two"}, False),
        (COMPLETIONS, {"prompt": TOKENS}, {"prompt": [*TOKENS, 3]}, True),
        (COMPLETIONS, {"prompt": [*TOKENS, 2]}, {"prompt": [*TOKENS, 23]}, False),
    ],
)
def test_a_request_follows_the_one_that_it_continues(path, first, second, is_same):
    affinity = Affinity()
    affinity.remember(conversation(path, first), None, "replica")
    assert affinity.replica_of(conversation(path, second)) == ("replica" if is_same else None)


@pytest.mark.parametrize(
    ("prompt", "path", "later"),
    [
        ("Once", COMPLETIONS, {"prompt": STORY}),
        ("Once", CHAT, chat(STORY, "a")),
        (TOKENS[:1], COMPLETIONS, {"prompt": TOKENS}),
    ],
)
def test_a_short_prompt_does_not_draw_all_that_begin_like_it(prompt, path, later):
    affinity = Affinity()
    affinity.remember(conversation(COMPLETIONS, {"prompt": prompt}), None, "replica")
    assert affinity.replica_of(conversation(path, later)) is None


def test_a_conversation_that_moved_stays_moved():
    affinity = Affinity()
    affinity.remember(conversation(CHAT, chat("a")), None, "old")
    affinity.remember(conversation(CHAT, chat("a", "b")), None, "new")
    assert affinity.replica_of(conversation(CHAT, chat("a", "b", "c"))) == "new"


def test_the_oldest_conversation_is_forgotten():
    affinity = Affinity()
    for number in range(_MAX_REMEMBERED + 1):
        affinity.remember(conversation(CHAT, chat(str(number))), None, "replica")
    assert affinity.replica_of(conversation(CHAT, chat("0"))) is None
    assert affinity.replica_of(conversation(CHAT, chat("1"))) == "replica"


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"[" * 100_000, b'{"messages": 1}'], ids=len)
def test_a_malformed_body_belongs_to_no_conversation(body):
    assert not conversation(CHAT, body).transcript
