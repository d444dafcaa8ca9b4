"""Draws docs/chart.svg from the ratios in docs/chart.json, with a dot for each measured row."""

import json
import re
from pathlib import Path

DATA = Path(__file__).parent.parent / "docs" / "chart.json"
AHEAD, BEHIND = "#1f6fb2", "#d1402f"
# Each line of the chart, and the rows that it has.
LINES = {
    "CPU, one stream: llama.cpp": r"(smollm2|random).* (long-)?decode",
    "CPU, a prompt: llama.cpp": r"(smollm2|random).* (long-)?prefill",
    "CPU, 16 streams: llama.cpp": r"(smollm2|random).* (batch|shared-prefix)",
    "CPU, embeddings: sentence-transformers": r"embeddings",
    "CPU, attention: PyTorch": r"f32 causal.*",
    "H100, dense attention: cuDNN": r"dense .*",
    "H100, paged prefill: FlashInfer": r"paged .*",
    "H100, decode attention: FlashInfer": r"decode \w+|latent .*",
    "H100, backward: PyTorch's flash attention": r"backward .*, flash",
    "H100, backward: cuDNN": r"backward .*, cuDNN",
}


def update(measured: dict[str, float]) -> None:
    """Rows that were not measured keep their ratios."""
    ratios = json.loads(DATA.read_text()) | measured
    shown = {row: ratios[row] for row in ratios if re.fullmatch("|".join(LINES.values()), row)}
    DATA.write_text(json.dumps(shown, indent=1) + "\n")
    draw(shown)


def draw(ratios: dict[str, float]) -> None:
    from matplotlib import pyplot

    # Text stays text, and the same ratios give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
    for line, rows in enumerate(LINES.values()):
        own = [ratio for row, ratio in ratios.items() if re.fullmatch(rows, row)]
        colours = [AHEAD if ratio >= 1 else BEHIND for ratio in own]
        axes.scatter(own, [line] * len(own), c=colours, alpha=0.7, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.8, 1, 1.25, 1.5, 2, 3, 4, 5]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(LINES)), list(LINES))
    axes.set_xlabel("Orihon's speed over the peer's. Each dot is one workload; red is slower.")
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.grid(color="#e4e4e4")
    figure.savefig(DATA.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    update({})
