"""Builds llama.cpp for this processor, makes GGUF files with it, and sets Orihon beside it.

It needs CMake, and the Python packages of llama.cpp's converter. What it made is kept for the
next run.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import load
import perplexity
from client import Server
from launch import serve, start

WORK = Path(__file__).parent.parent / "target" / "llama.cpp"
THREADS = 2
LIFETIME = 3600
USUAL = ["decode", "prefill", "batch"]
# A model and its type, the scenarios, and their rounds.
LOADS = [
    ("smollm2-135m", "f16", list(load.SCENARIOS), 5),
    ("smollm2-360m", "q8_0", USUAL, 3),
    ("smollm2-360m", "q4_0", USUAL, 3),
    ("random-1b", "q4_k_m", USUAL, 3),
]


def program(source: Path, name: str) -> str:
    path = WORK / "bin" / f"llama-{name}"
    if not path.exists():
        options = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "BUILD_SHARED_LIBS=OFF"]
        options += ["LLAMA_OPENSSL=OFF", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_BUILD_TESTS=OFF"]
        configure = ["cmake", "-S", str(source), "-B", str(WORK), *(f"-D{o}" for o in options)]
        build = ["cmake", "--build", str(WORK), f"-j{os.cpu_count()}", "--target", path.name]
        for command in configure, build:
            subprocess.run(command, check=True, stdout=sys.stderr)
    return str(path)


def checkpoint(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if model != "random-1b":
        name = f"HuggingFaceTB/SmolLM2-{model.split('-')[1].upper()}-Instruct"
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))

    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    # Llama-3.2-1B's layers. SmolLM2's own are too narrow for most K types.
    config = LlamaConfig(
        vocab_size=load.VOCABULARY,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(WORK / model)
    for file in checkpoint("smollm2-135m").glob("tokenizer*.json"):
        shutil.copy(file, WORK / model)
    return WORK / model


def gguf(source: Path, model: str, kind: str) -> str:
    path, draft = WORK / f"{model}-{kind}.gguf", WORK / f"{model}-{kind}.draft"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        if kind == "f16":
            command = [sys.executable, str(source / "convert_hf_to_gguf.py")]
            command += [str(checkpoint(model)), "--outtype=f16", f"--outfile={draft}"]
        else:
            command = [program(source, "quantize"), gguf(source, model, "f16"), str(draft), kind]
        subprocess.run(command, check=True, stdout=sys.stderr)
        draft.rename(path)
    return str(path)


@contextmanager
def peer(source: Path, file: str) -> Iterator[Server]:
    """At the best settings that were found for it."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [program(source, "server"), "--offline", "-m", file, "-a", "m", "-t", str(THREADS)]
    command += ["-np", "16", "-c", "131072", "-no-kvu", "--port", str(port)]
    with start(command, rb"listening on (http://[\d.:]+)\s", LIFETIME) as (url, _):
        yield Server(url, "m")


def speed(orihon: str, source: Path) -> None:
    for model, kind, scenarios, rounds in LOADS:
        file, options = gguf(source, model, kind), ["--device=cpu", f"--threads={THREADS}"]
        with serve(orihon, file, options, LIFETIME) as ours, peer(source, file) as theirs:
            for scenario in scenarios:
                load.compare([ours, theirs], scenario, rounds, label=f"{model}-{kind} ")


def accuracy(orihon: str, source: Path) -> None:
    text = "".join(topics.values())[:60000]
    for kind in "q8_0", "q4_k_m", "q4_0":
        file = gguf(source, "smollm2-360m", kind)
        with serve(orihon, file, ["--device=cpu"], LIFETIME) as server:
            ours = perplexity.measure(server, text)
        (WORK / "text").write_text(text, encoding="utf-8")
        command = [program(source, "perplexity"), "-m", file, "-f", str(WORK / "text")]
        command += ["-c", str(perplexity.CHUNK), "--chunks", str(perplexity.CHUNKS)]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")
        theirs = float(log.split("PPL = ")[-1].split()[0])
        print(f"perplexity of {kind}: {ours:.3f} against {theirs:.3f}, {ours / theirs - 1:+.1%}")


def startup(orihon: str, source: Path) -> None:
    file, seconds, peaks = gguf(source, "random-1b", "q4_k_m"), [], []
    command = [orihon, "run", "--device=cpu", "--raw", "--max-tokens=1", file, "Hello"]
    for _ in range(10):
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"this failed: {' '.join(command)}")
        seconds.append(time.perf_counter() - began)
        peaks.append(usage.ru_maxrss >> 10)
    # The first run fills the page cache.
    warm = seconds[1:]
    print(f"first token after {median(warm):.2f} s ({min(warm):.2f} to {max(warm):.2f})")
    print(f"a peak of {max(peaks)} MiB for a file of {os.path.getsize(file) >> 20}")


def main() -> None:
    trials = {trial.__name__: trial for trial in (speed, accuracy, startup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("source", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("trial", choices=trials)
    args = parser.parse_args()
    trials[args.trial](args.orihon, args.source)


if __name__ == "__main__":
    main()
