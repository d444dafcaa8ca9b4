"""Remembers which replica served each recent conversation."""

import zlib
from collections import OrderedDict
from typing import TypeVar

from ._conversation import Conversation

_MAX_REMEMBERED = 8192

_Key = TypeVar("_Key")


class Affinity:
    """A request continues a conversation if it begins with the whole of an earlier request.

    So requests that only share a system prompt or examples are unrelated, and spread out.
    """

    def __init__(self) -> None:
        # Keyed by length and checksum. A collision only costs a miss of the prefix cache.
        self._by_transcript: OrderedDict[tuple[int, int], str] = OrderedDict()
        self._by_response: OrderedDict[str, str] = OrderedDict()

    def replica_of(self, conversation: Conversation) -> str | None:
        if conversation.stored_id:
            return self._by_response.get(conversation.stored_id)
        transcript = conversation.transcript
        if not transcript:
            return None
        lengths = {length for length, _ in self._by_transcript if length <= len(transcript)}
        replica, checksum, start = None, 0, 0
        for length in sorted(lengths):
            checksum, start = zlib.crc32(transcript[start:length], checksum), length
            replica = self._by_transcript.get((length, checksum), replica)
        return replica

    def remember(self, conversation: Conversation, response_id: str | None, replica: str) -> None:
        if transcript := conversation.transcript:
            _put(self._by_transcript, (len(transcript), zlib.crc32(transcript)), replica)
        if response_id:
            _put(self._by_response, response_id, replica)


def _put(table: OrderedDict[_Key, str], key: _Key, replica: str) -> None:
    table[key] = replica
    table.move_to_end(key)
    if len(table) > _MAX_REMEMBERED:
        table.popitem(last=False)
