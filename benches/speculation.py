"""The decode rate of `orihon run` with and without --speculate, on a copy and on free prose.

Runs alternate, and the answers have to be the same. Further options go to `orihon run`.
"""

import argparse
import re
import subprocess
from statistics import median

PASSAGE = (
    "The ferry left the north quay at six, before the fog had lifted from the estuary. Its pilot, "
    "a retired surveyor named Ilse Brandt, steered by the bell of the old chapel and by the smell "
    "of the tannery. She carried forty crates of pears, two goats, and a sealed letter for the "
    "keeper of the lighthouse. Halfway across, the engine coughed and fell silent. Nobody spoke. "
    "The current turned the boat slowly towards the sandbanks, where three wrecks already lay, "
    "and the goats began to eat the pears."
)
PROMPTS = {
    "copy": f"Repeat the following passage exactly, word for word.\n\n{PASSAGE}",
    "prose": "Write a story about a gardener who finds an old key.",
}


def run(command: list[str]) -> tuple[str, float]:
    """The answer, and its tokens per second after the first."""
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    rate = re.search(r"at ([\d.]+) tokens/s", ended.stderr)
    if ended.returncode or not rate:
        raise SystemExit(ended.stderr)
    return ended.stdout, float(rate[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("model")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--rounds", type=int, default=5)
    args, rest = parser.parse_known_args()
    print("prompt    plain  speculating  ratio  range")
    for name, prompt in PROMPTS.items():
        command = [args.orihon, "run", args.model, prompt, "--max-tokens=160", *rest]
        rates = []
        for seed in range(args.rounds):
            expected, plain = run([*command, f"--seed={seed}"])
            answer, fast = run([*command, f"--seed={seed}", f"--speculate={args.speculate}"])
            if answer != expected:
                raise SystemExit(f"the answers to {name} differ with seed {seed}")
            rates.append((plain, fast, fast / plain))
        plains, fasts, ratios = zip(*rates, strict=True)
        print(
            f"{name:8}{median(plains):7.1f}{median(fasts):13.1f}{median(ratios):7.2f}"
            f"  {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
