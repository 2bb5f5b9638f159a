"""Tables, JSON and progress bars. Text from a user or a store is printed with control characters escaped."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from casckpt._base.progress import progress_bar
from casckpt._base.text import escape_unprintable

if TYPE_CHECKING:
    from rich.console import Console


class Column(NamedTuple):
    title: str
    style: str = ""
    numeric: bool = False


def note(text: str) -> None:
    click.echo(escape_unprintable(text), err=True)


def console() -> "Console":
    from rich.console import Console

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str, style: str = "") -> None:
    console().print(escape_unprintable(text), style=style)


def table(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> None:
    """One line for each row, however long. Columns with nothing in them are left out.

    Laid out here because rich's `Table` takes over a millisecond for each row.
    """
    from rich.cells import cell_len
    from rich.segment import Segment, Segments
    from rich.style import Style

    lines = [list(map(escape_unprintable, row)) for row in ([column.title for column in columns], *rows)]
    used = [index for index in range(len(columns)) if any(line[index] for line in lines[1:])]
    widths = {index: max(cell_len(line[index]) for line in lines) for index in used}
    segments = []
    if not used:
        return
    for line in lines:
        filled = [index for index in used if any(line[later] for later in used if later >= index)]
        for index in filled:
            text, column = line[index], columns[index]
            room = " " * (widths[index] - cell_len(text))
            before, after = (room, "  ") if column.numeric else ("", room + "  ")
            style = Style.parse("bold" if line is lines[0] else column.style)
            segments += [Segment(before), Segment(text, style), Segment("" if index == filled[-1] else after)]
        segments.append(Segment.line())
    console().print(Segments(segments))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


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
def progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a callback for `Store(progress=...)`, which feeds a bar."""
    meter = SimpleNamespace(done=0, total=0)
    with progress_bar(verb, [meter]):
        yield lambda done, total: vars(meter).update(done=done, total=total)
