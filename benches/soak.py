"""Mixed load with disconnects on two models in a tight pool, on Linux.

It fails if a request hangs or gets an unexpected answer, or if the idle server holds more at the
end than it did after warming up. Further options go to `orihon serve`.
"""

import argparse
import json
import random
import socket
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPResponse
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from client import Json, Server
from launch import serve

MODELS = "m", "other"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
STREAM_ENDS = {
    "chat": (b"data: [DONE]",),
    "responses": (b"event: response.completed", b"event: response.incomplete"),
    "messages": (b"event: message_stop",),
}
# How often each comes, in relative terms.
WORK = {"short": 6, "schema": 4, "tools": 4, "shared prefix": 3, "long": 1, "overlong": 1}
READERS = {"whole": 4, "stream": 4, "slow stream": 1, "dropped whole": 1, "dropped stream": 3}
WORDS = [
    "river",
    "stone",
    "lantern",
    "orchard",
    "winter",
    "copper",
    "meadow",
    "harbour",
    "thread",
    "window",
]
CACHE_IDLE = 5
# Longer than the cache's idle time, and than a spare thread waits for work.
QUIET_SECONDS = 15
MIB = 1 << 20


@dataclass(frozen=True)
class Job:
    model: str
    api: str
    work: str
    reader: str
    seed: int

    @property
    def streams(self) -> bool:
        return "stream" in self.reader


class Fault(Exception):
    pass


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def prompt(work: str, rng: random.Random) -> str:
    shared = prose(random.Random(0), 400) if work == "shared prefix" else ""
    words = {"long": rng.randint(600, 1500), "overlong": 20_000}.get(work, rng.randint(3, 60))
    return f"{shared} {prose(rng, words)}\nWrite a long story with these words."


def constraint(job: Job, rng: random.Random) -> Json:
    # A new schema each time, so that a cache of compiled ones would have to be bounded.
    fields = {"word": {"enum": rng.sample(WORDS, 3)}, "note": {"type": "string", "maxLength": 40}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    named = {"name": "pick", "schema": schema}
    function = {"name": "pick", "description": "Picks a word", "parameters": schema}
    match job.work, job.api:
        case "schema", "chat":
            return {"response_format": {"type": "json_schema", "json_schema": named}}
        case "schema", "responses":
            return {"text": {"format": {"type": "json_schema", **named}}}
        case "schema", "messages":
            return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
        case "tools", "messages":
            choice = {"type": rng.choice(["auto", "any"])}
            return {"tools": [{"name": "pick", "input_schema": schema}], "tool_choice": choice}
        case "tools", api:
            tool = {"type": "function", **({"function": function} if api == "chat" else function)}
            return {"tools": [tool], "tool_choice": rng.choice(["auto", "required"])}
    return {}


def body(job: Job, rng: random.Random) -> Json:
    turns = [{"role": "user", "content": prompt(job.work, rng)}]
    limit = 1000 if job.reader.startswith("dropped") else rng.randint(16, 96)
    request = {"model": job.model, "stream": job.streams, "temperature": 1, **constraint(job, rng)}
    if job.api == "responses":
        return request | {"input": turns, "max_output_tokens": limit, "store": rng.random() < 0.2}
    if job.api == "chat" and job.reader == "slow stream":
        # Large events, to fill the socket's buffers.
        request |= {"logprobs": True, "top_logprobs": 20, "n": 2}
    return request | {"messages": turns, "max_tokens": limit}


def read(response: HTTPResponse, job: Job, rng: random.Random, deadline: float) -> bytes | None:
    """The reply, or None if the reader left before its end."""
    wanted = rng.randint(1, 20) if job.reader == "dropped stream" else None
    pauses = 10 if job.reader == "slow stream" else 0
    pieces: list[bytes] = []
    while piece := response.read1(4096):
        pieces.append(piece)
        # Heartbeats would keep the socket's own timeout from ever passing.
        if time.monotonic() > deadline:
            raise TimeoutError
        if len(pieces) == wanted:
            return None
        if len(pieces) <= pauses:
            time.sleep(1)
    return b"".join(pieces)


def check(job: Job, status: int, reply: bytes) -> None:
    if job.work == "overlong":
        sign = b"prompt is too long" if job.api == "messages" else b"context_length_exceeded"
        in_stream = job.api == "responses" and job.streams
        sound = status == (200 if in_stream else 400) and sign in reply
    elif job.streams:
        lines = reply.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        failed = any("error" in event or event.get("type") == "error" for event in events)
        sound = status == 200 and not failed and any(end in lines for end in STREAM_ENDS[job.api])
    else:
        sound = status == 200 and bool(json.loads(reply).get("usage"))
    if not sound:
        raise Fault(f"status {status}, ending with {reply[-300:]!r}")


def perform(server: Server, job: Job, patience: float) -> None:
    rng, deadline = random.Random(job.seed), time.monotonic() + patience
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=patience)) as connection:
        connection.connect()
        if job.reader == "slow stream":
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", PATHS[job.api], json.dumps(body(job, rng)), headers)
        if job.reader == "dropped whole":
            time.sleep(rng.uniform(0, 2))
            return
        with connection.getresponse() as response:
            if response.status != 200:
                check(job, response.status, response.read())
            elif (reply := read(response, job, rng, deadline)) is not None:
                check(job, response.status, reply)


def random_jobs(seed: int, end: float) -> Iterator[Job]:
    rng = random.Random(seed)
    while time.monotonic() < end:
        work, reader = (rng.choices(list(mix), list(mix.values()))[0] for mix in (WORK, READERS))
        yield Job(rng.choice(MODELS), rng.choice(list(PATHS)), work, reader, rng.getrandbits(32))


def load(server: Server, clients: list[Iterable[Job]], patience: float) -> int:
    """Runs the clients side by side, and counts their faults."""

    def run(jobs: Iterable[Job]) -> list[tuple[str, float]]:
        outcomes = []
        for job in jobs:
            start, outcome = time.monotonic(), job.reader
            try:
                perform(server, job, patience)
            except (Fault, OSError, HTTPException, ValueError) as error:
                outcome = "hung" if isinstance(error, TimeoutError) else "failed"
                print(f"{outcome.upper()}: {job}: {error!r}", flush=True)
                if isinstance(error, ConnectionRefusedError):
                    raise
            outcomes.append((outcome, time.monotonic() - start))
        return outcomes

    with ThreadPoolExecutor(len(clients)) as pool:
        outcomes = [outcome for client in pool.map(run, clients) for outcome in client]
    counts = Counter(outcome for outcome, _ in outcomes)
    listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    slowest = max(seconds for _, seconds in outcomes)
    print(f"{len(outcomes)} requests, the slowest of {slowest:.1f} s: {listed}", flush=True)
    return counts["hung"] + counts["failed"]


def holdings(server: Server) -> dict[str, float]:
    process = Path(f"/proc/{server.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "resident MiB": int(status["VmRSS"].split()[0]) // 1024,
        "committed MiB": server.get("/memory")["committed_bytes"] / MIB,
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
    }


def idle_holdings(server: Server) -> dict[str, float]:
    # The load leaves either model awake, and the two differ in size.
    replace(server, model=MODELS[1]).post("/models/sleep")
    server.post("/v1/completions", prompt="Hello", max_tokens=1)
    time.sleep(QUIET_SECONDS)
    # A reading may include the connection of the one before.
    readings = []
    for _ in range(5):
        readings.append(holdings(server))
        time.sleep(1)
    return {name: min(reading[name] for reading in readings) for name in readings[0]}


def soak(server: Server, args: argparse.Namespace) -> bool:
    def mixed(seconds: float, seed: int) -> int:
        end = time.monotonic() + seconds
        seeds = range(seed * args.clients, (seed + 1) * args.clients)
        return load(server, [random_jobs(own, end) for own in seeds], args.patience)

    # Whatever is built on first use has to exist before the first reading.
    kinds = enumerate(product(MODELS, PATHS, WORK))
    every = [Job(model, api, work, "stream", seed) for seed, (model, api, work) in kinds]
    faults = load(server, [every[at :: args.clients] for at in range(args.clients)], args.patience)
    faults += mixed(args.warm_up, 2 * args.seed)
    before = idle_holdings(server)
    print(f"Warmed up. {args.minutes:g} minutes of load follow.", flush=True)
    faults += mixed(60 * args.minutes, 2 * args.seed + 1)
    after = idle_holdings(server)

    print(f"{'when idle':14}{'before':>9}{'after':>9}")
    for name in before:
        held = after[name] <= before[name] + (args.slack if name == "resident MiB" else 0)
        print(f"{name:14}{before[name]:9g}{after[name]:9g}  {'ok' if held else 'GREW'}")
        faults += not held
    return not faults


def main() -> None:
    smol = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--models", nargs=2, default=smol)
    parser.add_argument("--memory-limit", default="900MiB", help="too little for both at once")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--warm-up", type=float, default=60, help="seconds")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--patience", type=float, default=240, help="seconds that make a hang")
    parser.add_argument("--slack", type=float, default=16, help="MiB that the heap may keep")
    parser.add_argument("--seed", type=int, default=0)
    args, rest = parser.parse_known_args()
    pool = [f"--memory-limit={args.memory_limit}", f"--cache-idle={CACHE_IDLE}"]
    options = [f"{MODELS[1]}={args.models[1]}", *pool, *rest]
    lifetime = 60 * args.minutes + args.warm_up + 4 * args.patience + 600
    with serve(args.orihon, args.models[0], options, lifetime) as server:
        held = soak(server, args)
    raise SystemExit(not held)


if __name__ == "__main__":
    main()
