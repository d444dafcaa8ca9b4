"""The one address: hands each request to a replica, and to another if that one cannot answer."""

import json
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request as Incoming
from starlette.types import ASGIApp, Receive, Scope, Send

from ._affinity import Affinity
from ._conversation import conversation_of, lacks_stored, response_id
from ._messages import Reply, Request, Route

_logger = logging.getLogger("ray.serve")

# The server's own limit. A longer body is cut just past it, for the server to refuse.
_MAX_BODY_BYTES = 16 << 20
# A request that kills its replica must not go on to kill them all.
_MAX_LOSSES = 3
_REPLICA_LOST = (RayActorError, ConnectionError)


class Gateway:
    def __init__(self, replicas: Any, *_workers: Any) -> None:
        """Takes the workers' handles only because Serve deploys what the gateway is bound to."""
        self._forward = replicas.options(method_name="forward", stream=True)
        self._affinity = Affinity()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._answer(await _read(Incoming(scope, receive)), send)
            elif scope["type"] == "websocket":
                await send({"type": "websocket.close"})

        return application

    async def _answer(self, request: Request, send: Send) -> None:
        # When the client disconnects, Serve cancels this task and the calls that it has made.
        try:
            reply, rest = await self._ask_replicas(request)
        except (*_REPLICA_LOST, BackPressureError, DeploymentUnavailableError) as error:
            _logger.warning(f"no replica answered: {error}")
            return await _refuse(request, send)
        headers = [*reply.headers, (b"x-orihon-replica", reply.replica.encode())]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body, "more_body": reply.is_stream})
        if reply.is_stream:
            # After an error here, Serve drops the connection, so the stream cannot pass for whole.
            async for piece in rest:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})

    async def _ask_replicas(self, request: Request) -> tuple[Reply, AsyncIterator[bytes]]:
        conversation = conversation_of(request)
        route = Route(self._affinity.replica_of(conversation), bool(conversation.stored_id))
        while True:
            reply, rest = await self._ask_survivor(route, request)
            # The router repeats a replica only when all have been tried.
            if not lacks_stored(reply) or reply.replica in route.tried:
                break
            route = replace(route, tried=route.tried | {reply.replica})
        # A refused request, such as one without the key, must not steer others.
        if reply.status == 200:
            self._affinity.remember(conversation, response_id(request, reply), reply.replica)
        return reply, rest

    async def _ask_survivor(
        self, route: Route, request: Request
    ) -> tuple[Reply, AsyncIterator[bytes]]:
        losses = 0
        while True:
            answer = self._forward.remote(route, request)
            try:
                return await anext(answer), answer
            except _REPLICA_LOST:
                losses += 1
                if losses == _MAX_LOSSES:
                    raise
                _logger.warning("a replica was lost before it answered: trying another")


async def _read(incoming: Incoming) -> Request:
    body = bytearray()
    async for piece in incoming.stream():
        body += piece[: _MAX_BODY_BYTES + 1 - len(body)]
    scope = incoming.scope
    path = scope["raw_path"].decode("latin-1").removeprefix(scope["root_path"]) or "/"
    query = scope["query_string"].decode("latin-1")
    return Request(incoming.method, path, query, list(scope["headers"]), bytes(body))


async def _refuse(request: Request, send: Send) -> None:
    message = "no replica could answer: try again"
    body: dict[str, Any]
    if request.path.startswith("/v1/messages"):
        body = {"type": "error", "error": {"type": "overloaded_error", "message": message}}
    else:
        body = {"error": {"message": message, "type": "server_error", "param": None, "code": None}}
    headers = [(b"content-type", b"application/json"), (b"retry-after", b"1")]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
