"""Decode speed under a JSON schema, as a share of the speed without one.

Prompts are a few tokens. Their prefill and the schema's compilation count as decoding.
Further options go to `orihon serve`.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from client import Json, Server
from launch import serve

BOUND = 0.95
PROMPT = "The orders, as JSON:\n"
# Random weights would never leave a string or a number that had no bound.
FIELDS: Json = {
    "customer": {"type": "string", "maxLength": 24},
    "status": {"enum": ["open", "paid", "shipped", "returned"]},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 500},
    "price": {"type": "number", "minimum": 0, "maximum": 10000, "multipleOf": 0.01},
    "gift": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 80},
}
ORDER = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


def rate(server: Server, streams: int, tokens: int, seed: int, constrained: bool) -> float:
    # Each order takes a token for each field at least, so the list cannot end in time.
    schema = {"type": "array", "items": ORDER, "minItems": tokens // len(FIELDS) + 1}
    side: Json = {"structured_outputs": {"json": schema}} if constrained else {"ignore_eos": True}
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}

    def generate(stream: int) -> int:
        work = {"prompt": PROMPT, "max_tokens": tokens, "seed": seed * streams + stream}
        reply = server.post("/v1/completions", **work, **sampling, **side)
        text = reply["choices"][0]["text"]
        if constrained and not "".join(text.split()).startswith('[{"customer":'):
            raise ValueError(f"an answer strays from the schema: {text[:80]!r}")
        return int(reply["usage"]["completion_tokens"])

    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        counts = list(pool.map(generate, range(streams)))
        seconds = time.perf_counter() - start
    if set(counts) != {tokens}:
        raise ValueError(f"an answer has {min(counts)} tokens of {tokens}")
    return sum(counts) / seconds


def compare(server: Server, streams: int, tokens: int, rounds: int) -> bool:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for seed in range(rounds + 1):
        # Each side goes first in turn, so that a drift in the machine's speed favours neither.
        for constrained in (False, True) if seed % 2 else (True, False):
            rates[constrained].append(rate(server, streams, tokens, seed, constrained))
    # The first round only warms up.
    free, bound = rates[False][1:], rates[True][1:]
    ratios = [schema / plain for schema, plain in zip(bound, free, strict=True)]
    held = median(ratios) >= BOUND
    print(
        f"{streams:7}{median(free):10.1f}{median(bound):10.1f}{median(ratios):8.3f}"
        f"  {min(ratios):.3f} to {max(ratios):.3f}  {'ok' if held else 'MISSED'}",
        flush=True,
    )
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--model", default="random:llama-3-8b")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for the whole run")
    args, rest = parser.parse_known_args()
    with serve(args.orihon, args.model, rest, args.timeout) as server:
        print(f"Median tokens/s of {args.rounds} rounds. The ratio has to reach {BOUND}.")
        print(f"{'streams':>7}{'plain':>10}{'schema':>10}{'ratio':>8}  range", flush=True)
        held = [compare(server, n, args.output_tokens, args.rounds) for n in args.streams]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
