"""Holds SmolLM2 over workers to one process: its bits, its failures and its speed. For Linux.

`failover` cuts a link between network namespaces, so run it under `unshare -rn`, with the model
already pulled.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from statistics import median
from urllib.error import HTTPError

from client import Json, Server
from launch import serve, start
from load import SCENARIOS, compare, measure
from slow_link import Link, relay

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# The last worker also has the head, which reads as much as five layers.
EQUAL_WORK = "0..18", "18..32"
LARGE_ROW_BYTES = 4 * 960
ONE_THREAD = ["--device=cpu", "--threads=1"]
LIFETIME = 1800
SAMPLINGS: dict[str, Json] = {"greedy": {"temperature": 0}, "seeded": {"temperature": 1, "seed": 7}}
LONGEST_PAUSES = {"killed": 5, "frozen": 15, "cut off": 15}
NEAR, FAR = "192.0.2.1", "192.0.2.2"


@dataclass(frozen=True)
class Swarm:
    orihon: str
    model: str
    key: str
    stack: ExitStack

    def options(self, peers: Sequence[str]) -> list[str]:
        return [f"--swarm-key={self.key}", *(f"--peer={peer}" for peer in peers)]

    def worker(
        self, layers: str, *peers: str, host: str = "127.0.0.1", within: Sequence[str] = ()
    ) -> tuple[str, int]:
        command = [*within, self.orihon, "worker", self.model, f"--layers={layers}", *ONE_THREAD]
        command += [f"--host={host}", "--port=0", *self.options(peers)]
        return self.stack.enter_context(start(command, rb"serving layers \S+ on (\S+)\s", LIFETIME))

    def front(self, *peers: str) -> Server:
        front = serve(self.orihon, self.model, self.options(peers), LIFETIME)
        server = self.stack.enter_context(front)
        while True:
            with suppress(HTTPError):
                server.get("/health")
                return server
            time.sleep(0.1)

    def alone(self) -> Server:
        return self.stack.enter_context(serve(self.orihon, self.model, ONE_THREAD, LIFETIME))

    def chain(self, spans: Sequence[str]) -> Server:
        first, _ = self.worker(spans[0])
        for span in spans[1:]:
            self.worker(span, first)
        return self.front(first)


def new_swarm(orihon: str, model: str, stack: ExitStack) -> Swarm:
    key = f"{stack.enter_context(tempfile.TemporaryDirectory())}/key"
    subprocess.run([orihon, "keygen", key], check=True)
    return Swarm(orihon, model, key, stack)


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 48000), k=count)


def identity(orihon: str, stack: ExitStack) -> bool:
    swarm, rng = new_swarm(orihon, SMALL, stack), random.Random(0)
    servers, agree = (swarm.alone(), swarm.chain(["0..10", "10..20", "20..30"])), True
    for length, (name, sampling) in product((1, 40, 700), SAMPLINGS.items()):
        body = {"prompt": random_tokens(rng, length), "max_tokens": 32, **sampling}
        ours, theirs = (
            server.post("/v1/completions", echo=True, logprobs=5, ignore_eos=True, **body)
            for server in servers
        )
        same = ours["choices"] == theirs["choices"]
        print(f"{length:4} tokens, {name}: {'the same bits' if same else 'DIFFERENT'}", flush=True)
        agree &= same
    return agree


def ip(command: str, within: Sequence[str] = ()) -> None:
    subprocess.run([*within, "ip", *command.split()], check=True)


def other_network(stack: ExitStack) -> list[str]:
    """Joins a new namespace to this one by the link `near`, and says how to run a command there."""
    keeper = subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE)
    stack.enter_context(keeper)
    while os.readlink(f"/proc/{keeper.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    within = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
    ip(f"link add name near type veth peer name far netns {keeper.pid}")
    stack.callback(ip, "link delete near")
    for name, address, side in ("near", NEAR, []), ("far", FAR, within):
        ip(f"address add {address}/24 dev {name}", side)
        ip(f"link set {name} up", side)
    return within


def story(server: Server, sampling: Json, blow: Callable[[], None]) -> tuple[list[Json], float]:
    """The choices of each event, and the longest pause. The blow falls after ten."""
    body = {"prompt": "Once upon a time", "max_tokens": 200, "ignore_eos": True, "logprobs": 1}
    events, times = [], []
    for event in server.stream("/v1/completions", **body, **sampling):
        events.append(event.get("choices", event))
        times.append(time.monotonic())
        if len(events) == 10:
            blow()
    return events, max(later - earlier for earlier, later in pairwise(times))


def survives(swarm: Swarm, fate: str, sampling: Json) -> tuple[bool, float]:
    within = other_network(swarm.stack)
    first, _ = swarm.worker("0..15", host=NEAR)
    _, victim = swarm.worker("15..30", first, host=FAR, within=within)
    front = swarm.front(first)
    # The chain is chosen before the spare is there.
    unbroken, _ = story(front, sampling, lambda: None)
    swarm.worker("15..30", first, host=NEAR)
    time.sleep(3)
    blows = {
        "killed": partial(os.kill, victim, signal.SIGKILL),
        "frozen": partial(os.kill, victim, signal.SIGSTOP),
        "cut off": partial(ip, "link set far down", within),
    }
    broken, pause = story(front, sampling, blows[fate])
    return broken == unbroken, pause


def failover(orihon: str, _: ExitStack) -> bool:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("failover needs a network of its own: run it under `unshare -rn`")
    ip("link set lo up")
    held = True
    for (fate, longest), (name, sampling) in product(LONGEST_PAUSES.items(), SAMPLINGS.items()):
        with ExitStack() as stack:
            same, pause = survives(new_swarm(orihon, SMALL, stack), fate, sampling)
        verdict = "the same tokens" if same else "DIFFERENT"
        print(f"{fate}, {name}: {verdict} after a pause of {pause:.2f} s", flush=True)
        held &= same and pause <= longest
    return held


def speed(orihon: str, stack: ExitStack) -> bool:
    swarm = new_swarm(orihon, LARGE, stack)
    servers = [swarm.chain(EQUAL_WORK), swarm.alone()]
    for name in "decode", "batch":
        compare(servers, name, rounds=3, vocabulary=49152)
    return True


def links(orihon: str, stack: ExitStack) -> bool:
    """Workers that do not know each other, so that the front reaches them only by the relays."""
    swarm, rng, shape = new_swarm(orihon, LARGE, stack), random.Random(0), SCENARIOS["decode"]
    workers = [swarm.worker(span)[0] for span in EQUAL_WORK]
    direct = swarm.front(*workers)

    def rate(server: Server) -> float:
        return measure(server, "decode", [random_tokens(rng, shape.prompt)])["decode"]

    rate(direct)
    for milliseconds, megabits in (1, 1000), (10, 100), (50, 20), (10, 2):
        link = Link(milliseconds / 1e3, megabits * 1e6 / 8)
        distant = swarm.front(*(stack.enter_context(relay(own, link)) for own in workers))
        near, far = map(
            median, zip(*((rate(direct), rate(distant)) for _ in range(3)), strict=True)
        )
        rows = 1 + (shape.prompt - 1) / shape.output
        sending = 2 * (len(workers) - 1) * rows * LARGE_ROW_BYTES / link.bytes_per_second
        estimate = 1 / (1 / near + len(workers) * link.round_trip + sending)
        print(
            f"{milliseconds:3} ms, {megabits:4} Mbit/s: {far:5.1f} tokens/s, estimated"
            f" {estimate:5.1f} from {near:5.1f} on loopback",
            flush=True,
        )
    return True


def main() -> None:
    trials = {trial.__name__: trial for trial in (identity, failover, speed, links)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("trial", choices=trials)
    args = parser.parse_args()
    with ExitStack() as stack:
        held = trials[args.trial](args.orihon, stack)
    raise SystemExit(not held)


if __name__ == "__main__":
    main()
