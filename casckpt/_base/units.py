"""Sizes, durations and counts, as users write them."""

import math
import numbers
import operator
import re
import reprlib
from datetime import timedelta
from typing import Any

from casckpt._base.errors import UsageError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
# As SLURM writes a limit. With fewer fields, hours could not be told from minutes.
_CLOCK = r"^(?:(\d+)-)?(\d+):(\d\d):(\d\d)$"
_LONGEST_TEXT = 100


def parse_count(given: Any, what: str, least: int = 1) -> int:
    """Returns an `int` for any library's integer, or a whole float such as `1e4`. `what` names it in the error."""
    try:
        whole = int(given) if isinstance(given, float) and given.is_integer() else operator.index(given)
    except TypeError:
        whole = None
    if whole is None or isinstance(given, bool) or not least <= whole < 2**63:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {reprlib.repr(given)}")
    return whole


def parse_size(given: int | float | str, what: str) -> int:
    """Returns the bytes in a number or in text such as `18 GB`. `GB` and `G` are powers of 1000, `GiB` of 1024."""
    if not isinstance(given, str):
        return parse_count(given, what)
    text = given.strip().lower().replace("_", "") if len(given) <= _LONGEST_TEXT else ""
    match = re.fullmatch(rf"({_NUMBER}(?:e\+?\d\d?)?)\s*(?:([kmgtp])(i?))?b?", text)
    if not match:
        hint = "; a comma could mark decimals or thousands, so use a point or none" if "," in given else ""
        raise UsageError(f"{what} must be a size such as '18 GB' or '500 MiB', not {reprlib.repr(given)}{hint}")
    number, _, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return parse_count(round(float(number) * (1024 if binary else 1000) ** power), what)


def parse_duration(given: float | str | timedelta, what: str) -> float:
    """Returns the seconds in a number, a `timedelta`, or text such as `10m`, `1h 30m` or `08:30:00`."""
    seconds = math.nan
    if isinstance(given, timedelta):
        seconds = given.total_seconds()
    elif isinstance(given, numbers.Real) and not isinstance(given, bool) and given < 2**63:
        seconds = float(given)
    elif isinstance(given, str) and len(given) <= _LONGEST_TEXT:
        text = re.sub(_CLOCK, r"0\1d \2h \3m \4s", given.strip().lower())
        part = rf"{_NUMBER}\s*([a-z]+),?\s*"
        parts = re.findall(part, text)
        if not re.sub(part, "", text):
            seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise UsageError(
            f"{what} must be a duration with its unit, such as '10m' or '8h 30m', not {reprlib.repr(given)}"
        )
    return seconds


def format_size(size: float) -> str:
    """Returns a number of bytes with three digits and a unit, such as `1.25 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
