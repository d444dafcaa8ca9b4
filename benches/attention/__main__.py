"""Compares Orihon's attention with other libraries, in one run on one machine.

usage: python3 benches/attention PATH_TO_ORIHON SECTION...

On an H100: dense (cuDNN); backward (PyTorch's flash attention, and cuDNN); paged, decode and latent
(FlashInfer); fp8 (Orihon's own bf16); accuracy (PyTorch's fused attention). On the CPU: cpu
(PyTorch), and accuracy. A ratio above 1 is in Orihon's favour, except in accuracy. It needs
PyTorch, and FlashInfer for the sections that name it.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable

import accuracy
import peers
import torch
from peers import FLASHINFER
from torch.nn.attention import SDPBackend

# A row's name, the peer's seconds, and the least ratio that is wanted.
Rows = Iterable[tuple[str, float, float]]

SECTIONS = ["dense", "backward", "fp8", "accuracy", "cpu", *FLASHINFER]
CPU_ROUNDS = 11
BACKWARD = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def ours(orihon: str, *flags: str) -> dict[str, float]:
    """The seconds of each row that the flags choose."""
    command = [orihon, "bench", "attention", "--json", *flags]
    rows = json.loads(subprocess.check_output(command))["rows"]
    return {row["name"]: row["seconds"] for row in rows}


def compare(own: dict[str, float], rows: Rows, suffix: str = "") -> None:
    ratios = []
    for name, peer, least in rows:
        ratios.append(peer / own[name])
        verdict = "ok" if ratios[-1] >= least else "MISSED"
        times = f"{own[name] * 1e6:10.1f} us against {peer * 1e6:10.1f}"
        judged = f"{ratios[-1]:.3f} times, at least {least}, {verdict}"
        print(f"{name + suffix:38}{times}: {judged}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}")


def compare_on_cpu(orihon: str) -> None:
    """Shows the middle round of several, since a shared processor's speed drifts."""
    name, threads = "f32 causal n=4096 d=128", f"--threads={torch.get_num_threads()}"
    rounds = [
        (ours(orihon, "--device=cpu", threads, "--rows=f32")[name], peers.cpu_seconds())
        for _ in range(CPU_ROUNDS)
    ]
    rounds.sort(key=lambda times: times[1] / times[0])
    print("rounds:", *(f"{peer / own:.2f}" for own, peer in rounds))
    own, peer = rounds[CPU_ROUNDS // 2]
    compare({name: own}, [(name, peer, 1.2)])


def run(orihon: str, section: str) -> None:
    def on_gpu(*rows: str) -> dict[str, float]:
        return ours(orihon, "--device=cuda", f"--rows={','.join(rows)}")

    if section == "accuracy":
        accuracy.compare(orihon)
    elif section == "cpu":
        compare_on_cpu(orihon)
    elif section == "backward":
        own = on_gpu("backward full", "backward causal")
        for peer, backend in BACKWARD.items():
            works_of = peers.backward(backend)
            timed = [(name, peers.seconds(work), least) for name, work, least in works_of]
            compare(own, timed, f", {peer}")
    elif section == "fp8":
        own = on_gpu("fp8", "decode 64x4096", "dense n=16384 d=128")
        rows = [
            ("decode 64x4096 fp8 cache", own["decode 64x4096"], 1.6),
            ("fp8 n=16384 d=128", own["dense n=16384 d=128"], 1.4),
            ("fp8 n=16384 d=128 with quantising", own["dense n=16384 d=128"], 1.0),
        ]
        compare(own, rows)
    else:
        works = peers.dense if section == "dense" else FLASHINFER[section]
        timer = peers.seconds if section in ("dense", "paged") else peers.graph_seconds
        timed = [(name, timer(work), least) for name, work, least in works()]
        compare(on_gpu(*(name for name, _, _ in timed)), timed)


def main(orihon: str, sections: list[str]) -> bool:
    spawn = multiprocessing.get_context("spawn")
    builders = [spawn.Process(target=peers.build, args=(s,)) for s in sections if s in FLASHINFER]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join()
    whole = True
    for section in sections:
        print(f"== {section}", flush=True)
        began = time.perf_counter()
        try:
            run(orihon, section)
        except Exception:  # noqa: BLE001 (the other sections still run)
            traceback.print_exc()
            whole = False
        print(f"[{time.perf_counter() - began:.0f} s]", flush=True)
    return whole


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(SECTIONS):
        sys.exit(__doc__)
    sys.exit(0 if main(sys.argv[1], sys.argv[2:]) else 1)
