"""The report: one HTML page that holds its data and its scripts.

Users' text goes into the page only escaped, or as JSON that `page.js` shows as text. Plotly gets only numbers.
"""

import html
import json
import math
import os
import time
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from casckpt._backends.urls import is_url
from casckpt._base.allocation import cycle_collector_paused
from casckpt._base.errors import UsageError
from casckpt._base.text import escape_unprintable
from casckpt._base.tokens import redact
from casckpt._base.units import format_size
from casckpt._files.output import staged
from casckpt._store.history.checkpoints import CheckpointId
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.configs import as_text
from casckpt._store.reports.runs import RunInfo, config_keys, describe_runs, metric_names
from casckpt._store.reports.saves import SaveNode

_LONGEST_VALUE = 50


class Report:
    """The page as text, in `html`. A notebook shows it."""

    def __init__(self, page: str) -> None:
        self.html = page

    def __repr__(self) -> str:
        return f"<Report of {format_size(len(self.html))}>"

    def _repr_html_(self) -> str:
        # In a frame, so that neither the page nor the notebook gets the other's styles and scripts.
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def make_report(repo: Repository, out: str | os.PathLike[str] | None) -> Report:
    """Makes the page for a store, and writes it to `out` if that is given."""
    if out is not None and (is_url(out) or Path(out).suffix.lower() not in (".html", ".htm")):
        raise UsageError(f"the report goes into a local file that ends in .html, not {redact(os.fspath(out))!r}")
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UsageError("the report needs plotly; run `pip install plotly`") from None
    with cycle_collector_paused():
        runs, saves = describe_runs(repo)
        data = json.dumps(_data(repo.url, runs, saves), separators=(",", ":"), allow_nan=False)
    folder = resources.files(__package__)
    page = Template((folder / "page.html").read_text("utf-8")).substitute(
        store=_html(repo.url),
        summary=_summary(runs),
        table=_table(runs),
        # With no "<", no text can end the element that holds it.
        data=data.replace("<", r"\u003c"),
        plotly=get_plotlyjs(),
        script=(folder / "page.js").read_text("utf-8"),
    )
    if out is not None:
        path = Path(out).expanduser()
        with staged(path.parent, [path.name], overwrite=True) as staging:
            (staging / path.name).write_text(page, "utf-8")
    return Report(page)


def _text(text: str) -> str:
    return escape_unprintable(redact(text))


def _html(text: str) -> str:
    return html.escape(_text(text))


def _summary(runs: Sequence[RunInfo]) -> str:
    stored, plain = sum(run.stored_size for run in runs), sum(run.plain_size for run in runs)
    return (
        f"Runs: {len(runs):,}. Saves: {sum(run.saves for run in runs):,}, with {sum(run.steps for run in runs):,} "
        f"kept in {format_size(stored)}, against {format_size(plain)} as plain files. "
        f"As of {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}."
    )


def _table(runs: Sequence[RunInfo]) -> str:
    """Returns the table of runs. It needs no script, so that a mail program's preview shows it too."""
    fields = config_keys(runs)
    largest = max((max(run.stored_size, run.plain_size) for run in runs), default=0) or 1

    def size(count: int, kind: str) -> str:
        return f'<span class="bar {kind}" style="--share: {count / largest:.1%}">{format_size(count)}</span>'

    def config(field: str) -> list[str]:
        return [_html(as_text(run.config[field], _LONGEST_VALUE)) if field in run.config else "" for run in runs]

    columns = [
        ("<th>best", list(map(_best, runs))),
        *((f'<th class="config">{_html(field)}', config(field)) for field in fields),
        ("<th>latest", [str(run.latest.step) if run.latest else "" for run in runs]),
        ("<th>kept", [f"{run.steps:,} of {run.saves:,}" for run in runs]),
        ("<th>stored", [size(run.stored_size, "stored") for run in runs]),
        ("<th>as plain files", [size(run.plain_size, "plain") for run in runs]),
        ("<th>forked from", [_html(run.latest.origin or "") if run.latest else "" for run in runs]),
        ("<th>notes", [", ".join(run.problems) for run in runs]),
    ]
    columns = [(head, cells) for head, cells in columns if any(cells)]
    rows = (
        f'<tr><th><label><input type="checkbox" checked> {_html(run.run)}</label>'
        + "".join(f"<td>{cells[at]}" for _, cells in columns)
        for at, run in enumerate(runs)
    )
    titles = '<th><label><input type="checkbox" checked> run</label>' + "".join(head for head, _ in columns)
    return f"<thead><tr>{titles}<tbody>{''.join(rows)}"


def _best(run: RunInfo) -> str:
    if not run.best:
        return ""
    value = run.best.metrics.get(run.metric or "")
    text = f"step {run.best.step}" if value is None else f"{_html(run.metric or '')} {value:.5g} at {run.best.step}"
    return f'<b>{text}</b> <span class="winner">winner</span>' if run.winner else text


def _data(url: str, runs: Sequence[RunInfo], saves: dict[str, list[SaveNode]]) -> dict[str, Any]:
    """Returns what `page.js` draws."""
    everything = [node.save for run in reversed(runs) for node in saves[run.run]]
    metrics = metric_names(everything, {run.metric for run in runs})
    places = {node.id: (number, at) for number, run in enumerate(runs) for at, node in enumerate(saves[run.run])}
    return {
        "store": _text(url),
        "metrics": list(map(_text, metrics)),
        "runs": [_columns(run, saves[run.run], metrics, places) for run in runs],
    }


def _columns(
    run: RunInfo, nodes: list[SaveNode], metrics: list[str], places: dict[CheckpointId, tuple[int, int]]
) -> dict[str, Any]:
    """Returns a run's saves, as a column for each fact. `places` has the index of each save's run, and its own."""
    saves = [node.save for node in nodes]
    measured = {name for save in saves for name in save.metrics}
    parents = [node.parent and places.get(node.parent) for node in nodes]
    return {
        "name": _text(run.run),
        "winner": run.winner,
        "best": next((at for at, save in enumerate(saves) if save is run.best), None),
        "steps": [save.step for save in saves],
        "metrics": {
            number: [_number(save.metrics.get(name)) for save in saves]
            for number, name in enumerate(metrics)
            if name in measured
        },
        "megabytes": [_number(save.added_size / 1e6) for save in saves],
        "branches": {at: parents[at] for at, node in enumerate(nodes) if not at or node.parent != nodes[at - 1].id},
        "stretches": {
            "author": _changes(save.ref.partition("@")[2] for save in saves),
            "commit": _changes(save.commit for save in saves),
            "kept": _changes(save.kept for save in saves),
            "abandoned": _changes(save.abandoned for save in saves),
            "suspect": _changes(save.suspect for save in saves),
            "tags": _changes(", ".join(save.tags) for save in saves),
            "remotes": _changes(", ".join(save.remotes) for save in saves),
            "remote": _changes(next(filter(_is_whole_copy, save.remotes), None) for save in saves),
        },
    }


def _is_whole_copy(remote: str) -> bool:
    return not remote.endswith(" (partial)")


def _changes(values: Iterable[str | bool | None]) -> dict[int, object]:
    """Returns a column that seldom changes as its values, by the indexes at which they begin."""
    found: dict[int, object] = {}
    before: object = None
    for at, value in enumerate(values):
        if (value or None) != before:
            before = value or None
            found[at] = _text(value) if isinstance(value, str) else value
    return found


def _number(value: float | None) -> float | str | None:
    """Rounds a value to five digits. JSON has no NaN or infinity, so those go as text."""
    if value is None or isinstance(value, int):
        return value
    if not math.isfinite(value):
        return str(value)
    return short if math.isfinite(short := float(f"{value:.5g}")) else value  # The largest float rounds to infinity.
