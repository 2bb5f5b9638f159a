"""Frees the packs that no checkpoint needs, without locks, beside any number of writers and readers.

A collection goes in rounds. Each picks packs and puts a tombstone for them, waits for the writers that may have missed
it, and then sweeps: it copies out what is still needed, and deletes the packs and the tombstone.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter

from casckpt._backends.base import TEMPORARY_SUFFIX
from casckpt._base.clock import clock
from casckpt._base.errors import NoSpaceError
from casckpt._format import names
from casckpt._format.names import PackName
from casckpt._format.pack import is_link
from casckpt._store.gc import safety
from casckpt._store.gc.liveness import Liveness
from casckpt._store.gc.reencoding import SPARE_ROOM, reencode_costly_deltas
from casckpt._store.repo import summary
from casckpt._store.repo.leases import left_behind, live_writers
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.tombstones import delete_tombstones, put_tombstones
from casckpt._store.repo.transfer import rescue
from casckpt._store.repo.writer import WriteSession, write

ROUTINE_WASTE = 0.2
"""The share of dead bytes above which a pack is rewritten after a save."""
THOROUGH_WASTE = 0.02
"""The same for a removal that the user has asked for."""
_OVERSIZE_WASTE = 0.005
"""The same while the store is larger than plain files, or than its cap."""
_LINKS_WORTH_MOVING = 0.1
"""The share of live bytes up to which a pack of links is rewritten after a save."""
_MOST_ROUNDS = 64
_WAITING_SHARE = 0.02
"""The share of a long history's steps, and of its bytes, that may be garbage before it is collected."""


class Collector:
    """Collects one store, and remembers from one collection to the next what is live and whom it waits for."""

    def __init__(self, repo: Repository) -> None:
        self.repo = repo
        self.liveness = Liveness(repo)
        self.expects_garbage = False
        """Set it after anything that may have left garbage. A collection that ends clears it."""
        self.removed_steps = 0
        """How many steps have been removed since the last collection."""
        self._allowance: tuple[str | None, float, float] = (None, 0, 0)
        """A watch, and how many more steps and bytes may become garbage while it stands."""
        self._is_thorough = False
        self._writers: set[str] = set()
        """The writers that were at work when they were last listed."""
        self._older_packs: Collection[str] = ()
        """The packs that were known before the writers were last listed."""
        self._awaited: dict[str, set[str]] = {}
        """For each tombstone, the writers at work when this collector first saw it."""

    @property
    def has_work(self) -> bool:
        """Whether there may be garbage. Another writer counts, as it may turn out to be dead."""
        return self.expects_garbage or bool(self.repo.listing.tombstones or self.repo.listing.other_leases)

    @property
    def is_waiting(self) -> bool:
        """Whether some tombstoned packs are left for later, as writers may still rely on them."""
        return any(self._awaited.values())

    def can_wait(self, removed_sizes: Sequence[int], cap: int | None) -> bool:
        """Returns whether a routine collection can be put off. In a long history it is, until it is worth its cost.

        It only estimates. While one watch stands, it counts down by what the steps that have just gone had added.
        """
        repo = self.repo
        if not repo.listing.is_long or repo.listing.tombstones or repo.listing.temporary_files:
            return False
        if cap and self.exceeds(cap):
            return False
        watched, steps, size = self._allowance
        steps -= len(removed_sizes)
        size -= sum(removed_sizes)
        if not repo.watch or repo.watch.path != watched or min(steps, size) <= 0:
            if not (garbage := summary.estimate_garbage(repo)):
                return False
            steps = _WAITING_SHARE * len(repo.manifests) - max(garbage[0], self.removed_steps)
            size = _WAITING_SHARE * self.size() - garbage[1]
        self._allowance = (repo.watch.path if repo.watch else None, steps, size)
        return min(steps, size) > 0

    def survey(self, is_full: bool = False) -> None:
        """Lists the writers, and then the store. A writer that ended before has committed, so its packs are live."""
        repo = self.repo
        manifests = repo.manifests
        # Reuse the writer's listings if it saw no other lease, unless another's step has come or gone since.
        if repo.listing.wrote_alone and not repo.listing.tombstones and not is_full:
            left_behind(repo, is_full)
            repo.refresh(packs=False)
            if repo.manifests is manifests:
                self._writers = set()
                self._older_packs = set(repo.index.packs)
                return
        self._list_writers()
        if stale := left_behind(repo, is_full):
            self._list_writers(revoke=stale)
        repo.refresh()

    def _list_writers(self, revoke: Collection[str] = ()) -> None:
        older_packs = set(self.repo.index.packs)
        self._writers = live_writers(self.repo, revoke)
        self._older_packs = older_packs

    def look(self) -> None:
        """Brings `liveness` up to date chunk by chunk, and changes nothing in the store."""
        self.repo.refresh()
        self.liveness.update(by_chunks=True)

    def _update_liveness(self) -> None:
        self.liveness.update(by_chunks=self._is_thorough)

    def collect(self, waste: float = ROUTINE_WASTE, cap: int | None = None, patience: float = 0) -> None:
        """Frees the dead packs, and rewrites those of which more than the share `waste` is dead.

        Call `survey` shortly before. It waits up to `patience` seconds for other writers.
        """
        self.expects_garbage = True
        self._is_thorough = waste < ROUTINE_WASTE
        self._update_liveness()
        self.require_readable_manifests()
        self._remove_temporary_files()
        self._replace_damaged_tombstones()
        with suppress(NoSpaceError):  # What is tombstoned below may make the room for its copies.
            self._finish(patience)
        for _ in range(_MOST_ROUNDS):
            self._update_liveness()
            picked = self.pick(self._writers, waste, cap)
            if any(pack.id not in self._older_packs for pack in picked):
                # Their writer may have begun after the writers were listed, and be about to commit.
                self.survey()
                self._update_liveness()
                picked = [pack for pack in self.pick(self._writers, waste, cap) if pack.id in self._older_packs]
            self.require_readable_manifests()
            if picked:
                put_tombstones(self.repo, [pack.id for pack in picked])
                if not self._finish(patience):
                    break
            elif self.size() <= self.liveness.plain_size or not reencode_costly_deltas(self.repo, self.liveness):
                break
        if not self.repo.listing.tombstones and (self.repo.listing.is_long or self._is_thorough):
            summary.renew_summary(self.repo)
        self.expects_garbage = False
        self.removed_steps = 0

    def pick(self, writers: Collection[str], waste: float, cap: int | None) -> list[PackName]:
        """Returns the dead packs, and the wasteful ones that there is room to rewrite, but for those of `writers`."""
        liveness, index = self.liveness, self.repo.index
        # Rewriting these would fail on what is left of a damaged chunk, or on bytes that cannot be read yet.
        unmovable = {entry.pack.id for chunk in liveness.unheld for entry in index.remains(chunk)} | index.pending
        dead, wasteful = [], []
        for pack in index.packs.values():
            live = liveness.live_bytes.get(pack.id, 0)
            if live == pack.index_offset or pack.id in index.tombstoned or pack.id in liveness.pinned:
                continue
            if names.writer_of(pack.id) in writers:
                continue
            is_known = pack.id in index.read or (pack.id in index.unreadable and not liveness.unheld)
            if not live and (is_known or not liveness.needs_indexes):
                dead.append(pack)
            elif live and pack.id not in unmovable:
                wasteful.append(pack)
        if not wasteful:
            return dead
        allowed = min(liveness.plain_size, cap or liveness.plain_size)
        return dead + self._worth_rewriting(wasteful, waste, self.size() - sum(pack.size for pack in dead) - allowed)

    def _worth_rewriting(self, packs: list[PackName], waste: float, excess: int) -> list[PackName]:
        """Chooses among partly dead packs, the emptiest first. The store is `excess` bytes larger than it may be."""
        live_bytes = self.liveness.live_bytes
        room = self.repo.backend.free_bytes()
        spare = min(SPARE_ROOM, (room or 0) // 2)  # Or a nearly full disk would never get its dead bytes back.
        chosen = []
        for share, live, pack in sorted((live_bytes[p.id] / p.index_offset, live_bytes[p.id], p) for p in packs):
            if 1 - share <= (waste if excess <= 0 else min(waste, _OVERSIZE_WASTE)):
                break
            # The rest of a pack of links goes by itself when its chains start over.
            if excess <= 0 and waste == ROUTINE_WASTE and share > _LINKS_WORTH_MOVING and self._has_links(pack):
                continue
            if room is not None:
                room -= live + pack.size - pack.index_offset
                if room < spare:
                    break
            chosen.append(pack)
            excess -= pack.index_offset - live
        return chosen

    def _has_links(self, pack: PackName) -> bool:
        first = self.repo.index.read[pack.id].entries[0]
        return is_link(first.delta, first.length, first.size)

    def size(self) -> int:
        """Returns the bytes in manifests, and in the packs that are not tombstoned."""
        index = self.repo.index
        tombstoned = sum(index.packs[pack_id].size for pack_id in index.tombstoned)
        return sum(map(attrgetter("size"), [*index.packs.values(), *self.repo.manifests.values()])) - tombstoned

    def exceeds(self, cap: int) -> bool:
        """Returns whether `size` is above the cap. Well below it, it need not be added up."""
        cache = self.repo.cache
        if cache.largest_size > cap:
            cache.largest_size = self.size()
        return cache.largest_size > cap

    def _replace_damaged_tombstones(self) -> None:
        """Puts a new tombstone for all that a damaged one may have named. Its collector may yet delete any of it."""
        for tombstone in [each for each in self.repo.listing.tombstones.values() if each.packs is None]:
            put_tombstones(self.repo, sorted(tombstone.among(self.repo.index.packs)))
            delete_tombstones(self.repo, [tombstone.path])

    def _finish(self, patience: float) -> bool:
        """Carries out each tombstone, anyone's, whose writers have ended. Returns whether none is left."""
        deadline = clock.monotonic() + patience
        tombstones = [path for path, tombstone in self.repo.listing.tombstones.items() if tombstone.packs is not None]
        self._awaited = {name: self._awaited[name] for name in tombstones if name in self._awaited}
        while tombstones:
            self._list_writers()
            for name in tombstones:
                self._awaited[name] = self._awaited.get(name, self._writers) & self._writers
            if not self.is_waiting or clock.monotonic() >= deadline:
                break
            clock.sleep(self.repo.backend.retry_delays[0])
        if ready := [name for name in tombstones if not self._awaited[name]]:
            return self._sweep(ready) and ready == tombstones
        if tombstones:
            self._older_packs = ()  # The writers have been listed since the manifests were.
        return not tombstones

    def _sweep(self, tombstones: list[str]) -> bool:
        """Deletes these tombstones' packs, after copying out what is needed. Returns whether all of them are gone."""
        repo = self.repo
        if not self.liveness.pinned:
            repo.refresh_at_once()
        # A root's packs are relied on unread, which takes a listing in the right order.
        if self.liveness.pinned or safety.has_roots(repo):
            repo.check_format(again=True)
            repo.refresh()
        self._update_liveness()
        # Another collector may have finished a tombstone, or the commit that held it may have failed.
        tombstones = [name for name in tombstones if name in repo.listing.tombstones]
        packs_of = {name: repo.listing.tombstones[name].packs or frozenset() for name in tombstones}
        going = set[str]().union(*packs_of.values())
        at_stake = safety.at_stake(repo, going)
        # The packs that nothing needs go first, which makes room for the copies.
        self._delete_packs(going - safety.packs_to_spare(repo, at_stake))
        if at_stake:
            lost = write(repo, partial(self._rescue, at_stake))
            self._delete_packs(going - safety.packs_to_spare(repo, lost))
        # Only after its packs: without it, a writer would take them for packs that stay.
        done = [name for name in tombstones if repo.index.packs.keys().isdisjoint(packs_of[name])]
        delete_tombstones(self.repo, done)
        return done == tombstones

    def _delete_packs(self, pack_ids: set[str]) -> None:
        repo = self.repo
        packs = repo.index.packs
        if paths := [packs[pack_id].path for pack_id in sorted(pack_ids) if pack_id in packs]:
            repo.sync()
            repo.delete(paths)
            repo.index.update({key: pack for key, pack in packs.items() if key not in pack_ids})

    def _rescue(self, at_stake: list[bytes], writer: WriteSession) -> list[bytes]:
        """Copies the chunks into new packs, and returns those that it could not read."""
        repo, index = self.repo, self.repo.index
        repo.read_indexes()
        copies = [index.copies[chunk][0] for chunk in safety.unsound(repo, at_stake) if chunk in index.copies]
        # In stored order, so that the reads merge now and later.
        copies.sort(key=lambda entry: (entry.pack.id, entry.offset))
        return rescue(ChunkReader([repo]), writer, {entry.id: entry for entry in copies})

    def require_readable_manifests(self) -> None:
        """Raises if a manifest could not be read, since any pack might then be needed."""
        if errors := list(self.liveness.unreadable.values()):
            raise safety.nothing_freed(errors[0])

    def _remove_temporary_files(self) -> None:
        """Deletes what is left of the puts that dead writers never finished."""
        repo = self.repo
        owners = {path: names.writer_of_temporary(path) for path in repo.listing.temporary_files}
        if suspects := [path for path, writer in owners.items() if writer and writer not in self._writers]:
            # Their writer may have begun after the writers were listed.
            writers = live_writers(repo)
            repo.delete([path for path in suspects if owners[path] not in writers])
        repo.listing = replace(repo.listing, temporary_files=set())
        if repo.backend.folder:
            listed = repo.names("remotes/") + repo.names("doomed/")
            repo.delete([path for path in listed if path.endswith(TEMPORARY_SUFFIX)])
