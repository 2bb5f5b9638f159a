"""Whether the trainer has finished writing a checkpoint. It may be slow, or it may have been killed half way."""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from casckpt._files import Scan
from casckpt._files.trainers import TRAINER_ARGUMENTS, TRAINER_STATE
from casckpt._format.contents import AnyBlob, File
from casckpt._watch.entries import Entry, holds_state

_VARYING = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_WRITTEN_LAST = {TRAINER_STATE, ".metadata", "_CHECKPOINT_METADATA"}
# The files that tell each trainer's folder, and one that it writes after them.
_LAYOUTS = (
    ({TRAINER_ARGUMENTS, "optimizer.pt"}, TRAINER_STATE),
    ({"model.safetensors", "optimizer.bin"}, "random_states_0.pkl"),
)
_UNFINISHED = "checkpoint-is-incomplete.txt"
_SHRUNK, _SLACK = 0.9, 4096


class State(enum.Enum):
    WHOLE = enum.auto()
    UNSURE = enum.auto()
    """Nothing shows that it is whole, or that it is not."""
    SHORT = enum.auto()
    """It has less than the checkpoint before it."""
    TORN = enum.auto()
    REFUSED = enum.auto()
    """It cannot be stored, though it may be whole."""


class Verdict(NamedTuple):
    state: State
    reason: str = "it may not be finished"


class Shape(NamedTuple):
    """What one checkpoint has in common with the next."""

    names: Counter[str]
    size: int
    opaque_size: int
    """Of the files in which a cut would not show."""

    @classmethod
    def of(cls, files: Iterable[File[AnyBlob]]) -> "Shape":
        plain = [file for file in files if file.rest and ("/" in file.path or holds_state(file.path))]
        names = Counter(_VARYING.sub("#", file.path) for file in plain)
        return cls(names, sum(file.size for file in plain), sum(file.size for file in plain if not file.spans))


def fault_of(entry: Entry) -> Verdict | None:
    """What is wrong with it, whatever came before."""
    if not isinstance(scanned := entry.scanned, Scan):
        return Verdict(State.REFUSED, str(scanned))
    inside = _names_inside(entry)
    if scanned.suspect or not entry.files or _UNFINISHED in inside:
        return Verdict(State.TORN, scanned.suspect or f"{entry.name!r} is unfinished")
    for signs, last in _LAYOUTS:
        if signs <= inside and last not in inside:
            return Verdict(State.TORN, f"{entry.name!r} has no {last}")
    return None


def judge(entries: Sequence[Entry], before: Shape | None) -> Verdict:
    """Of the entries that make up one checkpoint. `before` is the shape of the last."""
    for fault in filter(None, map(fault_of, entries)):
        return fault
    if any(entry.facts.is_self_contained or _WRITTEN_LAST & _names_inside(entry) for entry in entries):
        return Verdict(State.WHOLE)
    files = [file for entry in entries if isinstance(entry.scanned, Scan) for file in entry.scanned.files]
    shape = Shape.of(files)
    if not before:
        is_one_parsed_file = [file.path for file in files if file.spans] == [entry.name for entry in entries[:1]]
        return Verdict(State.WHOLE if is_one_parsed_file and len(entries) == 1 else State.UNSURE)
    lacking = before.names - shape.names
    if lacking and (shape.names <= before.names or shape.size < _SHRUNK * before.size):
        return Verdict(State.SHORT, f"it has no {min(lacking)!r}, unlike the checkpoint before it")
    if shape.opaque_size + _SLACK < _SHRUNK * before.opaque_size:
        return Verdict(State.SHORT, "it is smaller than the checkpoint before it")
    return Verdict(State.UNSURE if lacking or shape.opaque_size + _SLACK < before.opaque_size else State.WHOLE)


def _names_inside(entry: Entry) -> set[str]:
    return {path.partition("/")[2] for path in entry.files}
