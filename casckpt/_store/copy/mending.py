"""Keeps a run's steps readable in a store that it writes to, and tells which of them could not be kept so."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from casckpt._base.errors import DamagedError, NoSpaceError, NotFoundError, UnreachableError
from casckpt._format.contents import Contents
from casckpt._format.record import Record
from casckpt._store.copy.difference import chunk_ids_of
from casckpt._store.copy.reduction import AS_SAVED, Reduction
from casckpt._store.copy.repair import belongs_here, repair
from casckpt._store.copy.sync import STEPS_RECHECKED, has_its_packs
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.commit import Draft
from casckpt._store.history.history import History
from casckpt._store.history.parts import open_root
from casckpt._store.history.resolver import some
from casckpt._store.history.retention import Keep
from casckpt._store.history.tags import drop_superseded
from casckpt._store.repo import chunks
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.encoding import store_blobs
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tables import pins_its_packs
from casckpt._store.repo.writer import WriteSession, write


class StepInMemory(NamedTuple):
    """What a process still has of the step that it saved last."""

    tensors: Contents
    """Its share of the state, in the snapshot's memory. Empty if the save took no snapshot."""
    manifest: tuple[Record, Contents] | None
    """None unless this process stored all of the step."""

    @classmethod
    def of(cls, draft: Draft, stored: Contents | None, record: Record | None) -> "StepInMemory":
        tensors = replace(draft.rounded, files=[]) if draft.is_snapshot else Contents()
        return cls(tensors, (record, stored) if record and stored else None)

    def store_again(self, repo: Repository, run: str) -> None:
        """Stores the chunks that the store can no longer rely on, and the manifest if that is damaged."""
        if not (checkpoints := History.listed(repo, run).checkpoints):
            return
        newest = checkpoints[-1]

        def work(writer: WriteSession) -> None:
            repo.read_indexes()
            store_blobs(writer, self.tensors, Bases(keeps_everything=True), is_snapshot=True)
            writer.flush()
            if self.manifest:
                record, stored = self.manifest
                if newest.id == (record.sequence, record.author) and not any(c.is_intact() for c in newest.copies):
                    writer.commit(record, stored, recount=False)

        with suppress(DamagedError, NotFoundError):  # What is not in memory is left to `Mender.mend`.
            write(repo, work)
            drop_superseded(repo, [newest])


class Mender:
    """Looks after one run in one store. It reads nothing until the store's findings raise the alarm.

    A write stores again what it finds rotten, so the new step is whole. The earlier steps are what is left to mend.
    """

    def __init__(self, repo: Repository, run: str, reduction: Reduction = AS_SAVED) -> None:
        """`reduction` is what the store takes of each step, if it is a remote."""
        self._repo, self._run, self._reduction = repo, run, reduction
        self._alarm_heard = repo.findings.last_alarm
        self._damaged: list[Checkpoint] = []

    def check(self, bases: Bases, deadline: float = math.inf, *, is_leader: bool = True) -> bool:
        """Checks every stored byte of the chunks that this process wrote or reused last, which `bases` follows.

        The leader also checks that the newest steps have their manifests and packs. It returns whether all is
        intact. A bucket is not checked.
        """
        repo, alarm = self._repo, self._repo.findings.last_alarm
        if not repo.backend.cheap_reads:
            return True
        newest = self._listed().line[-STEPS_RECHECKED:] if is_leader else []
        repo.index.checked_packs.clear()
        chains = [repo.index.delta_chain(chunk) for chunk in dict.fromkeys(chunk_ids_of(bases))]
        chunks.check(repo, filter(None, chains), deadline)
        if not all(_has_its_objects(checkpoint) or self._is_readable(checkpoint) for checkpoint in newest):
            repo.findings.raise_alarm()
        # A chunk has no chain if a push or a load has found it rotten already. That raises no new alarm.
        return all(chains) and repo.findings.last_alarm == alarm

    def mend(self, sources: Sequence[Repository] = (), *, again: bool = False) -> None:
        """Repairs the steps that newly found damage has hit, from the store itself or from `sources`.

        With `again`, it also makes another attempt at those that it could not repair before.
        """
        if self._repo.findings.last_alarm == self._alarm_heard and not (again and self._damaged):
            return
        damaged: list[Checkpoint] = []
        # Asked once, or each step would wait out the same outage.
        answering = cache(lambda: list(filter(self._answers, sources)))
        # The newest first: it matters most, and what mends it may mend the others.
        for checkpoint in reversed(self._listed().line):
            if not self._is_readable(checkpoint) and not self._repair(checkpoint, answering()):
                damaged.insert(0, checkpoint)
        self._damaged = damaged
        self._alarm_heard = self._repo.findings.last_alarm

    def loss(self, keep: Keep | None, *, is_final: bool) -> DamagedError | None:
        """Returns the error for the steps that are still damaged, and still kept.

        Before the end, those that `keep.last` is going to rotate out are left out: training need not stop for them.
        """
        if not self._damaged:
            return None
        line, url = self._listed().line, self._repo.url
        suspects = {checkpoint.id for checkpoint in self._damaged}
        self._damaged = [c for c in line if c.id in suspects and not self._is_readable(c)]
        # Of a step in parts, another node may have the same bytes. A push or a resume finds out.
        lost = [checkpoint for checkpoint in self._damaged if not checkpoint.in_parts]
        if keep and keep.last and not is_final:
            # Rotation counts only whole steps, so a damaged one stays until that many have followed it.
            whole = [checkpoint.id for checkpoint in line if checkpoint not in self._damaged][-keep.last :]
            lost = [checkpoint for checkpoint in lost if len(whole) == keep.last and checkpoint.id < whole[0]]
        if not (steps := [checkpoint.step for checkpoint in lost]):
            return None
        latest = "" if line[-1] in self._damaged else f" (the latest, step {line[-1].step}, is not affected)"
        return DamagedError(
            f"step {some(steps)} of run {self._run!r} in {url} is damaged, and no intact copy was found{latest}; "
            "check the disk, and then mend it with `casckpt verify --repair-from URL`, or `casckpt rm` it"
        )

    def _listed(self) -> History:
        history = History.listed(self._repo, self._run)
        self._repo.refresh(manifests=False)
        return history

    def _is_readable(self, checkpoint: Checkpoint) -> bool:
        """Whether a manifest of it can be read now, and each of its chunks has a copy that is not known to be bad."""
        for variant in map(Checkpoint, checkpoint.variants):
            try:
                if not self._has_its_chunks(variant):
                    return False
            except NotFoundError:
                pass  # Another process has removed it.
            except DamagedError:
                return False
        return True

    def _has_its_chunks(self, variant: Checkpoint) -> bool:
        """Whether the indexes show a sound chain for each chunk that this store should have of it."""
        opened = open_root(variant) if variant.in_parts else None
        repo, name = (opened or variant.open())[0]
        needed = list(filter(belongs_here(variant), repo.chunk_ids(name)))
        if (root := repo.root(name)) and pins_its_packs(repo, root):
            # A copy in a pack that the root does not name may be freed at any time.
            repo.read_indexes(root.pack_ids)
            others = repo.index.packs.keys() - root.pack_ids
            return all(repo.index.delta_chain(chunk, others) for chunk in needed)
        repo.read_indexes(repo.record(name).packs)
        if missing := [chunk for chunk in needed if not repo.index.delta_chain(chunk)]:
            repo.read_indexes()
        return all(map(repo.index.delta_chain, missing))

    def _answers(self, source: Repository) -> bool:
        """Lists the run in the source, and returns whether that worked."""
        with suppress(UnreachableError):
            source.refresh(packs=False, run=self._run)
            return True
        return False

    def _repair(self, checkpoint: Checkpoint, sources: Sequence[Repository]) -> bool:
        with suppress(UnreachableError, NoSpaceError):
            return repair(self._repo, checkpoint, sources, self._reduction)
        return False


def _has_its_objects(checkpoint: Checkpoint) -> bool:
    """Whether a manifest of it can be read, and the packs that it was written with are there. It reads no index."""
    return any(copy.is_intact() and has_its_packs(copy) for copy in checkpoint.variants[0])
