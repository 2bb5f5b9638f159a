"""How writers show that they are at work, and how a collector tells which still are."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from casckpt._backends.base import TEMPORARY_SUFFIX
from casckpt._base.errors import CasckptError
from casckpt._format import names
from casckpt._format.names import Heartbeat, Marker
from casckpt._store.repo import Repo

LAPSE = 900.0
"""Seconds of silence after which a writer is given up. A wrong verdict only makes it start again."""
_HEARTBEAT_INTERVAL = 120.0

_standing: set[str] = set()


@cache
def _host() -> str:
    """Equal only for processes that share their process ids."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return names.short_hash(facts, 12)


class Presence:
    """A writer's marker and heartbeats."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._beats: list[str] = []
        self._last_beat = repo.clock()
        self._marker = repo.retrying(self._announce)
        self.writer = self._marker.writer

    def _announce(self) -> Marker:
        # A new id for each attempt: a marker that was deleted must never stand again.
        marker = Marker(names.new_writer_id(self._repo.clock()), _host(), os.getpid())
        _standing.add(marker.writer)
        try:
            self._repo.backend.put(marker.path, [])
        except BaseException:
            _standing.discard(marker.writer)
            raise
        return marker

    def beat(self) -> None:
        """Call it often while working."""
        now = self._repo.clock()
        if now - self._last_beat >= _HEARTBEAT_INTERVAL:
            self._last_beat = now
            self._beats.append(Heartbeat(self.writer, int(now)).path)
            self._repo.put_empty(self._beats[-1])

    def stands(self) -> bool:
        return self._marker.path in self._repo.names("writers/")

    def withdraw(self) -> None:
        _standing.discard(self.writer)
        with suppress(CasckptError):  # A marker left behind only delays collection.
            self._repo.backend.delete([self._marker.path, *self._beats])


def live_writers(repo: Repo) -> set[str]:
    """The writers at work. The others' markers are deleted, which tells them to start again."""
    listed = repo.names("writers/")
    markers = [marker for path in listed if (marker := Marker.parse(path))]
    beats = [beat for path in listed if (beat := Heartbeat.parse(path))]
    last_heard = {marker.writer: marker.time for marker in markers}
    for beat in beats:
        last_heard[beat.writer] = max(beat.time, last_heard.get(beat.writer, 0))
    now = repo.clock()
    live = {m.writer for m in markers if abs(now - last_heard[m.writer]) < LAPSE and not _has_died(m)}
    signs: list[Marker | Heartbeat] = [*markers, *beats]
    probes = [path for path in listed if path.endswith(TEMPORARY_SUFFIX)]
    repo.delete([sign.path for sign in signs if sign.writer not in live] + probes)
    return live


def _has_died(marker: Marker) -> bool:
    if marker.host != _host():
        return False
    if marker.pid == os.getpid():
        return marker.writer not in _standing
    try:
        os.kill(marker.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
