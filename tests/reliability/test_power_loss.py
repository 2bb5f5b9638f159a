"""Records what reaches the file system, and checks each state that a power loss could leave.

The model promises no more than POSIX: a file's bytes last once the file is synced, and a change to a folder once that
folder is. Of the rest, any part may have reached the disk, in any order, and a write may be cut short.
"""

import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest

from casckpt import CasckptError, Keep, Run, Store
from tests.helpers.stores import assert_collects_debris, save_steps, sound_steps, state_of

pytestmark = pytest.mark.usefixtures("without_syncing")

SUBSETS = 20 if os.environ.get("CASCKPT_FULL_SWEEP") == "1" else 1
LOCAL, REMOTE = "runs/first/store", "remote"

_REBOOTED = {}
"""The steps of each store that has passed its checks, by its files. The tests meet the same stores again and again."""


class Recorder:
    """Events are `(kind, subject, ...)`, where the subject is the folder or file whose sync makes them last."""

    def __init__(self, root, patch):
        self.root, self.events = str(root), []
        self.dies_at = None
        """A test of a folder's path. When such a folder is to be synced, the process dies instead."""
        self.is_dead = False
        self._nodes = {self.root: self.root}
        self._open = {}
        self._lock = threading.RLock()
        for name in ("mkdir", "open", "writev", "fsync", "replace", "unlink", "close"):
            patch.setattr(os, name, self._wrapped(name, getattr(os, name)))

    def promise(self, store, test):
        """From now on, the steps of that store have to pass this test, and no longer the one before."""
        self.events.append(("promise", store, test))

    def _wrapped(self, name, real):
        def call(first, *args, **options):
            with self._lock:
                path = self._open.get(first, "") if isinstance(first, int) else os.fspath(first)
                if not path.startswith(self.root):
                    return real(first, *args, **options)
                self.is_dead |= bool(name == "fsync" and self.dies_at and os.path.isdir(path) and self.dies_at(path))
                if self.is_dead and name != "close":
                    raise PermissionError(13, "the process is dead")
                result = None if name == "fsync" else real(first, *args, **options)
                self._note(name, path, first, args, result)
                return result

        return call

    def _note(self, name, path, first, args, result):
        folder, leaf = os.path.split(path)
        if name == "mkdir" or (name == "open" and args[0] & os.O_CREAT and path not in self._nodes):
            self._nodes[path] = path if name == "mkdir" else len(self.events)
            self.events.append(("entries", folder, {leaf: self._nodes[path]}))
        if name == "open":
            self._open[result] = path
        elif name == "close":
            del self._open[first]
        elif name == "writev":
            self.events.append(("write", self._nodes[path], b"".join(args[0])[:result]))
        elif name == "replace":
            assert os.path.dirname(args[0]) == folder
            node = self._nodes[args[0]] = self._nodes.pop(path)
            self.events.append(("entries", folder, {leaf: None, os.path.basename(args[0]): node}))
        elif name == "unlink":
            del self._nodes[path]
            self.events.append(("entries", folder, {leaf: None}))
        elif name == "fsync":
            frame = sys._getframe(2)
            while frame.f_code.co_name.startswith(("sync_", "_sync_")):
                frame = frame.f_back
            self.events.append(("sync", self._nodes[path], frame.f_code.co_name))


def surviving(root, events, keeps):
    """The files, and None for each folder, given `keeps()` for each event that was not synced."""
    last_sync = {subject: at for at, (kind, subject, _) in enumerate(events) if kind == "sync"}
    folders, files = {}, {}
    for at, (kind, subject, change) in enumerate(events):
        synced = at < last_sync.get(subject, 0)
        if kind == "entries" and (synced or keeps()):
            folders.setdefault(subject, {}).update(change)
        elif kind == "write" and (synced or keeps()):
            files[subject] = files.get(subject, b"") + (change if synced or keeps() else change[: len(change) // 2])
    image, pending = {}, [root]
    while pending:
        folder = pending.pop()
        for leaf, node in folders.get(folder, {}).items():
            if node is not None:
                image[f"{folder}/{leaf}"[len(root) + 1 :]] = None if isinstance(node, str) else files.get(node, b"")
                pending += [node] if isinstance(node, str) else []
    return image


def check_every_point(root, events, scratch, subsets=SUBSETS):
    """Returns how many different stores were checked."""
    rng = random.Random(0)
    promises, checked = {}, set()
    for end, (kind, subject, change) in enumerate(events, 1):
        promises |= {subject: change} if kind == "promise" else {}
        for keeps in [lambda: False, *[lambda: rng.random() < 0.5] * subsets]:
            image = surviving(root, events[:end], keeps)
            for store in (LOCAL, REMOTE):
                part = frozenset((path, data) for path, data in image.items() if path.startswith(store))
                if part not in _REBOOTED:
                    _REBOOTED[part] = steps_after_reboot(part, store, scratch)
                checked.add(part)
                assert store not in promises or promises[store](_REBOOTED[part]), f"{store} after event {end}"
    return len(checked)


def steps_after_reboot(image, store, scratch):
    """Each step with its tags."""
    shutil.rmtree(scratch, ignore_errors=True)
    for path, data in image:
        Path(scratch, path if data is None else os.path.dirname(path)).mkdir(parents=True, exist_ok=True)
        if data is not None:
            Path(scratch, path).write_bytes(data)
    if not image:
        return {}
    sound_steps(scratch / store)
    assert_collects_debris(scratch / store)
    return {info.step: info.tags for info in Store(scratch / store).ls()}


def record(folder, story):
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        recorder = Recorder(folder, patch)
        story(folder, recorder)
    on_disk = {
        str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes() for path in folder.rglob("*")
    }
    assert surviving(recorder.root, recorder.events, lambda: True) == on_disk, "the recorder missed something"
    return recorder.root, recorder.events


def ordinary_life(folder, recorder):
    with Run(folder / LOCAL, keep=Keep(last=2), background=False, threads=1) as run:
        for step in (1, 2, 3):
            run.save(step, state_of(step))
            recorder.promise(LOCAL, lambda steps, step=step: step in steps and len(steps) >= min(step, 2))
    store = Store(folder / LOCAL, threads=1)
    store.tag(3, "good")
    recorder.promise(LOCAL, lambda steps: steps.get(3) == ("good",))
    store.push(folder / REMOTE, 3)
    recorder.promise(REMOTE, lambda steps: steps == {3: ("good",)})
    store.gc(Keep(last=1))
    recorder.promise(LOCAL, lambda steps: steps == {3: ("good",)})


def a_kill_and_a_second_process(folder, recorder):
    """The first leaves a pack that can be seen but is not yet durable, and the second needs no other."""
    recorder.dies_at = lambda path: "/packs/" in path
    with pytest.raises(CasckptError, match="dead"):
        save_steps(folder / LOCAL, [1], background=False)
    recorder.dies_at, recorder.is_dead = None, False
    save_steps(folder / LOCAL, [1], background=False)
    recorder.promise(LOCAL, lambda steps: 1 in steps)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    stories = (ordinary_life, a_kill_and_a_second_process)
    return {story: record(tmp_path_factory.mktemp("recorded") / "root", story) for story in stories}


@pytest.mark.parametrize("story", [ordinary_life, a_kill_and_a_second_process])
def test_a_power_loss_at_any_point_loses_nothing_that_was_acknowledged(recordings, tmp_path, story):
    root, events = recordings[story]
    checked = check_every_point(root, events, tmp_path / "rebooted")
    print(f"{len(events)} points, {checked} different stores")
    assert checked > 10


@pytest.mark.parametrize(
    ("story", "callers"),
    [
        (ordinary_life, {"_write_file"}),
        (ordinary_life, {"_put"}),
        (ordinary_life, {"_make_folder"}),
        (ordinary_life, {"create"}),
        (ordinary_life, {"delete", "flush"}),
        (a_kill_and_a_second_process, {"flush"}),
    ],
    ids=["file", "its name", "new folder", "new store", "deletion", "another's pack"],
)
def test_each_fsync_is_needed(recordings, tmp_path, story, callers):
    root, events = recordings[story]
    fewer = [event for event in events if event[0] != "sync" or event[2] not in callers]
    assert len(fewer) < len(events)
    with pytest.raises((AssertionError, CasckptError)):
        check_every_point(root, fewer, tmp_path / "rebooted", subsets=0)
