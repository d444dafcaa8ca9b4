"""A relay on loopback that delays and paces bytes, as a distant link would."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue


@dataclass(frozen=True)
class Link:
    round_trip: float
    bytes_per_second: float


def carry(source: socket.socket, sink: socket.socket, link: Link) -> None:
    on_the_wire: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def deliver() -> None:
        with suppress(OSError), sink:
            while (piece := on_the_wire.get())[1]:
                time.sleep(max(0, piece[0] - time.monotonic()))
                sink.sendall(piece[1])

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    free_at = 0.0
    with suppress(OSError):
        while data := source.recv(1 << 14):
            free_at = max(free_at, time.monotonic()) + len(data) / link.bytes_per_second
            on_the_wire.put((free_at + link.round_trip / 2, data))
    on_the_wire.put((0, b""))


@contextmanager
def relay(target: str, link: Link) -> Iterator[str]:
    """Gives an address that leads to `target`."""
    host, port = target.split(":")

    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                for ends in (near, far), (far, near):
                    threading.Thread(target=carry, args=(*ends, link), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
