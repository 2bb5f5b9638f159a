"""Keeps each of Lightning's checkpoints as a step, with a small pointer file at its path.

Each path owns one of the tags `lightning-0`, `lightning-1`... which keeps its step from rotation. A tag that no path
owns rides along on the latest save. So removing a checkpoint only moves its tag, and that reaches even a step that only
a remote has. Every save holds an index, which records what path owns which tag.
"""

import json
import math
import os
import secrets
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from casckpt._base.errors import CasckptError, UsageError
from casckpt._base.events import Events
from casckpt._files.output import staged
from casckpt._files.paths import absolute
from casckpt._files.walk import reading
from casckpt._format.record import Best
from casckpt._run.push.remote import Location, Remote, keep_of
from casckpt._store.history.retention import Keep
from casckpt._store.store import Store
from casckpt.integrations._lightning_trainer import built_with, calling_trainer, logged_metrics, rating_callback
from casckpt.integrations._nodes import Files
from casckpt.integrations._trainer_run import TrainerRun

BYPASSED = "a strategy that writes folders bypasses plugins, unless it is given as CasckptIO(..., strategy=strategy)"

_LONGEST_POINTER = 4096
# How a spawned worker hands the weights back to its parent. It is needed only until the next save.
_HANDOVER = ".temp.ckpt"
# What Lightning saves on Slurm's warning. It requeues the job as soon as that save has returned.
_BEFORE_REQUEUE = "hpc_ckpt_"


class Pointer(TypedDict):
    """What a pointer file holds."""

    run: str
    tag: str
    owner: str
    """Random. Tags are reused, and an old copy of a pointer must not lead to another path's checkpoint."""
    resumable: bool


class Fork(NamedTuple):
    """The step of another run that training is to start from."""

    path: str
    """Where its pointer file is."""
    ref: str
    source: Remote | None
    """Not in the pointer, as a URL in a file is never contacted. A `Remote` keeps its options in a spawned worker."""


class PointerIndex:
    """Knows which path owns which tag, and saves and removes checkpoints accordingly."""

    def __init__(self, run: TrainerRun) -> None:
        self.run = run
        self.dirpath: Path | None = None
        """The folder that the pointers belong in now, if `resume` has named one."""
        self.fork: Fork | None = None
        self.step: int | None = None
        """The last one saved or loaded; a save below it would start the run over."""
        self._pointers: dict[str, Pointer] = {}
        self._tags: list[str] = []
        self._freed_tags: list[str] = []
        """Those of the paths that were removed since the last save."""
        self._best: dict[str, Any] | None = None
        """The rule and the score of the step that is tagged as the best."""
        self._read_in: int | None = None
        """The opening of the run in which the index was read. Any other has to read it again."""
        self._steps_when_read: list[int] | None = None
        """The run's steps, until this process saves. Before that, the workers that it spawns may."""

    def pointers(self) -> dict[str, Pointer]:
        """Returns the pointers by path, oldest save first. With several nodes, all their leaders call it together."""
        self.run.open()
        if not self._is_current():
            self.read(takes_suspect=True)
        return self._pointers

    def _is_current(self) -> bool:
        if self._read_in != self.run.times_opened:
            return False
        return self._steps_when_read is None or self._steps_when_read == self.run.reader.steps()

    def forget(self) -> None:
        """Has the index read again when it is next needed. Removals since the last save are forgotten with it."""
        self._read_in = None

    def read(self, *, takes_suspect: bool) -> None:
        """Resumes the run, for the index of its latest step.

        Training that goes on from an earlier pointer `takes_suspect`: it needs that index whatever the weights are.
        """
        run = self.run
        self.forget()
        state: dict[str, Any] = {"index": None}
        try:
            run.open().resume(state, only="index")
        except CasckptError:
            if not takes_suspect or (step := run.nodes.first(self._suspect_latest())) is None:
                raise
            run.open().resume(state, step, only="index")
        if self.fork and not state["index"]:  # So that the first save says where it came from.
            run.open().resume({"index": None}, self.fork.ref, only="index", source=self.fork.source)
        index = state["index"] or {"pointers": {}, "tags": []}
        # A path that was removed after the latest save has lost its tag to that save.
        on_latest = run.reader.info().tags if state["index"] else ()
        pointers = {
            real_path(path): pointer | {"run": run.name}  # The run may have been renamed.
            for path, pointer in index["pointers"].items()
            if pointer["tag"] not in on_latest or pointer["owner"] == index["owner"]
        }
        self._pointers = _moved_into(self.dirpath, pointers) if self.dirpath else pointers
        self._tags, self._freed_tags = index["tags"], []
        self._best = index.get("best")
        self._steps_when_read = None if run.nodes.group else run.reader.steps()
        self._read_in = run.times_opened

    def _suspect_latest(self) -> int | None:
        with suppress(CasckptError):
            if (latest := self.run.reader.info()).suspect:
                return latest.step
        return None

    def save(
        self, path: Location, checkpoint: dict[str, Any], state: dict[str, Any], files: Files | None = None
    ) -> None:
        """Stores `state` and `files`, which stand for the checkpoint, and writes a pointer to them at `path`."""
        run, path = self.run, real_path(path)
        step = checkpoint.get("global_step", self.step or 0)
        if self.pointers() and (self.step is None or step < self.step):
            raise UsageError(
                f"run {run.name!r} has checkpoints that this training did not resume, and step {step} would start "
                "it over; call trainer.fit(ckpt_path=io.resume(dirpath)), or give this run another name"
            )
        pointer, pointers, tags, step_tags = run.nodes.first(self._assign_tag(path, "optimizer_states" in checkpoint))
        trainer = calling_trainer()
        callback = rating_callback(trainer)
        best = run.nodes.first(self._best_after_saving(path, callback))
        index = {"owner": pointer["owner"], "step": step, "pointers": pointers, "tags": tags, "best": best}
        index["built"] = built_with(trainer)
        metrics = logged_metrics(trainer) if run.nodes.is_first else {}
        rule = callback and Best(callback.monitor, callback.mode)
        if is_best := best != self._best:
            metrics[best["metric"]] = best["score"]
        # If this raises for an earlier save, what was removed in that save's favour has to stay.
        self.forget()
        run.save(step, state | {"index": index}, files, metrics, rule, is_best=is_best, tags=step_tags)
        self._pointers, self._tags, self._freed_tags = pointers, tags, []
        self._best = best
        self._read_in, self._steps_when_read = run.times_opened, None
        self.step = step
        write_pointer(Path(path), pointer)
        if Path(path).name.startswith(_BEFORE_REQUEUE):
            run.checkpointer.wait()

    def _best_after_saving(self, path: str, callback: Any) -> Any:
        """Returns what `_best` is to be. It changes only if the callback rates this save best, and rightly so.

        `ModelCheckpoint` forgets its best in another `dirpath`, takes a first NaN for the best, and may write an
        unrated checkpoint to its best path.
        """
        if not callback or callback.best_model_score is None or real_path(callback.best_model_path) != path:
            return self._best
        rule = {"metric": callback.monitor, "mode": callback.mode}
        sign = 1 if callback.mode == "min" else -1
        to_beat = sign * self._best["score"] if self._best and rule.items() <= self._best.items() else math.inf
        score = float(callback.best_model_score)
        return rule | {"score": score} if sign * score < to_beat else self._best

    def _assign_tag(self, path: str, resumable: bool) -> tuple[Pointer, dict[str, Pointer], list[str], list[str]]:
        """Returns a pointer for a save to `path`, all pointers and tags after that save, and the tags that it gets."""
        pointers, tags = dict(self._pointers), self._tags
        replaced = pointers.pop(path, None)
        if not replaced and len(tags) == len(pointers):
            tags = [*tags, f"lightning-{len(tags)}"]
        owned = {pointer["tag"] for pointer in pointers.values()}
        unowned = [tag for tag in tags if tag not in owned]
        pointer = Pointer(
            run=self.run.name,
            tag=replaced["tag"] if replaced else unowned[0],
            owner=replaced["owner"] if replaced else secrets.token_hex(8),
            resumable=resumable,
        )
        if Path(path).name != _HANDOVER:
            pointers[path] = pointer
        return pointer, pointers, tags, unowned

    def remove(self, path: Location) -> None:
        """Deletes a pointer file, and frees its tag for the next save or for `close`."""
        path = real_path(path)
        if os.path.isdir(path):
            raise UsageError(f"{path!r} is a folder, and not in the store; {BYPASSED}")
        if removed := self.pointers().pop(path, None):
            self._freed_tags.append(removed["tag"])
        Path(path).unlink(missing_ok=True)

    def close(self) -> None:
        """Closes the run, if this process has it open, and removes the steps whose tags were freed since a save."""
        run = self.run
        freed = self._freed_tags if self._read_in == run.times_opened else []
        self.forget()
        if not (checkpointer := run.release()):
            return
        if not run.nodes.group:
            with checkpointer:  # It pushes the moved tags as it closes.
                checkpointer.wait()
                steps = checkpointer.reader.steps() if freed else []
                # A worker that has saved since may have given the tags to other paths.
                if not steps or self._steps_when_read not in (None, steps):
                    freed = []
                self._tag_latest(run.path, freed)
            if freed:
                self._rotate(run.path, run.keep)
            return
        # Lightning also tears down after an error, when the other nodes must not be waited for.
        checkpointer.__exit__(*sys.exc_info())
        if sys.exc_info()[0]:
            return
        with run.nodes.together():
            if freed and run.nodes.is_first:
                # Each node's own store may hold only its share, so the tags are moved where the steps are whole.
                remotes = [each for each in run.remotes if isinstance(each, Remote)]
                for place in [each for each in remotes if each.required and not each.read_only] or [Remote(run.path)]:
                    self._tag_latest(place.url, freed)
                    self._rotate(place.url, keep_of(place, run.keep))

    def _tag_latest(self, url: Location, tags: list[str]) -> None:
        for tag in tags:
            with Store(url) as store:
                store.tag("latest", tag, local=True, run=self.run.name)

    def _rotate(self, url: Location, keep: Keep | None) -> None:
        """Applies a policy to the closed run, and tells `on_event` of what that removes."""
        with Store(url) as store, closing(Events(self.run.on_event)) as events:
            store._repo.events = events
            store.gc(keep, run=self.run.name)
            events.flush()


def _moved_into(folder: Path, pointers: dict[str, Pointer]) -> dict[str, Pointer]:
    """Moves the paths into a folder, unless their names are taken there. It may be another on each machine."""
    moved: dict[str, Pointer] = {}
    for old, pointer in pointers.items():
        new = str(folder / Path(old).name)
        stays = folder in Path(old).parents or new in pointers or new in moved
        moved[old if stays else new] = pointer
    return moved


def real_path(path: Location) -> str:
    return os.path.realpath(absolute(path))


def write_pointer(path: Path, pointer: Pointer) -> None:
    with staged(path.parent, [path.name], overwrite=True) as staging:
        (staging / path.name).write_text(json.dumps({"casckpt": pointer}) + "\n")


def read_pointer(path: Location) -> dict[str, str]:
    """Returns the run, the tag and the owner that a pointer file names."""
    path = absolute(path)
    with reading(path), open(path, "rb") as file:
        start = file.read(_LONGEST_POINTER)
    try:
        pointer = json.loads(start)["casckpt"]
        return {field: pointer[field] for field in ("run", "tag", "owner")}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(
            f"{path!r} is not a casckpt pointer file; read an ordinary checkpoint with torch.load, "
            "or with a Trainer that has no CasckptIO"
        ) from None
