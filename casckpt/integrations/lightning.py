"""Keeps Lightning's checkpoints in a store, with a small pointer file at each of their paths.

Each path owns one of the tags `lightning-0`, `lightning-1`... which keeps its checkpoint from rotation. A tag that
no path owns rides along on the latest save. So removing a checkpoint only moves its tag, and that reaches even a
copy that only a remote has. Every save records which path owns which tag.
"""

import json
import os
import secrets
import sys
import warnings
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from casckpt._base.errors import CasckptError, CasckptWarning, NotFoundError, UsageError
from casckpt._base.events import Events, OnEvent, checked_callback
from casckpt._files.output import staged
from casckpt._files.paths import absolute
from casckpt._files.walk import reading
from casckpt._format.precision import Precision, parse_precision
from casckpt._run.checkpointer import Checkpointer
from casckpt._run.push.remote import Location, Remote, Remotes, as_remotes, keep_of
from casckpt._run.reading import RunReader
from casckpt._run.resume import ResumeRequest, Source
from casckpt._run.state import TrainingState
from casckpt._state.hyperparameters import Intent
from casckpt._store.history.health import ways_out
from casckpt._store.history.resolver import Ref
from casckpt._store.history.retention import Keep
from casckpt._store.store import Store
from casckpt.integrations._lightning_data import as_data
from casckpt.integrations._lightning_shards import Shards
from casckpt.integrations._lightning_trainer import (
    Retuner,
    calling_trainer,
    exit_as_terminated,
    in_both_packages,
    is_fitting,
    record_of,
)
from casckpt.integrations._node_files import MissingItems
from casckpt.integrations._nodes import Files, Nodes, waiting_for_all

__all__ = ["CasckptIO"]


if TYPE_CHECKING:
    from lightning.pytorch.plugins.io import CheckpointIO
    from lightning.pytorch.strategies import ParallelStrategy
else:
    CheckpointIO = in_both_packages("plugins.io", "CheckpointIO")

_KEEP = Keep(last=1)
_LONGEST_POINTER = 4096
# How a spawned worker hands the weights back to its parent. It is needed only until the next save.
_HANDOVER = ".temp.ckpt"
# What Lightning saves on Slurm's warning. It requeues the job as soon as that save has returned.
_BEFORE_REQUEUE = "hpc_ckpt_"
_ORIGIN_FILE = "origin.ckpt"
_BYPASSED = "a strategy that writes folders bypasses plugins, unless it is given as CasckptIO(..., strategy=strategy)"


class _Pointer(TypedDict):
    run: str
    tag: str
    owner: str
    """Random. Tags are reused, and an old copy of a pointer must not lead to another path's checkpoint."""
    resumable: bool


class _Fork(NamedTuple):
    """The step of another run that training is to start from."""

    path: str
    """Of its pointer."""
    ref: str
    source: Remote | None
    """Not in the pointer, as a URL in a file is never contacted. A `Remote` keeps its options in a spawned worker."""

    @property
    def url(self) -> str | None:
        return os.fspath(self.source.url) if self.source else None


class CasckptIO(CheckpointIO):
    """Puts Lightning's checkpoints into a store. Pass it in `Trainer(plugins=[...])`.

    The arguments are `Run`'s; `ModelCheckpoint` decides what is kept.

    The strategies for FSDP and DeepSpeed bypass plugins. Give such a `strategy` here too, as well as to the Trainer.
    """

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        remotes: Remotes = (),
        precision: Precision = None,
        strategy: "ParallelStrategy | None" = None,
        on_event: OnEvent | None = None,
    ) -> None:
        self._path, self._name, self._precision = path, name, parse_precision(precision)
        self._remotes, self._on_event = as_remotes(remotes), checked_callback(on_event)
        self._runs: dict[int, TrainingState] = {}
        """By process, as Lightning may fork."""
        self._pointers: dict[str, _Pointer] | None = None
        """By path, oldest save first. None until the open run has been resumed."""
        self._steps_at_resume: list[int] | None = None
        """Until this process saves, the workers that it spawns may."""
        self._tags: list[str] = []
        self._step: int | None = None
        """The last one saved or loaded; a save below it would start the run over."""
        self._has_removals = False
        self._dirpath: Path | None = None
        self._fork: _Fork | None = None
        self._keep_hyperparameters: bool | None = None
        self._nodes, self._strategy = Nodes(), strategy
        self._provisional: str | None = None
        """What `resume` chose on one node alone, which cannot see a step whose parts are still on the others."""
        if strategy is not None:
            self._take_over(strategy)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_runs": {}}

    def resume(
        self, dirpath: Location, ref: Ref = "latest", *, keep_hyperparameters: bool | None = None, source: Source = None
    ) -> str | None:
        """Writes the run's pointer files into `ModelCheckpoint`'s `dirpath`.

        Returns the value for `trainer.fit(ckpt_path=...)`: the newest, or None for an empty run.
        `keep_hyperparameters` is that of `Run.resume`, for whichever checkpoint `fit` is then given. A `ref` of
        another run, or a `source`, forks from that step as `Run.resume` does.
        """
        self._keep_hyperparameters = keep_hyperparameters
        self._dirpath, self._pointers, self._fork = Path(_location(dirpath)), None, None
        request = ResumeRequest.of(self._name, ref, source)
        if request.run != self._name:
            return self._point_to_origin(self._dirpath / _ORIGIN_FILE, ref, request.source)
        if request.ref != "latest":
            raise UsageError(
                f"{ref!r} names no other run; for an earlier step of this one, give `fit` the path of its pointer file"
            )
        is_provisional = getattr(self._strategy, "num_nodes", 1) > 1 and not self._nodes.group
        with warnings.catch_warnings():
            if is_provisional:  # The nodes resume again together, and warn then.
                warnings.simplefilter("ignore", CasckptWarning)
            pointers, newest = self._known_pointers(takes_suspect=False), None
        for path, pointer in pointers.items():
            if self._dirpath in Path(path).parents:
                _write_pointer(Path(path), pointer)
                newest = path if pointer["resumable"] else newest
        if not pointers:
            _refuse_other_checkpoints(self._dirpath)
        if pointers and not newest:
            raise NotFoundError(
                f"run {self._name!r} has only weights, which training cannot resume from; "
                "give this run another name, and save without save_weights_only"
            )
        self._provisional = newest if is_provisional else None
        return newest

    def _point_to_origin(self, path: Path, ref: Ref, source: str | None) -> str:
        saved, state = self._state(), dict[str, Any](index=None)
        saved.resume(state, ref, only="index", source=source)
        _refuse_other_checkpoints(path.parent)
        start = self._nodes.first(saved.checkpointer.start)
        assert start
        tag = f"{start.step}@{start.author}"
        _write_pointer(path, _Pointer(run=start.run, tag=tag, owner=state["index"]["owner"], resumable=True))
        self._fork = _Fork(str(path), f"{start.run}:{tag}", Remote(source, read_only=True) if source else None)
        return str(path)

    def _fork_at(self, path: Location) -> _Fork | None:
        return self._fork if self._fork and self._fork.path == _location(path) else None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Stores the checkpoint as a step, and writes a pointer to it at `path`."""
        _refuse(storage_options)
        self._save(path, checkpoint, {"checkpoint": as_data(checkpoint, self)})

    def _save(
        self, path: Location, checkpoint: dict[str, Any], state: dict[str, Any], files: Files | None = None
    ) -> None:
        path, pointers = _location(path), dict(self._known_pointers())
        step = checkpoint.get("global_step", self._step or 0)
        if pointers and (self._step is None or step < self._step):
            raise UsageError(
                f"run {self._name!r} has checkpoints that this training did not resume, and step {step} would start "
                "it over; call trainer.fit(ckpt_path=io.resume(dirpath)), or give this run another name"
            )
        tags, replaced = self._tags, pointers.pop(path, None)
        if not replaced and len(tags) == len(pointers):
            tags = [*tags, f"lightning-{len(tags)}"]
        free = _unowned(tags, pointers)
        pointer = _Pointer(
            run=self._name,
            tag=replaced["tag"] if replaced else free[0],
            owner=replaced["owner"] if replaced else secrets.token_hex(8),
            resumable="optimizer_states" in checkpoint,
        )
        if Path(path).name != _HANDOVER:
            pointers[path] = pointer
        pointer, pointers, tags, free = self._nodes.first((pointer, pointers, tags, free))
        index = {"owner": pointer["owner"], "step": step, "pointers": pointers, "tags": tags}
        index["built"] = record_of(calling_trainer())
        # If this raises for an earlier save, what was removed in that save's favour has to stay.
        self._pointers, self._steps_at_resume, self._has_removals = None, None, False
        self._state().save(step, state | {"index": index}, tags=free, files=files)
        self._pointers, self._tags, self._step = pointers, tags, step
        _write_pointer(Path(path), pointer)
        if Path(path).name.startswith(_BEFORE_REQUEUE):
            self._state().checkpointer.wait()

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Loads the checkpoint that a pointer names: on the CPU and without pickle, whatever the arguments say."""
        ref, saved = self._load(path)
        if "checkpoint" not in saved:
            raise UsageError(
                f"{os.fspath(path)!r} points to a strategy's own files; give CasckptIO that strategy=, "
                f"or get them with `casckpt restore {os.fspath(self._path)} {ref} FOLDER`"
            )
        self._prepare_to_fit(self._built_for(ref, saved))
        return saved["checkpoint"]

    def _built_for(self, ref: str, saved: dict[str, Any]) -> tuple[Intent, dict[str, Any]]:
        """Whose hyperparameters the user wants, and what the checkpoint's were built with."""
        is_fork = not ref.startswith(f"{self._name}:") or bool(self._fork and self._fork.ref == ref)
        return Intent(self._keep_hyperparameters, is_fork), saved["index"].get("built", {})

    def _prepare_to_fit(self, built: tuple[Intent, dict[str, Any]]) -> None:
        if is_fitting(trainer := calling_trainer()):
            Retuner(*built).join(trainer)

    def _load(self, path: Location) -> tuple[str, dict[str, Any]]:
        if fork := self._fork_at(path):
            return fork.ref, self._reader(fork.url).load(fork.ref)
        pointer = _read_pointer(absolute(path))
        reader, ref, latest = self._reader(), f"{pointer['run']}:{pointer['tag']}", f"{pointer['run']}:latest"
        # After a rewind to the last healthy step, its tag is still with a later one.
        if reader.info(ref).abandoned and reader.load(latest, only="index")["index"]["owner"] == pointer["owner"]:
            ref = latest
        # A pointer such as `last.ckpt` stands for whichever step came last, and not for one that the user picked.
        if is_fitting(calling_trainer()) and (info := reader.info(ref)).suspect:
            raise CasckptError(
                f"{os.fspath(path)!r} points to step {info.step}, which is suspect: {info.suspect}. "
                f"{ways_out(os.fspath(self._path), pointer['run'])}"
            )
        saved = reader.load(ref)
        if saved["index"]["owner"] != pointer["owner"]:
            raise NotFoundError(
                f"the checkpoint that {os.fspath(path)!r} points to was removed, or its save never finished; "
                "io.resume(dirpath) gives the newest that exists"
            )
        if pointer["run"] == self._name:
            self._step = saved["index"]["step"]
        return ref, saved

    def remove_checkpoint(self, path: Location) -> None:
        """Removes a pointer and its checkpoint. The space is freed with the next save, or by `teardown`."""
        path = _location(path)
        if os.path.isdir(path):
            raise UsageError(f"{path!r} is a folder, and not in the store; {_BYPASSED}")
        if self._known_pointers().pop(path, None):
            self._has_removals = True
        Path(path).unlink(missing_ok=True)

    def teardown(self) -> None:
        """Waits until saves are on disk and pushed. Lightning calls it whenever `fit` or another stage ends."""
        exit_as_terminated(calling_trainer(), sys.exc_info()[1])
        state = self._runs.pop(os.getpid(), None)
        pointers, has_removals = self._pointers or {}, self._has_removals
        self._pointers, self._has_removals = None, False
        if not state:
            return
        checkpointer = state.checkpointer
        if self._nodes.group:
            return self._close_with_nodes(checkpointer, _unowned(self._tags, pointers) if has_removals else [])
        with checkpointer:
            checkpointer.wait()
            freed = _unowned(self._tags, pointers) if has_removals and checkpointer.reader.steps() else []
            for tag in freed:
                Store(self._path).tag("latest", tag, local=True, run=self._name)
        if freed:
            with Store(self._path) as store:
                self._prune(store, _KEEP)

    def _close_with_nodes(self, checkpointer: Checkpointer, freed: list[str]) -> None:
        # Lightning also tears down after an error, when the other nodes must not be waited for.
        checkpointer.__exit__(*sys.exc_info())
        if sys.exc_info()[0]:
            return
        # Each node's own store may hold only its share, so the tags are moved where the steps are whole.
        stores = (remote for remote in self._remotes if isinstance(remote, Remote))
        remotes = [remote for remote in stores if remote.required and not remote.read_only]
        with self._nodes.together():
            for place in (remotes or [Remote(self._path)]) if freed and self._nodes.is_first else ():
                with Store(place.url) as store:
                    for tag in freed:
                        store.tag("latest", tag, local=True, run=self._name)
                    self._prune(store, keep_of(place, _KEEP))

    def _prune(self, store: Store, keep: Keep | None) -> None:
        """The run has closed by now, so `on_event` hears of the removals from the store."""
        with closing(Events(self._on_event)) as events:
            store._repo.events = events
            store.gc(keep, run=self._name)
            events.flush()

    def _take_over(self, strategy: "ParallelStrategy") -> None:
        if not hasattr(strategy, "local_rank"):
            raise UsageError(
                f"strategy must be the object that the Trainer is given, such as FSDPStrategy(), not {strategy!r:.100}"
            )
        shards = Shards(strategy)
        vars(strategy).update(
            save_checkpoint=partial(self._save_shards, shards),
            load_checkpoint=partial(self._load_shards, shards),
            remove_checkpoint=partial(self._remove_shards, shards),
            teardown=partial(self._tear_down_with, strategy.teardown),
        )

    def _join(self, nodes: Nodes) -> None:
        """The ranks start within `fit`. Until then, each process has had a run of its own."""
        if nodes.group and not self._nodes.group:
            self.teardown()
            self._nodes = nodes

    def _save_shards(
        self, shards: Shards, checkpoint: dict[str, Any], filepath: Location, storage_options: Any = None
    ) -> None:
        _refuse(storage_options)
        self._join(shards.nodes)
        path = Path(shards.strategy.broadcast(_location(filepath)))
        with shards.written(dict(checkpoint), path.parent) as files:
            if shards.is_leader:
                self._save(path, checkpoint, {}, files)

    def _load_shards(self, shards: Shards, checkpoint_path: Location, **options: Any) -> dict[str, Any]:
        self._join(shards.nodes)
        with waiting_for_all():
            found: Any = self._find_shards(checkpoint_path) if shards.is_leader else None
        ref, built = shards.strategy.broadcast(found)
        self._prepare_to_fit(built)
        self._provisional, parent = None, Path(_location(checkpoint_path)).parent
        source = fork.url if (fork := self._fork_at(checkpoint_path)) else None
        missing = MissingItems(source, ()) if source else MissingItems(self._path, self._remotes)
        return shards.read(partial(self._reader, source), ref, missing, parent, **options)

    def _find_shards(self, path: Location) -> Any:
        """On each node's leader. Returns the checkpoint's ref, and what it was built with, on the first."""
        nodes, found = self._nodes, None
        if nodes.group:
            if nodes.first(os.fspath(path) == self._provisional):
                dirpath = self._dirpath or Path(path).parent
                path = self.resume(dirpath, keep_hyperparameters=self._keep_hyperparameters) or path
            self._known_pointers()
            # A node may need files that another has not pushed yet.
            with nodes.together():
                self._state().checkpointer.wait()
        with nodes.together():
            if nodes.is_first:
                ref, saved = self._load(path)
                found = ref, self._built_for(ref, saved)
        self._step = nodes.first(self._step)
        return found

    def _remove_shards(self, shards: Shards, filepath: Location) -> None:
        if shards.is_leader:
            self.remove_checkpoint(filepath)

    def _tear_down_with(self, tear_down_strategy: Callable[[], None]) -> None:
        try:
            tear_down_strategy()
        finally:
            self.teardown()

    def _state(self) -> TrainingState:
        """Opens the run, once in each process."""
        if os.getpid() not in self._runs:
            group, on_event = self._nodes.group, self._on_event
            checkpointer = Checkpointer(
                self._path, self._name, keep=_KEEP, remotes=self._remotes, group=group, on_event=on_event
            )
            self._runs[os.getpid()] = TrainingState(checkpointer, self._precision, background=True)
            self._pointers = None
        return self._runs[os.getpid()]

    def _reader(self, source: str | None = None) -> RunReader:
        return self._state().checkpointer.reader_of(source)

    def _known_pointers(self, takes_suspect: bool = True) -> dict[str, _Pointer]:
        saved, reader = self._state(), self._reader()
        if self._pointers is None or (self._steps_at_resume is not None and self._steps_at_resume != reader.steps()):
            state: dict[str, Any] = {"index": None}
            try:
                saved.resume(state, only="index")
            except CasckptError:
                # Training that goes on from an earlier pointer needs the latest index, whatever that step's weights.
                if not takes_suspect or (step := self._nodes.first(_suspect_latest(reader))) is None:
                    raise
                saved.resume(state, step, only="index")
            if self._fork and not state["index"]:  # So that the first save says where it came from.
                saved.resume({"index": None}, self._fork.ref, only="index", source=self._fork.source)
            index = state["index"] or {"pointers": {}, "tags": []}
            # A path that was removed after the latest save has lost its tag to that save.
            moved = reader.info().tags if state["index"] else ()
            self._tags, self._steps_at_resume = index["tags"], None if self._nodes.group else reader.steps()
            pointers = {
                _location(path): pointer | {"run": self._name}  # The run may have been renamed.
                for path, pointer in index["pointers"].items()
                if pointer["tag"] not in moved or pointer["owner"] == index["owner"]
            }
            self._pointers = _moved_into(self._dirpath, pointers) if self._dirpath else pointers
        return self._pointers


def _suspect_latest(reader: RunReader) -> int | None:
    with suppress(CasckptError):
        if (latest := reader.info()).suspect:
            return latest.step
    return None


def _refuse_other_checkpoints(dirpath: Path) -> None:
    """Before a start from step 0, which would write its pointers over them."""
    for path in sorted(dirpath.glob("*.ckpt")):
        if path.is_dir():
            raise UsageError(f"starting from step 0 is refused, as {dirpath} holds {path.name!r}; {_BYPASSED}")
        if path.exists() and zipfile.is_zipfile(path):
            raise UsageError(
                f"starting from step 0 is refused, as {dirpath} holds the ordinary checkpoint {path.name!r}; finish "
                "that training with a Trainer that has no CasckptIO, or give ModelCheckpoint another dirpath"
            )


def _moved_into(folder: Path, pointers: dict[str, _Pointer]) -> dict[str, _Pointer]:
    """`dirpath` may be another folder on this machine. A path whose name is taken there stays as it is."""
    moved: dict[str, _Pointer] = {}
    for old, pointer in pointers.items():
        new = str(folder / Path(old).name)
        moved[old if folder in Path(old).parents or new in pointers or new in moved else new] = pointer
    return moved


def _refuse(storage_options: object) -> None:
    if storage_options is not None:
        raise UsageError("CasckptIO takes no storage_options; name other places with its remotes=")


def _unowned(tags: list[str], pointers: dict[str, _Pointer]) -> list[str]:
    owned = {pointer["tag"] for pointer in pointers.values()}
    return [tag for tag in tags if tag not in owned]


def _location(path: Location) -> str:
    return os.path.realpath(absolute(path))


def _write_pointer(path: Path, pointer: _Pointer) -> None:
    with staged(path.parent, [path.name], overwrite=True) as staging:
        (staging / path.name).write_text(json.dumps({"casckpt": pointer}) + "\n")


def _read_pointer(path: str) -> dict[str, str]:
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
