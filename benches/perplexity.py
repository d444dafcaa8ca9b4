"""A served model's perplexity on a text, over the tokens that `llama-perplexity` scores.

That is the second half of each chunk, for a tokenizer that adds no start token.
"""

import math
from statistics import fmean

from client import Server

CHUNK, CHUNKS = 512, 8


def measure(server: Server, text: str) -> float:
    tokens = server.post("/tokenize", prompt=text)["tokens"]
    if len(tokens) < CHUNKS * CHUNK:
        raise SystemExit(f"the text has only {len(tokens)} tokens")
    chunks = [tokens[index * CHUNK :][:CHUNK] for index in range(CHUNKS)]
    reply = server.post("/v1/completions", prompt=chunks, max_tokens=0, echo=True, logprobs=0)
    scores = [choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 :] for choice in reply["choices"]]
    return math.exp(-fmean(score for chunk in scores for score in chunk))
