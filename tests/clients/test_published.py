"""Describes real releases at their full size, from sparse files that hold only a header."""

import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest

Tensors = dict[str, tuple[str, list[int]]]

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASES = sorted(path.stem for path in (FIXTURES / "published").glob("*.json"))
BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}
UNITS = {"million": (1e6, 0.1), "billion": (1e9, 0.01)}
NOT_COUNTED = re.compile(
    r"""
    vision | visual | audio | multi_modal       # Other senses
    | ^mtp\.                                    # Qwen3.5's drafts
    | ^cls\. | pooler | ^lm_head\.dense         # An encoder's heads from its training
    | bias$ | _scales$ | _scale_inv$ | conv1d   # Several axes, but no matrix
    """,
    re.VERBOSE,
)


def expand(pattern: str) -> list[str]:
    """`a.{0-1,3}` stands for `a.0`, `a.1` and `a.3`."""
    if not (parts := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", pattern)):
        return [pattern]
    runs, endings = [run.split("-") for run in parts[2].split(",")], expand(parts[3])
    numbers = [number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
    return [f"{parts[1]}{number}{ending}" for number in numbers for ending in endings]


def read(release: str) -> tuple[dict[str, Any], Tensors]:
    fixture = json.loads((FIXTURES / "published" / f"{release}.json").read_text())
    patterns = fixture["tensors"].items()
    return fixture["config"], {name: own for pattern, own in patterns for name in expand(pattern)}


def info(folder: Path, config: object, tensors: Tensors) -> subprocess.CompletedProcess[str]:
    binary = os.environ.get("ORIHON") or pytest.exit("set ORIHON to the orihon binary", 2)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(FIXTURES / "llama" / name, folder)
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header, weights = json.dumps(entries).encode(), folder / "model.safetensors"
    try:
        weights.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(weights, 8 + len(header) + end)
        command = [binary, "info", str(folder)]
        return subprocess.run(command, check=False, capture_output=True, text=True, timeout=120)
    finally:
        # pytest keeps the folder, and whatever copied it might fill in the holes.
        weights.unlink()


def parameters(text: dict[str, Any], tensors: Tensors) -> int:
    """The values in the matrices that the language model uses."""
    layers, sharing = text.get("num_hidden_layers", 0), text.get("num_kv_shared_layers", 0)
    unused = [f".layers.{layers}."] if text.get("num_nextn_predict_layers") else []
    for layer in range(layers - sharing, layers):
        unused += [f".layers.{layer}.self_attn.{part}_proj." for part in "kv"]
    return sum(
        math.prod(shape) * (2 if name.endswith("_blocks") else 1)
        for name, (_, shape) in tensors.items()
        if len(shape) > 1 and not NOT_COUNTED.search(name)
        if not any(part in name for part in unused)
    )


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_loads_with_nothing_left_over(release: str, tmp_path: Path) -> None:
    config, tensors = read(release)
    result = info(tmp_path, config, tensors)
    assert result.returncode == 0, result.stderr
    rows = dict(re.findall(r"^(\S+) {2,}(.*)$", result.stdout, re.MULTILINE))
    text = config.get("text_config", config)
    layers = text.get("num_hidden_layers") or text["n_layer"]
    assert rows["Family"] == f"{text['model_type']}, {layers} layers"
    number, word = rows["Parameters"].split()
    unit, step = UNITS[word]
    assert float(number) == pytest.approx(parameters(text, tensors) / unit, abs=step / 2)


def test_an_extra_tensor_is_refused(tmp_path: Path) -> None:
    config, tensors = read("gemma3")
    extra = "language_model.model.layers.3.self_attn.sinks"
    result = info(tmp_path, config, tensors | {extra: ("BF16", [8])})
    assert result.returncode != 0
    assert f"tensor {extra} has no place in the model" in result.stderr
