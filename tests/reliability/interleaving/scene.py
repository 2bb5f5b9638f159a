"""What processes do to a store, each by the calls that `Run` and `Store` make, and what they may expect."""

import random
import struct
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from unittest import mock

from casckpt._base.errors import CasckptError, DamagedError, NotFoundError, TransientError
from casckpt._format.contents import Contents, LiveBlob, Tensor
from casckpt._format.tables import Root
from casckpt._store.copy.repair import find_damage
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.gc.collector import ROUTINE_WASTE, THOROUGH_WASTE, Collector
from casckpt._store.gc.prune import prune
from casckpt._store.history import resolver, tags
from casckpt._store.history.commit import Draft, Lineage, last_contents
from casckpt._store.history.health import Diagnosis
from casckpt._store.history.history import History
from casckpt._store.history.retention import Keep, Policy
from casckpt._store.repo import repo, side
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.tables import put_table
from tests.reliability.interleaving.oracle import Oracle, key_of, require
from tests.reliability.interleaving.world import Actor, World, simulated

_FLOATS = 256
PUSHED = ("a0 x0 s0", "a1 x1 s1", "a1 b0 s2")
"""The steps of the run "pushed", in the store that pushes come from."""


@cache
def tensor_bytes(label):
    """Labels with one letter are close enough for deltas. `x` is noise, whose base costs more than it saves.

    Those with `s` differ in few elements, so they make chains.
    """
    family, nudge = random.Random(label[0]), random.Random(label)
    if label[0] == "s":
        words = [0x3F000000 | family.getrandbits(7) << 16 for _ in range(_FLOATS)]
        return struct.pack(f"<{_FLOATS}I", *(word ^ (nudge.random() < 0.03) for word in words))
    if label[0] == "x":
        # Finite, or the step would be suspect, and rotation would keep an older one in its place.
        words = [family.getrandbits(32) & ~(1 << 23) for _ in range(_FLOATS)]
    else:
        words = [0x3F000000 | family.getrandbits(7) << 16 for _ in range(_FLOATS)]
    return struct.pack(f"<{_FLOATS}I", *(word ^ nudge.getrandbits(5) for word in words))


def _contents(state):
    def tensor(place, label):
        data = tensor_bytes(label)
        blob = LiveBlob(str(place), "float32", len(data), lambda offset, size: data[offset : offset + size])
        return Tensor.whole("numpy", (_FLOATS,), blob)

    return Contents([tensor(place, label) for place, label in enumerate(state.split())])


def _store_with_table(draft, bases, writer):
    contents = draft.store(bases, writer)
    return Root(1, (put_table(writer, 0, contents),), (0,), contents.plain_size)


class Process:
    """Its view of the store lasts from one operation to the next, as a `Run`'s does."""

    def __init__(self, scene):
        self.scene, self.oracle, self.repo = scene, scene.oracle, scene.world.repo()
        self.collector, self._lines = Collector(self.repo), {}

    def save(self, state, run="main", tag=None, has_table=False):
        if run not in self._lines:
            stored = History.listed(self.repo, run)
            self._lines[run] = Lineage(stored, next(iter(stored.heads), None)), Bases(keeps_everything=True)
            self._lines[run][1].follow(last_contents(stored))
        lineage, bases = self._lines[run]
        draft = Draft(self.scene.new_step(run, state), _contents(state), tags=[tag] if tag else [])
        version = int(self.scene.world.now * 1e6)
        if has_table:
            draft.ranks, draft.verdict = 2, Diagnosis(None, {})
            lineage.commit(self.repo, draft, partial(_store_with_table, draft, bases))
        else:
            bases.follow(lineage.commit(self.repo, draft, partial(draft.store, bases)))
        self.oracle.acknowledge(key_of(lineage.last))
        if tag:
            self.oracle.acknowledge_tag(run, tag, version)

    def save_root(self, state, run="main"):
        self.save(state, run, has_table=True)

    def push(self, number):
        checkpoint = History.listed(self.scene.source.repo(), "pushed").checkpoints[number]
        self.repo.refresh(packs=False)
        copy_checkpoints([checkpoint], self.repo)
        self.oracle.acknowledge(key_of(checkpoint.copies[0].name))

    def tag(self, number, tag="keep", run="main"):
        stored = History.listed(self.repo, run)
        if not stored.checkpoints:
            return
        checkpoint = stored.checkpoints[number % len(stored.checkpoints)]
        # The new mark will be at least the time, which only goes forward.
        version = int(self.scene.world.now * 1e6)
        with self._may_be_gone(checkpoint):
            tags.set_mark(self.repo, checkpoint, tag, tags.next_mark(stored, tag, present=True))
            self.oracle.acknowledge_tag(run, tag, version)

    def gc(self, run="main", last=None, waste=THOROUGH_WASTE):
        own = self._lines[run][0].last if run in self._lines else None
        self.collector.expects_garbage = True
        policy = Policy(Keep(last=last or self.scene.last), own)
        prune(self.collector, History(run), policy, report=self._note_rotation, waste=waste)

    def gc_routinely(self, run="main"):
        """As after a save, when a root pins its packs unread."""
        self.gc(run, waste=ROUTINE_WASTE)

    def _note_rotation(self, history, going):
        self.oracle.rotated.update(map(key_of, going))

    def rotate(self, run="main", last=None):
        """The first half of `gc`, as when a process is killed before it collects."""
        self.collector.collect = lambda *arguments: None
        try:
            self.gc(run, last)
        finally:
            del self.collector.collect

    def remove(self, number):
        """As `rm` does, up to the collection."""
        stored = History.listed(self.repo, "main")
        checkpoint = stored.checkpoints[number]
        self.oracle.acknowledged.discard(key_of(checkpoint))
        with mock.patch.object(self.collector, "collect"):
            prune(self.collector, stored, remove=[checkpoint.id])
        require(key_of(checkpoint) in self.oracle.logged, "lost: a step, without a row in the log")

    def require_current_view(self):
        if self.repo.is_up_to_date():
            require(self.repo.manifests.keys() == self.oracle.manifests.keys(), "misled: by a watch that still stands")

    def collect(self):
        self.collector.survey()
        self.collector.collect(THOROUGH_WASTE)

    def miscount(self):
        """As a fault in the bookkeeping would, it takes every pack for dead from now on."""
        self.collector.liveness._use = lambda entries, change: None
        # It would copy its chunks round and round.
        with mock.patch("casckpt._store.gc.collector._MOST_ROUNDS", 1):
            self.collect()

    def read(self, number=-1, run="main"):
        had_steps = any(key[0] == run for key in self.oracle.acknowledged)
        checkpoints = resolver.settled_history(self.repo, run).checkpoints
        require(checkpoints or not had_steps, f"empty: the listing of {run} showed no step")
        if checkpoints:
            with self._may_be_gone(checkpoint := checkpoints[number % len(checkpoints)]):
                self.load(checkpoint)

    def load(self, checkpoint):
        copy, contents = checkpoint.open()
        outs = [bytearray(blob.size) for blob in contents.blobs()]
        ChunkReader([copy]).fill(list(zip(contents.blobs(), map(memoryview, outs), strict=True)))
        state = self.scene.states[copy.name.run, copy.name.step]
        require(outs == list(map(tensor_bytes, state.split())), f"altered: step {copy.name.step}")
        self.oracle.counts["steps read"] += 1

    @contextmanager
    def _may_be_gone(self, checkpoint):
        try:
            yield
        except NotFoundError as error:
            gone = any(copy.name.path not in self.scene.world.objects for copy in checkpoint.copies)
            require(gone and "removed by another process" in str(error), f"unreadable: {error}")
            self.oracle.counts["told that a step was removed"] += 1
        except DamagedError as error:
            require(key_of(checkpoint.copies[0].name) in self.oracle.spoilt, f"unreadable: {error}")


class Scene:
    """A world that starts with the steps `saved` in the run "main"."""

    current = None

    def __init__(self, seed=0, saved=(), last=1, watches=False):
        self.source = _prepared("pushed", PUSHED)
        start = _prepared("main", tuple(saved))
        self.world, self.last = World(seed, start.objects, start.now + 1), last
        self.world.watches = watches
        self.oracle = Oracle(self.world, last)
        self.states = {("main", step): state for step, state in enumerate(saved)}
        self.states |= {("pushed", step): state for step, state in enumerate(PUSHED)}
        Scene.current = self

    def new_step(self, run, state):
        step = sum(other == run for other, _ in self.states)
        self.states[run, step] = state
        return step

    def start(self, name, *operations):
        """An actor that will do the operations in turn, each a method of `Process` and its arguments."""
        process = Process(self)

        def script():
            for method, *arguments in operations:
                with _expecting_success(method):
                    getattr(process, method)(*arguments)
                    self.oracle.counts[f"operations: {method}"] += 1

        return Actor(self.world, name, script)

    def do(self, *operations):
        self.start("bystander", *operations).finish()

    def conclude(self):
        """Once all have ended, one collection must leave no debris, and the real code must load each step."""
        world, oracle = self.world, self.oracle
        for actor in world.actors:
            actor.finish()
        while world.late:
            world.land()
        world.lapse()
        process = Process(self)
        with _expecting_success("the last collection"):
            process.collect()
            side.drop_orphans(process.repo)
        histories = [History.listed(process.repo, run) for run in sorted({key[0] for key in oracle.records})]
        for checkpoint in (checkpoint for one in histories for checkpoint in one.checkpoints):
            tags.drop_spare_copies(process.repo, [checkpoint])
            checkpoint.copies = [copy for copy in checkpoint.copies if copy.name.path in world.objects]
        oracle.check_no_debris()
        damaged = find_damage(process.repo, histories)
        for checkpoint in (checkpoint for one in histories for checkpoint in one.checkpoints):
            is_whole = key_of(checkpoint.copies[0].name) in oracle.whole
            require(is_whole != (checkpoint in damaged), f"misjudged: step {checkpoint.step}, by verify")
            if is_whole:
                process.load(checkpoint)


@contextmanager
def _expecting_success(what):
    """Only running out of attempts is an excuse."""
    try:
        yield
    except CasckptError as error:
        excused = isinstance(error, TransientError) or "took this writer for dead" in str(error)
        require(excused, f"failed: {what}: {error}")


@cache
def _prepared(run, states):
    scene = Scene.__new__(Scene)
    scene.world, scene.states = World(repr((run, states))), {}
    scene.oracle = Oracle(scene.world, 1)
    process = Process(scene)
    for state in states:
        process.save(state, run)
    return scene.world


@contextmanager
def staged():
    """For any number of scenes."""
    # Parsing the same few manifests again and again would take a third of the time.
    parsers = {name: lru_cache(1024)(getattr(repo, name)) for name in ("parse_record", "parse_body")}
    with simulated(), mock.patch.multiple(repo, **parsers):
        try:
            yield
        finally:
            World.current.end()
