"""Times embedding 1,000 sentences beside sentence-transformers, in alternating rounds.

usage: embedding.py ORIHON [MODEL]
"""

import array
import base64
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from launch import serve
from sentence_transformers import SentenceTransformer

THREADS = 2
ROUNDS = 5
COUNT = 1000

Vectors = list[list[float]]


def sentences() -> list[str]:
    """From Python's own manual, of 3 to 60 words."""
    text = " ".join(" ".join(topics.values()).split())
    found = dict.fromkeys(re.split(r"(?<=[.?!]) (?=[A-Z])", text))
    return [sentence for sentence in found if 3 <= len(sentence.split()) <= 60][:COUNT]


def timed(work: Callable[[], Vectors]) -> tuple[float, Vectors]:
    time.sleep(0.5)  # Until the other side's threads have stopped spinning.
    start = time.perf_counter()
    vectors = work()
    return time.perf_counter() - start, vectors


def main(orihon: str, model: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    texts = sentences()
    torch.set_num_threads(THREADS)
    peer = SentenceTransformer(model, device="cpu")
    with serve(orihon, model, ["--device=cpu", f"--threads={THREADS}"], lifetime=1800) as server:

        def ours() -> Vectors:
            reply = server.post(
                "/v1/embeddings", input=texts, encoding_format="base64", truncate_prompt_tokens=-1
            )
            return [list(array.array("f", base64.b64decode(e["embedding"]))) for e in reply["data"]]

        def theirs() -> Vectors:
            vectors: Vectors = peer.encode(texts).tolist()
            return vectors

        pairs = zip(ours(), theirs(), strict=True)
        cosine = min(math.fsum(x * y for x, y in zip(a, b, strict=True)) for a, b in pairs)
        rounds = [(timed(ours)[0], timed(theirs)[0]) for _ in range(ROUNDS)]
    lengths = [len(ids) for ids in peer.tokenizer(texts, truncation=True)["input_ids"]]
    ratios = [other / own for own, other in rounds]
    own, other = (statistics.median(times) for times in zip(*rounds, strict=True))
    sizes = f"{min(lengths)} to {max(lengths)} tokens"
    print(f"{len(texts)} sentences of {sizes}; the lowest cosine is {cosine:.6f}")
    print(
        f"embeddings  {own:.2f} s against {other:.2f}:"
        f" {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
