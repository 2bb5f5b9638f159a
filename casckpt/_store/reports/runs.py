"""One row for each run of a store, from the listings, the logs, the steps' records and each run's latest config."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._base.tokens import masked_by_name
from casckpt._format.names import ManifestName
from casckpt._format.record import Best
from casckpt._store.history import resolver
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.configs import differing, fields_of
from casckpt._store.reports.info import StepInfo, config_of
from casckpt._store.reports.saves import SaveNode, read_saves

_NOT_KNOWN = (NotFoundError, DamagedError, UsageError)
_TIMING = re.compile(r"(?i)(?<![a-z])((run|wall)?_?time|seconds?|secs?|ms|throughput|elapsed|duration|epoch)(?![a-z])")


@dataclass(frozen=True)
class RunInfo:
    """One run's row in `casckpt runs` and in the report."""

    run: str
    steps: int
    """How many of its `saves` are kept."""
    saves: int
    latest: StepInfo | None
    """None if the run has lost all its steps."""
    best: StepInfo | None
    winner: bool
    """Whether `best` is what the ref `*:best` names."""
    metric: str | None
    """The one that `best` goes by, or else the first of the newest save that has any."""
    curve: list[tuple[int, float]]
    """The metric at each step that was saved and is not abandoned."""
    config: dict[str, Any]
    """The fields of its latest config that are not the same in all runs."""
    stored_size: int
    plain_size: int
    diverged: bool

    @property
    def problems(self) -> list[str]:
        found = {
            "lost its steps": not self.latest,
            "diverged": self.diverged,
            "damaged": self.latest and self.latest.damaged,
            "suspect": self.latest and self.latest.suspect,
        }
        return [problem for problem, applies in found.items() if applies]


def describe_runs(repo: Repository) -> tuple[list[RunInfo], dict[str, list[SaveNode]]]:
    """Returns the runs, the best first, and their saves."""
    histories = resolver.histories(repo, None)
    sizes = _stored_sizes(repo)
    configs = _differing_configs(repo, histories.values())
    saves = read_saves(repo, histories.values())
    shared = winner = None
    with suppress(*_NOT_KNOWN):
        shared = resolver.shared_rule(histories.values())
        winner = resolver.winner_in(repo, histories.values())
    sort_keys: dict[str, tuple[object, ...]] = {}
    runs = []
    for run, history in histories.items():
        rule, best = rule_and_best(history, shared)
        if winner and winner.run == run:
            best = winner
        kept = {node.id: node.save for node in saves[run] if node.save.kept}
        line = [node.save for node in saves[run] if not node.save.abandoned]
        metric = rule.metric if rule else next(iter(metric_names(line)), None)
        sort_keys[run] = _sort_key(best, rule)
        runs.append(
            RunInfo(
                run=run,
                steps=len(kept),
                saves=len(saves[run]),
                latest=next(reversed(kept.values()), None),
                best=kept[best.id] if best else None,
                winner=bool(best and best is winner),
                metric=metric,
                curve=list({save.step: save.metrics[metric] for save in line if metric in save.metrics}.items()),
                config=configs.get(run, {}),
                stored_size=sizes[run],
                plain_size=sum(save.plain_size for save in kept.values()),
                diverged=len(history.heads) > 1,
            )
        )
    return sorted(runs, key=lambda info: sort_keys[info.run]), saves


def rule_and_best(history: History, fallback: Best | None = None) -> tuple[Best | None, Checkpoint | None]:
    """Returns the run's rule, or else `fallback`, and its best step, as far as they are known."""
    rule = next((head.best for head in history.heads if head.best), None) or resolver.trainers_rule(history)
    with suppress(*_NOT_KNOWN):
        return rule or fallback, resolver.resolve(history, "best", None if rule else fallback)
    with suppress(*_NOT_KNOWN):  # It lacks the others' metric, but its trainer may have tagged a step.
        return rule, resolver.resolve(history, "best")
    return rule, None


def _sort_key(best: Checkpoint | None, rule: Best | None) -> tuple[object, ...]:
    """Sorts the runs by their rule, and then by how good their best step is. Those without either come last."""
    if not best or not rule or rule.metric not in best.metrics:
        return (math.inf,)
    return 0, rule, best.is_suspect, best.metrics[rule.metric] * (-1 if rule.mode == "max" else 1)


def metric_names(steps: Sequence[StepInfo], first: Collection[str | None] = ()) -> list[str]:
    """Returns the steps' metrics: those in `first`, then the newest step's, and last those that are timings."""
    names = dict.fromkeys(name for info in reversed(steps) for name in info.metrics)
    return sorted(names, key=lambda name: (name not in first, bool(_TIMING.search(name))))


def _differing_configs(repo: Repository, histories: Iterable[History]) -> dict[str, dict[str, Any]]:
    """Returns, by run, the config fields that differ between the runs which have a config."""

    def read(checkpoint: Checkpoint) -> dict[str, Any]:
        with suppress(NotFoundError, DamagedError):
            return fields_of(config_of(checkpoint))
        return {}

    latest = [history.checkpoints[-1] for history in histories if history.checkpoints]
    configs = zip(latest, repo.workers.map(read, latest), strict=True)
    fields = {checkpoint.run: found for checkpoint, found in configs if found}

    def only_names_the_run(key: str) -> bool:
        return all(isinstance(text := each.get(key), str) and run in text for run, each in fields.items())

    keys = sorted(differing(list(fields.values())), key=only_names_the_run)
    return {
        run: {key: masked_by_name(key.rpartition(".")[2], each[key]) for key in keys if key in each}
        for run, each in fields.items()
    }


def config_keys(runs: Sequence[RunInfo]) -> list[str]:
    """Returns the fields that differ, those that the most runs have first."""
    return [key for key, _ in Counter(key for run in runs for key in run.config).most_common()]


def _stored_sizes(repo: Repository) -> Counter[str]:
    """Returns each run's bytes. A pack counts once, for the run with the oldest step that uses it."""
    manifests = list(repo.manifests.values())
    repo.refresh(manifests=False)
    records = {name: record for name in manifests if (record := repo.records.get(name.path))}
    packs = {name: record.packs for name, record in records.items()}
    packs |= _after_repacking(repo, packs)
    sizes, unclaimed = Counter[str](), dict(repo.index.packs)
    for name in manifests:
        sizes[name.run] += name.size
    for name in sorted(records, key=lambda name: records[name].time):
        sizes[name.run] += sum(unclaimed.pop(pack).size for pack in packs[name] if pack in unclaimed)
    return sizes


def _after_repacking(repo: Repository, packs: dict[ManifestName, list[str]]) -> dict[ManifestName, list[str]]:
    """Returns the present packs of the steps whose record names a pack that has gone. Only those are read."""

    def chunks_of(name: ManifestName) -> Iterable[bytes]:
        with suppress(NotFoundError, DamagedError):
            return repo.chunk_ids(name)
        return ()

    moved = [name for name, named in packs.items() if not repo.index.packs.keys() >= set(named)]
    if moved:
        repo.read_indexes()
    found = {}
    for name, chunks in zip(moved, repo.workers.map(chunks_of, moved), strict=True):
        entries = (entry for chunk in chunks for entry in repo.index.delta_chain(chunk) or ())
        found[name] = sorted(set(map(attrgetter("pack.id"), entries)))
    return found
