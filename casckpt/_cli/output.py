"""Tables, JSON and progress bars. Text from a user or a store is printed with control characters escaped."""

import dataclasses
import json
import math
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import click

from casckpt._base.progress import Meter, progress_bar
from casckpt._base.text import escape_unprintable


class Column(NamedTuple):
    """A table's column. A numeric one is aligned to the right."""

    title: str
    style: str = ""
    numeric: bool = False


def note(text: str) -> None:
    """Prints one line to stderr."""
    click.echo(escape_unprintable(text), err=True)


def say(text: str, style: str = "") -> None:
    """Prints one line. `style` is a colour, "bold" or "dim"."""
    _print(_styled(escape_unprintable(text), style))


def table(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> None:
    """Prints one line for each row, however long. Columns with nothing in them are left out."""
    lines = [list(map(escape_unprintable, row)) for row in ([column.title for column in columns], *rows)]
    used = [index for index in range(len(columns)) if any(line[index] for line in lines[1:])]
    if not used:
        return
    widths = {index: max(_width(line[index]) for line in lines) for index in used}
    printed = []
    for line in lines:
        cells = []
        for index in used:
            room = " " * (widths[index] - _width(line[index]))
            text = _styled(line[index], "bold" if line is lines[0] else columns[index].style)
            cells.append(room + text if columns[index].numeric else text + room)
        printed.append("  ".join(cells).rstrip())
    _print("\n".join(printed))


def _width(text: str) -> int:
    """Returns how many cells of a terminal the text takes."""
    if text.isascii():
        return len(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _styled(text: str, style: str) -> str:
    wants_colour = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
    if not text or not style or not wants_colour or os.environ.get("NO_COLOR"):
        return text
    if style == "bold":
        return click.style(text, bold=True)
    return click.style(text, dim=True) if style == "dim" else click.style(text, fg=style)


def _print(text: str) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    click.echo(text, color=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else ""


def plain(value: Any) -> Any:
    """Returns the value as strict JSON can hold it: NaN and infinities become null, and other odd values text."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else repr(value)


def print_json(value: Any) -> None:
    click.echo(json.dumps(plain(value), indent=2))


def answer(as_json: bool, value: Any, text: str) -> None:
    """Prints a command's result: the value as JSON, or else one line of text."""
    if as_json:
        print_json(value)
    else:
        say(text)


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a callback for `Store(progress=...)`, which feeds a bar."""
    meter = Meter()

    def report(done: int, total: int) -> None:
        meter.done, meter.total = done, total

    with progress_bar(verb, [meter]):
        yield report
