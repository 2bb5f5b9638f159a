"""Turns a run's configuration into plain data."""

import datetime
import decimal
import fractions
import math
import re
import uuid
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from casckpt._base.tokens import MASK, likely_secrets
from casckpt._format.contents import Path, Tree
from casckpt._state.adapter import Arrays, Unsupported
from casckpt._state.collections import Unreadable
from casckpt._state.containers import open_value
from casckpt._state.save.walker import Walker

_LARGEST_ARRAY = 10_000
_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)


def plain_config(config: Any) -> Tree:
    """Returns the config as a tree without `Tensor` or `Typed` nodes, with any secrets masked."""
    return _ConfigWalker().root(config)


class _ConfigWalker(Walker):
    """Stores each value as its nearest plain one, since a config is only compared and shown."""

    subject = "config"

    @cached_property
    def _secrets(self) -> re.Pattern[str]:
        return likely_secrets()

    def text(self, text: str, path: Path, among: dict[str, Path]) -> str:
        return self._secrets.sub(MASK, text)

    def bytes(self, data: bytes, path: Path) -> Tree:
        super().bytes(data, path)
        return data

    def array(self, arrays: Arrays, array: Any, path: Path, depth: int) -> Tree:
        if math.prod(array.shape) > _LARGEST_ARRAY:
            raise Unsupported(f"an array of over {_LARGEST_ARRAY:,} numbers belongs in the state")
        return self.walk(array.tolist(), path, depth)

    def keyed(self, value: Any, path: Path, below: int) -> Tree:
        return self.with_keys(value, self.plain_keys(value, path, below), path, below)

    def pack(self, container: Collection[object], path: Path) -> Tree:
        return None

    def other(self, value: Any, path: Path, depth: int) -> Tree:
        return None if isinstance(value, Unreadable) else self.walk(self._plain(value), path, depth)

    def _plain(self, value: Any) -> Any:
        for method in ("to_dict", "model_dump"):
            if callable(getattr(type(value), method, None)):
                return getattr(value, method)()
        if hasattr(type(value), "keys") and hasattr(type(value), "__getitem__") and not isinstance(value, Mapping):
            return dict(value)  # As wandb.config is.
        if opened := open_value(value):
            return opened.inner
        if isinstance(value, _AS_TEXT):
            return str(value)
        if isinstance(value, type) and issubclass(value, np.generic):
            return value.__name__
        if callable(value) and hasattr(value, "__qualname__"):
            return f"{value.__module__}.{value.__qualname__}"
        raise Unsupported(f"a {type(value).__name__} is not data. Give it to_dict(), or pass its plain values")
