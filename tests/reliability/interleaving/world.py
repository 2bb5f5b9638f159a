"""An object store in memory, a virtual clock, and actors that stop before each request."""

import random
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent, greenlet

from casckpt._backends.base import Backend
from casckpt._base.clock import clock
from casckpt._base.errors import NoSpaceError, NotFoundError, TransientError
from casckpt._format import names, tombstone
from casckpt._store.history import commit
from casckpt._store.repo import chunks, leases, watch
from casckpt._store.repo.index import Findings
from casckpt._store.repo.repo import Repository

EPOCH = 1.7e9


class Fate(Enum):
    """What becomes of a request. After any but the first, its sender gets an error."""

    DONE = "done"
    REFUSED = "refused"
    REPLY_LOST = "reply lost"
    LATE = "lands late"


class Killed(BaseException):
    """Unwinds an actor. None of its further requests is carried out."""


class Actor(greenlet):
    """One process, running `script`. `request` is what it is about to ask of the store."""

    def __init__(self, world, name, script):
        super().__init__(parent=world.scheduler)
        self.world, self.name, self._script = world, name, script
        self.request, self.killed, self.started = "", False, False
        world.actors.append(self)
        self.pid = len(world.actors)

    def run(self):
        try:
            self._script()
        except Killed:
            return

    def step(self, fate=Fate.DONE):
        """Lets the request go out, and runs up to the next."""
        if self.started:
            self.switch(fate)
        else:
            self.started = True
            self.switch()

    def until(self, request):
        """Runs until it is about to make a request that starts so, or has ended."""
        while not self.dead and not self.request.startswith(request):
            self.step()
        return self

    def past(self, request, fate=Fate.DONE):
        if not self.until(request).dead:
            self.step(fate)
        return self

    def finish(self):
        while not self.dead:
            self.step()

    def kill(self):
        self.killed = True
        if self.started:
            self.finish()
        else:
            self.throw()


class World:
    current = None

    def __init__(self, seed, objects=None, now=EPOCH):
        World.current = self
        self.random = random.Random(seed)
        self.objects, self.now = dict(objects or {}), now
        self.scheduler, self.actors, self.late, self.trace = getcurrent(), [], [], []
        self.watch = lambda name, data: None
        """Hears of each put, and of each delete with None for the data."""
        self.glimpse = lambda name: self.random.random() < 0.25
        """Whether a listing shows an object that came or went while it ran."""
        self.one_host = self.cheap_reads = False
        self.watches = False
        """Whether writers put watches, as they do in a long history."""
        self.capacity = None

    def repo(self):
        return Repository(Memory(self), threads=0, findings=Findings())

    def clock(self):
        self.now += 0.001
        return self.now

    def lapse(self):
        """So much time passes that every writer now at work counts as dead."""
        self.now += 8 * leases.EXPIRY
        self.trace.append(("clock", "two hours pass", Fate.DONE))

    def ask(self, request):
        """Hands over to the scheduler, unless it is the one that asks."""
        actor = getcurrent()
        if actor is self.scheduler or World.current is not self:
            return Fate.DONE
        if not actor.killed:
            actor.request = request
            fate = self.scheduler.switch()
        if actor.killed:
            raise Killed
        self.trace.append((actor.name, request, fate))
        return fate

    def change(self, name, data):
        if data is not None:
            self.objects[name] = data
        elif self.objects.pop(name, None) is None:
            return
        self.watch(name, data)

    def land(self, number=0):
        name, data = self.late.pop(number)
        self.trace.append(("late", f"{'delete' if data is None else 'put'} {name}", Fate.DONE))
        self.change(name, data)

    def size(self):
        return sum(map(len, self.objects.values()))

    def under(self, prefix):
        return [name for name in self.objects if name.startswith(prefix)]

    def end(self):
        for actor in self.actors:
            if not actor.dead:
                actor.kill()

    def story(self):
        lines = (f"{who:12} {what}{f' ({fate.value})' * (fate is not Fate.DONE)}" for who, what, fate in self.trace)
        return "\n".join(lines)


class Memory(Backend):
    url = "memory://store"

    def __init__(self, world):
        self._world, self.cheap_reads = world, world.cheap_reads

    def put(self, name, parts):
        world, data = self._world, b"".join(parts)
        if world.capacity and data and world.size() + len(data) > world.capacity:
            raise NoSpaceError("the disk is full")
        self._change(f"put {name}", name, data)

    def delete(self, names):
        for name in self._world.random.sample(sorted(names), len(names)):
            self._change(f"delete {name}", name, None)

    def get(self, name, offset=0, size=None):
        self._require(self._world.ask(f"get {name}"))
        if (data := self._world.objects.get(name)) is None:
            raise NotFoundError(name)
        return data[offset : None if size is None else offset + size]

    def list(self, prefix):
        """In two requests. Only what is there at both is sure to be shown."""
        world = self._world
        self._require(world.ask(f"list {prefix}"))
        before = world.under(prefix)
        self._require(world.ask(f"end of list {prefix}"))
        after = world.under(prefix)
        if before == after:
            return after
        stayed = set(before).intersection(after)
        return [name for name in sorted({*before, *after}) if name in stayed or world.glimpse(name)]

    def _change(self, request, name, data):
        fate = self._world.ask(request)
        if fate is Fate.LATE:
            self._world.late.append((name, data))
        elif fate is not Fate.REFUSED:
            self._world.change(name, data)
        self._require(fate)

    def _require(self, fate):
        if fate is not Fate.DONE:
            raise TransientError("the request timed out")


@contextmanager
def simulated():
    """Ids, times, hosts and process ids come from the current world, so that a seed decides everything."""

    def bits(count):
        return World.current.random.getrandbits(count)

    def pid():
        return getattr(getcurrent(), "pid", 999)

    def is_alive(pid):
        return any(actor.pid == pid and not actor.dead for actor in World.current.actors)

    secrets = SimpleNamespace(randbits=bits, token_hex=lambda size: f"{bits(8 * size):0{2 * size}x}")
    replacements = [
        (names, "secrets", secrets),
        (tombstone, "secrets", secrets),
        (commit, "secrets", secrets),
        (clock, "time", lambda: World.current.clock()),
        (clock, "sleep", lambda seconds: None),
        # Scratch belongs to a thread, and all the actors run on one.
        (chunks, "scratch", lambda purpose, size: memoryview(bytearray(size))),
        (leases, "is_worth_watching", lambda repo, slack=1: World.current.watches),
        (watch, "_looks_allowed", lambda repo: 8),
        (leases, "os", SimpleNamespace(getpid=pid)),
        (leases, "system", SimpleNamespace(is_process_alive=is_alive)),
        (leases, "this_host", lambda: f"{0 if World.current.one_host else pid():012x}"),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield
