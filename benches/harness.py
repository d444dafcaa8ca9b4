"""Scores a model with lm-evaluation-harness, through Orihon and with transformers in f32.

It needs lm-eval[api,hf], and makes its own tasks. Further options go to `orihon serve`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from client import Json
from huggingface_hub import hf_hub_download
from launch import serve
from transformers import AutoTokenizer, PreTrainedTokenizerFast

# Equal scores can be luck, so each choice's log-likelihood has to be this close too.
BOUND = 0.1
CAPITALS = {
    "Australia": "Canberra",
    "Brazil": "Brasilia",
    "Canada": "Ottawa",
    "Egypt": "Cairo",
    "Ghana": "Accra",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Latvia": "Riga",
    "Morocco": "Rabat",
    "Nigeria": "Abuja",
    "Peru": "Lima",
}
METRICS = {"choose": "acc", "generate": "exact_match"}


@dataclass(frozen=True)
class Outcome:
    scores: dict[str, float]
    likelihoods: list[float]
    texts: list[str]


def questions() -> list[Json]:
    """A small model gets some right and some wrong, so that a score can move either way."""
    rng, found = random.Random(0), []
    for country, city in CAPITALS.items():
        others = rng.sample([other for other in CAPITALS.values() if other != city], 3)
        found.append((f"What is the capital of {country}?", [city, *others]))
    for _ in range(12):
        a, b = rng.randint(2, 30), rng.randint(2, 12)
        found.append((f"What is {a} + {b}?", [str(a + b + off) for off in (0, -1, 1, 10)]))
    shots = "Q: What is the capital of Spain?\nA: Madrid\nQ: What is 11 + 4?\nA: 15\n"
    return [
        {"prompt": f"{shots}Q: {text}\nA:", "answer": choices[0], "choices": sorted(choices)}
        for text, choices in found
    ]


def write_tasks(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps(question) + "\n" for question in questions()))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
    }
    own: dict[str, Json] = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices"},
        "generate": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
            "filter_list": [
                {
                    "name": "none",
                    "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
                }
            ],
        },
    }
    for task, name in METRICS.items():
        metric = {"metric": name, "aggregation": "mean", "higher_is_better": True}
        config = {"task": task, **shared, **own[task], "metric_list": [metric]}
        # JSON is YAML.
        (folder / f"{task}.yaml").write_text(json.dumps(config))


def write_tokenizer(model: str, folder: Path) -> None:
    """AutoTokenizer may rebuild a tokenizer by its family, and lose SmolLM2's split of digits."""
    local = Path(model) / "tokenizer.json"
    file = str(local) if local.exists() else hf_hub_download(model, "tokenizer.json")
    end = AutoTokenizer.from_pretrained(model).eos_token
    PreTrainedTokenizerFast(tokenizer_file=file, eos_token=end).save_pretrained(folder)


def evaluate(folder: Path, backend: str, **settings: object) -> Outcome:
    output, settings = folder / backend, settings | {"tokenizer": folder / "tokenizer"}
    command = [sys.executable, "-m", "lm_eval", f"--model={backend}", "--device=cpu"]
    command += ["--model_args", ",".join(f"{key}={value}" for key, value in settings.items())]
    command += [f"--include_path={folder}", f"--tasks={','.join(METRICS)}", "--batch_size=4"]
    command += [f"--output_path={output}", "--log_samples"]
    private = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_DATASETS_OFFLINE": "1"}
    environment = os.environ | private | {"OPENAI_API_KEY": "unused", "no_proxy": "127.0.0.1"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"lm_eval failed with {backend}:\n{ended.stderr[-3000:]}")

    def samples(task: str) -> list[Json]:
        (path,) = output.rglob(f"samples_{task}_*.jsonl")
        return sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])

    (report,) = output.rglob("results_*.json")
    results = json.loads(report.read_text())["results"]
    return Outcome(
        {task: results[task][f"{metric},none"] for task, metric in METRICS.items()},
        [float(pair[0]) for sample in samples("choose") for pair in sample["filtered_resps"]],
        [sample["filtered_resps"][0] for sample in samples("generate")],
    )


def judge(ours: Outcome, theirs: Outcome) -> bool:
    print(f"{'task':10}{'Orihon':>8}{'hf':>8}")
    for task in METRICS:
        print(f"{task:10}{ours.scores[task]:8.3f}{theirs.scores[task]:8.3f}")
    gap = max(abs(a - b) for a, b in zip(ours.likelihoods, theirs.likelihoods, strict=True))
    same = sum(a == b for a, b in zip(ours.texts, theirs.texts, strict=True))
    print(f"Log-likelihoods differ by up to {gap:.4f}, and may by {BOUND}.")
    print(f"{same} of {len(ours.texts)} generated answers are the same.")
    held = ours.scores == theirs.scores and gap <= BOUND
    print("ok" if held else "MISSED")
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("orihon", help="the binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for Orihon's side")
    args, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tasks(folder)
        write_tokenizer(args.model, folder / "tokenizer")
        theirs = evaluate(folder, "hf", pretrained=args.model, dtype="float32")
        with serve(args.orihon, args.model, rest, args.timeout) as server:
            url = f"{server.url}/v1/completions"
            api = {"model": server.model, "base_url": url, "tokenizer_backend": "huggingface"}
            ours = evaluate(folder, "local-completions", **api)
    raise SystemExit(not judge(ours, theirs))


if __name__ == "__main__":
    main()
