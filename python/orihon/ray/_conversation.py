"""What a request says of the conversation that it belongs to.

This comes before any check of the request, so nothing here may rely on its shape.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from ._messages import Reply, Request

_TURN_FIELDS = {
    "/v1/chat/completions": ("messages",),
    "/v1/messages": ("system", "messages"),
    "/v1/responses": ("instructions", "input"),
}
# Neither reaches the model, and both change from one turn to the next.
_CACHE_MARK = "cache_control"
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# A shorter prompt leaves little to reuse, and unrelated requests may begin with it.
_MIN_PROMPT_LENGTH = 64
# The server says this of any response or item that it does not have.
_NOT_STORED = b"only the latest responses are stored"


@dataclass(frozen=True)
class Conversation:
    transcript: bytes = b""
    """Its text so far. That of a later turn begins with it."""
    stored_id: str | None = None
    """The stored response that the request needs."""


def conversation_of(request: Request) -> Conversation:
    if stored := re.fullmatch(r"/v1/responses/([^/]+)", request.path):
        return Conversation(stored_id=stored[1])
    if request.path not in (*_TURN_FIELDS, "/v1/completions"):
        return Conversation()
    try:
        body = json.loads(request.body)
        if not isinstance(body, dict):
            return Conversation()
        previous = body.get("previous_response_id")
        if request.path == "/v1/responses" and isinstance(previous, str):
            return Conversation(stored_id=previous)
        if request.path in _TURN_FIELDS:
            text = _turns([body.get(field) for field in _TURN_FIELDS[request.path]])
        else:
            text = _prompt(body.get("prompt"))
            if len(text) < _MIN_PROMPT_LENGTH:
                return Conversation()
        scope = f"{body.get('model')}\0{body.get('cache_salt')}\0"
        return Conversation((scope + text).encode(errors="replace") if text else b"")
    except (ValueError, RecursionError):
        return Conversation()


def response_id(request: Request, reply: Reply) -> str | None:
    """The id under which the replica may store this reply."""
    if request.path != "/v1/responses":
        return None
    found = re.search(rb'"id":"(resp_\w+)"', reply.body)
    return found[1].decode() if found else None


def lacks_stored(reply: Reply) -> bool:
    """Whether the request names a response or an item that this replica does not have."""
    return reply.status in (400, 404) and _NOT_STORED in reply.body


def _turns(value: Any) -> str:
    """Only the words, since clients switch between a string and a list of parts."""
    if isinstance(value, str):
        return _BILLING_LINE.sub("", value) + "\0"
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value) if key not in ("type", "role", _CACHE_MARK)]
    return "".join(map(_turns, value)) if isinstance(value, list) else ""


def _prompt(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_prompt, value))
    if isinstance(value, int):
        return f"{value},"
    return value if isinstance(value, str) else ""
