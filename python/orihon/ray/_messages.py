"""What passes between the gateway and a replica."""

from dataclasses import dataclass

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    """Still percent-encoded, and without the application's route prefix."""
    query: str
    headers: Headers
    body: bytes


@dataclass(frozen=True)
class Route:
    """Which replica should get a request."""

    preferred: str | None
    insist: bool
    """Waits for the preferred replica when it is full, as no other can answer."""
    tried: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Reply:
    replica: str
    status: int
    headers: Headers
    body: bytes
    """All of it, or the first piece of a stream."""
    is_stream: bool
