"""A life on users' machines: one script, started again and again, with a mishap in each session."""

import random
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from casckpt import CasckptError, DamagedError, Keep, Remote, Run, Store
from tests.helpers.runs import PATIENCE, flat, heard
from tests.reliability.lives.machines import Machines

POLICIES = (Keep(last=1), Keep(last=2), Keep(last=1, best="loss"), Keep(last=2, best="loss"))
TAG = "release"
SIZE = 12_000
SHORT = 0.05
"""A deadline in seconds, for a call that cannot succeed."""


class Model:
    """A state that changes in place, and the values of each save, which are numbered in order."""

    def __init__(self, seed, changes):
        self._draw, self._changes = np.random.default_rng(seed), changes
        self.state = {name: self._noise() for name in changes}
        self.saved, self.losses = [], []

    def _noise(self):
        return self._draw.standard_normal(SIZE, dtype=np.float32)

    def train(self):
        """Returns the metrics to save with."""
        for name, change in self._changes.items():
            self.state[name][:] = self._noise() if change == 1 else self.state[name] + change * self._noise()
        self.saved.append(flat(self.state))
        self.losses.append(self._draw.random())
        return {"number": len(self.saved) - 1, "loss": self.losses[-1]}

    def assert_exact(self, tree, number):
        assert tree.keys() == self.state.keys()
        assert flat(tree).items() >= self.saved[number].items(), f"save {number} has other values"


def numbers_in(volume):
    """Each listed step's details, by the number of its save."""
    return {int(info.metrics["number"]): info for info in Store(volume.path, threads=1).ls()}


class RoughLife:
    def __init__(self, folder, seed, monkeypatch):
        self.random, self.folder = random.Random(seed), folder
        self.machines = Machines(folder, monkeypatch)
        self.local, self.remote = self.machines.local, self.machines.remote
        self.keep, self.tags = self.random.choice(POLICIES), self.random.random() < 0.5
        self.kept = self.keep.last + bool(self.keep.best) + self.tags
        self.plain_size = 4 * 4 * SIZE
        if seed % 2:
            # The manual: "Leave room for what is kept and one save more".
            self.local.capacity = (self.kept + 1) * self.plain_size
        # How far each array moves in a step: not at all, by a delta, or to new values.
        changes = self.random.choice([[1] * 4, [1e-5] * 4, [0, 1e-5, 1, 1], [0, 1e-5, 1, 1]])
        self.model = Model(seed, dict(zip("abcd", changes, strict=True)))
        self.on_disk = self.pushed = -1
        """The newest saves that were acknowledged as such."""
        self.best = self.tagged = None
        """The saves that the remote must hold as the best and the tagged one, unless a later one takes their place."""
        self.old_node = None
        self.run = self.step = self.background = self.warnings = None
        self._line = []
        """This session's saves: the number of each, and whether it was tagged."""
        self._forgotten_runs = []

    def live(self):
        mishaps = self.random.sample(MISHAPS, len(MISHAPS))
        for mishap in [RoughLife.nothing, *mishaps, RoughLife.nothing]:
            print(mishap.__name__)  # Shown if the life fails.
            threads = set(threading.enumerate())
            with heard() as self.warnings:
                try:
                    mishap(self)
                except Exception:
                    print(
                        self.keep,
                        *(f"{path} {path.stat().st_size}" for path in self.folder.glob("*/*/*/**/*.bin")),
                        sep="\n",
                    )
                    raise
                finally:
                    print(self.warnings())
                    self.machines.recover()
                assert "another writer" not in self.warnings()
                for thread in set(threading.enumerate()) - threads:
                    thread.join(PATIENCE)
                    assert not thread.is_alive(), f"the thread {thread.name} is left running"
            self.machines.reboot()
            self.check()

    # What the script does.

    def open(self, **options):
        """Starts the script, which has to get the newest save that is anywhere."""
        newest = max([*numbers_in(self.local), *numbers_in(self.remote)], default=None)
        self.background = options.pop("background", self.random.random() < 0.7)
        options = {"remotes": [self.remote.path], **options}
        self.run = Run(self.local.path, keep=self.keep, background=self.background, threads=2, **options)
        return newest

    def resume(self, number):
        for array in self.model.state.values():
            array[:] = 0
        self.step = self.run.resume(self.model.state)
        if number is not None:
            self.model.assert_exact(self.model.state, number)
        self._line = []

    @contextmanager
    def session(self, **options):
        newest = self.open(**options)
        with self.run:
            try:
                self.resume(newest)
                yield
            except BaseException:
                self.machines.recover()
                raise

    def save(self, times=1):
        for _ in range(times):
            self.step += 1
            metrics, tags = self.model.train(), [TAG] * (self.tags and self.random.random() < 0.3)
            self.run.save(self.step, self.model.state, metrics=metrics, tags=tags)
            self._line.append((metrics["number"], bool(tags)))
            # A background save that returns acknowledges the one before it.
            for number, _ in self._line[-2:-1] if self.background else self._line[-1:]:
                self._acknowledge(number)

    def save_some(self, least=0):
        self.save(self.random.randint(least, least + 2))

    def _acknowledge(self, number):
        if not self.machines.is_killed:
            self.on_disk = number

    def all_is_pushed(self):
        """`wait` or `close` has returned."""
        if self.machines.is_killed:
            return
        for number, is_tagged in self._line:
            self.on_disk = self.pushed = number
            self.tagged = number if is_tagged else self.tagged
            if self.keep.best and (self.best is None or self.model.losses[number] < self.model.losses[self.best]):
                self.best = number

    def wait(self):
        self.run.wait()
        self.all_is_pushed()

    def close(self):
        self.run.close()
        self.all_is_pushed()

    def move(self):
        """To another host, perhaps: one with an empty disk, or one that the run was on long ago."""
        where = self.random.choice(["the same host", "a new host", "an old node"])
        print(" on", where)
        if where == "the same host" or not numbers_in(self.remote):
            return
        self.on_disk = -1
        if where == "an old node" and self.old_node:
            self.local.replace_with(self.old_node)
        else:
            self.local.empty()

    # What must hold.

    def check(self):
        for volume, acknowledged in ((self.local, self.on_disk), (self.remote, self.pushed)):
            store, listed = Store(volume.path, threads=1), numbers_in(volume)
            assert max(listed, default=-1) >= acknowledged, f"{volume.path} has lost save {acknowledged}"
            assert not listed or store.verify().damaged == ()
            for number, info in listed.items():
                self.model.assert_exact(store.load(info.ref), number)
        listed, losses = numbers_in(self.remote), self.model.losses
        if self.best is not None:
            assert min(losses[number] for number in listed) <= losses[self.best], "the remote has lost the best step"
        if self.tagged is not None:
            assert Store(self.remote.path).info(TAG).metrics["number"] >= self.tagged, "the tag has moved back"

    def assert_space_is_back(self):
        for volume in (self.local, self.remote):
            count = len(numbers_in(volume))
            assert count <= self.kept, f"{volume.path} has {count} steps"
            assert volume.used() <= (count + 0.1) * self.plain_size, f"{volume.path} holds more than plain files would"

    def recover_in_two_saves(self):
        with self.session():
            for _ in range(2):
                self.save()
                self.wait()
            self.assert_space_is_back()
            self.save_some()
            self.close()

    # The mishaps.

    def nothing(self):
        self.move()
        self.recover_in_two_saves()
        if not self.old_node or self.random.random() < 0.5:
            self.old_node = self.local.copy_to(self.folder / "old node")

    def killed(self, volume):
        self.move()
        with self.session():
            self.save_some()
            self.machines.kill_after(self.random.randint(0, 12), volume)
            while not self.machines.is_killed:
                self.save()
                if self.random.random() < 0.7:
                    self.wait()
        self.machines.reboot()
        self.check()
        if self.random.random() < 0.8:
            print(" in another container")
            for each in (self.local, self.remote):
                each.make_leases_foreign(self.random)
            self.move()
        self.recover_in_two_saves()

    def killed_mid_save(self):
        self.killed(self.local)

    def killed_mid_push(self):
        self.killed(self.remote)

    def slow_remote(self):
        self.move()
        with self.session():
            self.remote.is_slow = True
            self.save_some(least=4)
            self.close()

    def silent_remote(self):
        self.move()
        has_time_limit = self.random.random() < 0.5
        with self.session(time_limit=1 if has_time_limit else None):
            self.save_some()
            self.remote.answers.clear()
            self.save_some(least=2)
            with pytest.raises(CasckptError):
                self.run.wait(timeout=SHORT)
            with pytest.raises(CasckptError, match=rf"\b{self.step}\b"):
                self.run.close() if has_time_limit else self.run.close(timeout=SHORT)
            assert not self.remote.was_waited_out, "a call waited for the silent remote"
            self.machines.kill()

    def read_only_remote(self):
        self.move()
        self.remote.is_read_only = True
        with self.session():
            with pytest.raises(CasckptError, match="read_only=True"):
                self.save()
            with pytest.raises(CasckptError, match="not pushed"):
                self.run.close()

    def emptied_remote(self):
        with self.session():
            self.save_some(least=1)
            self.wait()
            # What only the remote had is gone for good.
            here, there = numbers_in(self.local), numbers_in(self.remote)
            self.best, self.tagged = (number if number in here else None for number in (self.best, self.tagged))
            self.save_some()
            self.remote.empty()
            self.save_some(least=1)
            try:
                self.close()
            except DamagedError as error:
                assert "cannot be sent again" in str(error) and there.keys() - here.keys()
                self.all_is_pushed()

    def unmounted_remote(self):
        self.move()
        with self.session():
            self.save_some()
            self.remote.unmount()
            self.save_some(least=1)
            with pytest.raises(CasckptError):
                self.run.wait()
            if self.random.random() < 0.5:
                self.remote.recover()
                self.close()
            else:
                with pytest.raises(CasckptError, match=rf"\b{self.step}\b"):
                    self.run.close(timeout=1)

    def broken_spare_remote(self):
        self.move()
        spare = self.machines.spare
        spare.empty()
        is_read_only = spare.is_read_only = self.random.random() < 0.5
        with self.session(remotes=[self.remote.path, Remote(spare.path, only="a", required=False)]):
            self.save_some()
            if not is_read_only:
                spare.unmount()
            self.save_some(least=1)
            self.close()
        assert str(spare.path) in self.warnings()

    def array_changes_during_a_save(self):
        is_changing = False

        def change(frame, event, argument):
            if is_changing:
                self.model.state["d"][0] += 1

        threading.setprofile(change)
        sys.setprofile(change)
        try:
            with self.session(background=False):
                for _ in range(self.keep.last + 1):
                    is_changing = True
                    self.save()
                    is_changing = False
                    # Any of its values will do, as long as the step loads.
                    del self.model.saved[-1]["d"]
                self.close()
        finally:
            sys.setprofile(None)
            threading.setprofile(None)

    @contextmanager
    def room_for_a_damaged_step(self):
        """The manual: one that the policy keeps takes extra room until it is mended or removed."""
        capacity = self.local.capacity
        self.local.capacity = capacity and capacity + self.plain_size
        yield
        self.local.capacity = capacity

    def rot_between_sessions(self):
        self.nothing()
        rotten, sound = self.random.sample([self.local, self.remote], 2)
        rotten.rot(self.random)
        before = len(self.model.saved)
        with self.room_for_a_damaged_step():
            self.recover_in_two_saves()
        for number, info in numbers_in(rotten).items():
            if number >= before:
                self.model.assert_exact(Store(rotten.path).load(info.ref), number)
        self.repair(rotten, sound, before)

    def rot_during_a_session(self):
        with self.room_for_a_damaged_step(), self.session():
            self.save_some(least=1)
            self.wait()
            self.local.rot(self.random)
            before, earlier_warnings = len(self.model.saved), self.warnings()
            self.save_some(least=1)
            self.wait()
            was_reported = self.warnings() != earlier_warnings
            self.save()
            self.close()
        if was_reported:
            self.model.assert_exact(Store(self.local.path).load(), len(self.model.saved) - 1)
        self.repair(self.local, self.remote, before)

    def repair(self, rotten, sound, before):
        """As the manual says. Only a step from before the rot, which the other store lacks, may stay damaged."""
        store, losses = Store(rotten.path, threads=1), self.model.losses
        lost = {damage.step for damage in store.verify(repair_from=sound.path).damaged}
        for number, info in numbers_in(rotten).items():
            if info.step in lost:
                assert number < before and number not in numbers_in(sound), f"save {number} was not repaired"
                store.rm(info.ref)
                # It may have taken the place of the acknowledged best or tagged save, in a session that was killed.
                if rotten is self.remote and self.best is not None and losses[number] <= losses[self.best]:
                    self.best = None
                if rotten is self.remote and TAG in info.tags:
                    self.tagged = None

    def rerun_notebook_cells(self):
        """A traceback keeps each cell's `Run` alive, and nobody closes it."""
        self.move()
        newest = self.open()
        for _ in range(self.random.randint(2, 4)):
            self.resume(newest)
            self.save_some(least=1)
            self._forgotten_runs.append(self.run)
            self.open()
            newest = len(self.model.saved) - 1
        with self.run:
            self.resume(newest)
            self.save()
            self.close()


MISHAPS = [
    RoughLife.killed_mid_save,
    RoughLife.killed_mid_push,
    RoughLife.slow_remote,
    RoughLife.silent_remote,
    RoughLife.read_only_remote,
    RoughLife.emptied_remote,
    RoughLife.unmounted_remote,
    RoughLife.broken_spare_remote,
    RoughLife.array_changes_during_a_save,
    RoughLife.rot_between_sessions,
    RoughLife.rot_during_a_session,
    RoughLife.rerun_notebook_cells,
]
