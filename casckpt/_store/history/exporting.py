"""Resolves the steps that an export names, and exports them: once, or as each new one comes."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from casckpt._backends import retry
from casckpt._backends.urls import open_backend
from casckpt._base.errors import AccessError, CasckptError, UnreachableError, UsageError, warn
from casckpt._files.export import Exported, ExportOptions, ExportSource, adapters, torch_file
from casckpt._files.export.carried import Carried
from casckpt._files.export.jobs import Export, plan_export
from casckpt._files.export.model import Model, choose_model
from casckpt._files.export.served import ServedFolder
from casckpt._format.contents import Contents
from casckpt._format.selection import Selection
from casckpt._store.following import Follower
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.health import LAST_GOOD_STEP
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step, read_ref, save_with_torch
from casckpt._store.history.packed_arrays import with_arrays_unpacked
from casckpt._store.history.resolver import Ref
from casckpt._store.repo.cache import ChunkCache
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository

T = TypeVar("T")
Location = str | os.PathLike[str]

_RANGE = re.compile(r"\s*([^:]+:)?([^:]+?)\.\.\s*\1?([^:]+)")
_PAUSE_IN_AN_OUTAGE = 5.0


class Exporter:
    """Exports from one store. The arguments are those of `Store.export`."""

    def __init__(
        self, repo: Repository, cache: ChunkCache | None, run: str | None, options: ExportOptions, overwrite: bool
    ) -> None:
        self._repo, self._cache, self._run, self._options, self._overwrite = repo, cache, run, options, overwrite
        self._listed: dict[str, History] = {}
        """Each run is listed once, so that `latest` and `latest~1` agree while training goes on."""

    def export(self, ref: Ref, out: Location, average: Ref | Iterable[Ref] | None, weights: object) -> Exported:
        """Exports a step, or its mean with the steps in `average`."""
        target = open_backend(out)
        others = () if average is None else average
        steps = [self._resolve(ref)]
        for given in others if isinstance(others, Iterable) and not isinstance(others, str) else [others]:
            named = self._range(given) or [self._resolve(given)]
            resolver.require_clear_run(given, self._run, named[0].run, steps[-1].run)
            steps += named
        steps = list({(step.run, step.id): step for step in steps}.values())
        sources: list[ExportSource] = []
        for step, weight in zip(steps, _parse_weights(weights, steps), strict=True):
            if len(steps) > 1 and step.record and (problem := step.record.suspect):
                raise CasckptError(
                    f"cannot average: {_label(step)} is suspect: {problem}; leave it out. {LAST_GOOD_STEP}"
                )
            # Only the first goes through the cache, in which they would displace each other.
            _, contents, reader = open_step(step, None if sources else self._cache)
            contents = _for_export(contents, reader, self._options, is_averaged=len(steps) > 1)
            sources.append(ExportSource(_label(step), contents, reader, weight))
        folder, file_name = target.folder or "", ""
        if self._options.format == "torch" and folder.endswith(torch_file.SUFFIXES) and not os.path.isdir(folder):
            folder, file_name = os.path.split(folder)
        job = plan_export(sources, self._options, save_with_torch, file_name)
        if folder:
            job.write_to_folder(folder, self._overwrite)
        else:
            job.upload(target, self._overwrite)
        return job.result

    def _history(self, ref: Ref) -> tuple[History, str]:
        name, within = resolver.split_ref(ref, resolver.run_name(self._run))
        if name not in self._listed:
            self._listed[name], _ = resolver.history_of(self._repo, ref, self._run)
        return self._listed[name], within

    def _resolve(self, ref: Ref) -> Checkpoint:
        return resolver.resolve_for_loading(*self._history(ref), self._options.selection)

    def _range(self, ref: Ref) -> list[Checkpoint]:
        """Returns the stored steps from A to B, in that order, if `ref` is `A..B` and no tag. Otherwise nothing."""
        if not (match := _RANGE.fullmatch(str(ref))):
            return []
        ends = [f"{match[1] or ''}{end}" for end in (match[2], match[3])]
        history, _ = self._history(ends[0])
        if str(ref).rpartition(":")[2].strip() in history.tags:
            return []
        line = history.holding(self._options.selection).line
        places = {step.id: place for place, step in enumerate(line)}
        first, last = (places.get(self._resolve(end).id) for end in ends)
        if first is None or last is None:
            raise UsageError(f"{ref!r} has an end that does not lead to the run's latest step; name each step instead")
        return line[first : last + 1] if first <= last else line[last : first + 1][::-1]

    def follow(self, ref: Ref, out: Location, command: object) -> NoReturn:
        """Keeps `out` at the newest healthy step, until an error ends it."""
        arguments = _parse_command(command)
        name, within = resolver.split_ref(ref, resolver.run_name(self._run))
        if within not in ("latest", "healthy"):
            raise UsageError(f"an export follows the newest healthy step; write latest in place of {within!r}")
        if not (path := open_backend(out).folder):
            raise UsageError("an export follows into a folder on this machine; for a URL, give the trainer a Publish")
        folder = ServedFolder(path, self._overwrite)
        served = None
        cache = self._cache or ChunkCache(folder.hidden / "cache")
        # One file, however large: of several shards, a reader could open old and new ones.
        self._options.shard_size = math.inf

        def update(step: Checkpoint) -> Checkpoint:
            if step.id != served:
                _, contents, reader = open_step(step, cache)
                folder.update(plan_step(contents, reader, self._options), step.step)
            return step

        run = name if self._run or ":" in str(ref) else None
        with folder.locked():
            for info in Follower(self._repo, run, math.inf, claims=False).steps():
                step = _through_outages(
                    partial(read_ref, self._repo, "healthy", info.run, self._options.selection, update)
                )
                if step.id != served:
                    served = step.id
                    if arguments:
                        _run([*arguments, str(step.step), path])
        raise AssertionError("a follower with no timeout has ended")


def _parse_weights(given: Any, steps: list[Checkpoint]) -> list[float]:
    if given is None:
        return [1.0] * len(steps)
    try:
        weights = [float(each) for each in (given.split(",") if isinstance(given, str) else given)]
    except (TypeError, ValueError):
        weights = [math.nan]
    if not all(0 < weight < math.inf for weight in weights):
        raise UsageError(f"the weights must be numbers above zero, as in 3,1, not {given!r:.100}")
    if len(weights) != len(steps) or len(steps) == 1:
        named = resolver.some([f"{step.run}:{step.step}" for step in steps])
        raise UsageError(
            f"there are {len(weights)} weights for the steps {named}; give one for each, in that order, and name the "
            "steps after the first with --average"
        )
    # By a power of two, which is exact, so that no sum overflows.
    return [math.ldexp(weight, -math.frexp(max(weights))[1]) for weight in weights]


def _parse_command(follow: object) -> list[str]:
    if follow is True:
        return []
    if not isinstance(follow, Sequence) or isinstance(follow, str | bytes):
        raise UsageError(f"follow is True, or a command as a list, such as ['./reload.sh'], not {follow!r:.100}")
    return list(map(str, follow))


def _through_outages(attempt: Callable[[], T]) -> T:
    """Repeats the attempt for as long as the store cannot be reached."""
    has_warned = False
    while True:
        try:
            return attempt()
        except AccessError:
            raise
        except UnreachableError as error:
            if not has_warned:
                warn(f"the folder stays as it is until the new step can be fetched: {error}")
            has_warned = True
            retry.pause(_PAUSE_IN_AN_OUTAGE)


def _run(command: list[str]) -> None:
    try:
        problem = f"exited with {code}" if (code := subprocess.run(command).returncode) else ""
    except OSError as error:
        problem = f"could not be started: {error.strerror}"
    if problem:
        raise CasckptError(
            f"the folder has step {command[-2]}, but {shlex.quote(command[0])} {problem}; it runs again when the "
            "export is started again"
        )


def read_model(
    repo: Repository,
    cache: ChunkCache | None,
    ref: Ref,
    run: str | None,
    only: Selection | None,
    use: Callable[[Checkpoint, Model, ChunkReader], T],
    *,
    merges: bool = False,
) -> T:
    """Gives `use` what an export would hold, but for tokenizers: by default the one pretrained model, or "model".

    With `merges`, an adapter is merged into its model.
    """

    def read(step: Checkpoint) -> T:
        _, contents, reader = open_step(step, cache)
        carried = Carried(contents)
        usual = [record.path for record in carried.models] if len(carried.models) == 1 else ["model"]
        wanted = only.patterns if only else filter(None, usual)
        paths = [*wanted, *(f"!{path}" for path in carried.preprocessors)] or None
        options = ExportOptions(paths, None, "safetensors")
        source = ExportSource(_label(step), _for_export(contents, reader, options), reader)
        model = choose_model(source, options)
        if merges and adapters.WEIGHTS in model.further:
            model = choose_model(source, ExportOptions(paths, None, "safetensors", merge_lora=True))
        if model.stem == "adapter_model":
            raise UsageError(
                f"{source.label} holds an adapter without its base model; build the PEFT model and use load_into, or "
                "export the adapter for PeftModel.from_pretrained"
            )
        return use(step, model, reader)

    return read_ref(repo, ref, run, only or Selection("model"), read)


def plan_step(contents: Contents, reader: ChunkReader, options: ExportOptions) -> Export:
    """Plans the export of one step, for a caller that writes the files itself."""
    source = ExportSource("the step", _for_export(contents, reader, options), reader)
    return plan_export([source], options, save_with_torch)


def _for_export(contents: Contents, reader: ChunkReader, options: ExportOptions, is_averaged: bool = False) -> Contents:
    """Unpacks the step's large containers, unless they go into a torch file as they are."""
    is_copied = options.format == "torch" and not is_averaged
    return contents if is_copied else with_arrays_unpacked(contents, reader, options.included)


def _label(checkpoint: Checkpoint) -> str:
    return f"step {checkpoint.step} of run {checkpoint.run!r}"
