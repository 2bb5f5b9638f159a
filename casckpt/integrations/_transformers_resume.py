"""Writes a stored step back into the `output_dir` of Transformers' Trainer, with the best step before it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.contents import Blob, Contents
from casckpt._format.selection import Selection
from casckpt._format.tables import Extent
from casckpt._run.config import require_same_config
from casckpt._run.resume import ResumeRequest
from casckpt._store.history.checkpoints import Copy
from casckpt._store.repo.repo import Repository
from casckpt.integrations._trainer_run import TrainerRun
from casckpt.integrations._transformers_folders import NOTES_FILE, STATE_FILE, CheckpointFolders


class InheritedBest(NamedTuple):
    """The best step that a fork has from its parent."""

    step: int
    metrics: dict[str, Any]
    origin: str
    """The ref that the fork started from."""


class FolderResume:
    """One resume, on a node's leader. It is the checkpointer's `Target`, and writes the files as it reads them.

    So a step with a damaged file is passed over, like any other.
    """

    def __init__(
        self, run: TrainerRun, folders: CheckpointFolders, request: ResumeRequest, allowed: Selection | None
    ) -> None:
        """`allowed` names the fields of the config that may differ."""
        self._run, self._folders = run, folders
        self.request = request
        self._allowed = allowed
        self.restored: Contents | None = None
        self.written: dict[int, str] = {}
        """The steps whose folders it has written, with their refs."""
        self.origin: str | None = None
        """In a fork, the ref of the parent's step."""
        self.inherited: InheritedBest | None = None

    def resume(self, *, needs_best: bool) -> int:
        """Writes the folders, and returns the step, or 0 for an empty run."""
        run, folders, request = self._run, self._folders, self.request
        if not (step := run.checkpointer.resume(lambda: self)):
            return 0
        folders.stored.add(folders.of(step))
        self.written[step] = self._fetched_ref
        if run.nodes.group and not request.offline:
            # A node may need files of the best step that another has not pushed yet.
            with run.nodes.together():
                run.checkpointer.wait()
        from_run = self._fetched_ref.rpartition(":")[0]
        if request.run != run.name:
            self.origin = self._fetched_ref
        elif request.ref in ("latest", "healthy") and (origin := folders.notes(step).get("origin")):
            # The fork has only its inherited best, as its first save was cut off.
            parent = run.reader.info(origin)
            self.origin, step, from_run = origin, parent.step, parent.run
            self._write(step, origin)
        if request.source:
            _set_best(folders.of(step), None)
        elif best_path := _trainer_state(folders.of(step)).get("best_model_checkpoint"):
            best = int(best_path.rpartition("-")[2])
            is_there = best == step or self._write_best(best, step, from_run, needs_best)
            _set_best(folders.of(step), folders.of(best) if is_there else None)
            if is_there and self.origin:
                self.inherited = InheritedBest(best, self._metrics_of(f"{from_run}:{best}"), self.origin)
        # A killed process may have left the folders of steps that it had stored.
        folders.stored.update(folders.of(older) for older in run.nodes.first(run.reader.steps()) if older < step)
        return step

    def _write_best(self, best: int, resumed: int, from_run: str, is_needed: bool) -> bool:
        """Writes the folder of Trainer's best step so far. Returns False if it is lost, or raises if it `is_needed`."""
        try:
            self._write(best, f"{from_run}:{best}")
        except (NotFoundError, DamagedError) as error:
            # A folder that is on the disk will do, unless it is another run's.
            folder = self._folders.of(best)
            metric = _trainer_state(self._folders.of(resumed)).get("best_metric")
            is_on_disk = (folder / STATE_FILE).exists() and _trainer_state(folder).get("best_metric") == metric
            if self._run.nodes.first(is_on_disk):
                return True
            if not is_needed:
                return False
            raise type(error)(
                f"Trainer's best step so far, {best}, cannot be restored; put its folder at {folder}, or resume "
                f"once with load_best_model_at_end=False, which looks for the best anew: {error}"
            ) from error
        return True

    def _write(self, step: int, ref: str) -> None:
        with self._run.nodes.together():
            self._run.nodes.files.restore(self._run.reader, ref, self._folder_without_notes(step))
        self._folders.stored.add(self._folders.of(step))
        self.written[step] = ref

    def _folder_without_notes(self, step: int) -> Path:
        """Returns the folder to write a step into. Notes that another run has left there must not pass for its own."""
        (self._folders.of(step) / NOTES_FILE).unlink(missing_ok=True)
        return self._folders.of(step)

    def _metrics_of(self, ref: str) -> dict[str, Any]:
        with suppress(NotFoundError):
            return dict(self._run.reader.info(ref).metrics)
        return {}

    def plan(self, contents: Contents) -> None:
        require_same_config(contents.config, self._run.checkpointer.config, self._allowed)
        if not contents.files:
            raise NotFoundError(f"that step of run {self.request.run!r} holds no files, so it is not a trainer's")
        self._contents = contents

    def missing_extents(self) -> list[Extent]:
        return []

    def needed_blobs(self) -> list[Blob]:
        return []

    def fetch(self, copy: Copy, disk: Repository | None = None) -> None:
        reader = self._run.checkpointer.finder.reader(copy, disk)
        self._run.nodes.files.write(self._contents.files, reader, self._folder_without_notes(copy.name.step))
        self._fetched_ref = f"{copy.name.run}:{copy.name.step}@{copy.name.author[:6]}"

    def apply(self) -> None:
        self.restored = self._contents


def _trainer_state(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / STATE_FILE).read_bytes()))


def _set_best(folder: Path, best: Path | None) -> None:
    """Tells Trainer where its best folder is now, as `output_dir` may have moved, or else to look for one anew."""
    state = _trainer_state(folder)
    if best:
        state["best_model_checkpoint"] = str(best)
    else:
        state |= dict.fromkeys(state.keys() & {"best_model_checkpoint", "best_metric", "best_global_step"})
    (folder / STATE_FILE).write_text(json.dumps(state, indent=2))
