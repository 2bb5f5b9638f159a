"""Reads the JSON that other programs wrote."""

import json
import re
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]


def parse_object(data: bytes | str, change: Callable[[Fields], Fields] | None = None) -> Fields:
    """Returns the object in `data`, with `change` applied to each object in it. Raises `ValueError` otherwise."""
    try:
        value = json.loads(data, object_hook=change)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(value, dict):
        raise ValueError("it holds no object")
    return value


def ends_early(data: bytes) -> bool:
    """Returns whether the data is JSON as far as it goes, and ends too soon."""
    try:
        parse_object(data.decode(errors="replace"))
    except json.JSONDecodeError as error:
        is_at_end = re.fullmatch(r"[-+.\w\s]*", error.doc[error.pos :]) and data.lstrip()[:1] in b"{["
        return bool(is_at_end) or error.msg.startswith("Unterminated")
    except ValueError:
        pass
    return False
