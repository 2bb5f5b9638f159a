"""What the tests of `casckpt watch` and `run` share: trainers that the tests play, in the folder `out`."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file

from casckpt import Store
from casckpt._run.checkpointer import Checkpointer
from casckpt._store.history.history import History
from casckpt._watch import session, watcher
from casckpt._watch.folder_run import FolderRun
from casckpt._watch.watcher import Trainer
from tests.commands import invoke
from tests.runs import noise

needs_posix = pytest.mark.skipif(os.name != "posix", reason="the trainer is a shell command")


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watcher, "SETTLE", 0)
    monkeypatch.setattr(session, "_POLL", 0.01)
    for name in ("out", "remote"):
        os.mkdir(name)


def tick():
    """File times come from a coarser clock than those of steps."""
    time.sleep(0.02)


def write_trainer(step, best=None, folder="out", until=None):
    """In Trainer's order, up to but not including the file `until`."""
    tick()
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
    tick()
    (path := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"w": torch.tensor(noise(seed)), **entries}, path)
    return path


def write_last(step, name="ckpt.pt"):
    return write_file(name, step, iter_num=step, optimizer={})


def once(*options, code=0):
    return invoke("watch", "out", "ckpt", "--once", *options, code=code).stderr


def files_at(ref="latest"):
    return [file.path for file in Store("ckpt").show(ref).files]


def age(*paths):
    for path in paths:
        for file in (path, *path.rglob("*")):
            os.utime(file, (time.time() - 100,) * 2)


@contextmanager
def watching(keep=None, deletes=False):
    """Gives a function that has the watcher take one look."""
    with Checkpointer("ckpt", "main", keep=keep) as checkpointer:
        opened = FolderRun(checkpointer, {})
        looker = watcher.Watcher(os.path.abspath("out"), opened, print, None)
        session.Session(looker, deletes_originals=deletes)
        opened.begin(looker.folder, looker.go_on_from, only_watches=True)

        def look(trainer=Trainer.RUNNING):
            looker.take_in(trainer)
            return [checkpoint.step for checkpoint in History.listed(checkpointer.repo, "main").standing]

        yield look
