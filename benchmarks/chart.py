"""The README's chart: each contender's training speed against plain torch."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Results

INK = "#777f89"  # Equally legible on white and near-black pages.
BARS = {
    "compiled": ("fpar, compile=True", "#2f81f7"),
    "fpar": ("fpar, eager", "#8fbcfa"),
    "torch.compile": ("torch.compile", "#9aa3ad"),
    "ddp": ("DDP", "#d98a1f"),
}
LABELS = {
    "tiny-mlp": "Tiny MLP",
    "medium-mlp": "Medium MLP",
    "wide-mlp": "Wide MLP",
    "cnn": "CNN",
    "transformer": "Transformer",
    "distilgpt2": "distilgpt2",
}
STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color"), INK),
    "font.size": 11,
    "svg.hashsalt": "fpar",  # The same results give the same file.
}


@matplotlib.rc_context(STYLE)
def draw(results: Results, path: Path) -> None:
    names = [n for n in LABELS if results.ratio("training", "default", n, "plain", "fpar")]
    if not names:
        raise SystemExit("No training results to draw: run `python -m benchmarks` first.")
    figure = Figure(figsize=(8.5, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.22
    for offset, (contender, (label, color)) in enumerate(BARS.items()):
        speeds = {
            index + (offset - (len(BARS) - 1) / 2) * width: speed
            for index, name in enumerate(names)
            if (speed := results.ratio("training", "default", name, "plain", contender))
        }
        if not speeds:
            continue
        if not all(speed.paired for speed in speeds.values()):
            raise SystemExit(
                f"plain and {contender} were last timed in separate runs, so their ratio is "
                "unreliable: run `python -m benchmarks -s training -g default` first."
            )
        heights = [speed.median for speed in speeds.values()]
        axes.bar(list(speeds), heights, width * 0.92, color=color, label=label)
        for x, speed in speeds.items():
            axes.vlines(x, speed.low, speed.high, INK, linewidth=1.2)
            weight = "bold" if contender == "compiled" else "normal"
            # Inside the bar's foot, where neither a whisker nor the line at 1 can cross it.
            axes.text(x, 0.03, f"{speed.median:.2f}", ha="center", size=7.5, c="k", weight=weight)
    axes.axhline(1, color=INK, linestyle="--", linewidth=1, label="plain torch, all cores")
    axes.set_xticks(range(len(names)), [LABELS[name] for name in names])
    axes.set_yticks([])
    axes.set_ylabel("Training speed (higher is faster)")
    axes.tick_params(length=0, pad=6)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=10)
    figure.savefig(path, transparent=True, metadata={"Date": None})
