"""Measures again all that docs/benchmarks.md holds for the CPU or for an H100, and draws the chart.

Each part is some commands, which are shown as they run. A part that fails does not end the others.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart

ROOT = Path(__file__).parent.parent
# How the scripts beside this one print a row that has a peer.
RATIO = re.compile(r"(\S.*?)  .*: (\d+\.\d+) times")

LLAMA = "{orihon} bench model random:llama-3-8b"
SINGLE = "--rows decode,prefill --prefill-tokens 4096 --rounds 3"
STREAMS = "--rows batch-decode --streams 64 --prompt-tokens 1024 --rounds 3"
REQUESTS = "--rows batch --streams 2000 --prompt-tokens 128 --rounds 1"
ON_WGPU = "--device wgpu --rows decode,prefill --prefill-tokens 512 --rounds 3"
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct".format
BURN = "cargo bench --manifest-path adapters/burn/Cargo.toml --bench step"


def script(name: str, *arguments: str) -> str:
    return " ".join(["{python}", f"benches/{name}", "{orihon}", *arguments])


PARTS = {
    "cpu": {
        "llama.cpp": [script("llama_cpp.py", "{llama_cpp}", "speed")],
        "startup": [script("llama_cpp.py", "{llama_cpp}", "startup")],
        "perplexity": [script("llama_cpp.py", "{llama_cpp}", "accuracy")],
        "bandwidth": [
            "cargo bench --bench bandwidth -- 256",
            "cargo bench --bench bandwidth",
            f"{LLAMA} --quantize q4_k --device cpu --rows decode --output-tokens 32",
        ],
        "embeddings": [script("embedding.py")],
        "speculation": [script("speculation.py", SMOL("360M"), "--device cpu")],
        "schemas": [
            script("structured.py", "--model", SMOL("135M"), "--streams 1 8 --device cpu"),
        ],
        "workers": [
            script("cluster.py", "speed"),
            "unshare -rn " + script("cluster.py", "failover"),
        ],
        "attention": [script("attention", "cpu")],
        "burn": [f"{BURN} -- cpu"],
        "soak": [script("soak.py", "--device cpu --threads 1")],
    },
    "gpu": {
        "engine": [f"{LLAMA} {rows}" for rows in (SINGLE, STREAMS, REQUESTS)],
        "deterministic": [f"{LLAMA} {r} --deterministic" for r in (SINGLE, STREAMS, REQUESTS)],
        "quantised": [
            f"{LLAMA} {SINGLE} --quantize fp8",
            f"{LLAMA} {REQUESTS} --quantize fp8",
            f"{LLAMA} {SINGLE} --quantize q4_k",
        ],
        "http": [script("streaming.py")],
        "startup": [script("startup.py", "{scratch}/bf16")],
        "others": [
            f"{{orihon}} bench model random:{model} {SINGLE}"
            for model in ("qwen3-30b-a3b", "qwen3-30b-a3b --quantize q4_k", "qwen3.5-9b")
        ],
        "agreement": [script("agreement.py"), script("families.py")],
        "memory": [
            "{orihon} bench memory --rows pages,elastic,bursts",
            "{orihon} bench memory --rows wake --models 6 --host-memory 100GiB --rounds 1",
        ],
        "attention": [script("attention", "dense paged decode latent fp8 accuracy")],
        "backward": [script("attention", "backward"), "{orihon} bench attention --rows backward"],
        "schemas": [script("structured.py", "--rounds 3")],
        "wgpu": [
            "{python} benches/checkpoint.py {scratch}/f16 --f16",
            f"{{orihon}} bench model {{scratch}}/f16 {ON_WGPU}",
            f"{LLAMA} --quantize q4_k {ON_WGPU}",
            f"{LLAMA} --quantize fp8 {ON_WGPU}",
            f"env ORIHON_NO_COOPERATIVE_MATRICES=1 {LLAMA} {ON_WGPU}",
        ],
        # In bf16, the product that Burn's tuning chooses can fail to launch.
        "burn": [f"{BURN} --features cuda -- cuda f32"],
    },
}


def run(command: list[str], ratios: dict[str, float]) -> bool:
    print("$", shlex.join(command), flush=True)
    try:
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                print(line, end="", flush=True)
                if row := RATIO.match(line):
                    ratios[row[1]] = float(row[2])
    except FileNotFoundError as error:
        print(error)
        return False
    return process.returncode == 0


def main() -> None:
    listed = "; ".join(f"{device}: {', '.join(parts)}" for device, parts in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orihon", type=Path, help="the binary")
    parser.add_argument("device", choices=PARTS)
    parser.add_argument("parts", nargs="*", help=f"all, if none is named ({listed})")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout of it, for the CPU")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS[args.device]):
        parser.error(f"the {args.device} has no part {', '.join(unknown)}")
    parts = {name: PARTS[args.device][name] for name in args.parts or PARTS[args.device]}
    if "{llama_cpp}" in str(parts) and not args.llama_cpp:
        parser.error("these parts need --llama-cpp")

    places = {"python": sys.executable, "orihon": args.orihon.resolve()}
    places["llama_cpp"] = args.llama_cpp and args.llama_cpp.resolve()
    failed = []
    for name, lines in parts.items():
        print(f"\n## {name}")
        began = time.monotonic()
        ratios: dict[str, float] = {}
        with tempfile.TemporaryDirectory() as scratch:
            for line in lines:
                if not run([w.format(**places, scratch=scratch) for w in line.split()], ratios):
                    failed.append(name)
        print(f"[{time.monotonic() - began:.0f} s]")
        # At once, so that a run which is cut short keeps them.
        if ratios:
            chart.update(ratios)
    sys.exit(f"these failed: {', '.join(dict.fromkeys(failed))}" if failed else None)


if __name__ == "__main__":
    main()
