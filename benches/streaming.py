"""Output tokens per second to many streaming clients, as a share of the engine's own rate.

Further options go to both `orihon bench model` and `orihon serve`.
"""

import argparse
import json
import random
import selectors
import socket
import subprocess
import time
from contextlib import ExitStack
from statistics import median
from urllib.parse import urlsplit

from client import Server
from launch import serve

BOUND = 0.9


def request(server: Server, prompt: list[int], output: int) -> bytes:
    """It samples as `orihon bench model` does, whatever the checkpoint recommends."""
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    work = {"model": server.model, "prompt": prompt, "max_tokens": output, "ignore_eos": True}
    body = json.dumps(work | sampling | {"stream": True, "stream_options": {"include_usage": True}})
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {urlsplit(server.url).netloc}\r\n"
        f"Connection: close\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def exchange(server: Server, requests: list[bytes]) -> tuple[list[bytearray], float, float]:
    """The replies, the wall time, and this client's CPU time.

    It only gathers bytes, and gets more with each read if it falls behind, so it sets no limit.
    """
    url, replies = urlsplit(server.url), [bytearray() for _ in requests]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        address = url.hostname, url.port or 80
        links = [stack.enter_context(socket.create_connection(address)) for _ in requests]
        for link, reply in zip(links, replies, strict=True):
            selector.register(link, selectors.EVENT_READ, (link, reply))
        start, used = time.perf_counter(), time.process_time()
        for link, text in zip(links, requests, strict=True):
            link.sendall(text)
        while selector.get_map():
            for key, _ in selector.select():
                link, reply = key.data
                if data := link.recv(1 << 16):
                    reply.extend(data)
                else:
                    selector.unregister(link)
        return replies, time.perf_counter() - start, time.process_time() - used


def received(reply: bytearray, output: int) -> tuple[int, int]:
    """The tokens of a whole stream, and the events that brought their text."""
    # No event spans two chunks, so the chunks' framing is only lines to skip.
    events = [json.loads(line[6:]) for line in reply.split(b"\n") if line.startswith(b"data: {")]
    usage = events[-1].get("usage", {}) if events else {}
    if usage.get("completion_tokens") != output or b"data: [DONE]" not in reply:
        raise ValueError(f"a stream fell short, and ends with {bytes(reply[-300:])!r}")
    if usage["prompt_tokens_details"]["cached_tokens"]:
        raise ValueError("a prompt came from the prefix cache")
    texts = [choice["text"] for event in events for choice in event["choices"] if choice["text"]]
    # Parts of a character share an event, but each token has to bring at least a byte.
    return min(output, len("".join(texts).encode())), len(texts)


def engine_rate(args: argparse.Namespace, options: list[str]) -> float:
    command = [args.orihon, "bench", "model", args.model, "--rows=batch", "--json", *options]
    for name in "streams", "prompt_tokens", "output_tokens", "rounds":
        command.append(f"--{name.replace('_', '-')}={getattr(args, name)}")
    ended = subprocess.run(command, stdout=subprocess.PIPE, timeout=args.timeout, check=True)
    return float(json.loads(ended.stdout)["rows"][0]["tokens_per_second"]["median"])


def http_rate(args: argparse.Namespace, options: list[str]) -> float:
    rates, ids, output = [], range(args.vocabulary), args.output_tokens
    with serve(args.orihon, args.model, options, args.timeout) as server:
        for label in ["warm-up"] + ["round"] * args.rounds:
            prompts = [random.choices(ids, k=args.prompt_tokens) for _ in range(args.streams)]
            replies, seconds, used = exchange(server, [request(server, p, output) for p in prompts])
            tokens, events = map(sum, zip(*(received(r, output) for r in replies), strict=True))
            rates.append(tokens / seconds)
            print(
                f"{label:8}{rates[-1]:9.1f} tokens/s: {tokens} tokens in {events} events,"
                f" with {used / seconds:.0%} of a core for the client",
                flush=True,
            )
    return median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--model", default="random:llama-3-8b")
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each side")
    args, rest = parser.parse_known_args()
    rates = {}
    for side, measure in {"engine": engine_rate, "HTTP": http_rate}.items():
        try:
            rates[side] = measure(args, rest)
            print(f"{side:8}{rates[side]:9.1f} tokens/s", flush=True)
        except (RuntimeError, subprocess.SubprocessError) as error:
            print(f"{side} FAILED: {error}", flush=True)
    if len(rates) < 2:
        raise SystemExit(1)
    ratio = rates["HTTP"] / rates["engine"]
    print(f"ratio   {ratio:9.3f}, at least {BOUND}  {'ok' if ratio >= BOUND else 'MISSED'}")
    raise SystemExit(ratio < BOUND)


if __name__ == "__main__":
    main()
