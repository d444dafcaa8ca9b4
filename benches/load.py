"""Compares the speed of two OpenAI-compatible servers, which take turns round by round.

Prompts are random token ids, new in every round. Rates are tokens over wall time.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median

from client import Server


@dataclass(frozen=True)
class Scenario:
    clients: int
    prompt: int
    output: int
    # Tokens in front of every prompt, which an untimed round puts in the server's cache.
    shared: int = 0


VOCABULARY = 49152
SCENARIOS = {
    "decode": Scenario(1, 16, 128),
    "prefill": Scenario(1, 512, 1),
    "long": Scenario(1, 4096, 64),
    "batch": Scenario(16, 128, 64),
    "shared-prefix": Scenario(16, 32, 32, shared=1024),
}


def complete(server: Server, output: int, prompt: list[int]) -> float:
    """Streams exactly `output` greedy tokens, and returns when the first text arrived."""
    arrivals: list[float] = []
    usage: dict[str, int] = {}
    for event in server.stream(
        "/v1/completions",
        prompt=prompt,
        max_tokens=output,
        temperature=0,
        ignore_eos=True,
        stream_options={"include_usage": True},
    ):
        usage = event.get("usage") or usage
        if any(choice["text"] for choice in event.get("choices", [])):
            arrivals.append(time.perf_counter())
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), output):
        raise SystemExit(f"{server.url} did not compute what was asked: {usage}")
    return min(arrivals, default=time.perf_counter())


def measure(server: Server, name: str, prompts: list[list[int]]) -> dict[str, float]:
    shape = SCENARIOS[name]
    with ThreadPoolExecutor(shape.clients) as pool:
        start = time.perf_counter()
        first = min(pool.map(partial(complete, server, shape.output), prompts))
        end = time.perf_counter()
    if name == "long":
        return {
            "long-prefill": shape.prompt / (first - start),
            "long-decode": (shape.output - 1) / (end - first),
        }
    tokens = shape.prompt if name == "prefill" else shape.output
    return {name: shape.clients * tokens / (end - start)}


def compare(
    servers: list[Server], name: str, rounds: int, vocabulary: int = VOCABULARY, label: str = ""
) -> None:
    shape = SCENARIOS[name]
    # Special tokens live at both ends of a vocabulary.
    ordinary = range(vocabulary // 50, vocabulary - vocabulary // 50)
    shared = random.choices(ordinary, k=shape.shared)

    def once(server: Server) -> dict[str, float]:
        own = [random.choices(ordinary, k=shape.prompt) for _ in range(shape.clients)]
        return measure(server, name, [shared + tokens for tokens in own])

    for server in servers:
        complete(server, 16, random.choices(ordinary, k=4))
        if shared:
            once(server)
    pairs = [[once(server) for server in servers] for _ in range(rounds)]
    for figure in pairs[0][0]:
        ours, theirs = ([pair[side][figure] for pair in pairs] for side in (0, 1))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{label}{figure:14}{median(ours):8.1f} against {median(theirs):7.1f} tokens/s:"
            f" {median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2, metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", default="m", help="its name on both servers")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    args = parser.parse_args()
    for name in args.scenarios:
        compare([Server(url, args.model) for url in args.urls], name, args.rounds, args.vocabulary)


if __name__ == "__main__":
    main()
