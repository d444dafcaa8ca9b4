"""Compares Orihon's logprobs with transformers in f32, by the yardstick of transformers in bf16."""

from dataclasses import dataclass
from typing import Any

import torch
from client import Server
from torch import Tensor

BOUND = 2
GENERATED_ALONE, GENERATED_TOGETHER = 32, 8
# The reference reads a prompt in pieces, which keeps its scores and logits small.
PIECE = 2048


@dataclass(frozen=True)
class Sample:
    """The answers to one request, with an item for each logprob that Orihon listed."""

    label: str
    sequences: Tensor
    # Each item's sequence, the position that predicts it, and its token.
    places: Tensor
    logprobs: Tensor
    generated: Tensor


def ask(server: Server, prompts: list[list[int]]) -> Sample:
    count = GENERATED_ALONE if len(prompts) == 1 else GENERATED_TOGETHER
    reply = server.post(
        "/v1/completions",
        prompt=prompts,
        max_tokens=count,
        echo=True,
        logprobs=3,
        temperature=1,
        seed=0,
        ignore_eos=True,
        return_tokens_as_token_ids=True,
    )
    longest = max(map(len, prompts))
    sequences, items = [], []
    for row, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        tokens = [int(name.removeprefix("token_id:")) for name in choice["logprobs"]["tokens"]]
        if tokens[:-count] != prompt:
            raise ValueError(f"the answer is not its prompt and {count} tokens")
        # No earlier position sees the padding.
        sequences.append(tokens + [0] * (longest - len(prompt)))
        for at, listed in enumerate(choice["logprobs"]["top_logprobs"][1:]):
            for name, logprob in listed.items():
                token = int(name.removeprefix("token_id:"))
                items.append((row, at, token, logprob, at >= len(prompt)))
    table = torch.tensor(items, dtype=torch.float64).T
    label = f"{longest} tokens" if len(prompts) == 1 else f"{len(prompts)} at once"
    return Sample(label, torch.tensor(sequences), table[:3].long(), table[3], table[4].bool())


def logprobs(model: Any, sample: Sample) -> Tensor:
    rows, positions, tokens = sample.places.to(model.device)
    found, cache = torch.zeros(len(rows), device=model.device), None
    for index, piece in enumerate(sample.sequences.to(model.device).split(PIECE, dim=1)):
        output = model(piece, past_key_values=cache, use_cache=True)
        cache, here = output.past_key_values, positions // PIECE == index
        table = output.logits.log_softmax(-1, dtype=torch.float32)
        found[here] = table[rows[here], positions[here] % PIECE, tokens[here]]
    return found.cpu()


def measure(exact: Any, narrow: Any, samples: list[Sample]) -> dict[str, tuple[Tensor, Tensor]]:
    """Orihon's errors and the yardstick's, for each part of each sample."""
    errors: dict[str, tuple[Tensor, Tensor]] = {}
    for sample in samples:
        wanted = logprobs(exact, sample)
        ours, theirs = (sample.logprobs - wanted).abs(), (logprobs(narrow, sample) - wanted).abs()
        parts = {"prompt": ~sample.generated, "decode": sample.generated}
        # On a few tokens alone, a ratio of errors is mostly chance.
        if parts["prompt"].sum() < parts["decode"].sum():
            parts = {"both": parts["prompt"] | parts["decode"]}
        errors |= {f"{sample.label}, {k}": (ours[part], theirs[part]) for k, part in parts.items()}
    return errors


def print_heading() -> None:
    print(f"{'':22}{'mean error':>23}{'worst error':>23}  highest mean")
    print(f"{'case':22}{'   Orihon    bf16 ratio' * 2}     of a part", flush=True)


def judge(case: str, errors: dict[str, tuple[Tensor, Tensor]], verbose: bool) -> bool:
    """The mean of each part has to hold too, or the longest prompt would drown the others. The
    worst of a small part is too much a matter of chance."""

    def columns(ours: Tensor, theirs: Tensor) -> str:
        pairs = [(ours.mean(), theirs.mean()), (ours.max(), theirs.max())]
        return "".join(f"{a:9.4f}{b:8.4f}{a / b:6.2f}" for a, b in pairs)

    highest = max(a.mean() / b.mean() for a, b in errors.values())
    ours, theirs = (torch.cat(side) for side in zip(*errors.values(), strict=True))
    held = bool(highest <= BOUND and ours.max() <= BOUND * theirs.max())
    print(f"{case:22}{columns(ours, theirs)}{highest:14.2f}  {'ok' if held else 'MISSED'}")
    if verbose or not held:
        for label, pair in errors.items():
            print(f"  {label:20}{columns(*pair)}")
    return held
