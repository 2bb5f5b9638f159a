"""Finds runs and steps in one store. A run of None is "main", or, for reading, the store's only run."""

import os
from collections.abc import Sequence

from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format.names import clean_run_name
from casckpt._store.history import Checkpoint, Copy, History, Ref, settled_copies, split_ref
from casckpt._store.repo import Repo


def run_name(run: str | None) -> str:
    return "main" if run is None else clean_run_name(run)


def require_folder(repo: Repo) -> None:
    if repo.backend.is_folder and not os.path.isdir(repo.url):
        raise NotFoundError(f"there is no store at {repo.url}; check the path")


def histories(repo: Repo, run: str | None) -> dict[str, History]:
    require_folder(repo)
    by_run: dict[str, list[Copy]] = {}
    for name in repo.list_manifests():
        by_run.setdefault(name.run, []).append(Copy(repo, name))
    if not repo.formatted and not by_run and not repo.backend.is_folder:
        raise NotFoundError(f"there is no store at {repo.url}; check the URL")
    by_run |= {name: settled_copies(repo, name) for name in repo.headers - by_run.keys()}
    if run is not None and (run := clean_run_name(run)) not in by_run:
        others = f"; it has {', '.join(map(repr, sorted(by_run)[:20]))}" if by_run else ", nor any other"
        raise NotFoundError(f"{repo.url} has no run {run!r}{others}")
    return {name: History.of(name, by_run[name]) for name in sorted(by_run) if run in (None, name)}


def history_of(repo: Repo, ref: Ref, run: str | None, reading: bool) -> tuple[History, str]:
    require_folder(repo)
    name, within = split_ref(ref, run_name(run))
    if copies := settled_copies(repo, name):
        return History.of(name, copies), within
    if reading and run is None and ":" not in str(ref) and len(runs := histories(repo, None)) == 1:
        (name,) = runs
    history = histories(repo, name)[name]
    if not history.checkpoints:
        raise DamagedError(f"run {name!r} has had steps in {repo.url}, but none is left; pull them again")
    return history, within


def find(repo: Repo, ref: Ref, run: str | None, reading: bool = True) -> tuple[History, Checkpoint]:
    history, ref = history_of(repo, ref, run, reading)
    return history, history.resolve(ref)


def select(repo: Repo, refs: Sequence[Ref], run: str | None, reading: bool) -> dict[History, list[Checkpoint]]:
    """The steps named, or else all, by run and in the order of saving."""
    if not refs:
        return {history: history.checkpoints for history in histories(repo, run).values()}
    by_run: dict[str, History] = {}
    chosen = set()
    for given in refs:
        history, ref = history_of(repo, given, run, reading)
        chosen.add(by_run.setdefault(history.run, history).resolve(ref))
    return {history: [c for c in history.checkpoints if c in chosen] for history in by_run.values()}
