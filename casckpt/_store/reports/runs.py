"""One row for each run of a store, from the listings and the steps' records."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from casckpt._base.errors import DamagedError, NotFoundError, UsageError
from casckpt._format.names import ManifestName
from casckpt._store.history import resolver
from casckpt._store.history.history import History
from casckpt._store.repo.repo import Repository
from casckpt._store.reports.info import StepInfo, describe


@dataclass(frozen=True)
class RunInfo:
    run: str
    steps: int
    latest: StepInfo | None
    """None if the run has lost all its steps."""
    best: StepInfo | None
    metric: str | None
    """The one that `best` goes by, or else the first of the newest step that has any."""
    curve: list[tuple[int, float]]
    """The metric at each step that is kept and not abandoned."""
    stored_size: int
    diverged: bool


def describe_runs(repo: Repository) -> list[RunInfo]:
    histories = resolver.histories(repo, None).values()
    sizes = _stored_sizes(repo)
    return [_describe_run(repo, history, sizes[history.run]) for history in histories]


def _describe_run(repo: Repository, history: History, size: int) -> RunInfo:
    infos = dict(zip(history.checkpoints, describe(history, history.checkpoints, repo), strict=True))
    line = [infos[checkpoint] for checkpoint in history.standing if not infos[checkpoint].abandoned]
    best = None
    with suppress(NotFoundError, DamagedError, UsageError):  # It has none, or it is not known which.
        best = infos[resolver.resolve(history, "best")]
    by_rule = (head.best.metric for head in history.heads if head.best)
    metric = next(by_rule, None) or next((name for info in reversed(line) for name in info.metrics), None)
    curve = [(info.step, info.metrics[metric]) for info in line if metric in info.metrics] if metric else []
    latest = next(reversed(infos.values()), None)
    return RunInfo(history.run, len(infos), latest, best, metric, curve, size, len(history.heads) > 1)


def _stored_sizes(repo: Repository) -> Counter[str]:
    """Each pack counts once, for the run with the oldest step that uses it."""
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
    """A record names the packs that its step had at first. Only where one has gone is more than the record read."""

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
