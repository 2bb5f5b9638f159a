"""How settings and results show at a prompt and in a notebook."""

import html
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, TypeVar

from casckpt._base.text import escape_unprintable
from casckpt._base.tokens import redact
from casckpt._base.units import format_size

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")

_MOST_ITEMS = 8
_MOST_ROWS = 200
_MOST_METRICS = 24
_LONGEST_VALUE = 300
_RARELY_OF_INTEREST = ("ref", "parent")


def as_constructed(settings: "DataclassInstance") -> str:
    """Returns the call that makes a dataclass, without the arguments that are at their defaults."""
    arguments = []
    for field in fields(settings):
        value = getattr(settings, field.name)
        if repr(value) != repr(field.default):
            is_place = field.name.startswith("url")
            arguments.append(repr(os.fspath(value)) if is_place else f"{field.name}={value!r}")
    return redact(f"{type(settings).__name__}({', '.join(arguments)})")


class Result:
    """The base of a dataclass, made with `repr=False`, that shows the attributes which have something to say."""

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}={_brief(name, value)}" for name, value in _facts(self).items())
        return redact(f"<{type(self).__name__} {facts}>")

    def _repr_html_(self) -> str:
        facts = _facts(self)
        lists = {name: value for name, value in facts.items() if isinstance(value, list | tuple) and _are_rows(value)}
        cells = _cells({name: value for name, value in facts.items() if name not in lists})
        rows = (f"<tr><th>{_escaped(name)}</th><td>{_escaped(text)}</td></tr>" for name, text in cells.items())
        summary = f"<table>{''.join(rows)}</table>" if cells else ""
        return summary + "".join(_table(items, name) for name, items in lists.items())


class Rows(list[T]):
    """A list of results, which a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        return _table(self) if _are_rows(self) else None


def _are_rows(items: Sequence[object]) -> bool:
    return bool(items) and all(isinstance(item, Result) for item in items)


def _facts(result: object) -> dict[str, object]:
    """Returns a result's fields, without those that are empty or unset, and without `ranks=1`."""
    assert is_dataclass(result)
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    facts = {
        name: value
        for name, value in values.items()
        if not (value is None or value is False or (isinstance(value, str | tuple | list | dict) and not value))
        and name not in _RARELY_OF_INTEREST
        and not (name == "ranks" and value == 1)
    }
    return facts or values


def _brief(name: str, value: object) -> str:
    """Returns a short form of the value of the field `name`."""
    if isinstance(value, list | tuple) and _are_rows(value):
        names = [repr(_name_of(item)) for item in value[:_MOST_ITEMS]]
        if len(value) > _MOST_ITEMS:
            names.append(f"... {len(value):,} in all")
        return f"[{', '.join(names)}]"
    if isinstance(value, int) and name.endswith("size"):
        return format_size(value)
    if isinstance(value, float):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(value)) if name == "time" else f"{value:.5g}"
    if name == "metrics" and isinstance(value, dict):
        return _cut("{" + ", ".join(f"{key!r}: {_brief('', number)}" for key, number in value.items()) + "}")
    return repr(value) if isinstance(value, Result) else _cut(repr(value))


def _name_of(item: object) -> object:
    item = getattr(item, "info", item)
    return getattr(item, "path", getattr(item, "step", None))


def _cut(text: str) -> str:
    # A token that was cut in two would not be recognised any more.
    return text if len(text) <= _LONGEST_VALUE else redact(text)[:_LONGEST_VALUE] + "..."


def _cells(facts: dict[str, object]) -> dict[str, str]:
    """Returns the text of each cell of a row. A result inside another, and each metric, gets cells of its own."""
    cells: dict[str, str] = {}
    for name, value in facts.items():
        if isinstance(value, Result):
            cells |= _cells(_facts(value))
        elif name == "metrics" and isinstance(value, dict):
            cells |= {f"metrics.{key}": _brief("", number) for key, number in value.items()}
        elif isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
            cells[name] = _cut(", ".join(value))
        else:
            cells[name] = _cut(value) if isinstance(value, str) else _brief(name, value)
    return cells


def _table(items: Sequence[object], caption: str = "") -> str:
    """Returns results as an HTML table. Of a long list it shows both ends."""
    hidden = max(0, len(items) - _MOST_ROWS)
    shown = [*items[: _MOST_ROWS // 2], *items[-_MOST_ROWS // 2 :]] if hidden else items
    rows = [_cells(_facts(item)) for item in shown]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    metrics = [title for title in titles if title.startswith("metrics.")]
    spare = set(metrics[_MOST_METRICS:])
    titles = [title for title in titles if title not in spare]
    lines = [_row("td", (row.get(title, "") for title in titles)) for row in rows]
    if hidden:
        lines.insert(_MOST_ROWS // 2, f'<tr><td colspan="{len(titles)}">... {hidden:,} more</td></tr>')
    heading = f"<caption>{caption}</caption>" if caption else ""
    return f"<table>{heading}<thead>{_row('th', titles)}</thead><tbody>{''.join(lines)}</tbody></table>"


def _row(tag: str, texts: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_escaped(text)}</{tag}>" for text in texts) + "</tr>"


def _escaped(text: str) -> str:
    # Jupyter would typeset what lies between two dollar signs, but only within one element.
    return html.escape(escape_unprintable(redact(text))).replace("$", "<span>$</span>")
