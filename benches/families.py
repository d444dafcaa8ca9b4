"""Holds each family to transformers at a release's full width, with few layers and random weights.

The bounds are those of agreement.py. Further options go to `orihon serve`.
"""

import argparse
import json
import random
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from checkpoint import write_tokenizer
from comparison import ask, judge, measure, print_heading
from launch import serve
from transformers import AutoConfig, AutoModelForCausalLM

PUBLISHED = Path(__file__).parent.parent / "fixtures" / "published"
VOCABULARY = 4096
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def layers(*kinds: str) -> dict[str, Any]:
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


# What is changed in each release's config.
CUTS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_hidden_layers": 2, "moe_intermediate_size": 512},
    "qwen3_5_moe": layers(LINEAR, FULL) | {"moe_intermediate_size": 256},
    "gpt_oss": layers(SLIDING, FULL),
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16},
    "gemma4": layers(SLIDING, FULL, SLIDING, FULL)
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_moe": layers(SLIDING, FULL),
    "qwen3_5": layers(LINEAR, LINEAR, FULL),
    "mixtral": {"num_hidden_layers": 1},
    "gemma2": layers(SLIDING, FULL),
    "gemma3": layers(SLIDING, FULL),
    "phi4_mini": {"num_hidden_layers": 2},
    "bloom": {"n_layer": 1},
    "gpt2": {"n_layer": 2},
}
# Of the prompts in each request.
LENGTHS = [[5], [900], [12] * 5, [12] * 60, [300] * 12]


def build(family: str, device: str) -> tuple[Any, Any]:
    """The same weights in f32 and in bf16."""
    fields = json.loads((PUBLISHED / f"{family}.json").read_text())["config"]
    fields = fields.get("text_config", fields) | CUTS[family] | {"vocab_size": VOCABULARY}
    fields |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for key in "quantization_config", "auto_map", "architectures", "torch_dtype", "dtype":
        fields.pop(key, None)
    torch.manual_seed(0)
    with torch.device(device):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        exact = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), **eager).eval()
    narrow = deepcopy(exact)
    # Not the buffers: RoPE's frequencies stay in f32, as they do in a loaded model.
    for wide, rounded in zip(exact.parameters(), narrow.parameters(), strict=True):
        rounded.data = rounded.data.bfloat16()
        wide.copy_(rounded)
    return exact, narrow


def holds(family: str, args: argparse.Namespace, options: list[str]) -> bool:
    exact, narrow = build(family, args.device)
    draws = random.Random(0)
    requests = [[draws.choices(range(3, VOCABULARY), k=n) for n in each] for each in LENGTHS]
    with tempfile.TemporaryDirectory() as folder:
        narrow.save_pretrained(folder)
        write_tokenizer(Path(folder) / "tokenizer.json", VOCABULARY)
        with serve(args.orihon, folder, options, args.timeout) as server:
            samples = [ask(server, prompts) for prompts in requests]
    return judge(family, measure(exact, narrow, samples), args.verbose)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--families", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--memory-limit", default="10GiB", help="of each server")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each server")
    parser.add_argument("--verbose", action="store_true", help="show each part of a family")
    args, rest = parser.parse_known_args()
    rest += [f"--device={args.device}", f"--memory-limit={args.memory_limit}"]
    torch.set_grad_enabled(False)
    # cuDNN's convolutions would take TF32.
    torch.backends.cudnn.enabled = False
    print_heading()
    missed = []
    for family in args.families:
        try:
            missed += [] if holds(family, args, rest) else [family]
        except Exception as error:  # noqa: BLE001 - The other families go on.
            print(f"{family} FAILED: {type(error).__name__}: {error}")
            missed.append(family)
        torch.cuda.empty_cache()
    if missed:
        raise SystemExit(f"missed: {' '.join(missed)}")


if __name__ == "__main__":
    main()
