"""A content-addressed checkpoint store for model training. Only the names in `__all__` are public."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from casckpt._base.errors import (
    CasckptError,
    CasckptWarning,
    DamagedError,
    NoSpaceError,
    NotFoundError,
    UnreachableError,
)

if _TYPE_CHECKING:
    from casckpt._run.publish.publish import Publish
    from casckpt._run.push.remote import Remote
    from casckpt._run.run import Run
    from casckpt._state import PerRank
    from casckpt._store.history.retention import Keep
    from casckpt._store.store import Store

__all__ = [
    "CasckptError",
    "CasckptWarning",
    "DamagedError",
    "Keep",
    "NoSpaceError",
    "NotFoundError",
    "PerRank",
    "Publish",
    "Remote",
    "Run",
    "Store",
    "UnreachableError",
]

# Imported at first use, so that the command line starts quickly.
_HOMES = {
    "Keep": "_store.history.retention",
    "PerRank": "_state",
    "Publish": "_run.publish.publish",
    "Remote": "_run.push.remote",
    "Run": "_run.run",
    "Store": "_store.store",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'casckpt' has no attribute {name!r}")
    return getattr(_import_module(f"casckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
