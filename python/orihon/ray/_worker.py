"""A worker of a split model: one `orihon worker`, which the roster knows of."""

import asyncio
import logging
import os
from pathlib import Path

import ray

from ._process import Process
from ._roster import CONFIRM_SECONDS
from ._settings import Settings
from ._swarm import Swarm

_logger = logging.getLogger("ray.serve")

_POLL_SECONDS = 0.5


class Worker:
    # Serve awaits constructors.
    async def __init__(self, settings: Settings, layers: str, swarm: Swarm) -> None:  # type: ignore[misc]
        self._swarm = swarm
        self._actor = ray.get_runtime_context().current_actor
        # A worker takes MODEL without the NAME= and the ~ that `serve` allows.
        model = (
            settings.model if Path(settings.model).exists() else settings.model.split("=", 1)[-1]
        )
        arguments = ["worker", os.path.expanduser(model), *settings.worker_args, "--layers", layers]
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
        arguments += ["--host", host, "--port", "0"]
        while True:
            # `auto` has to see the layers of all who came before it.
            peers = await self._wait_for_turn(alone=layers == "auto")
            self._process = Process(
                settings.binary,
                [*arguments, *(word for peer in peers for word in ("--peer", peer))],
                announcement=r"serving layers \d+\.\.\d+ on (\S+)",
                swarm_key=swarm.key,
            )
            address = await self._process.address()
            if listed := await swarm.ask("confirm", self._actor, address, peers):
                break
            self._process.stop()
        self._confirming = asyncio.create_task(self._keep_confirming(address, listed))

    async def _wait_for_turn(self, alone: bool) -> list[str]:
        while (peers := await self._swarm.ask("enter", self._actor, alone)) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return list(peers)

    async def _keep_confirming(self, address: str, peers: list[str] | None) -> None:
        """A roster that was replaced starts empty, and others may have begun anew there."""
        while peers:
            await asyncio.sleep(CONFIRM_SECONDS)
            peers = await self._swarm.ask("confirm", self._actor, address, peers)
        _logger.warning("the other workers were replaced and cannot find this one: restarting it")
        self._process.crash()

    def __del__(self) -> None:
        # Serve also calls this after the constructor has failed.
        if hasattr(self, "_confirming"):
            self._confirming.cancel()
            self._process.stop()
