"""Tables, JSON and progress bars. Whatever a user or a store supplied is printed as inert text."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED = 1 << 20


class Column(NamedTuple):
    title: str
    style: str = ""
    numeric: bool = False


def inert(text: str) -> str:
    """With escape codes, line breaks and direction marks spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    click.echo(inert(text), err=True)


def console() -> "Console":
    from rich.console import Console

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # In a pipe each row stays on one line, for grep.
    return Console(width=None if sys.stdout.isatty() else _UNWRAPPED, markup=False, emoji=False, highlight=False)


def say(text: str, style: str = "") -> None:
    console().print(inert(text), style=style, soft_wrap=True)


def table(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> None:
    """Columns with nothing in them are left out."""
    from rich.table import Table
    from rich.text import Text

    cells = [list(map(inert, row)) for row in rows]
    used = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    drawn = Table(box=None, pad_edge=False, header_style="bold")
    for title, style, numeric in (columns[index] for index in used):
        justify: Any = "right" if numeric else "left"
        drawn.add_column(Text(inert(title)), style=style, justify=justify, no_wrap=numeric, overflow="fold")
    for row in cells:
        drawn.add_row(*(Text(row[index]) for index in used))
    if cells:
        console().print(drawn)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else ""


def plain(value: Any) -> Any:
    """As strict JSON can hold it: NaN and infinities become null, and other odd values text."""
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


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that draws a bar, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(verb, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
