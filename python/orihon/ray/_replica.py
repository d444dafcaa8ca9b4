"""A replica: one `orihon serve` on loopback, and the way to it."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from pydantic import SecretStr
from ray import serve
from yarl import URL

from ._messages import Reply, Request, Route
from ._process import Process
from ._settings import Settings
from ._swarm import Swarm

# These describe one connection. `Host` and `Origin` go through, for the server's guards.
_HOP_HEADERS = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_DROPPED_FROM_REQUEST = _HOP_HEADERS | {b"content-length", b"expect"}
# Serve's proxy adds a date of its own.
_DROPPED_FROM_REPLY = _HOP_HEADERS | {b"date"}
# Less than the 30 s that Serve gives a health check.
_HUNG_AFTER = aiohttp.ClientTimeout(total=20)


class Replica:
    # Serve awaits constructors.
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, api_key: SecretStr | None, swarm: Swarm | None
    ) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        self._swarm = swarm
        self._worker_count = len(settings.workers)
        self._known_workers = await swarm.wait_for_workers() if swarm else []
        arguments = ["serve", settings.model, *settings.args, "--host", "127.0.0.1", "--port", "0"]
        self._process = Process(
            settings.binary,
            [*arguments, *(word for peer in self._known_workers for word in ("--peer", peer))],
            announcement=r"listening on (http://\S+)",
            api_key=api_key,
            swarm_key=swarm.key if swarm else None,
        )
        self._url = URL(await self._process.address())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        )

    async def forward(self, _route: Route, request: Request) -> AsyncIterator[Reply | bytes]:
        """Yields the reply, and then the rest of its stream. The route is for the router."""
        url = URL.build(
            scheme="http",
            authority=self._url.raw_authority,
            path=request.path,
            query_string=request.query,
            encoded=True,
        )
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in request.headers
            if name.lower() not in _DROPPED_FROM_REQUEST
        ]
        try:
            # Cancellation closes the connection, which cancels the server's work.
            async with self._session.request(
                request.method, url, headers=headers, data=request.body, allow_redirects=False
            ) as response:
                # The first workers may die before a health check has seen those that they led to.
                if response.ok and len(self._known_workers) < self._worker_count:
                    await self._follow_workers()
                yield await self._begin(response)
                async for piece in response.content.iter_any():
                    yield piece
        except aiohttp.ClientError as error:
            # If the process died, this actor is about to, and then no retry can come back here.
            await asyncio.sleep(1)
            raise ConnectionError(f"lost the connection to orihon: {error}") from None

    async def _begin(self, response: aiohttp.ClientResponse) -> Reply:
        """Holds the head back until there is a body, since until then a retry goes unseen."""
        is_stream = response.content_type == "text/event-stream"
        body = await (response.content.readany() if is_stream else response.read())
        headers = [(name.lower(), value) for name, value in response.raw_headers]
        headers = [header for header in headers if header[0] not in _DROPPED_FROM_REPLY]
        return Reply(self._name, response.status, headers, body, is_stream)

    async def check_health(self) -> None:
        workers = await self._follow_workers()
        if workers and set(workers).isdisjoint(self._known_workers):
            raise RuntimeError("every worker that this front knew is gone, so it can find no other")

    async def _follow_workers(self) -> list[str]:
        """The live workers. A front is taken to know them if it has a chain and knew one."""
        has_chain = await self._has_chain()
        workers = await self._swarm.workers() if self._swarm else []
        if has_chain and not set(workers).isdisjoint(self._known_workers):
            self._known_workers = workers
        return workers

    async def _has_chain(self) -> bool:
        # Any status will do: a front gives 503 until it has a chain, and a faulty server exits.
        try:
            async with self._session.get(self._url / "health", timeout=_HUNG_AFTER) as response:
                return bool(response.ok)
        except TimeoutError:
            # Serve would first wait for its requests, which can be retried only once it is dead.
            self._process.crash()
            raise RuntimeError("orihon has stopped answering") from None

    async def __del__(self) -> None:
        # Serve also calls this after the constructor has failed.
        if hasattr(self, "_session"):
            self._process.stop()
            await self._session.close()
