"""The protocol's rules, each with a patch that removes it and a schedule that then goes wrong."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from casckpt._base.clock import clock
from casckpt._base.errors import DamagedError, NotFoundError
from casckpt._format import names
from casckpt._store.gc import collector, liveness, prune, safety
from casckpt._store.gc.collector import Collector
from casckpt._store.gc.liveness import Liveness
from casckpt._store.history import resolver, tags
from casckpt._store.history.checkpoints import Copy
from casckpt._store.history.history import History
from casckpt._store.repo import chunks, leases, log, side, tombstones, writer
from casckpt._store.repo.index import Index
from casckpt._store.repo.leases import Lease
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.source import StoreSource
from casckpt._store.repo.writer import WriteSession
from tests.reliability.interleaving import schedules as s


class Rule(NamedTuple):
    schedule: Callable
    harm: str
    """How the violation's message starts."""
    patches: tuple
    """Each an owner, an attribute, and a function that is given the original and its arguments."""

    @contextmanager
    def removed(self):
        with ExitStack() as stack:
            for owner, name, change in self.patches:
                stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), change)))
            yield


def _around(original, change):
    return lambda *arguments, **options: change(original, *arguments, **options)


def _rule(schedule, harm, *patches):
    return Rule(schedule, harm, patches)


def _giving(value):
    return lambda *arguments, **options: value


_NOTHING = _giving(None)


def _without(owner_of, name, stand_in=_NOTHING):
    """Calls the original while one method of an object that it uses is switched off."""

    def change(original, first, *arguments, **options):
        with mock.patch.object(owner_of(first), name, stand_in):
            return original(first, *arguments, **options)

    return change


def _itself(one):
    return one


def _unannounced(original, lease):
    return names.new_writer_id(clock.time())


def _lease_as_heartbeat(original, lease):
    lease._repo.put_empty(lease._objects[0])


@contextmanager
def _listing_before_the_lease(original, repo):
    repo.refresh(manifests=False)
    with ExitStack() as stack:
        with mock.patch.object(repo, "refresh"):
            one = stack.enter_context(original(repo))
        yield one


def _packs_before_tombstones(original, repo, *, packs=True, **options):
    original(repo, packs=False, **options)
    if packs:
        repo._take_packs(set(repo.names("packs/")), repo._list_tombstones())


def _packs_before_manifests(original, repo, *, packs=True, manifests=True, run=None):
    original(repo, manifests=False, packs=packs)
    repo.read_indexes()
    original(repo, manifests=manifests, packs=False, run=run)


def _only_own_tombstones(original, repo):
    return {path: tombstone for path, tombstone in original(repo).items() if path in repo.listing.tombstones}


def _writers_as_first_listed(original, repo, *arguments):
    if not hasattr(repo, "first_writers"):
        repo.first_writers = original(repo)
    return repo.first_writers


def _sweep_with_known_tombstones(original, one, tombstones):
    with mock.patch.object(one.repo, "_list_tombstones", _giving(dict(one.repo.listing.tombstones))):
        return original(one, tombstones)


def _write_unannounced(original, repo, work):
    lease = mock.Mock(writer=names.new_writer_id(clock.time()))
    repo.refresh(manifests=False)
    return WriteSession(repo, lease).run(work)


def _tombstones_first(original, one, pack_ids):
    one.repo.delete(list(one.repo.listing.tombstones))
    original(one, pack_ids)


def _one_name_for_all_attempts(original, one, kind):
    with mock.patch.object(one, "_new_id", _giving(one._new_id())):
        original(one, kind)


def _named_by_checkpoint(original, one, record, contents, **options):
    one.flush()
    with mock.patch.object(one, "_new_id", _giving(f"{0:020x}.0")):
        return original(one, record, contents, recount=False)


def _sparing_every_copy(original, one, *arguments):
    read, needed = one.repo.index.read, one.liveness.reference_counts
    return [pack for pack in original(one, *arguments) if not all(chunk in needed for chunk in read[pack.id].ids)]


def _deltas_first(original, index, chunk, *arguments, **options):
    deltas = tuple(copy for copy in index.copies.get(chunk, ()) if copy.delta)
    with mock.patch.dict(index.copies, {chunk: deltas}):
        chain = original(index, chunk, *arguments, **options)
    return chain or original(index, chunk, *arguments, **options)


def _forgetting_bases(original, index, pack, entries):
    original(index, pack, entries)
    index.read[pack.id] = index.read[pack.id]._replace(dependencies=frozenset())


def _stopping_at_lost_chunks(original, liveness, **options):
    original(liveness, **options)
    if liveness.unheld - liveness._repo.index.copies.keys():
        raise DamagedError("a chunk is in no pack")


def _pinning_only_tables(original, one, listed, by_chunks):
    original(one, listed, by_chunks)
    one.pinned = {table.pack.id for root in one._roots.values() for table in root.tables}


def _marks_last(original, one, record, contents, **options):
    name = original(one, replace(record, tags={}), contents, **options)
    one.put_marks(record)
    return name


def _only_the_mark(original, one, checkpoint, marks):
    one.put_marks(replace(checkpoint.record, tags=marks))


def _unheeded_watches(original, repo, listed):
    original(repo, listed)
    return False


_NO_CHECK_OF_THE_LEASE = (Lease, "stands", _giving(True))
_PRIVATE_TOMBSTONES = (Repository, "_list_tombstones", _only_own_tombstones)
_ANY_MANIFEST_IS_HELD = (Copy, "is_held", _giving(True))

RULES = {
    "a writer puts a lease": _rule(
        s.collection_between_finding_a_chunk_and_the_commit,
        "lost",
        (Lease, "_acquire", _unannounced),
        _NO_CHECK_OF_THE_LEASE,
    ),
    "heartbeats go under another name": _rule(
        s.collection_while_a_writer_sleeps_for_hours, "torn", (Lease, "renew", _lease_as_heartbeat)
    ),
    "a writer lists after its lease": _rule(
        s.collection_just_before_the_lease, "torn", (writer, "write_session", _listing_before_the_lease)
    ),
    "tombstones are listed before packs": _rule(
        s.sweep_ends_within_a_writers_listings, "torn", (Repository, "refresh", _packs_before_tombstones)
    ),
    "a writer relies only on held chunks": _rule(
        s.collector_suspended_for_hours,
        "lost",
        (chunks, "can_rely_on", lambda original, repo, chunk: repo.index.delta_chain(chunk) is not None),
    ),
    "packs go before the manifest": _rule(
        s.save_and_collect,
        "torn",
        (WriteSession, "commit", _without(_itself, "flush")),
        (WriteSession, "packs_holding", _giving([])),
    ),
    "a manifest with a chunk in no pack is refused": _rule(
        s.save_that_skips_its_chunks, "torn", (WriteSession, "packs_holding", _giving([]))
    ),
    "a writer checks its lease": _rule(s.collection_while_a_writer_sleeps_for_hours, "lost", _NO_CHECK_OF_THE_LEASE),
    "a writer releases its lease": _rule(s.save_and_collect, "leak", (Lease, "release", _NOTHING)),
    "live writers' packs are not picked": _rule(
        s.collection_between_a_pack_and_its_manifest,
        "wasted",
        (Collector, "pick", lambda original, one, writers, *rest: original(one, set(), *rest)),
    ),
    "a collector publishes its tombstone": _rule(s.collector_suspended_for_hours, "lost", _PRIVATE_TOMBSTONES),
    "a collector waits for the writers": _rule(
        s.collection_between_finding_a_chunk_and_the_commit,
        "torn",
        (Collector, "_finish", lambda original, one, patience: one._sweep(list(one.repo.listing.tombstones))),
    ),
    "the writers are listed after the tombstone": _rule(
        s.writer_starts_just_before_the_tombstone, "torn", (collector, "live_writers", _writers_as_first_listed)
    ),
    "an expired lease is deleted": _rule(
        s.collection_while_a_writer_sleeps_for_hours, "torn", (collector, "live_writers", _without(_itself, "delete"))
    ),
    "a sweep lists the manifests afresh": _rule(
        s.save_just_before_the_tombstone,
        "lost",
        (Collector, "_sweep", _without(lambda one: one.repo, "_list_manifests")),
    ),
    "a sweep lists the tombstones afresh": _rule(
        s.two_collectors_tombstone_a_copy_each, "lost", (Collector, "_sweep", _sweep_with_known_tombstones)
    ),
    "packs are listed after the manifests": _rule(
        s.rotation_beside_a_torn_step, "lost", (Repository, "refresh", _packs_before_manifests)
    ),
    "a sweep copies out what is needed": _rule(s.repack_beside_a_reader, "lost", (Collector, "_rescue", _giving([]))),
    "a delete is checked against the manifests": _rule(
        s.collector_that_has_miscounted, "lost", (safety, "at_stake", _giving([]))
    ),
    "it copies as a writer": _rule(
        s.delta_moves_while_its_base_is_swept, "lost", (collector, "write", _write_unannounced)
    ),
    "packs are deleted before their tombstone": _rule(
        s.collector_suspended_for_hours, "lost", (Collector, "_delete_packs", _tombstones_first)
    ),
    "the tombstone is deleted": _rule(s.save_and_collect, "leak", (collector, "delete_tombstones", _NOTHING)),
    "anyone finishes a dead collector's tombstone": _rule(
        s.collector_killed_after_its_tombstone, "leak", _PRIVATE_TOMBSTONES
    ),
    "a pack's name is never reused": _rule(
        s.late_delete_of_a_pack_that_was_put_again, "lost", (WriteSession, "_send", _one_name_for_all_attempts)
    ),
    "a manifest's name is never reused": _rule(
        s.late_delete_of_a_step_that_was_pushed_again, "lost", (WriteSession, "commit", _named_by_checkpoint)
    ),
    "rotation counts only held steps": _rule(
        s.rotation_beside_a_torn_step, "lost", (prune, "_is_whole", _giving(True))
    ),
    "a push counts only held steps": _rule(s.push_after_a_torn_push, "lost", _ANY_MANIFEST_IS_HELD),
    "a spare manifest goes only for a held one": _rule(
        s.retagging_within_a_sweeps_listing, "lost", _ANY_MANIFEST_IS_HELD
    ),
    "a step's tags are put before its manifest": _rule(
        s.writer_killed_between_a_step_and_its_tag, "lost", (WriteSession, "commit", _marks_last)
    ),
    "a live writer's tags are no orphans": _rule(
        s.rotation_between_a_tag_and_its_manifest, "lost", (side, "live_writers", _giving(set()))
    ),
    "a step goes only after a second listing": _rule(
        s.tagged_save_within_a_rotations_listing, "lost", (prune, "_known_before", lambda original, going, known: going)
    ),
    "a step that gains a tag gets a second name": _rule(
        s.tagging_a_step_that_is_being_rotated, "lost", (tags, "add_marks", _only_the_mark)
    ),
    "segments go only once their merger is stored": _rule(
        s.log_that_cannot_be_written, "lost", (log.Append, "put", lambda original, *both: original(*both) or True)
    ),
    "a step is logged before it goes": _rule(
        s.writer_killed_before_its_row_in_the_log, "lost", (log, "ensure_logged", _NOTHING)
    ),
    "a collector deletes the watches": _rule(
        s.watcher_outlasts_a_collection, "torn", (leases, "break_watches", _giving(False))
    ),
    "it lists the writers again after that": _rule(
        s.watcher_starts_just_before_its_watch_is_deleted, "torn", (leases, "break_watches", _unheeded_watches)
    ),
    "a writer deletes the watches": _rule(s.save_beside_a_watch, "misled", (leases, "break_watches", _giving(False))),
    "a removal deletes the watches": _rule(s.removal_beside_a_watch, "misled", (leases, "tell_watchers", _NOTHING)),
    "a header precedes the first rotation": _rule(
        s.rotations_within_resumes_listings, "empty", (Repository, "ensure_header", _NOTHING)
    ),
    "an empty listing is retried": _rule(
        s.rotations_within_resumes_listings,
        "empty",
        (resolver, "settled_history", lambda original, repo, run: History.listed(repo, run)),
    ),
    "one copy of a chunk is live": _rule(
        s.two_writers_store_the_same, "leak", (Collector, "pick", _sparing_every_copy)
    ),
    "the standalone copy is preferred": _rule(
        s.costly_delta_outlives_the_step_of_its_base, "leak", (Index, "delta_chain", _deltas_first)
    ),
    "a delta keeps its base live": _rule(
        s.delta_outlives_the_step_of_its_base,
        "lost",
        (Index, "add", _forgetting_bases),
        (Liveness, "_use", lambda original, one, entries, change: original(one, entries[-1:], change)),
    ),
    "a chain keeps every link live": _rule(
        s.chain_outlives_the_steps_of_its_links,
        "lost",
        (Index, "add", _forgetting_bases),
        (Liveness, "_use", lambda original, one, entries, change: original(one, entries[:1] + entries[-1:], change)),
    ),
    "an unreadable manifest stops the sweep": _rule(
        s.collection_beside_an_unreadable_manifest,
        "lost",
        (Collector, "require_readable_manifests", _NOTHING),
        (safety, "_reading_a_manifest", lambda original, repo, name: suppress(DamagedError, NotFoundError)),
    ),
    "a chunk that is in no pack does not": _rule(
        s.rotation_beside_a_torn_step, "failed", (Liveness, "update", _stopping_at_lost_chunks)
    ),
    "a root keeps the packs that it names": _rule(
        s.root_outlives_the_step_that_stored_its_chunk, "wasted", (Liveness, "_update_pins", _pinning_only_tables)
    ),
    "a root pins no pack that has a tombstone": _rule(
        s.collection_between_finding_a_chunk_and_a_root,
        "lost",
        (liveness, "pins_its_packs", _giving(True)),
        (safety, "pins_its_packs", _giving(True)),
    ),
    "a rotten pack of a root gets a tombstone": _rule(
        s.another_run_stores_a_roots_rotten_chunk_again, "lost", (tombstones, "put_tombstones", _NOTHING)
    ),
    "a reader looks again": _rule(
        s.repack_beside_a_reader,
        "unreadable",
        (StoreSource, "read_any_copy", _without(lambda one: one.repo, "refresh")),
    ),
    "a reader may read tombstoned packs": _rule(
        s.reading_from_a_tombstoned_pack,
        "unreadable",
        (
            Index,
            "delta_chain",
            lambda original, index, chunk, avoid=(), **_: original(index, chunk, {*avoid, *index.tombstoned}),
        ),
    ),
    "a dead writer on this host is not waited for": _rule(
        s.writer_dies_on_this_host, "leak", (leases, "_has_ended", _giving(False))
    ),
    "a lease that was left behind elsewhere is revoked early": _rule(
        s.restart_on_another_host, "leak", (collector, "left_behind", _giving(set()))
    ),
}
