"""Whether a step's tensors have gone bad since the last healthy step.

Each record lists the flaws that are usual in its run, such as the inf in a table of position biases. A healthy step
lists its own, and a suspect one hands on its parent's. So the verdict needs no step but the one before.

A step in parts lists its flawless tensors too, as no one node may be able to read all their names from its tables.
"""

import math
import re
import shlex
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError, warn_from_thread
from casckpt._base.flaws import HAS_INF, HAS_NAN, IS_EMPTY
from casckpt._format.contents import Contents, Ranks, Tensor, Tree, Typed
from casckpt._format.dtypes import FLOATS
from casckpt._format.names import short_hash
from casckpt._format.record import Record
from casckpt._store.history.history import History

LAST_GOOD_STEP = "The ref 'healthy' names the last good step"

_WEIGHTS = re.compile(r"(?i)model|param(?!_groups)|weight|bias|kernel|embed")
"""In the name of a tensor that is taken for a model's, though it lies in no module."""
_MODEL_ENTRY = re.compile(r"(?:^|[./:_])(?:model|params?|state_dict|weights?)(?:[./:_]|$)")
_EXTREME = re.compile(r"(?i)(?:^|_)(?:best|a?min|a?max|minimum|maximum|lowest|highest|limit)(?:_|$)")
"""In the name of a number that stands at inf while there is no best so far, or no limit."""
_SAYING = {HAS_NAN: "holds NaN", HAS_INF: "holds inf", IS_EMPTY: "has become empty"}
_MINUS_INF = {
    "float64": [struct.pack("<d", -math.inf)],
    "float32": [struct.pack("<f", -math.inf)],
    "float16": [struct.pack("<e", -math.inf)],
    "bfloat16": [struct.pack("<f", -math.inf)[2:]],
}


class Diagnosis(NamedTuple):
    """Why a step is suspect, if it is, and the flaws that are usual in its run, by the hash of a tensor's name."""

    problem: str | None
    usual_flaws: dict[str, int] | None


class _Examined(NamedTuple):
    """A stored tensor with its place in the step, which tells how much a flaw in it matters."""

    name: str
    """Its path, which is the same from step to step. A file's name is not, so it is left out."""
    label: str
    """How a message names it."""
    tensor: Tensor
    in_module: bool = False

    @property
    def is_weight(self) -> bool:
        return self.in_module or bool(_WEIGHTS.search(self.label))

    @property
    def is_trained(self) -> bool:
        """Whether a single number is a parameter. A module's state does not say, so there its name decides."""
        if self.tensor.meta.get("parameter") or self.tensor.meta.get("requires_grad"):
            return True
        in_model = self.in_module or bool(_MODEL_ENTRY.search(self.label))
        return in_model and not _EXTREME.search(self.label.rpartition(".")[2])


def warn_if_suspect(record: Record, url: str, has_warned: bool) -> bool:
    """Warns of a suspect step, and then not again until a step has been healthy. Returns the next `has_warned`."""
    if record.suspect and not record.incomplete and not has_warned:
        warn_from_thread(f"step {record.step} is saved, but is suspect: {record.suspect}. {ways_out(url, record.run)}")
        return True
    return has_warned and bool(record.suspect)


def with_health(record: Record, diagnosis: Diagnosis, lack: str | None, parent: Record | None) -> Record:
    """Returns the record with the diagnosis of its tensors, or with what its files `lack`, which goes first."""
    if lack:  # It may lack the very tensors whose flaws are usual.
        return replace(record, suspect=lack, incomplete=True, usual_flaws=parent.usual_flaws if parent else None)
    return replace(record, suspect=diagnosis.problem, incomplete=False, usual_flaws=diagnosis.usual_flaws)


def _hashes_of_names(parent: Record, history: History) -> Collection[str] | None:
    """Returns the hashes of the names of the parent's tensors, or None if they are not known."""
    if parent.run != history.run:
        return ()  # A fork may differ in any way.
    if parent.usual_flaws and 0 in parent.usual_flaws.values():
        return parent.usual_flaws
    with suppress(DamagedError, NotFoundError):
        if checkpoint := history.with_id((parent.sequence, parent.author)):
            return {short_hash(named.name) for named in _named_tensors(checkpoint.open()[1])}
    return None


def diagnose(contents: Contents, parent: Record | None, history: History, in_parts: bool) -> Diagnosis:
    """Judges stored contents. The parent's are read only for an inf or an empty tensor that is not usual."""
    usual = parent.usual_flaws if parent else None
    earlier = cache(lambda: _hashes_of_names(parent, history) if parent else None)

    def is_alarming(named: _Examined, flaw: int) -> bool:
        if usual is None:  # With nothing to compare to, only what no model can work with.
            return flaw == HAS_NAN and named.is_weight
        if not flaw & ~usual.get(short_hash(named.name), 0):
            return False
        # An inf that is there from a tensor's first step was put there on purpose.
        return flaw == HAS_NAN or (hashes := earlier()) is None or short_hash(named.name) in hashes

    harmless = [(named, 0) for named in _named_tensors(contents)] if in_parts else []
    alarming: list[tuple[_Examined, int]] = []
    for named, flaw in _flawed(contents):
        if is_alarming(named, flaw):
            alarming.append((named, flaw))
        else:
            harmless.append((named, flaw))
    if not alarming:
        return Diagnosis(None, _by_hash(harmless, {}))
    named, flaw = min(alarming, key=lambda pair: not pair[0].is_weight)
    others = len({other.label for other, _ in alarming}) - 1
    more = f", and {others:,} more {'tensor has' if others == 1 else 'tensors have'} gone bad" if others else ""
    return Diagnosis(f"{named.label[:300]!r} {_SAYING[flaw]}{more}", _by_hash(harmless, usual or {}))


def accepted(contents: Contents) -> Diagnosis:
    """Returns a healthy diagnosis, which takes whatever flaws the contents have for usual."""
    return Diagnosis(None, _by_hash(list(_flawed(contents)), {}))


def ways_out(url: str, run: str) -> str:
    """Returns the advice for a run whose latest step is suspect."""
    option = "" if run == "main" else f" --run {shlex.quote(run)}"
    rewind = f"casckpt rewind {shlex.quote(url)}"
    return (
        f"To go back to the last good step, resume from the ref 'healthy', or run `{rewind} healthy{option}`. "
        f"If it is meant to be so, `{rewind} latest{option}` accepts it"
    )


def _by_hash(flawed: list[tuple[_Examined, int]], start: dict[str, int]) -> dict[str, int]:
    """Returns the flaws in `start` together with these, by the hash of each tensor's name."""
    flaws = dict(start)
    for named, flaw in flawed:
        key = short_hash(named.name)
        flaws[key] = flaws.get(key, 0) | flaw
    return flaws


def _flawed(contents: Contents) -> Iterator[tuple[_Examined, int]]:
    """Yields each tensor whose flaw could matter, with that flaw."""
    # Names cost time, and most steps need none.
    if flaws := {tensor: flaw for tensor in contents.tensors() if (flaw := flaw_of(tensor))}:
        for named in _named_tensors(contents):
            flaw = flaws.get(named.tensor, 0)
            if flaw == IS_EMPTY and not named.is_weight:
                continue
            if flaw == HAS_INF and _is_one_number(named.tensor) and not named.is_trained:
                continue
            if flaw:
                yield named, flaw


def flaw_of(tensor: Tensor) -> int:
    """Returns what may be wrong with a stored tensor, as bits, or 0 if nothing is."""
    if 0 in tensor.shape:
        return IS_EMPTY if tensor.dtype in FLOATS else 0
    flaw = 0
    for piece in tensor.pieces:
        flaw |= piece.blob.flaws or 0
        if not flaw and piece.blob.stored in _MINUS_INF.get(piece.blob.dtype, ()) and _is_one_number(tensor):
            flaw = HAS_INF  # The search took it for a mask.
    if flaw and tensor.is_column and len(tensor.shape) == 1:  # A long list of numbers, which is no tensor.
        return 0
    return flaw


def _is_one_number(tensor: Tensor) -> bool:
    return set(tensor.shape) <= {1}


def _named_tensors(contents: Contents) -> Iterator[_Examined]:
    """Yields the tensors in the state, and those in the step's own files."""
    from casckpt._files.naming import is_image, paths_of_checkpoint  # Here, so that listing does not wait for numpy.

    yield from _in_tree(contents.tree, "", in_module=False)
    # The rest of an image is older checkpoints, or data.
    own = paths_of_checkpoint(contents.files) if is_image(contents.files) else None
    for file in (file for file in contents.files if own is None or file.path in own):
        for span in file.spans:
            yield _Examined(span.name, f"{file.path}:{span.name}".removesuffix(":"), span.tensor)


def _in_tree(tree: Tree, prefix: str, in_module: bool) -> Iterator[_Examined]:
    if isinstance(tree, Tensor):
        yield _Examined(prefix[:-1], prefix[:-1] or "the state", tree, in_module)
    elif isinstance(tree, Typed):
        yield from _in_tree(tree.value, prefix, in_module or tree.kind in ("module", "nnx"))
    elif isinstance(tree, Ranks):
        for value in tree.values:
            yield from _in_tree(value, prefix, in_module)
    elif isinstance(tree, (dict, list, tuple)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _in_tree(child, f"{prefix}{key}.", in_module)
