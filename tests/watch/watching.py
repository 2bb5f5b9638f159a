"""What the tests of `casckpt watch` and `run` share: trainers that the tests play, in the folder `out`."""

import json
import math
import os
import stat
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file

from casckpt import Store
from casckpt._base.clock import clock as system_clock
from casckpt._files.walk import Walk
from casckpt._run.checkpointer import Checkpointer
from casckpt._watch import restart, watcher
from casckpt._watch.folder import TrainerFolder
from casckpt._watch.folder_run import FolderRun
from casckpt._watch.watcher import TrainerStatus
from tests.helpers.commands import invoke
from tests.helpers.runs import noise, steps_in

needs_posix = pytest.mark.skipif(os.name != "posix", reason="the trainer is a shell command")


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch, clock):
    """Starts in a folder with `out` and `remote`, on a clock whose sleeps take a fiftieth of their time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clock, "sleep", lambda seconds: (clock.advance(seconds), time.sleep(seconds / 50)))
    monkeypatch.setattr(Watching, "clock", clock)
    for name in ("out", "remote"):
        os.mkdir(name)


def write_trainer(step, best=None, folder="out", until=None):
    """In Trainer's order, up to but not including the file `until`."""
    (path := Path(folder, f"checkpoint-{step}")).mkdir(parents=True, exist_ok=True)
    state = {
        "global_step": step,
        "best_model_checkpoint": best and f"/elsewhere/checkpoint-{best}",
        "log_history": [{"step": 0, "old": 1}, {"step": step, "loss": 1.5}, {"step": step, "eval_loss": step % 7}],
    }
    for name, write in {
        "model.safetensors": lambda to: save_file({"w": noise(step)}, to),
        "training_args.bin": lambda to: torch.save({}, to),
        "optimizer.pt": lambda to: torch.save({"m": torch.tensor(noise(step + 1))}, to),
        "trainer_state.json": lambda to: to.write_text(json.dumps(state)),
    }.items():
        if name == until:
            break
        write(path / name)
    return path


def write_file(name, seed, **entries):
    (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"w": torch.tensor(noise(seed)), **entries}, path)
    return path


def write_last(step, name="ckpt.pt"):
    return write_file(name, step, iter_num=step, optimizer={})


def once(*options, code=0):
    return invoke("watch", "out", "ckpt", "--once", *options, code=code).stderr


def files_at(ref="latest"):
    return sorted(file.path for file in Store("ckpt").show(ref).files)


def tops_at(ref="latest"):
    return sorted({path.partition("/")[0] for path in files_at(ref)})


def age(*paths):
    for path in paths:
        for file in (path, *path.rglob("*")):
            os.utime(file, (time.time() - 100,) * 2)


def state_of(folder):
    """Each entry's mode, and a file's bytes and mtime or a link's target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            content = (path.read_bytes(), status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
            found[path.relative_to(folder).as_posix()] = (
                status.st_mode,
                os.readlink(path) if path.is_symlink() else content,
            )
    return found


class Watching:
    """A watcher in this process, on a clock that moves only when it is told to."""

    clock = None

    def __init__(self, checkpointer, folder, deletes, exclude):
        self.checkpointer, self.said = checkpointer, []
        watched = TrainerFolder(folder, Walk(exclude, checkpointer.folders))
        self.watcher = watcher.Watcher(watched, FolderRun(checkpointer, folder, {}), self.said.append, deletes)

    def stop_clock(self):
        """Stops it on a whole second, so that sums of quarters are exact."""
        self.clock.set_speed(0)
        self.clock.advance(math.ceil(now := system_clock.monotonic()) - now)

    def await_pushes(self):
        self.clock.set_speed(1)
        self.checkpointer.wait()
        self.stop_clock()

    def wait(self, seconds):
        """Has the watcher look four times a second, or eight times in a long wait."""
        looks = min(8, round(4 * seconds))
        for _ in range(looks):
            self.clock.advance(seconds / looks)
            self.watcher.take_in(TrainerStatus.RUNNING)

    def __call__(self, trainer=TrainerStatus.RUNNING):
        """Waits until the folder counts as at rest, or ends the trainer. Returns the store's steps."""
        self.wait(1) if trainer is TrainerStatus.RUNNING else self.watcher.take_in(trainer)
        return steps_in(self.checkpointer.repo.url)


@contextmanager
def watching(keep=None, deletes=False, *, disk=".", remote=None, exclude=(), restarts=False):
    """Starts as `casckpt watch` does, or with `restarts` as `casckpt run` does before its command."""
    with Checkpointer(
        os.path.join(disk, "ckpt"), "main", keep=keep, remotes=[remote] if remote else []
    ) as checkpointer:
        look = Watching(checkpointer, os.path.abspath(os.path.join(disk, "out")), deletes, exclude)
        look.stop_clock()
        look.watcher.folder.look()
        if restarts:
            look.watcher.run.begin(lambda stored: restart.put_back(look.watcher, stored), only_watches=False)
            restart.mend_folder(look.watcher)
        else:
            look.watcher.run.begin(look.watcher.go_on_from, only_watches=True)
        try:
            yield look
        finally:
            look.clock.set_speed(1)
