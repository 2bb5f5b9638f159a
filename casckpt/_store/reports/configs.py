"""The fields in which configs differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from casckpt._base.tokens import redact


def fields_of(config: Any) -> dict[str, Any]:
    """Returns a config's values by their dotted paths. A list is one value."""
    return {} if config is None or config == {} else dict(_flattened(config, ()))


def _flattened(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _flattened(child, (*path, str(key)))
    else:
        yield ".".join(path) or "config", value


def differing(maps: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys that some of the maps lack, or have another value for."""
    keys = dict.fromkeys(key for each in maps for key in each)
    return [key for key in keys if not all(key in each and _is_same(each[key], maps[0][key]) for each in maps)]


def _is_same(one: object, other: object) -> bool:
    return one == other or repr(one) == repr(other)  # NaN equals nothing.


def as_text(value: object, longest: int) -> str:
    """Returns a value as a table's cell. The ends of a long value stay, since paths mostly differ at theirs."""
    text = redact(value if isinstance(value, str) and value else repr(value))  # Cut short, it would not be recognised.
    return text if len(text) <= longest else f"{text[: longest // 3]}...{text[longest // 3 + 3 - longest :]}"
