"""Writes a run's pointer files back for Lightning, and loads the checkpoints that they name."""

import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from casckpt._base.errors import CasckptError, NotFoundError, UsageError
from casckpt._run.push.remote import Location, Remote
from casckpt._run.resume import ResumeRequest, Source
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import Ref
from casckpt.integrations._lightning_pointers import (
    BYPASSED,
    Fork,
    Pointer,
    PointerIndex,
    read_pointer,
    real_path,
    write_pointer,
)
from casckpt.integrations._lightning_trainer import calling_trainer, is_fitting
from casckpt.integrations._retuning import BuiltWith

_ORIGIN_FILE = "origin.ckpt"


class LoadedStep(NamedTuple):
    """The step that a pointer led to."""

    ref: str
    checkpoint: dict[str, Any] | None
    """None if the step holds a strategy's own files."""
    intent: Intent
    """Whose hyperparameters the user wants."""
    built_with: BuiltWith


class PointerResume:
    """Resumes Lightning from a run. The arguments of its methods are `CasckptIO`'s."""

    def __init__(self, index: PointerIndex) -> None:
        self._index, self._run = index, index.run
        self.keep_hyperparameters: bool | None = None

    def write_pointers(self, dirpath: Location, ref: Ref = "latest", source: Source = None) -> str | None:
        """Writes the pointer files, and returns the one to resume from, or None for an empty run."""
        index, folder = self._index, Path(real_path(dirpath))
        index.dirpath, index.fork = folder, None
        request = ResumeRequest.of(self._run.name, ref, source)
        if request.run != self._run.name:
            return self._write_origin(folder / _ORIGIN_FILE, ref, request.source)
        if request.ref != "latest":
            raise UsageError(
                f"{ref!r} names no other run; for an earlier step of this one, give `fit` the path of its pointer file"
            )
        index.read(takes_suspect=False)
        if not (pointers := index.pointers()):
            _refuse_other_checkpoints(folder)
            return None
        here = {path: pointer for path, pointer in pointers.items() if folder in Path(path).parents}
        for path, pointer in here.items():
            write_pointer(Path(path), pointer)
        if not (resumable := [path for path, pointer in here.items() if pointer["resumable"]]):
            raise NotFoundError(
                f"run {self._run.name!r} has only weights, which training cannot resume from; "
                "give this run another name, and save without save_weights_only"
            )
        return resumable[-1]

    def _write_origin(self, path: Path, ref: Ref, source: str | None) -> str:
        """Writes a pointer to the step that a fork starts from."""
        state: dict[str, Any] = {"index": None}
        self._index.forget()
        self._run.open().resume(state, ref, only="index", source=source)
        _refuse_other_checkpoints(path.parent)
        start = self._run.nodes.first(self._run.checkpointer.start)
        assert start
        tag = f"{start.step}@{start.author}"
        write_pointer(path, Pointer(run=start.run, tag=tag, owner=state["index"]["owner"], resumable=True))
        self._index.fork = Fork(str(path), f"{start.run}:{tag}", Remote(source, read_only=True) if source else None)
        return str(path)

    def source_of(self, path: Location) -> str | None:
        """Returns the URL of the other store that the pointer at `path` leads to, if it does."""
        fork = self._index.fork
        return os.fspath(fork.source.url) if fork and fork.source and fork.path == real_path(path) else None

    def load(self, path: Location) -> LoadedStep:
        """Loads the step that the pointer at `path` names."""
        fork = self._index.fork
        if fork and fork.path == real_path(path):
            ref, is_fork = fork.ref, True
            saved = self._run.checkpointer.reader_of(self.source_of(path)).load(ref)
        else:
            pointer = read_pointer(path)
            ref, saved = self._follow(pointer, os.fspath(path))
            if not (is_fork := pointer["run"] != self._run.name):
                self._index.step = saved["index"]["step"]
        intent = Intent(self.keep_hyperparameters, is_fork)
        return LoadedStep(ref, saved.get("checkpoint"), intent, saved["index"].get("built", {}))

    def _follow(self, pointer: dict[str, str], path: str) -> tuple[str, dict[str, Any]]:
        """Returns the ref of a pointer's step, and what that holds."""
        reader, run = self._run.reader, pointer["run"]
        ref, latest = f"{run}:{pointer['tag']}", f"{run}:latest"
        # After a rewind to the last healthy step, its tag is still with a later one.
        if reader.info(ref).abandoned and reader.load(latest, only="index")["index"]["owner"] == pointer["owner"]:
            ref = latest
        # A pointer such as `last.ckpt` stands for whichever step came last, and not for one that the user picked.
        if is_fitting(calling_trainer()) and (info := reader.info(ref)).suspect:
            raise CasckptError(
                f"{path!r} points to step {info.step}, which is suspect: {info.suspect}. "
                f"{ways_out(os.fspath(self._run.path), run)}"
            )
        saved = reader.load(ref)
        if saved["index"]["owner"] != pointer["owner"]:
            raise NotFoundError(
                f"the checkpoint that {path!r} points to was removed, or its save never finished; "
                "io.resume(dirpath) gives the newest that exists"
            )
        return ref, saved


def _refuse_other_checkpoints(dirpath: Path) -> None:
    """Raises if a start from step 0 would write its pointers over Lightning's own checkpoints."""
    for path in sorted(dirpath.glob("*.ckpt")):
        if path.is_dir():
            raise UsageError(f"starting from step 0 is refused, as {dirpath} holds {path.name!r}; {BYPASSED}")
        if path.exists() and zipfile.is_zipfile(path):
            raise UsageError(
                f"starting from step 0 is refused, as {dirpath} holds the ordinary checkpoint {path.name!r}; finish "
                "that training with a Trainer that has no CasckptIO, or give ModelCheckpoint another dirpath"
            )
