"""The protocol's rules, each with a patch that removes it and a schedule that then goes wrong."""

import os
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

from casckpt._base.errors import DamagedError
from casckpt._format import names
from casckpt._store import chunks, collector, history, markers, revisions, rotation, sync, writer
from casckpt._store.collector import Collector
from casckpt._store.history import Copy
from casckpt._store.index import Index
from casckpt._store.ledger import Ledger
from casckpt._store.markers import Presence
from casckpt._store.reader import Reader
from casckpt._store.repo import Repo
from casckpt._store.writer import Writer
from tests.interleaving import schedules as s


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


def _unannounced(original, presence):
    return names.Marker(names.new_writer_id(presence._repo.clock()), "0" * 12, os.getpid())


def _marker_as_heartbeat(original, presence):
    presence._repo.put_empty(presence._marker.path)


@contextmanager
def _listing_before_the_marker(original, repo):
    repo.list_packs()
    with mock.patch.object(repo, "list_packs"), original(repo) as one:
        yield one


def _packs_before_doom_lists(original, repo):
    listings = {prefix: repo.names(prefix) for prefix in ("packs/", "doomed/")}
    with mock.patch.object(repo, "names", listings.get):
        original(repo)


def _only_own_doom_lists(original, repo, prefix):
    return [name for name in original(repo, prefix) if prefix != "doomed/" or name in repo.doom_lists]


def _writers_as_first_listed(original, repo):
    if not hasattr(repo, "first_writers"):
        repo.first_writers = original(repo)
    return repo.first_writers


def _sweep_with_known_doom_lists(original, one, lists):
    listing, known = one.repo.names, list(one.repo.doom_lists)
    with mock.patch.object(one.repo, "names", lambda prefix: known if prefix == "doomed/" else listing(prefix)):
        return original(one, lists)


def _surplus_by_known_packs(original, one, *arguments):
    with mock.patch.object(one.repo, "list_packs", _NOTHING if one.repo.index.packs else one.repo.list_packs):
        return original(one, *arguments)


def _write_unannounced(original, repo, work):
    presence = mock.Mock(writer=names.new_writer_id(repo.clock()))
    repo.list_packs()
    result = work(one := Writer(repo, presence))
    one.flush()
    return result


def _lists_first(original, one, pack_ids):
    one.repo.delete(one.repo.doom_lists)
    original(one, pack_ids)


def _one_name_for_all_attempts(original, one, kind):
    with mock.patch.object(one, "_new_id", _giving(one._new_id())):
        original(one, kind)


def _named_by_checkpoint(original, one, record, contents, **options):
    one.flush()
    with mock.patch.object(one, "_new_id", _giving(f"{0:020x}.0")):
        return original(one, record, contents, recount=False)


def _sparing_every_copy(original, one, *arguments):
    entries, needed = one.repo.index.entries, one.ledger.references
    return [pack for pack in original(one, *arguments) if not all(entry.id in needed for entry in entries[pack.id])]


def _deltas_first(original, index, pack, entries):
    original(index, pack, entries)
    for entry in entries:
        index.copies[entry.id] = tuple(sorted(index.copies[entry.id], key=lambda copy: not copy.delta))


def _forgetting_bases(original, index, pack, entries):
    original(index, pack, entries)
    index.dependents.clear()


def _stopping_at_lost_chunks(original, ledger):
    original(ledger)
    if ledger.unheld - ledger._repo.index.copies.keys():
        raise DamagedError("a chunk is in no pack")


def _one_listing(original, repo, run):
    return [Copy(repo, name) for name in repo.list_manifests(run)]


_NO_CHECK_OF_THE_MARKER = (Presence, "stands", _giving(True))
_PRIVATE_DOOM_LISTS = (Repo, "names", _only_own_doom_lists)

RULES = {
    "a writer puts a marker": _rule(
        s.collection_between_finding_a_chunk_and_the_commit,
        "lost",
        (Presence, "_announce", _unannounced),
        _NO_CHECK_OF_THE_MARKER,
    ),
    "heartbeats go under another name": _rule(
        s.collection_while_a_writer_sleeps_for_hours, "torn", (Presence, "beat", _marker_as_heartbeat)
    ),
    "a writer lists after its marker": _rule(
        s.collection_just_before_the_marker, "torn", (writer, "writing", _listing_before_the_marker)
    ),
    "doom lists are listed before packs": _rule(
        s.sweep_ends_within_a_writers_listings, "torn", (Repo, "list_packs", _packs_before_doom_lists)
    ),
    "a writer relies only on held chunks": _rule(
        s.collector_suspended_for_hours,
        "lost",
        (chunks, "can_rely_on", lambda original, repo, chunk: repo.index.route(chunk) is not None),
    ),
    "packs go before the manifest": _rule(s.save_and_collect, "torn", (Writer, "commit", _without(_itself, "flush"))),
    "a writer checks its marker": _rule(s.collection_while_a_writer_sleeps_for_hours, "lost", _NO_CHECK_OF_THE_MARKER),
    "a writer removes its marker": _rule(s.save_and_collect, "leak", (Presence, "withdraw", _NOTHING)),
    "live writers' packs are not picked": _rule(
        s.collection_between_a_pack_and_its_manifest,
        "wasted",
        (Collector, "pick", lambda original, one, writers, *rest: original(one, set(), *rest)),
    ),
    "a collector publishes its doom list": _rule(s.collector_suspended_for_hours, "lost", _PRIVATE_DOOM_LISTS),
    "a collector waits for the writers": _rule(
        s.collection_between_finding_a_chunk_and_the_commit,
        "torn",
        (Collector, "finish", lambda original, one, patience: one._sweep(one.repo.doom_lists)),
    ),
    "the writers are listed after the doom list": _rule(
        s.writer_starts_just_before_the_list, "torn", (collector, "live_writers", _writers_as_first_listed)
    ),
    "a lapsed writer's marker is deleted": _rule(
        s.collection_while_a_writer_sleeps_for_hours, "torn", (collector, "live_writers", _without(_itself, "delete"))
    ),
    "a sweep reads the manifests afresh": _rule(
        s.save_just_before_the_list, "lost", (Collector, "_sweep", _without(lambda one: one.ledger, "follow"))
    ),
    "a sweep reads the doom lists afresh": _rule(
        s.two_collectors_doom_a_copy_each, "lost", (Collector, "_sweep", _sweep_with_known_doom_lists)
    ),
    "packs are listed after the manifests": _rule(
        s.rotation_beside_a_torn_step, "lost", (rotation, "surplus", _surplus_by_known_packs)
    ),
    "a sweep copies out what is needed": _rule(s.repack_beside_a_reader, "lost", (Collector, "_at_stake", _giving([]))),
    "it copies as a writer": _rule(
        s.delta_moves_while_its_base_is_swept, "lost", (collector, "write", _write_unannounced)
    ),
    "packs are deleted before their list": _rule(
        s.collector_suspended_for_hours, "lost", (Collector, "_delete_packs", _lists_first)
    ),
    "the list is deleted": _rule(s.save_and_collect, "leak", (Collector, "_delete_lists", _NOTHING)),
    "anyone finishes a dead collector's list": _rule(s.collector_killed_after_its_list, "leak", _PRIVATE_DOOM_LISTS),
    "a pack's name is never reused": _rule(
        s.late_delete_of_a_pack_that_was_put_again, "lost", (Writer, "_send", _one_name_for_all_attempts)
    ),
    "a manifest's name is never reused": _rule(
        s.late_delete_of_a_step_that_was_pushed_again, "lost", (Writer, "commit", _named_by_checkpoint)
    ),
    "rotation counts only held steps": _rule(
        s.rotation_beside_a_torn_step, "lost", (rotation, "_held", lambda original, one, all_of_them: set(all_of_them))
    ),
    "a push counts only held steps": _rule(s.push_after_a_torn_push, "lost", (sync, "is_held", _giving(True))),
    "a spare manifest goes only for a held one": _rule(
        s.retagging_within_a_sweeps_listing, "lost", (revisions, "is_held", _giving(True))
    ),
    "a header precedes the first rotation": _rule(
        s.rotations_within_resumes_listings,
        "empty",
        (writer, "ensure_header", _NOTHING),
        (rotation, "ensure_header", _NOTHING),
    ),
    "an empty listing is retried": _rule(
        s.rotations_within_resumes_listings, "empty", (history, "settled_copies", _one_listing)
    ),
    "one copy of a chunk is live": _rule(
        s.two_writers_store_the_same, "leak", (Collector, "pick", _sparing_every_copy)
    ),
    "the standalone copy is preferred": _rule(
        s.costly_delta_outlives_the_step_of_its_base, "leak", (Index, "add", _deltas_first)
    ),
    "a delta keeps its base live": _rule(
        s.delta_outlives_the_step_of_its_base,
        "lost",
        (Index, "add", _forgetting_bases),
        (Ledger, "_use", lambda original, ledger, entries, change: original(ledger, entries[:1], change)),
    ),
    "an unreadable manifest stops the sweep": _rule(
        s.collection_beside_an_unreadable_manifest, "lost", (Collector, "require_readable_manifests", _NOTHING)
    ),
    "a chunk that is in no pack does not": _rule(
        s.rotation_beside_a_torn_step, "failed", (Ledger, "settle", _stopping_at_lost_chunks)
    ),
    "a reader looks again": _rule(
        s.repack_beside_a_reader, "unreadable", (Reader, "_read_one", _without(lambda one: one.repo, "list_packs"))
    ),
    "a reader may read doomed packs": _rule(
        s.reading_from_a_doomed_pack,
        "unreadable",
        (Index, "route", lambda original, index, chunk, avoid=(): original(index, chunk, {*avoid, *index.doomed})),
    ),
    "a dead writer on this host is not waited for": _rule(
        s.writer_dies_on_this_host, "leak", (markers, "_has_died", _giving(False))
    ),
}
