"""Restores a checkpoint into a live state in three steps: plan, fetch and apply. Only the last changes anything."""

from collections.abc import MutableMapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from casckpt._base.allocation import MANY, cycle_collector_paused
from casckpt._base.errors import UsageError
from casckpt._format.contents import Blob, Contents, Fetcher, Path, Ranks, Tree, Typed, bare, path_text, tensors_in
from casckpt._format.merge import ABSENT, is_kind
from casckpt._format.selection import Patterns, Selection
from casckpt._state.adapter import Later, Mode, RolledBack, Unsupported
from casckpt._state.boxes import Box, Shape
from casckpt._state.generators import set_global_states
from casckpt._state.hyperparameters import Intent
from casckpt._state.keys import plain_key
from casckpt._state.ranks import generators_for, pick_ranks
from casckpt._state.restore.differences import FailedAt
from casckpt._state.restore.planner import Planner
from casckpt._state.reused_memory import ReusedMemory

_TAKE_SAVED_SETTINGS = Intent(keep_hyperparameters=False)


@dataclass
class RestorePlan:
    """A checkpoint that has been matched with a live state: `fetch` reads what it needs, and `apply` restores it."""

    _state: MutableMapping[Any, Any]
    _planner: Planner
    _entries: dict[object, Later]
    _generators: Later | None
    saved_names: list[Tree]
    """The names of the checkpoint's entries, whether or not the state has them."""

    def needed_blobs(self) -> list[Blob]:
        """Returns the stored blobs, or the runs of their chunks, that `fetch` will read."""
        return self._planner.reader.needed_blobs()

    def missing_boxes(self) -> list[tuple[Shape, Box]]:
        """Returns the wanted parts that the pieces at hand do not cover, each with the shape of its tensor."""
        return self._planner.reader.missing_boxes()

    def fetch(self, fetcher: Fetcher, *, may_defer: bool = True, reused: ReusedMemory | None = None) -> None:
        """Reads and checks all that is needed. See `TensorReader.fetch` for the options."""
        self._planner.reader.fetch(fetcher, may_defer=may_defer, reused=reused)

    @property
    def reads_again(self) -> bool:
        """Whether memory is so short that `apply` has to read from the fetcher again."""
        return self._planner.reader.is_tight

    def apply(self) -> None:
        """Makes the checks that need the tensors' values, and then changes the state."""
        planner, mismatches = self._planner, self._planner.mismatches
        for check in planner.checks:
            check()
        mismatches.raise_if_any()
        # A module whose loader may yet refuse goes first, so that nothing else has changed if it does.
        keys = sorted(self._entries, key=lambda key: (key,) not in planner.doubtful_modules)
        doing: Path = ()
        try:
            for key in keys:
                doing = (key,)
                self._state[key] = self._entries.pop(key)()
            doing = ("the random number generators",)
            for restore in planner.last:
                restore()
            if self._generators:
                set_global_states(self._generators())
        except FailedAt as failure:
            cause = failure.__cause__
            if isinstance(cause, RolledBack):
                cause = cause.__cause__
                if failure.path == tuple(keys[:1]):
                    raise mismatches.after_rollback(failure.path, cause) from cause
            raise mismatches.after_failure(failure.path, cause) from cause
        except Exception as error:
            raise mismatches.after_failure(doing, error) from error


def plan_restore(
    state: object,
    contents: Contents,
    *,
    only: Patterns | None = None,
    rank: int = 0,
    ranks: int = 1,
    intent: Intent = _TAKE_SAVED_SETTINGS,
    is_resume: bool = True,
) -> RestorePlan:
    """Plans a restore, or raises one `UsageError` with every difference. It reads no tensor and changes nothing.

    A resume also restores the global random number generators. Any other restore, as by `load_into`, reads floats in
    the dtypes that the state has.
    """
    if not isinstance(state, MutableMapping):
        raise UsageError(
            f"resume needs a dict to restore into, such as {{'model': model}}, not a {type(state).__name__}"
        )
    selection = None if only is None else Selection(only)
    selected = selection.subset(contents, checks_excluded=False) if selection else contents
    saved = bare(selected.tree)
    if type(saved) is not dict:
        raise UsageError("this checkpoint holds no dict to resume from. Read it with load() or restore_files()")
    try:
        keys = {plain_key(key): key for key in state}
    except Unsupported as reason:
        raise UsageError(f"cannot resume into this state: {reason}") from None
    if not keys and saved and not is_resume:
        raise UsageError("the state is empty, so there is nothing to load into. Fill it first, or use load()")

    planner = Planner(state, contents.tree, selection, intent, casts=not is_resume)
    if selection and ranks == 1:  # Among ranks, another may have the entry.
        for name in saved:
            if name not in keys and _is_spelt_out(name, selection):
                planner.differ((name,), "is named in only=..., but is not in the state")
    entries = {}
    for name, key in keys.items():
        own = _part_for_rank(saved.get(name, Typed(ABSENT, None)), (name,), planner, rank, ranks)
        if is_kind(own, ABSENT):
            planner.lacks((name,))
            continue
        # Only for many tensors: a loader's `state_dict` may fork workers, which must not inherit the pause.
        with cycle_collector_paused() if len(tensors_in(own)) >= MANY else nullcontext():
            entries[key] = planner.plan(state[key], own, (name,), Mode.IN_PLACE)
    if selection:
        selection.check_excluded(contents, planner.skipped)
    planner.refiller.settle()
    rng = generators_for(rank, selected.rng.values) if isinstance(selected.rng, Ranks) else selected.rng
    generators = planner.build(rng) if is_resume and rng is not None else None
    planner.mismatches.raise_if_any()
    return RestorePlan(state, planner, entries, generators, list(saved))


def _is_spelt_out(name: Tree, selection: Selection) -> bool:
    """Whether a pattern names this entry or a path in it, as opposed to matching it by a glob."""
    start = path_text((name,)).replace("/", ".") + "."
    return any(f"{pattern}.".replace("/", ".").startswith(start) for pattern in selection.included)


def _part_for_rank(saved: Tree, start: Path, planner: Planner, rank: int, ranks: int) -> Tree:
    """Returns this rank's view of an entry. Values that differ by rank need as many ranks as saved them."""

    def pick(path: Path, values: list[Tree]) -> Tree:
        if len(values) == ranks:
            return values[rank]
        if isinstance(first := values[0], Typed) and first.meta == {"preprocessor": True}:
            return first  # A tokenizer's files differ by its last use, and are not restored.
        planner.differ(path, f"differs between the {len(values)} ranks that saved it, so {ranks} cannot share it out")
        return values[0]

    return pick_ranks(saved, pick, start)
