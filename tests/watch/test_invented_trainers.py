"""Trainers that are made up from a seed, and killed at any point, alone or together with casckpt.

The folder that comes back has to be one that the disk really held, less what the rules leave out, and no older than the
last push that was acknowledged. Set CASCKPT_TRAINERS for more seeds than the few that run by default.
"""

import io
import os
import random
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest

from casckpt import CasckptError, Keep
from casckpt._backends.folder import FolderBackend
from casckpt._watch.watcher import TrainerStatus
from tests.watch.watching import needs_posix, quickly, state_of, watching  # noqa: F401

pytestmark = [
    needs_posix,
    pytest.mark.usefixtures("without_syncing"),
    pytest.mark.filterwarnings("ignore:.* is not stored", "ignore:.* is replaced"),
]
SEEDS = range(int(os.environ.get("CASCKPT_TRAINERS", "12")))
HOMES = ["", "", "checkpoints/", "exp 7/é/", "logs/version_0/ckpts/", "2025-01-02/10-30-00/"]
NAMES = ["checkpoint-{n}", "step_{n}", "{n:06}", "epoch={e}-step={n}", "net_{n}_steps", "G{n}", "w.{e:02}-0.{n}"]
NAMES += ["ckpt_{e}", "2025-03-{e:02}T10-{n}", "last", "temp0.07_iter{n}"]
PARTS = [["model"], ["model", "optim"], ["part_0", "part_1", "part_2"], ["w_0", "w_1", "w_2", "w_3"]]


class Killed(BaseException):
    pass


class InventedTrainer:
    """`operations` changes the folder, and yields after each change the seconds until the next."""

    def __init__(self, chance):
        self.chance, self.out, pick = chance, Path("out"), chance.choice
        self.home, self.name, self.parts = pick(HOMES), pick(NAMES), pick(PARTS)
        self.joint, self.suffix = pick(["/", "/state/", "_"]), pick([".npy", ".npy", ".bin", ".tar", ""])
        self.renames, self.keeps, self.pointer = pick([True, False]), pick([0, 0, 1, 2, 3]), pick(["", "text", "link"])
        self.best, self.log, self.stride = (
            pick(["", "text", "link", "kept"]),
            pick([b"", b"loss\n", b"\0\1"]),
            pick([1, 50]),
        )
        self.clock = 1.7e9
        self.saves = []
        """The paths of each save so far."""
        self.named, self.torn = {}, set()
        """What each pointer names, and the files that are cut short in a format that shows it."""

    def touch(self, path):
        self.clock += self.chance.choice([0.01] * 30 + [-5000, 5000])
        os.utime(self.out / path, (self.clock, self.clock), follow_symlinks=False)

    def pause(self, choices=(0, 0, 0, 0.25, 1)):
        if self.log:
            with open(self.out / "progress", "ab") as log:
                log.write(self.log)
            self.touch("progress")
        self.clock += (seconds := self.chance.choice(choices))
        return seconds

    def write(self, path, data):
        written = f"{path}.tmp" if self.renames else path
        (self.out / path).parent.mkdir(parents=True, exist_ok=True)
        for end in (0, len(data) // 2, len(data)):
            (self.out / written).write_bytes(data[:end])
            self.touch(written)
            is_torn = (end < len(data) and data.startswith(b"\x93NUMPY")) or (not end and written.endswith("model.bin"))
            self.torn = self.torn | {written} if is_torn else self.torn - {written}
            yield self.pause()
        if self.renames:
            os.replace(self.out / written, self.out / path)
            yield self.pause()

    def point(self, name, kind, target):
        if kind == "link":
            (self.out / "next").symlink_to(target[0])
        else:
            (self.out / "next").write_text(target[0])
        self.touch("next")
        os.replace(self.out / "next", self.out / name)
        self.named[name] = target[:1]

    def operations(self):
        for number in range(4):
            yield from self.write(f"data/{number}.jpg", self.chance.randbytes(400))
        (self.out / ".env").write_text("PASSWORD=x")
        best = None
        for epoch in range(1, 8):
            stem = self.home + self.name.format(e=epoch, n=epoch * self.stride)
            self.saves.append(paths := [stem + self.joint + part + self.suffix for part in self.parts])
            for path in self.chance.sample(paths, len(paths)):
                np.save(buffer := io.BytesIO(), np.frombuffer(self.chance.randbytes(1500), np.uint8))
                yield from self.write(path, buffer.getvalue()[0 if self.suffix == ".npy" else 128 :])
            if self.pointer:
                self.point("latest", self.pointer, paths)
                yield self.pause()
            if self.best and (epoch == 1 or self.chance.random() < 0.2):
                best = paths
                if self.best != "kept":
                    self.point("best", self.best, paths)
            for old in self.saves[: -self.keeps] if self.keeps else ():
                for path in old if old not in (best, paths) else ():
                    if (self.out / path).exists():
                        os.remove(self.out / path)
                        with suppress(OSError):
                            os.removedirs((self.out / path).parent)
                        yield self.pause()
            yield self.pause((1, 3, 100))

    def moment(self):
        """The disk as it is now, the paths that an image may lack, and those that may be in an earlier version."""
        state = state_of(self.out)
        there = [paths for paths in self.saves if any(path in state for path in paths)]
        whole = [paths for paths in there if self.torn.isdisjoint(paths)]
        staying = {path for paths in [*whole[-2:], *self.named.values()] for path in paths}
        old = {path for paths in there for path in paths} - staying
        torn = {path for paths in self.saves[-1:] if self.torn for path in paths} | self.torn
        return state, {".env", *old, *torn}, torn


def files_of(state):
    return {path: entry for path, entry in state.items() if entry[1] is not None}


def deviations(folder, moments, since):
    """Nothing, if the folder's files are those of one moment from `since` on. Otherwise how the closest differs."""
    files, found = files_of(folder), []
    for at, (state, may_lack, torn) in list(enumerate(moments))[since:]:
        other = {path for path in files if state.get(path) != files[path]}
        stand_ins = {
            path for path in other & torn if any(earlier.get(path) == files[path] for earlier, *_ in moments[:at])
        }
        found.append((files_of(state).keys() - files.keys() - may_lack) | (other - stand_ins))
    return min(found, key=lambda paths: ("progress" in paths, len(paths)))


def die_at_a_put(patch, count):
    """From then on, nothing more reaches a store."""
    put, left = FolderBackend.put, iter(range(count))

    def dying(backend, name, parts):
        if next(left, None) is None:
            raise CasckptError("killed") if backend.url.endswith("remote") else Killed
        put(backend, name, parts)

    patch.setattr(FolderBackend, "put", dying)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_folder_that_comes_back_is_one_that_the_disk_held(seed):
    chance = random.Random(seed)
    trainer, keep, deletes = InventedTrainer(chance), Keep(last=chance.choice([1, 2])), chance.random() < 0.3
    lifetime, death = chance.randrange(15, 150), chance.choice(["alone", "together", "together, in a save"])
    lag = chance.choice([0, 0, 0.9])
    moments, acknowledged = [trainer.moment()], 0
    with (
        pytest.MonkeyPatch.context() as patch,
        nullcontext() if death == "alone" else suppress(Killed, CasckptError),
        watching(keep, deletes, remote="remote", restarts=True) as look,
    ):
        if death == "together, in a save":
            die_at_a_put(patch, chance.randrange(10, 120))
        for _, seconds in zip(range(lifetime), trainer.operations(), strict=False):
            moments.append(trainer.moment())
            before = look.watcher.latest
            if chance.random() < lag:  # The watcher is busy, or starved.
                look.clock.advance(seconds)
                continue
            look.wait(seconds)
            if look.watcher.latest is not before and not look.watcher.failure and chance.random() < 0.5:
                look.await_pushes()
                acknowledged = len(moments) - 1
        if death == "alone":
            look(TrainerStatus.FAILED)
            if look.watcher.latest and look.watcher.latest.checkpoint in look.watcher.folder.entries:
                acknowledged = len(moments) - 1
        else:
            die_at_a_put(patch, 0)
            raise Killed

    shutil.copytree("remote", "new/remote")
    with watching(keep, disk="new", remote="new/remote", restarts=True):
        assert not deviations(state_of("new/out"), moments, acknowledged) and not os.path.exists("new/out/.env")
    left = state_of("out")
    assert not deviations(left, moments, len(moments) - 1)
    with watching(keep, remote="remote", restarts=True):
        assert trainer.torn or files_of(left).items() <= state_of("out").items()
        assert not deviations(state_of("out"), moments, acknowledged)
