"""The charts in the docs: the comparison with the peers, and training after compact resumes."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from bench.harness import Results
from bench.resumes import changes
from bench.tools import TOOLS, Casckpt, CasckptCompact

COLUMNS = {
    "blocked": "Training blocked (s)",
    "durable": "Until durable (s)",
    "load": "Load (s)",
    "held": "Bytes held, of plain",
}
OURS, OURS_COMPACT, THEIRS = "#1f6feb", "#e8830c", "#afb8c1"
COLORS = {Casckpt.name: OURS, CasckptCompact.name: OURS_COMPACT}


def draw_peers(peers: Results, path: Path) -> None:
    """Medians as bars, with the lowest and highest sample as whiskers."""
    figure = Figure(figsize=(11, 2.6 * len(peers)), layout="constrained")
    for panel, race in zip(figure.subfigures(len(peers), squeeze=False)[:, 0], peers.values(), strict=True):
        names = list(reversed(race["tools"]))
        panel.suptitle(f"{race['title']} (shorter is better)", weight="bold")
        for axes, (measure, title) in zip(panel.subplots(1, len(COLUMNS), sharey=True), COLUMNS.items(), strict=True):
            series = [race["tools"][name][measure] for name in names]
            below = [median(samples) - min(samples) for samples in series]
            above = [max(samples) - median(samples) for samples in series]
            bars = axes.barh(
                [TOOLS[name].label for name in names],
                [median(samples) for samples in series],
                xerr=[below, above],
                color=[COLORS.get(name, THEIRS) for name in names],
                error_kw={"linewidth": 0.8},
            )
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
            axes.set_title(title, fontsize=10)
            axes.margins(x=0.22)
            axes.tick_params(left=False, bottom=False, labelbottom=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    _write(figure, path)


def draw_resumes(results: Results, path: Path) -> None:
    """For each setup, the losses, and how far they are from the exact run's. Each seed is a line."""
    figure = Figure(figsize=(10, 3.2 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), 2, squeeze=False)
    for (losses, distances), (title, result) in zip(panels, results.items(), strict=True):
        steps, runs = result["steps"], result["runs"]
        for run in runs:
            losses.plot(steps, run["exact"], color=THEIRS, linewidth=4)
            losses.plot(steps, run["once"], color=OURS, linewidth=1)
            losses.plot(steps, run["often"], color=OURS_COMPACT, linewidth=1, linestyle="--")
        for (label, lines), color in zip(changes(runs).items(), (OURS, OURS_COMPACT, THEIRS), strict=True):
            drawn = [distances.semilogy(steps, list(map(abs, line)), color=color, linewidth=1.2) for line in lines]
            drawn[0][0].set_label(label)
        losses.set_title(f"{title}: validation loss (exact runs in grey)", fontsize=10)
        distances.set_title(f"{title}: distance from the exact run", fontsize=10)
        distances.minorticks_off()
        for axes in (losses, distances):
            axes.set_xlabel("step")
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0][1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    _write(figure, path)


def _write(figure: Figure, path: Path) -> None:
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "casckpt"}):
        figure.savefig(path, metadata={"Date": None})
