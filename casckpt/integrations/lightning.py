"""Keeps Lightning's checkpoints in a store, with a small pointer file at each of their paths.

Each path owns one of the tags `lightning-0`, `lightning-1`... which keeps its checkpoint from rotation. A tag that
no path owns rides along on the latest save. So removing a checkpoint only moves its tag, and that reaches even a
copy that only a remote has. Every save records which path owns which tag.
"""

import importlib
import json
import os
import secrets
import types
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from casckpt._base.errors import NotFoundError, UsageError, warn
from casckpt._files.output import staged
from casckpt._files.paths import absolute
from casckpt._files.walk import reading
from casckpt._format.precision import Precision, parse_precision
from casckpt._run.push.remote import Remotes, as_remotes
from casckpt._run.run import Location, Run
from casckpt._state import plain_config
from casckpt._store.history.retention import Keep
from casckpt._store.store import Store

__all__ = ["CasckptIO"]


def _plugin_classes() -> list[type]:
    """Lightning comes under two package names, and each one's Trainer takes only its own `CheckpointIO`."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            classes.append(importlib.import_module(f"{package}.plugins.io").CheckpointIO)
    if not classes:
        raise ModuleNotFoundError("CasckptIO needs the lightning or the pytorch-lightning package", name="lightning")
    return classes


if TYPE_CHECKING:
    from lightning.pytorch.plugins.io import CheckpointIO
else:
    CheckpointIO = types.new_class("CheckpointIO", tuple(_plugin_classes()))

_KEEP = Keep(last=1)
_LONGEST_POINTER = 4096
# How a spawned worker hands the weights back to its parent. It is needed only until the next save.
_HANDOVER = ".temp.ckpt"
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_CLASSES = ("hparams_type", "datamodule_hparams_type")


class _Pointer(TypedDict):
    run: str
    tag: str
    owner: str
    """Random. Tags are reused, and an old copy of a pointer must not lead to another path's checkpoint."""
    resumable: bool


class CasckptIO(CheckpointIO):
    """For `Trainer(plugins=[...])`. The arguments are `Run`'s; `ModelCheckpoint` decides what is kept."""

    def __init__(
        self,
        path: Location,
        name: str = "main",
        *,
        remotes: Remotes = (),
        precision: Precision = None,
    ) -> None:
        parse_precision(precision)
        self._path, self._name, self._precision = path, name, precision
        self._remotes = as_remotes(remotes)
        self._runs: dict[int, Run] = {}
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

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_runs": {}}

    def resume(self, dirpath: Location) -> str | None:
        """Writes the run's pointer files into `ModelCheckpoint`'s `dirpath`.

        Returns the value for `trainer.fit(ckpt_path=...)`: the newest, or None for an empty run.
        """
        self._dirpath, self._pointers = Path(_location(dirpath)), None
        pointers, newest = self._known_pointers(), None
        for path, pointer in pointers.items():
            if self._dirpath in Path(path).parents:
                _write_pointer(Path(path), pointer)
                newest = path if pointer["resumable"] else newest
        if pointers and not newest:
            raise NotFoundError(
                f"run {self._name!r} has only weights, which training cannot resume from; "
                "give this run another name, and save without save_weights_only"
            )
        return newest

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise UsageError("CasckptIO takes no storage_options; name other places with its remotes=")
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
        index = {"owner": pointer["owner"], "step": step, "pointers": pointers, "tags": tags}
        # If this raises for an earlier save, what was removed in that save's favour has to stay.
        self._pointers, self._steps_at_resume, self._has_removals = None, None, False
        self._run().save(step, {"checkpoint": _as_data(checkpoint), "index": index}, tags=free)
        self._pointers, self._tags, self._step = pointers, tags, step
        _write_pointer(Path(path), pointer)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors load on the CPU and nothing is unpickled, whatever the last two arguments say."""
        pointer = _read_pointer(absolute(path))
        saved = self._run().load(f"{pointer['run']}:{pointer['tag']}")
        if saved["index"]["owner"] != pointer["owner"]:
            raise NotFoundError(
                f"the checkpoint that {os.fspath(path)!r} points to was removed, or its save never finished; "
                "io.resume(dirpath) gives the newest that exists"
            )
        if pointer["run"] == self._name:
            self._step = saved["index"]["step"]
        return saved["checkpoint"]

    def remove_checkpoint(self, path: Location) -> None:
        """Its space is freed with the next save, or by `teardown`."""
        path = _location(path)
        if self._known_pointers().pop(path, None):
            self._has_removals = True
        Path(path).unlink(missing_ok=True)

    def teardown(self) -> None:
        """Waits until saves are on disk and pushed. Lightning calls it whenever `fit` or another stage ends."""
        run = self._runs.pop(os.getpid(), None)
        pointers, has_removals = self._pointers or {}, self._has_removals
        self._pointers, self._has_removals = None, False
        if not run:
            return
        with run:
            run.wait()
            freed = _unowned(self._tags, pointers) if has_removals and run.steps() else []
            for tag in freed:
                Store(self._path).tag("latest", tag, run=self._name)
        if freed:
            Store(self._path).gc(_KEEP, run=self._name)

    def _run(self) -> Run:
        if os.getpid() not in self._runs:
            self._runs[os.getpid()] = Run(
                self._path, self._name, keep=_KEEP, remotes=self._remotes, precision=self._precision, group=None
            )
            self._pointers = None
        return self._runs[os.getpid()]

    def _known_pointers(self) -> dict[str, _Pointer]:
        run = self._run()
        if self._pointers is None or (self._steps_at_resume is not None and self._steps_at_resume != run.steps()):
            state: dict[str, Any] = {"index": None}
            run.resume(state, only="index")
            index = state["index"] or {"pointers": {}, "tags": []}
            # A path that was removed after the latest save has lost its tag to that save.
            moved = run.info().tags if state["index"] else ()
            self._tags, self._steps_at_resume = index["tags"], run.steps()
            pointers = {
                _location(path): pointer
                for path, pointer in index["pointers"].items()
                if pointer["tag"] not in moved or pointer["owner"] == index["owner"]
            }
            self._pointers = _moved_into(self._dirpath, pointers) if self._dirpath else pointers
        return self._pointers


def _moved_into(folder: Path, pointers: dict[str, _Pointer]) -> dict[str, _Pointer]:
    """`dirpath` may be another folder on this machine. A path whose name is taken there stays as it is."""
    moved: dict[str, _Pointer] = {}
    for old, pointer in pointers.items():
        new = str(folder / Path(old).name)
        moved[old if folder in Path(old).parents or new in pointers or new in moved else new] = pointer
    return moved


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


def _as_data(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning records whatever a module's constructor was given. Resuming reads none of it."""
    data = checkpoint | {key: plain_config(checkpoint[key]) for key in _THEIR_CLASSES if key in checkpoint}
    if "lr_schedulers" in checkpoint:
        data["lr_schedulers"] = _without_functions(checkpoint["lr_schedulers"])
    return data | {key: _plain_values(checkpoint[key]) for key in _HYPER_PARAMETERS if key in checkpoint}


def _without_functions(state: object) -> object:
    """A scheduler keeps its own value for any attribute that is missing from the state that it loads."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not _is_code(value)}
    return list(map(_without_functions, state)) if type(state) is list else state


def _is_code(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return callable(value) and not hasattr(value, "state_dict")


def _plain_values(hyper_parameters: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in hyper_parameters.items():
        try:
            plain[name] = plain_config(value)
        except UsageError:
            warn(
                f"the hyper-parameter {name!r}, a {type(value).__name__}, is not data and is left out of "
                f"checkpoints; save_hyperparameters(ignore=[{name!r}]) silences this"
            )
    return plain
