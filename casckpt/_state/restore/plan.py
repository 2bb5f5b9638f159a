"""Restores a checkpoint into live state, in three steps of which only the last changes anything."""

from collections import Counter
from collections.abc import MutableMapping
from contextlib import nullcontext
from typing import Any

from casckpt._base.allocation import MANY, cycle_collector_paused
from casckpt._base.errors import CasckptError, UsageError
from casckpt._format.contents import (
    MAX_DEPTH,
    Blob,
    Contents,
    Fetcher,
    Path,
    Ranks,
    Tree,
    Typed,
    bare,
    path_text,
    tensors_in,
)
from casckpt._format.merge import ABSENT
from casckpt._format.selection import Patterns, Selection
from casckpt._state.adapter import Later, Mode, RolledBack, Unsupported
from casckpt._state.boxes import Box, Shape
from casckpt._state.containers import plain_key
from casckpt._state.generators import set_global_states
from casckpt._state.hyperparameters import Intent
from casckpt._state.ranks import choose, generators_for
from casckpt._state.restore.differences import FailedAt, Mismatch
from casckpt._state.restore.planner import Planner
from casckpt._state.reused_memory import ReusedMemory

_MOST_LISTED = 40
_MOST_FOR_ONE_ENTRY = 10


class RestorePlan:
    """A checkpoint that has been matched with a live state: `fetch` reads what it needs, and `apply` restores it."""

    def __init__(
        self,
        state: MutableMapping[Any, Any],
        planner: Planner,
        entries: dict[object, Later],
        rng: Later | None,
        saved_names: list[Tree],
    ) -> None:
        self._state, self._planner, self._entries, self._rng = state, planner, entries, rng
        self.saved_names = saved_names
        """Of the checkpoint's entries, whether or not the state has them."""

    def needed_blobs(self) -> list[Blob]:
        return self._planner.reader.needed_blobs()

    def missing_boxes(self) -> list[tuple[Shape, Box]]:
        """The parts wanted that the pieces at hand do not cover, each with the shape of its tensor."""
        return self._planner.reader.missing_boxes()

    def fetch(self, fetcher: Fetcher, *, may_defer: bool = True, reused: ReusedMemory | None = None) -> None:
        """Reads and checks all that is needed. Short of memory, `apply` reads from `fetcher` again, if it may."""
        self._planner.reader.fetch(fetcher, may_defer=may_defer, reused=reused)

    @property
    def reads_again(self) -> bool:
        return self._planner.reader.is_tight

    def apply(self) -> None:
        for check in self._planner.checks:
            check()
        if differences := self._planner.differences():
            raise _mismatch(_listed(differences))
        # A module whose loader may yet refuse goes first, so that nothing else has changed if it does.
        keys = sorted(self._entries, key=lambda key: (key,) not in self._planner.doubtful_modules)
        doing: Path = ()
        try:
            for key in keys:
                doing = (key,)
                self._state[key] = self._entries.pop(key)()
            doing = ("the random number generators",)
            for restore in self._planner.last:
                restore()
            if self._rng:
                set_global_states(self._rng())
        except FailedAt as failure:
            cause = failure.__cause__
            if isinstance(cause, RolledBack):
                cause = cause.__cause__
                if failure.path == tuple(keys[:1]):
                    raise _mismatch([*self._doubts(failure.path), f"and its loader raised {_said(cause)}"]) from cause
            raise self._halfway(failure.path, cause) from cause
        except Exception as error:
            raise self._halfway(doing, error) from error

    def _doubts(self, path: Path) -> list[str]:
        return _listed([doubt for doubt in self._planner.doubts if doubt.path[: len(path)] == path])

    def _halfway(self, path: Path, cause: BaseException | None) -> CasckptError:
        message = (
            f"restoring {path_text(path)!r} failed, so the state is partly restored; build it afresh before "
            f"using it. The cause: {_said(cause)}"
        )
        return CasckptError("\n  ".join([message, *self._doubts(path)]))


def _said(error: BaseException | None) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"


def _mismatch(lines: list[str]) -> UsageError:
    return UsageError(
        "the state does not match the checkpoint, so nothing was restored:\n  "
        + "\n  ".join(lines)
        + "\nBuild the state as it was saved, or name the entries to restore with only=[...]"
    )


def plan_restore(
    state: object,
    contents: Contents,
    *,
    only: Patterns | None = None,
    rank: int = 0,
    ranks: int = 1,
    keep_hyperparameters: bool | None = False,
    may_differ: bool = False,
    is_resume: bool = True,
    casts: bool = False,
) -> RestorePlan:
    """Plans a restore, or raises one `UsageError` with every difference. Reads no tensor and changes nothing.

    `may_differ` says that hyperparameters may have been changed on purpose, as in a fork.
    Unless it `is_resume`, the global random number generators stay, and the state may leave entries out.
    With `casts`, floats are read in the types that the state has.
    """
    if not isinstance(state, MutableMapping):
        raise UsageError(
            f"resume needs a dict to restore into, such as {{'model': model}}, not a {type(state).__name__}"
        )
    selection = None if only is None else Selection(only)
    whole, contents = contents, selection.subset(contents, checks_excluded=False) if selection else contents
    saved = bare(contents.tree)
    if type(saved) is not dict:
        raise UsageError("this checkpoint holds no dict to resume from. Read it with load() or restore_files()")
    try:
        keys = {plain_key(key, MAX_DEPTH): key for key in state}
    except Unsupported as reason:
        raise UsageError(f"cannot resume into this state: {reason}") from None
    planner = Planner(state, selection, Intent(keep_hyperparameters, may_differ))
    planner.split_paths = selection.split_paths(whole.tree) if selection else set()
    if not keys and saved and not is_resume:
        raise UsageError("the state is empty, so there is nothing to load into. Fill it first, or use load()")
    # Among ranks, another may have the entry.
    if selection and ranks == 1:
        for name in saved:
            if name not in keys and _is_named(name, selection):
                planner.differ((name,), "is named in only=..., but is not in the state")
    entries = {}
    for name, key in keys.items():
        own = _own_part(saved.get(name, Typed(ABSENT, None)), (name,), planner, rank, ranks)
        if isinstance(own, Typed) and own.kind == ABSENT:
            planner.lacks((name,))
        else:
            # A loader's `state_dict` may fork workers, which must not inherit the pause.
            with cycle_collector_paused() if len(tensors_in(own)) >= MANY else nullcontext():
                entries[key] = planner.plan(state[key], own, (name,), Mode.IN_PLACE)
    if selection:
        selection.check_excluded(whole, planner.skipped)
    if casts and planner.casts:
        return plan_restore(state, whole.with_tensors(planner.casts), only=only, is_resume=is_resume)
    planner.refiller.settle()
    rng = _plan_generators(planner, contents.rng, rank) if is_resume else None
    if differences := planner.differences():
        raise _mismatch(_listed(differences))
    return RestorePlan(state, planner, entries, rng, list(saved))


def _is_named(name: Tree, selection: Selection) -> bool:
    """Whether a pattern spells out this entry or a path in it, as opposed to matching it by a glob."""
    start = path_text((name,)).replace("/", ".") + "."
    return any(f"{pattern}.".replace("/", ".").startswith(start) for pattern in selection.included)


def _listed(differences: list[Mismatch]) -> list[str]:
    """A few for each entry, so that one wrong model does not hide the rest."""
    lines: list[str] = []
    counts: Counter[Path] = Counter()
    for difference in differences:
        entry = difference.path[:1]
        counts[entry] += 1
        if counts[entry] <= _MOST_FOR_ONE_ENTRY and len(lines) < _MOST_LISTED:
            lines.append(str(difference))
    left_out = len(differences) - len(lines)
    return [*lines, f"and {left_out} more"] if left_out else lines


def _own_part(saved: Tree, start: Path, planner: Planner, rank: int, ranks: int) -> Tree:
    def pick(path: Path, values: list[Tree]) -> Tree:
        if len(values) == ranks:
            return values[rank]
        if isinstance(first := values[0], Typed) and first.meta == {"preprocessor": True}:
            return first  # A tokenizer's files differ by its last use, and are not restored.
        planner.differ(path, f"differs between the {len(values)} ranks that saved it, so {ranks} cannot share it out")
        return values[0]

    return choose(saved, pick, start)


def _plan_generators(planner: Planner, states: Tree, rank: int) -> Later | None:
    if isinstance(states, Ranks):
        states = generators_for(rank, states.values)
    return None if states is None else planner.build(states)
