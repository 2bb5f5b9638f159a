"""Frees the packs that no checkpoint needs, without locks, beside any number of writers and readers."""

import time
from contextlib import suppress
from functools import partial

from casckpt._backends.base import TEMPORARY_SUFFIX
from casckpt._base.errors import DamagedError, NoSpaceError
from casckpt._format import names
from casckpt._format.names import PackName
from casckpt._store import chunks
from casckpt._store.ledger import Ledger
from casckpt._store.markers import live_writers
from casckpt._store.reader import Reader, batched
from casckpt._store.reencoding import SPARE_ROOM, costly_deltas, reencode
from casckpt._store.repo import Repo
from casckpt._store.transfer import AS_STORED, Wanted, transfer
from casckpt._store.writer import Writer, write

ROUTINE_WASTE = 0.2
"""The share of dead bytes above which a pack is rewritten after a save."""
THOROUGH_WASTE = 0.02

_MOST_ROUNDS = 64


class Collector:
    def __init__(self, repo: Repo) -> None:
        self.repo, self.ledger = repo, Ledger(repo)
        self._awaited: dict[str, set[str]] = {}
        """For each doom list, the writers at work when this collector first saw it."""

    @property
    def is_waiting(self) -> bool:
        """Whether some doomed packs are left for later, as writers may still rely on them."""
        return any(self._awaited.values())

    def collect(self, waste: float = ROUTINE_WASTE, cap: int | None = None, patience: float = 0) -> None:
        """Waits up to `patience` seconds for other writers. Call `repo.list_packs` shortly before."""
        repo, ledger = self.repo, self.ledger
        with suppress(NoSpaceError):  # What is doomed below may make the room for its copies.
            self.finish(patience)
        for _ in range(_MOST_ROUNDS):
            # Packs, writers, manifests: a pack's writer is then either live, or its manifest is in sight.
            writers = live_writers(repo)
            ledger.follow(repo.list_manifests())
            self.require_readable_manifests()
            self._remove_unfinished(writers)
            repo.read_indexes()
            ledger.settle()
            if picked := self.pick(writers, waste, cap):
                self._doom(picked)
                if not self.finish(patience):
                    return
                # The ledger is fresh from the sweep, and often shows that another round would find nothing.
                if not self.pick(writers, waste, cap) and not self._costly_deltas():
                    return
            elif not reencode(repo, ledger, self._costly_deltas()):
                return

    def _doom(self, packs: list[PackName]) -> None:
        repo = self.repo

        def put(group: list[PackName]) -> str:
            name = names.new_doom_list(pack.id for pack in group)
            repo.backend.put(name, [])
            return name

        for group in batched(packs, lambda pack: 1, names.PACKS_PER_DOOM_LIST):
            repo.doom_lists.append(repo.retrying(partial(put, group)))

    def pick(self, writers: set[str], waste: float, cap: int | None) -> list[PackName]:
        """The dead packs, and as many wasteful ones as there is room to rewrite."""
        repo, ledger, index = self.repo, self.ledger, self.repo.index
        dead, wasteful = [], []
        # Rewriting these would fail on what is left of a damaged chunk, or on bytes that cannot be read yet.
        unmovable = ledger.packs_with_remains(ledger.unheld) | repo.uncommitted
        for pack in index.packs.values():
            live = ledger.live_bytes.get(pack.id, 0)
            if live == pack.index_offset or pack.id in index.doomed or names.writer_of(pack.id) in writers:
                continue
            if not live and (pack.id in index.entries or (pack.id in index.unreadable and not ledger.unheld)):
                dead.append(pack)
            elif live and pack.id not in unmovable:
                wasteful.append((live / pack.index_offset, live, pack))
        excess = self.size() - sum(pack.size for pack in dead) - min(ledger.plain_size, cap or ledger.plain_size)
        room = repo.backend.free_bytes() if wasteful else None
        rewritten = []
        for share, live, pack in sorted(wasteful):
            # Past the share that is always worth it, go on only while the store is larger than it may be.
            if 1 - share <= (waste if excess <= 0 else min(waste, 0.005)):
                break
            if room is not None and (room := room - live - (pack.size - pack.index_offset)) < SPARE_ROOM:
                break
            rewritten.append(pack)
            excess -= pack.index_offset - live
        return dead + rewritten

    def size(self) -> int:
        """The bytes in manifests and undoomed packs."""
        index = self.repo.index
        packs = sum(pack.size for pack in index.packs.values() if pack.id not in index.doomed)
        return packs + sum(name.size for name in self.ledger.manifests)

    def _costly_deltas(self) -> set[bytes]:
        return costly_deltas(self.repo, self.ledger) if self.size() > self.ledger.plain_size else set()

    def finish(self, patience: float = 0) -> bool:
        """Carries out each doom list, anyone's, whose writers have ended. Returns whether none is left."""
        repo, deadline = self.repo, time.monotonic() + patience
        lists = list(repo.doom_lists)
        self._awaited = {name: self._awaited[name] for name in lists if name in self._awaited}
        while lists:
            writers = live_writers(repo)
            for name in lists:
                self._awaited[name] = self._awaited.get(name, writers) & writers
            if not self.is_waiting or time.monotonic() >= deadline:
                break
            time.sleep(repo.delays[0])
        ready = [name for name in lists if not self._awaited[name]]
        return (self._sweep(ready) if ready else True) and ready == lists

    def _sweep(self, lists: list[str]) -> bool:
        """Returns whether all the packs of these lists are gone."""
        repo, ledger = self.repo, self.ledger
        repo.check_format(again=True)
        ledger.survey()
        self.require_readable_manifests()
        # Another collector may have finished a list, or the commit that held it may have failed.
        lists = [name for name in lists if name in repo.doom_lists]
        doomed = {pack_id for name in lists for pack_id in names.packs_of_doom_list(name)}
        at_stake = self._at_stake(doomed)
        # The packs that nothing needs go first, which makes room for the copies.
        self._delete_packs(doomed - ledger.packs_with_remains(at_stake))
        if at_stake:
            lost = write(repo, lambda writer: self._rescue(writer, at_stake))
            self._delete_packs(doomed - ledger.packs_with_remains(lost))
        # Only after its packs: without the list they would pass for undoomed.
        done = [name for name in lists if repo.index.packs.keys().isdisjoint(names.packs_of_doom_list(name))]
        self._delete_lists(done)
        ledger.settle()
        return done == lists

    def _at_stake(self, doomed: set[str]) -> list[bytes]:
        """The needed chunks that would be lost with these packs, going by copies that really decode."""
        repo, index = self.repo, self.repo.index
        touched = {entry.id for pack_id in doomed for entry in index.entries.get(pack_id, ())}
        touched |= {entry.id for base in touched for entry in index.dependents.get(base, ())}
        return _unsound(repo, sorted(chunk for chunk in touched if chunk in self.ledger.references))

    def _rescue(self, writer: Writer, at_stake: list[bytes]) -> list[bytes]:
        """Copies the chunks into new packs, and returns those that it could not read."""
        repo, index = self.repo, self.repo.index
        repo.read_indexes()
        copies = [index.copies[chunk][0] for chunk in _unsound(repo, at_stake) if chunk in index.copies]
        # In stored order, so that the reads merge now and later.
        copies.sort(key=lambda entry: (entry.pack.id, entry.offset))
        wanted = {entry.id: Wanted(entry.size, "uint8", entry.size) for entry in copies}
        return transfer(Reader(repo), writer, wanted, AS_STORED)

    def _delete_packs(self, pack_ids: set[str]) -> None:
        repo, packs = self.repo, self.repo.index.packs
        if paths := [packs[pack_id].path for pack_id in sorted(pack_ids) if pack_id in packs]:
            repo.flush()
            repo.delete(paths)
            repo.index.update({key: pack for key, pack in packs.items() if key not in pack_ids}, set())

    def _delete_lists(self, lists: list[str]) -> None:
        self.repo.delete(lists)
        self.repo.doom_lists = [name for name in self.repo.doom_lists if name not in lists]

    def require_readable_manifests(self) -> None:
        for error in self.ledger.unreadable.values():
            raise DamagedError(f"no space was freed, as any pack might be needed: {error}")

    def _remove_unfinished(self, writers: set[str]) -> None:
        repo = self.repo
        # Some were listed after `writers` was, so it is asked again.
        suspects = {path for path in repo.unfinished if names.writer_of_unfinished(path) not in (None, *writers)}
        if suspects:
            writers = live_writers(repo)
            repo.delete([path for path in suspects if names.writer_of_unfinished(path) not in writers])
        repo.unfinished.clear()
        if repo.backend.is_folder:
            repo.delete([path for path in repo.names("remotes/") if path.endswith(TEMPORARY_SUFFIX)])


def _unsound(repo: Repo, wanted: list[bytes]) -> list[bytes]:
    sound = repo.workers.map(lambda chunk: chunks.is_sound(repo, chunk, recheck=True), wanted)
    return [chunk for chunk, is_sound in zip(wanted, sound, strict=True) if not is_sound]
