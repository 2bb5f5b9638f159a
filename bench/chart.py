"""One chart of the comparison with the peers."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from bench.harness import Results
from bench.tools import TOOLS, Casckpt
from bench.workloads import ADAMW_FP32, WEIGHTS_BF16

ROWS = ((ADAMW_FP32.name, "last=2"), (ADAMW_FP32.name, "all"), (WEIGHTS_BF16.name, "all"))
COLUMNS = {
    "blocked": "Training blocked (s)",
    "durable": "Until durable (s)",
    "load": "Load (s)",
    "held": "Bytes held, of plain",
}
OURS, THEIRS = "#1f6feb", "#afb8c1"


def draw(peers: Results, path: Path) -> None:
    """Medians as bars, with the lowest and highest sample as whiskers."""
    rows = [(workload, policy) for workload, policy in ROWS if policy in peers["races"].get(workload, {})]
    if not rows:
        raise ValueError("the chart needs the results for adamw-fp32 or weights-bf16")
    figure = Figure(figsize=(11, 2.7 * len(rows)), layout="constrained")
    panels = figure.subfigures(len(rows), squeeze=False)[:, 0]
    for panel, (workload, policy) in zip(panels, rows, strict=True):
        race = peers["races"][workload][policy]
        names = [name for name in reversed(TOOLS) if "held" in race["tools"].get(name, {})]
        panel.suptitle(f"{workload}, {race['saves']} saves, keeping {policy} (shorter is better)", weight="bold")
        for axes, (measure, title) in zip(panel.subplots(1, len(COLUMNS), sharey=True), COLUMNS.items(), strict=True):
            series = [race["tools"][name][measure] for name in names]
            if measure == "held":
                series = [[samples[-1] / race["plain"]] for samples in series]
            below = [median(samples) - min(samples) for samples in series]
            above = [max(samples) - median(samples) for samples in series]
            bars = axes.barh(
                [TOOLS[name].label for name in names],
                [median(samples) for samples in series],
                xerr=[below, above],
                color=[OURS if name == Casckpt.name else THEIRS for name in names],
                error_kw={"linewidth": 0.8},
            )
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
            axes.set_title(title, fontsize=10)
            axes.margins(x=0.22)
            axes.tick_params(left=False, bottom=False, labelbottom=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "casckpt"}):
        figure.savefig(path, metadata={"Date": None})
