"""Requests to an OpenAI-compatible server, for the scripts beside this file."""

import json
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# A proxy from the environment would be measured too.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    # Known only for a server that the script started.
    pid: int | None = None

    def get(self, path: str) -> Any:
        with DIRECT.open(self.url + path, timeout=60) as response:
            return json.load(response)

    def lines(self, path: str, body: Json) -> Iterator[bytes]:
        data = json.dumps({"model": self.model, **body}).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with DIRECT.open(request, timeout=1800) as response:
            yield from response

    def post(self, path: str, **body: Any) -> Any:
        return json.loads(b"".join(self.lines(path, body)))

    def stream(self, path: str, **body: Any) -> Iterator[Json]:
        for line in self.lines(path, {**body, "stream": True}):
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))
