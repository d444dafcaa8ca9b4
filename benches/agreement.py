"""Holds Orihon's logprobs on random checkpoints to those of transformers in f32.

The mean and the worst error may each be twice that of transformers in bf16, on the same tokens and
the same dequantised weights. Where Orihon's products round their input, so does that yardstick.
The GGUF cases need the `gguf` package. Further options go to `orihon serve`.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import torch
from checkpoint import SHAPES, Shape, write
from comparison import Sample, ask, judge, measure, print_heading
from launch import serve
from schemes import BLOCK_FIELDS, Folder, Gguf, awq, fp8, gptq
from torch import Tensor

USUAL: dict[str, Folder | Gguf] = {
    "bf16": Folder(),
    "deterministic": Folder(),
    "fp8-tensor": fp8("tensor"),
    "fp8-channel": fp8("channel"),
    "fp8-block": fp8("block"),
    "awq": awq(128),
    "gptq-4": gptq(4, 128, sym=True),
    "gptq-4-desc-act": gptq(4, 128, sym=False, desc_act=True),
    "gptq-8": gptq(8, 128, sym=True),
    **{kind: Gguf(kind) for kind in ["q8_0", "q4_0", "q4_k", "q6_k"]},
}
CASES = {
    **USUAL,
    "gptq-4-zeros": gptq(4, 32, sym=False),
    "gptq-8-zeros": gptq(8, 128, sym=False),
    **{kind: Gguf(kind) for kind in BLOCK_FIELDS},
}


def to_fp8(values: Tensor) -> Tensor:
    scales = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((values / scales).to(torch.float8_e4m3fn).float() * scales).to(values.dtype)


def to_bytes(values: Tensor) -> Tensor:
    runs = values.float().unflatten(-1, (-1, 32))
    scales = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((runs / scales).round() * scales).flatten(-2).to(values.dtype)


def input_rounding(case: str, device: str) -> Callable[[Tensor], Tensor] | None:
    if case.startswith("fp8"):
        return None if device == "cpu" else to_fp8
    return to_bytes if device == "cpu" and CASES[case] != Folder() else None


class Reference:
    def __init__(self, shape: Shape, device: str) -> None:
        # The import takes seconds, in which the servers can work.
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.set_float32_matmul_precision("highest")
        # cuDNN would compile a kernel for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.shape, self.device = shape, device
        self.rounding: Callable[[Tensor], Tensor] | None = None
        with torch.device(device):
            self.exact = LlamaForCausalLM(LlamaConfig(**shape.config())).eval()
            self.narrow = LlamaForCausalLM(LlamaConfig(**shape.config())).eval()
        # Not the buffers: RoPE's frequencies stay in f32, as they do in a loaded model.
        for parameter in self.narrow.parameters():
            parameter.data = parameter.data.bfloat16()
        for name, module in self.narrow.named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(
                    lambda _, inputs: self.rounding(inputs[0]) if self.rounding else None
                )

    def load(self, case: str) -> None:
        self.rounding = input_rounding(case, self.device)
        for name, size in self.shape.modules().items():
            values = CASES[case].values(name, size, self.device)
            for model in self.exact, self.narrow:
                model.get_parameter(f"{name}.weight").copy_(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(USUAL))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--lengths", nargs="+", type=int, default=[5, 100, 1000, 8000])
    parser.add_argument("--batches", nargs="*", type=int, default=[3, 12, 28, 60, 150])
    parser.add_argument("--jobs", type=int, default=5, help="servers at a time")
    parser.add_argument("--memory-limit", default="8GiB", help="of each server")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each server")
    parser.add_argument(
        "--verbose", action="store_true", help="show the parts of a case that holds"
    )
    args, rest = parser.parse_known_args()
    shape, start = replace(SHAPES[args.shape], layers=args.layers), time.monotonic()
    rest += [f"--device={args.device}", f"--memory-limit={args.memory_limit}"]
    draws = random.Random(0)
    lengths = [[n] for n in args.lengths] + [draws.choices(range(8, 20), k=n) for n in args.batches]
    requests = [[draws.choices(range(shape.vocabulary), k=n) for n in each] for each in lengths]

    def collect(case: str, shared: Path) -> list[Sample]:
        with tempfile.TemporaryDirectory() as folder:
            model, *options = CASES[case].write(Path(folder), shape, args.device, shared)
            options += ["--deterministic"] * (case == "deterministic") + rest
            with serve(args.orihon, model, options, args.timeout) as server:
                return [ask(server, prompts) for prompts in requests]

    print_heading()
    # Each call into torch has to win the interpreter back from the other threads.
    sys.setswitchinterval(1e-4)
    held = set()
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(args.jobs) as pool:
        write(Path(shared), replace(shape, layers=0), args.device)
        jobs = {pool.submit(collect, case, Path(shared)): case for case in args.cases}
        torch.set_grad_enabled(False)
        reference = Reference(shape, args.device)
        for job in as_completed(jobs):
            case = jobs[job]
            try:
                samples = job.result()
                reference.load(case)
                errors = measure(reference.exact, reference.narrow, samples)
                if judge(case, errors, args.verbose):
                    held.add(case)
            except Exception as error:  # noqa: BLE001 - The other cases go on.
                print(f"{case} FAILED: {type(error).__name__}: {error}")
            sys.stdout.flush()
    missed = [case for case in args.cases if case not in held]
    print(f"{len(held)} cases held, in {time.monotonic() - start:.0f} s", flush=True)
    if missed:
        raise SystemExit(f"missed: {' '.join(missed)}")


if __name__ == "__main__":
    main()
