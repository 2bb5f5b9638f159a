"""A training loop's state, going out as a snapshot and coming in as the target of a resume."""

from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._base.units import parse_count
from casckpt._files import Scan, scan
from casckpt._files.states import holds_only_files, state_in_files
from casckpt._format.contents import Blob, Contents, Fetcher
from casckpt._format.selection import Patterns, Selection
from casckpt._format.tables import Extent
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.config import allowed_changes, require_same_config
from casckpt._run.push.remote import Location
from casckpt._run.resume import ResumeRequest, Source
from casckpt._run.schedule import PUSH_AT_ONCE
from casckpt._run.snapshot import Snapshot
from casckpt._state import PerRank, RestorePlan, StateTracker
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.commit import Draft, clean_metrics
from casckpt._store.history.resolver import Ref, clean_tags
from casckpt._store.repo.repo import Repository

# Files beyond this are not copied into memory; the save then streams, and returns when it is done.
_FILES_IN_MEMORY = 64 << 20
_WITHHELD = "left out a value"

Files = Mapping[str, Location | PerRank[Location]]


class TrainingState:
    """Saves and resumes a script's state through a `Checkpointer`. The arguments are those of `Run`'s methods."""

    def __init__(self, checkpointer: Checkpointer, precision: dict[str, str], *, background: bool) -> None:
        self.checkpointer, self._precision, self._background = checkpointer, precision, background
        self.tracker = StateTracker()
        self._has_saved = False

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        tags: str | Iterable[str] = (),
        files: Files | None = None,
    ) -> None:
        """Saves the state, as `Run.save` does."""
        refusal = self.checkpointer.save(partial(self._snapshot, step, state, metrics, tags, files))
        self._has_saved = True
        if refusal:
            raise refusal

    def _snapshot(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None, tags: str | Iterable[str], files: Files | None
    ) -> Snapshot:
        """Walks the state. A first save refuses what would not come back; a later one stores the rest first."""
        coordinator = self.checkpointer.coordinator
        step, metrics, tags = parse_count(step, "the step", least=0), clean_metrics(metrics), clean_tags(tags)
        if not isinstance(files, Mapping | None):
            raise UsageError(f"files maps names to paths, as in {{'tokenizer': 'out/tok'}}, not {files!r:.100}")
        replicas = coordinator.keeps_replicas
        live = self.tracker.capture(state, coordinator.rank, coordinator.size, replicas, is_first=not self._has_saved)
        scanned = self._scan(files) if files else None
        contents = Contents(live.tree, scanned.files if scanned else [], live.rng)
        is_lacking = live.withheld or (scanned and (scanned.suspect or scanned.secret))
        return Snapshot(
            Draft(step, contents, metrics, tags, scanned, self._precision, coordinator.size),
            live,
            may_detach=self._background and (not scanned or scanned.detach(_FILES_IN_MEMORY)),
            has_shards=live.sharded and coordinator.rank > 0,
            has_partitions=live.partitioned or any(isinstance(path, PerRank) for path in (files or {}).values()),
            flags=self.tracker.flags(live) | {_WITHHELD: bool(live.withheld)},
            check_flags=partial(self._before_storing, live.withheld),
            refuse_once_stored=partial(_refuse_lack, step, live.withheld, scanned) if is_lacking else None,
        )

    def _before_storing(self, withheld: str, flags: Collection[str]) -> None:
        """Refuses a first save that lacks a value, unless the job is about to end and so can make no other."""
        self.tracker.before_storing(flags)
        if _WITHHELD in flags and not self._has_saved and PUSH_AT_ONCE not in flags:
            with self.checkpointer.coordinator.barrier("the refusal of save"):
                if withheld:
                    raise UsageError(f"cannot save {withheld}")

    def _scan(self, files: Files) -> Scan:
        paths = {name: path.value if isinstance(path, PerRank) else path for name, path in files.items()}
        checkpointer = self.checkpointer
        is_part = checkpointer.coordinator.size > 1
        return scan(paths, skip=checkpointer.folders, is_part=is_part, leave_out_secrets=self._has_saved)

    def resume(
        self,
        state: MutableMapping[Any, Any],
        ref: Ref = "latest",
        only: Patterns | None = None,
        allow_changes: Patterns = (),
        offline: bool = False,
        keep_hyperparameters: bool | None = None,
        source: Source = None,
    ) -> int:
        """Restores a step into the state, as `Run.resume` does."""
        checkpointer, coordinator = self.checkpointer, self.checkpointer.coordinator

        def make_target() -> StateTarget:
            selection = None if only is None else Selection(only)
            request = ResumeRequest.of(checkpointer.run, ref, source, only=selection, offline=offline)
            if not isinstance(state, MutableMapping):
                kind = type(state).__name__
                raise UsageError(f"resume restores into a dict, such as {{'model': model}}, not a {kind}")
            allowed = allowed_changes(allow_changes)
            self.tracker.before_resume(state, keep_hyperparameters)
            return StateTarget(self, state, request, allowed, keep_hyperparameters)

        step = checkpointer.resume(make_target)
        if self._background:
            keeps_replicas = coordinator.keeps_replicas
            size = self.tracker.measure(state, coordinator.rank, coordinator.size, keeps_replicas)
            checkpointer.pipeline.prepare(*size)
        return step


def _refuse_lack(step: int, withheld: str, scanned: Scan | None) -> None:
    if withheld:
        raise UsageError(f"step {step} is saved, but without {withheld}")
    if scanned:
        scanned.require_whole(step)


class StateTarget:
    """Restores one rank's part of a step into the script's dict."""

    def __init__(
        self,
        owner: TrainingState,
        state: MutableMapping[Any, Any],
        request: ResumeRequest,
        allowed: Selection | None,
        keep_hyperparameters: bool | None,
    ) -> None:
        """`allowed` names the fields of the config that may differ."""
        self.request = request
        self.restored: Contents | None = None
        self._owner, self._state, self._allowed = owner, state, allowed
        self._is_fork = request.run != owner.checkpointer.run
        self._keep_hyperparameters = keep_hyperparameters
        self._plan: RestorePlan

    def plan(self, contents: Contents) -> None:
        require_same_config(contents.config, self._owner.checkpointer.config, self._allowed)
        self._contents = replace(contents, tree={}) if holds_only_files(contents) else contents
        # The state inside files has to be read first, so `fetch` plans for that.
        self._is_in_files = holds_only_files(contents) and bool(self._state)
        if not self._is_in_files:
            self._make_plan()

    def _make_plan(self) -> None:
        only, coordinator = self.request.only, self._owner.checkpointer.coordinator
        may_differ = self._is_fork or bool(self._allowed)
        intent = Intent(self._keep_hyperparameters, may_differ)
        tracker = self._owner.tracker
        self._plan = tracker.plan_restore(self._state, self._contents, only, intent, coordinator.rank, coordinator.size)

    def needed_blobs(self) -> list[Blob]:
        return [] if self._is_in_files else self._plan.needed_blobs()

    def missing_extents(self) -> list[Extent]:
        return [] if self._is_in_files else [Extent(whole, *box) for whole, box in self._plan.missing_boxes()]

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        reader = self._owner.checkpointer.finder.reader(copy, disk)
        fetcher: Fetcher = reader
        if self._is_in_files:
            self._contents, fetcher = state_in_files(self._contents, reader, self._state)
            self._make_plan()
        self._plan.fetch(fetcher)

    def apply(self) -> None:
        self._plan.apply()
        is_whole = not self._is_fork and not self.request.only
        self._owner.tracker.after_resume(self._state, self._plan.saved_names if is_whole else [])
        self.restored = self._contents
