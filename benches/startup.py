"""The time from the start of `orihon run` to its first token, with the files in the page cache.

The first run has no kernel cached, and fills the cache for the others. Further options go to
`orihon run`.
"""

import argparse
import os
import select
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COLD_BOUND, WARM_BOUND = 15, 3
TIMEOUT = 60


def read_through(path: Path) -> int:
    buffer = bytearray(16 << 20)
    with path.open("rb", buffering=0) as file:
        return sum(iter(lambda: file.readinto(buffer), 0))


def first_token(command: list[str], cache: str) -> float:
    """Infinite if the run fails. Its log goes to stderr."""
    # The driver has a cache of its own.
    environment = os.environ | {"XDG_CACHE_HOME": cache, "CUDA_CACHE_DISABLE": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        spoke = select.select([process.stdout], [], [], TIMEOUT)[0] and process.stdout.read(1)
        seconds = time.perf_counter() - start
        try:
            return seconds if spoke and process.wait(TIMEOUT) == 0 else float("inf")
        except subprocess.TimeoutExpired:
            return float("inf")
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("folder", type=Path, help="gets a random checkpoint, unless it has one")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="llama-3-8b")
    parser.add_argument("--rounds", type=int, default=3, help="runs with the kernels cached")
    args, rest = parser.parse_known_args()
    folder, device, start = args.folder.resolve(), f"--device={args.device}", time.perf_counter()
    if not (folder / "config.json").exists():
        # In a process of its own: an open context would spare Orihon part of the driver's start.
        writer = Path(__file__).with_name("checkpoint.py")
        subprocess.run(
            [sys.executable, writer, folder, f"--shape={args.shape}", device], check=True
        )
    with ThreadPoolExecutor() as pool:
        size = sum(pool.map(read_through, folder.glob("*.safetensors")))
    print(f"{size / 1e9:.2f} GB were ready in {time.perf_counter() - start:.1f} s", flush=True)
    command = [args.orihon, "run", str(folder), "Once upon a time", "--raw", "--max-tokens=1"]
    command += ["--temperature=0", device, *rest]
    held = True
    with tempfile.TemporaryDirectory() as cache:
        for bound in [COLD_BOUND] + [WARM_BOUND] * args.rounds:
            kernels = len(list(Path(cache).rglob("*.cubin")))
            seconds = first_token(command, cache)
            held &= seconds <= bound
            verdict = "ok" if seconds <= bound else "MISSED"
            print(f"{kernels:3} kernels cached:{seconds:6.2f} s of {bound}  {verdict}", flush=True)
    sys.exit(not held)


if __name__ == "__main__":
    main()
