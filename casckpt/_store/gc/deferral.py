"""Whether a routine collection can wait. In a long history it does until there is garbage enough to be worth it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from casckpt._format.names import ManifestName
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.repo import summary
from casckpt._store.repo.repo import Repository

_WAITING_SHARE = 0.02
"""Of the steps, and of the bytes."""


class _Allowance(NamedTuple):
    """How much more may become garbage before it is collected."""

    steps: float = 0
    size: float = 0

    @property
    def is_left(self) -> bool:
        return self.steps > 0 and self.size > 0


class Deferral:
    """It only estimates. While one watch stands, it counts down from its last estimate, and makes no new one."""

    def __init__(self, repo: Repository) -> None:
        self._repo, self._allowance = repo, _Allowance()
        self._watch: str | None = None

    def allows(self, removed: Sequence[Checkpoint], in_all: int, size: Callable[[], int], cap: int | None) -> bool:
        """`removed` have just gone, and `in_all` steps since the last collection. `size` gives that of the store."""
        repo, watch = self._repo, self._repo.listing.watch
        if not summary.has_long_history(repo) or repo.tombstones or repo.listing.temporary_files:
            return False
        freed = sum(checkpoint.record.added_size for checkpoint in removed if checkpoint.record)
        self._allowance = _Allowance(self._allowance.steps - len(removed), self._allowance.size - freed)
        if cap or not watch or watch.path != self._watch or not self._allowance.is_left:
            self._allowance, self._watch = self._estimate(in_all, size(), cap), watch and watch.path
        return self._allowance.is_left

    def _estimate(self, removed_steps: int, size: int, cap: int | None) -> _Allowance:
        repo, known = self._repo, summary.summary_of(self._repo)
        if not known.records or size > (cap or size):
            return _Allowance()
        strays = [repo.index.packs[pack_id] for pack_id in summary.stray_packs(repo) if pack_id not in known.lone_packs]
        gone = list(filter(None, map(ManifestName.parse, known.records.keys() - repo.manifests.keys())))
        records = filter(None, (summary.summarized_record(known, name) for name in gone))
        garbage = max(sum(pack.size for pack in strays), sum(record.added_size for record in records))
        steps = _WAITING_SHARE * len(repo.manifests) - max(len(gone), removed_steps)
        return _Allowance(steps, _WAITING_SHARE * size - garbage)
