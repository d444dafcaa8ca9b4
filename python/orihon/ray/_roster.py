"""The live workers of a split model, so that each newcomer has an address to dial."""

import asyncio
import time
from collections import defaultdict
from typing import Any

from ray.exceptions import RayActorError

CONFIRM_SECONDS = 2
_PING_SECONDS = 1


class Roster:
    """Keeps swarms apart: in an update, workers with the old key run beside those with the new."""

    def __init__(self) -> None:
        # Each swarm's actors, with the address of their worker, or None while that starts.
        self._swarms: defaultdict[str, dict[Any, str | None]] = defaultdict(dict)
        # If it replaces another, that one's workers should have confirmed by then.
        self._complete_at = time.monotonic() + 2 * CONFIRM_SECONDS

    async def addresses(self, swarm: str) -> list[str]:
        return _addresses(await self._living(swarm))

    async def enter(self, swarm: str, actor: Any, alone: bool) -> list[str] | None:
        """The peers to start with, or None if it must wait for another worker."""
        members = await self._living(swarm)
        members.pop(actor, None)
        peers = _addresses(members)
        if not peers and time.monotonic() < self._complete_at:
            return None
        # Two that started without peers would never meet.
        if None in members.values() and (alone or not peers):
            return None
        members[actor] = None
        return peers

    async def confirm(
        self, swarm: str, actor: Any, address: str, peers: list[str]
    ) -> list[str] | None:
        """Lists a worker and returns all, or None if it has met none of those that are listed."""
        members = self._swarms[swarm]
        if not members.get(actor):
            listed = await self.addresses(swarm)
            if listed and set(listed).isdisjoint(peers):
                return None
            members[actor] = address
        return _addresses(members)

    async def _living(self, swarm: str) -> dict[Any, str | None]:
        members = self._swarms[swarm]
        actors = list(members)
        for actor, is_dead in zip(
            actors, await asyncio.gather(*map(_is_dead, actors)), strict=True
        ):
            if is_dead:
                members.pop(actor, None)
        return members


def _addresses(members: dict[Any, str | None]) -> list[str]:
    return [address for address in members.values() if address]


async def _is_dead(actor: Any) -> bool:
    try:
        await asyncio.wait_for(actor.__ray_ready__.remote(), _PING_SECONDS)
    except RayActorError:
        return True
    except TimeoutError:
        pass  # It may only be busy. If not, Serve kills it.
    return False
