"""Directed interleavings. Each returns its scene, which the caller concludes.

A state such as "a0 b0" names a step's tensors. The first that is saved goes into one pack.
"""

from contextlib import suppress
from unittest import mock

from casckpt._base.errors import DamagedError
from casckpt._store.repo.writer import WriteSession
from tests.reliability.interleaving.oracle import require
from tests.reliability.interleaving.scene import Process, Scene
from tests.reliability.interleaving.world import Fate

DEAD_PACK = ("a0 b0", "c0 d0")
"""Rotation leaves the first step's pack dead."""
WASTEFUL_PACK = ("a0 b0", "a0 c0")
GC, ROTATE, COLLECT = ("gc",), ("rotate",), ("collect",)
SAVE_THE_FIRST_AGAIN = ("save", "a0 b0")


def _blind(scene):
    """Listings miss whatever comes or goes while they run."""
    scene.world.glimpse = lambda name: False
    return scene


def save_and_collect():
    scene = Scene(saved=DEAD_PACK)
    scene.do(("save", "c0 e0"))
    scene.do(GC)
    scene.oracle.check_no_debris()
    return scene


def collection_between_finding_a_chunk_and_the_commit():
    scene = Scene(saved=DEAD_PACK)
    scene.start("writer", SAVE_THE_FIRST_AGAIN).until("put steps/")
    scene.do(GC)
    return scene


def collection_while_a_writer_sleeps_for_hours():
    scene = Scene(saved=DEAD_PACK)
    scene.start("writer", ("save", "a0 e0")).until("put packs/")
    scene.world.lapse()
    scene.do(GC)
    return scene


def collection_just_before_the_lease():
    scene = Scene(saved=DEAD_PACK)
    scene.start("writer", ("read", 0), SAVE_THE_FIRST_AGAIN).until("put writers/")
    scene.do(GC)
    return scene


def collection_between_a_pack_and_its_manifest():
    scene = Scene()
    scene.start("writer", ("save", "a0 b0")).until("put steps/")
    scene.do(COLLECT)
    require(not scene.world.under("doomed/"), "wasted: a new step's pack is tombstoned, and will have to be copied")
    return scene


def collector_suspended_for_hours():
    scene = Scene(saved=DEAD_PACK)
    scene.start("collector", GC).until("delete packs/")
    scene.world.lapse()
    scene.do(SAVE_THE_FIRST_AGAIN)
    return scene


def collector_wakes_after_another_did_its_work():
    scene = Scene(saved=DEAD_PACK)
    scene.start("collector", GC).until("delete packs/")
    scene.world.lapse()
    scene.do(COLLECT, SAVE_THE_FIRST_AGAIN, GC)
    return scene


def collector_killed_after_its_tombstone():
    scene = Scene(saved=WASTEFUL_PACK)
    scene.start("collector", GC).past("put doomed/").kill()
    return scene


def disk_fills_behind_a_killed_collector():
    """Its tombstone cannot be finished without room, which only a new one can make."""
    scene = collector_killed_after_its_tombstone()
    scene.do(("save", "x0 e0", "other"), ("save", "f0", "other"), ("rotate", "other"))
    scene.world.capacity = scene.world.size()
    scene.do(COLLECT)
    scene.oracle.check_no_debris()
    return scene


def sweep_ends_within_a_writers_listings():
    scene = Scene(saved=DEAD_PACK)
    writer = scene.start("writer", ("read", 0), SAVE_THE_FIRST_AGAIN).until("put writers/")
    collector = scene.start("collector", GC).until("delete packs/")
    writer.past("end of list packs/")
    collector.finish()
    return scene


def writer_starts_just_before_the_tombstone():
    scene = Scene(saved=DEAD_PACK)
    collector = scene.start("collector", GC).until("put doomed/")
    scene.start("writer", SAVE_THE_FIRST_AGAIN).until("put steps/")
    collector.finish()
    return scene


def save_just_before_the_tombstone():
    scene = Scene(saved=DEAD_PACK)
    scene.start("collector", GC).until("put doomed/")
    scene.do(SAVE_THE_FIRST_AGAIN)
    return scene


def two_collectors_tombstone_a_copy_each():
    scene = Scene()
    slow = scene.start("writer", ("save", "a0", "slow")).until("put packs/")
    scene.do(("save", "a0 e0"), ("save", "a0"), ROTATE)
    # One tombstones the newer copy of a0, for the waste beside it. That is needed again when the other picks the older.
    first = scene.start("collector 1", COLLECT).until("put doomed/")
    slow.finish()
    scene.do(("save", "a0 e0"))
    scene.start("collector 2", COLLECT).until("delete packs/")
    first.past("delete packs/").kill()
    return scene


def delta_moves_while_its_base_is_swept():
    scene = _blind(Scene(saved=("a0 b0", "a1 b1", "a1 b0", "a1 c0")))
    second = scene.start("collector 2", ("read",), COLLECT).until("list writers/").past("end of list doomed/")
    first = scene.start("collector 1", ("rotate", "main", 2), COLLECT).until("put doomed/")
    scene.do(ROTATE)
    first.until("put packs/")
    second.until("put doomed/").past("list packs/")
    first.past("delete packs/").kill()
    return scene


def late_delete_of_a_pack_that_was_put_again():
    scene = Scene(saved=("a0 b0",))
    writer = scene.start("writer", ("save", "e0 f0")).past("put packs/", Fate.REPLY_LOST)
    scene.world.lapse()
    scene.start("collector", COLLECT).until("delete packs/")
    scene.do(COLLECT)
    writer.finish()
    return scene


def late_delete_of_a_step_that_was_pushed_again():
    scene = Scene()
    scene.do(("push", 0), ("push", 1))
    rotation = scene.start("rotation", ("rotate", "pushed")).until("delete steps/")
    scene.do(("rotate", "pushed"), ("push", 0))
    rotation.finish()
    require(len(scene.oracle.whole) == 2, "lost: a step, to a rotation that ended before it was pushed")
    return scene


def _tear(scene, operation):
    """Leaves the manifest of a writer that was given up, and died before it could notice."""
    writer = scene.start("writer", operation).until("put steps/")
    scene.world.lapse()
    scene.do(GC)
    writer.past("put steps/").kill()
    assert len(scene.oracle.manifests) > len(scene.oracle.whole)


def rotation_beside_a_torn_step():
    scene = Scene(saved=DEAD_PACK)
    scene.start("rotation", ("read", 0), ROTATE).until("get packs/").until("list steps/")
    _tear(scene, SAVE_THE_FIRST_AGAIN)
    return scene


def push_after_a_torn_push():
    scene = Scene(saved=("c0 d0",))
    _tear(scene, ("push", 0))
    scene.do(("push", 0))
    return scene


def retagging_within_a_sweeps_listing():
    scene = _blind(Scene(saved=WASTEFUL_PACK))
    tagger = scene.start("tagger", ("tag", -1)).past("put steps/").until("put steps/")
    scene.world.lapse()
    scene.start("collector", GC).until("put doomed/").past("list steps/")
    tagger.past("put steps/").kill()
    scene.do(ROTATE)
    return scene


def tagging_a_step_that_is_being_rotated():
    scene = Scene(saved=DEAD_PACK)
    scene.start("collector", GC).until("delete steps/")
    scene.do(("tag", 0))
    return scene


def two_tags_at_once_and_a_put_that_lands_twice():
    scene = Scene(saved=("a0 b0",))
    tagger = scene.start("tagger 1", ("tag", 0, "keep")).past("put steps/", Fate.LATE).past("put steps/")
    tagger.past("put steps/", Fate.LATE).until("put steps/")
    scene.do(("tag", 0, "also"))
    return scene


def writer_killed_between_a_step_and_its_tag():
    scene = Scene()
    scene.start("writer", ("save", "a0 b0", "main", "keep")).past("put steps/").kill()
    require(len(scene.oracle.manifests) <= len(scene.oracle.marks), "lost: the tag that a step was saved with")
    return scene


def rotation_between_a_tag_and_its_manifest():
    scene = Scene(saved=("a0 b0",))
    scene.start("writer", ("save", "c0 d0", "main", "keep")).past("put steps/")
    scene.do(ROTATE)
    return scene


def tagged_save_within_a_rotations_listing():
    """The listing shows the manifests that came while it ran, but not the tag that came before them."""
    scene = Scene(saved=("a0 b0",))
    rotation = scene.start("rotation", ROTATE).past("list steps/")
    scene.do(("save", "c0", "main", "keep"), ("save", "d0"))
    with mock.patch.object(scene.world, "glimpse", lambda name: not name.endswith(".tag")):
        rotation.past("end of list steps/")
    return scene


def two_writers_merge_one_log():
    scene = Scene(saved=("a0 b0",))
    writers = [scene.start("writer", ("save", state)).past("put steps/").until("put steps/") for state in ("c0", "d0")]
    writers[0].finish()
    writers[1].step(Fate.REFUSED)
    return scene


def log_that_cannot_be_written():
    scene = Scene(saved=("a0 b0",))
    scene.do(("save", "c0"), ROTATE)
    writer = scene.start("writer", ("save", "d0"), ("save", "e0")).past("delete writers/")
    writer.past("put steps/").past("put steps/", Fate.REFUSED)
    return scene


def writer_killed_before_its_row_in_the_log():
    scene = Scene(saved=("a0 b0",))
    scene.start("writer", ("save", "c0")).past("put steps/").kill()
    scene.do(("remove", 1))
    return scene


def _watching(scene, *operations):
    """A writer with a watch, which stops before its next operation."""
    writer = scene.start("watcher", ("save", "c0 d0"), *operations).past("put writers/watch").past("delete writers/")
    assert scene.world.under("writers/watch")
    return writer


def watcher_outlasts_a_collection():
    scene = Scene(saved=DEAD_PACK, watches=True)
    scene.do(ROTATE)
    _watching(scene, SAVE_THE_FIRST_AGAIN)
    scene.do(COLLECT)
    return scene


def watcher_starts_just_before_its_watch_is_deleted():
    scene = Scene(saved=DEAD_PACK, watches=True)
    collector = scene.start("collector", GC).until("put doomed/")
    watcher = _watching(scene, SAVE_THE_FIRST_AGAIN)
    collector.until("delete writers/watch")
    watcher.until("put steps/")
    collector.finish()
    return scene


def save_beside_a_watch():
    scene = Scene(saved=DEAD_PACK, watches=True)
    watcher = _watching(scene, ("require_current_view",))
    scene.do(("save", "e0", "other"))
    watcher.finish()
    return scene


def removal_beside_a_watch():
    scene = Scene(saved=DEAD_PACK, watches=True)
    remover = scene.start("remover", ("remove", 0)).until("delete steps/")
    watcher = _watching(scene, ("require_current_view",))
    remover.finish()
    watcher.finish()
    return scene


def tombstone_that_never_landed():
    """As when the commit that held it failed."""
    scene = Scene(saved=WASTEFUL_PACK)
    scene.start("collector", GC).past("put doomed/")
    scene.world.change(*scene.world.under("doomed/"), None)
    return scene


def rotations_within_resumes_listings():
    scene = _blind(Scene())
    scene.do(("save", "a0 b0"))
    reader = scene.start("reader", ("read",))
    for state in DEAD_PACK:
        reader.past("list steps/")
        scene.do(("save", state), ROTATE)
        reader.past("end of list steps/")
    return scene


def two_writers_store_the_same():
    scene = Scene()
    for run in ("main", "other"):
        scene.start("writer", ("save", "a0 b0", run)).until("put packs/")
    return scene


def delta_outlives_the_step_of_its_base():
    scene = Scene(saved=("a0", "a1"))
    assert any(base for rows in scene.oracle.packs.values() for _, base in rows)
    scene.do(GC)
    return scene


def costly_delta_outlives_the_step_of_its_base():
    scene = Scene(saved=("x0", "x1"))
    assert any(base for rows in scene.oracle.packs.values() for _, base in rows)
    scene.do(GC)
    require(sum(map(len, scene.oracle.packs.values())) == 1, "leak: a base and a delta that outweigh a plain file")
    return scene


def chain_outlives_the_steps_of_its_links():
    scene = Scene(saved=("s0", "s1", "s2", "s3"))
    bases = [base for rows in scene.oracle.packs.values() for _, base in rows if base]
    assert len(set(bases)) == 3
    scene.do(GC)
    require(len(scene.oracle.packs) == 4, "lost: a link")
    return scene


def chain_grows_while_its_middle_is_swept():
    scene = Scene(saved=("s0", "s1", "s2", "c0"))
    collector = scene.start("collector", GC).until("put doomed/")
    scene.start("writer", ("save", "s2"), ("save", "s3")).until("put steps/")
    collector.finish()
    return scene


def collection_beside_an_unreadable_manifest():
    scene = Scene(saved=DEAD_PACK)
    objects, path = scene.world.objects, min(scene.oracle.manifests)
    intact, objects[path] = objects[path], objects[path][:-1]
    with suppress(DamagedError):
        Process(scene).collect()
    objects[path] = intact
    return scene


def repack_beside_a_reader():
    scene = Scene(saved=WASTEFUL_PACK)
    scene.start("reader", ("read",)).until("get packs/")
    scene.do(GC)
    return scene


def reading_from_a_tombstoned_pack():
    scene = collector_killed_after_its_tombstone()
    scene.do(("read",))
    return scene


def collector_that_has_miscounted():
    scene = Scene(saved=("a0 b0", "a1 b0"))
    scene.do(("miscount",))
    return scene


def save_that_skips_its_chunks():
    scene = Scene(saved=DEAD_PACK)
    with mock.patch.object(WriteSession, "add"), suppress(DamagedError):
        Process(scene).save("e0 f0")
    return scene


def restart_on_another_host():
    scene = Scene(saved=DEAD_PACK)
    scene.start("writer", ("save", "e0 f0")).until("put steps/").kill()
    scene.do(("save", "a0 c0"), GC, ("save", "a0 d0"), GC)
    scene.oracle.check_no_debris()
    return scene


def restart_beside_a_slow_writer_on_another_host():
    scene = Scene(saved=DEAD_PACK)
    scene.start("writer", ("save", "a0 f0", "other")).until("put steps/")
    scene.do(("save", "c0"), GC, ("save", "d0"), GC)
    return scene


def writer_dies_on_this_host():
    scene = Scene()
    scene.world.one_host = True
    scene.start("writer", ("save", "a0 b0")).until("put steps/").kill()
    scene.do(COLLECT)
    scene.oracle.check_no_debris()
    return scene


def root_outlives_the_step_that_stored_its_chunk():
    scene = Scene(saved=("a0 b0",))
    scene.do(("save_root", "a0 b0"), ("gc_routinely",))
    require(not scene.oracle.counts["packs deleted"], "wasted: a root's pack was taken for dead, and had to be copied")
    return scene


def collection_between_finding_a_chunk_and_a_root():
    scene = Scene(saved=DEAD_PACK)
    writer = scene.start("writer", ("save_root", "a0 b0")).until("put steps/")
    scene.do(("gc_routinely",))
    writer.finish()
    scene.do(("gc_routinely",))
    return scene


def another_run_stores_a_roots_rotten_chunk_again():
    scene = Scene()
    scene.world.cheap_reads = True
    scene.do(("save_root", "a0"))
    (step,) = scene.oracle.whole
    scene.oracle.rot(min(scene.oracle.packs, key=lambda path: path.rpartition("/")[2]))
    scene.do(("save", "a0", "other"))
    scene.oracle.acknowledge(step)
    scene.do(("save", "c0", "other"), ("gc_routinely", "other"))
    return scene
